package cli

import (
	"context"
	"encoding"
	"fmt"
	"reflect"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) createCommand() *cobra.Command {
	var params protocol.CreateParams
	cmd := &cobra.Command{
		Use:   "create [NAME]",
		Short: "Create a sandbox and start it",
		Long:  "Create a sandbox for this project, start it and print its name. An option left out takes the config's value.",
		Example: "  berth create fix\n  berth create fix --branch feat/login --copy .env.test --private '**/node_modules'\n" +
			"  berth create --checkout mountless --backend docker --image node:22 --memory 4g",
		Args: wantArgs(0, 1, ""),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			if len(args) == 1 {
				params.Name = args[0]
			}
			sandbox, err := client.Call(ctx, host, protocol.SandboxCreate, params)
			return report(c, sandbox, err, printName)
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	optionFlags(cmd.Flags(), &params.Options)
	sourceFlags(cmd.Flags(), &params.Source)
	return c.withJSON(cmd)
}

func printName(s protocol.Sandbox) { fmt.Println(s.Name) }

func sourceFlags(flags *pflag.FlagSet, source *protocol.Source) {
	flags.StringVar(&source.Branch, "branch", "", "work on this new or existing `BRANCH` (default berth/NAME)")
	flags.StringVar(&source.Base, "base", "", "start the new branch from `REF` (default HEAD)")
	switchFlag(flags, &source.IncludeDirty, "include-dirty", "bring your uncommitted changes along")
	flags.StringArrayVar(&source.Repos, "repo", nil, "clone this `URL` or path into a mountless sandbox")
	noHooksFlag(flags, &source.SkipHooks)
}

func noHooksFlag(flags *pflag.FlagSet, skip *bool) {
	flags.BoolVar(skip, "no-hooks", false, "leave out setup and the other hooks, this once")
}

func optionFlags(flags *pflag.FlagSet, o *protocol.Options) {
	for _, spec := range protocol.OptionSpecs {
		// A named type such as protocol.Env is set through a pointer to the type that it is made of.
		field := spec.In(o).Addr()
		for _, plain := range []reflect.Type{reflect.TypeFor[*string](), reflect.TypeFor[*[]string]()} {
			if field.CanConvert(plain) {
				field = field.Convert(plain)
			}
		}
		switch value := field.Interface().(type) {
		case *string:
			flags.StringVarP(value, spec.Flag, spec.Shorthand, "", spec.Usage)
		case *[]string:
			flags.StringArrayVarP(value, spec.Flag, spec.Shorthand, nil, spec.Usage)
		case **bool:
			switchFlag(flags, value, spec.Flag, spec.Usage)
		case *float64:
			flags.Float64Var(value, spec.Flag, 0, spec.Usage)
		case *int64:
			flags.Int64Var(value, spec.Flag, 0, spec.Usage)
		default:
			flags.Func(spec.Flag, spec.Usage, func(text string) error { return value.(encoding.TextUnmarshaler).UnmarshalText([]byte(text)) })
		}
	}
}

// switchFlag leaves its value nil unless it is given, so that the config can decide.
func switchFlag(flags *pflag.FlagSet, value **bool, name, usage string) {
	flags.BoolFunc(name, usage, func(text string) error {
		on, err := strconv.ParseBool(text)
		*value = &on
		return err
	})
}
