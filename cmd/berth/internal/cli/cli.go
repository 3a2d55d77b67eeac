package cli

import (
	"context"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// cli is what all verbs share.
type cli struct {
	Program
	dir  string
	json bool
}

func (c *cli) options() client.Options {
	executable, _ := os.Executable() // without it, a host is started from the PATH
	options := client.Options{Dir: c.dir, Executable: executable, Version: c.Version, Warn: printWarning}
	if showsProgress() {
		options.Progress = printProgress
	}
	return options
}

// verb is the body of a command that talks JSON-RPC to the host.
type verb func(ctx context.Context, host *client.Client, args []string) error

// connected runs a verb with a client. The first Ctrl-C cancels it and waits for
// the host to undo its work; a second ends the program at once.
func (c *cli) connected(run verb) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		context.AfterFunc(ctx, stop)
		host, err := client.Dial(ctx, c.options())
		if err != nil {
			return err
		}
		defer host.Close()
		showNotifications(host)
		return retryAfterTrust(ctx, host, func() error { return run(ctx, host, args) })
	}
}

// withJSON gives a command the --json flag.
func (c *cli) withJSON(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().BoolVar(&c.json, "json", false, "print the protocol's JSON")
	return cmd
}

// report prints a result as JSON if that was asked for, and else with plain.
func report[R any](c *cli, result R, err error, plain func(R)) error {
	if err != nil {
		return err
	}
	if c.json {
		return printJSON(result)
	}
	plain(result)
	return nil
}

// names completes the project's sandboxes as the first argument, or as any argument if many is set.
func (c *cli) names(params protocol.ListParams, many bool) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 && !many {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd.Context(), c, protocol.SandboxList, params, func(list protocol.ListResult) (names []string) {
			for _, s := range list.Sandboxes {
				if !slices.Contains(args, s.Name) {
					names = append(names, cobra.CompletionWithDesc(s.Name, string(s.State)))
				}
			}
			return names
		})
	}
}

// complete asks the host for the words that a shell may offer.
func complete[P, R any](
	ctx context.Context, c *cli, method protocol.Request[P, R], params P, words func(R) []string,
) ([]string, cobra.ShellCompDirective) {
	options := c.options()
	options.Warn = nil
	host, err := client.Dial(ctx, options)
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	defer host.Close()
	result, err := client.Call(ctx, host, method, params)
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	return words(result), cobra.ShellCompDirectiveNoFileComp
}

// onSandbox makes a command's first argument a sandbox, which by default is its only one.
func (c *cli) onSandbox(cmd *cobra.Command) *cobra.Command { return c.onSandboxAnd(0, cmd) }

// onSandboxAnd is onSandbox for a command that needs that many arguments after the name.
func (c *cli) onSandboxAnd(following int, cmd *cobra.Command) *cobra.Command {
	if cmd.Args == nil {
		cmd.Args = wantArgs(1, 1, "the name of a sandbox")
	}
	cmd.ValidArgsFunction = c.names(protocol.ListParams{}, false)
	return c.withOptionalName(cmd, following, protocol.ListParams{})
}

// group makes a command that only holds others.
func group(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	var names []string
	for _, child := range children {
		names = append(names, child.Name())
	}
	cmd.AddCommand(children...)
	cmd.Args, cmd.RunE = noArgs, func(*cobra.Command, []string) error {
		return usageError("%s needs %s or %s", cmd.Name(), strings.Join(names[:len(names)-1], ", "), names[len(names)-1])
	}
	return cmd
}

// wantArgs checks the number of arguments; most is -1 for any number.
func wantArgs(least, most int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return usageError("%s needs %s", cmd.Name(), what)
		case most >= 0 && len(args) > most:
			return usageError("%s has no use for the argument %q", cmd.Name(), args[most])
		}
		return nil
	}
}

var noArgs = wantArgs(0, 0, "")
