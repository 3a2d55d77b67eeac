package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) configCommand() *cobra.Command {
	return group(&cobra.Command{Use: "config", Short: "Look at the config", Example: "  berth config show"}, c.withJSON(&cobra.Command{
		Use:     "show",
		Short:   "Print each value in effect, and where it comes from",
		Example: "  berth config show",
		Args:    noArgs,
		RunE:    request(c, protocol.ConfigShow, noParams, printConfig),
	}), &cobra.Command{
		Use:     "schema",
		Short:   "Print a JSON Schema of the config, for completion in editors",
		Example: "  berth config schema > berth.schema.json",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			schema, err := client.Call(ctx, host, protocol.ConfigSchema, protocol.Empty{})
			if err != nil {
				return err
			}
			out := json.NewEncoder(os.Stdout)
			out.SetIndent("", "  ")
			return out.Encode(schema)
		}),
	})
}

func printConfig(config protocol.Config) {
	rows, waiting := [][]string{{"KEY", "VALUE", "FROM"}}, false
	for _, s := range config.Settings {
		from := sourceOf(s)
		waiting = waiting || s.Untrusted
		switch {
		case s.Dropped:
			from += " (taken out, not trusted)"
		case s.Untrusted:
			from += " (not trusted)"
		}
		rows = append(rows, []string{s.Key, asTOML(s.Value), from})
	}
	printTable(rows)
	for _, note := range config.Notes {
		printNote("%s", note)
	}
	if waiting {
		printNote("no sandbox can be made until `berth trust` has accepted what is not trusted")
	}
}

func sourceOf(s protocol.Setting) string {
	if s.Line == 0 {
		return shortPath(s.Source)
	}
	return fmt.Sprintf("%s:%d", shortPath(s.Source), s.Line)
}

// shortPath shortens a path below the current directory.
func shortPath(path string) string {
	dir, _ := os.Getwd() // without it, the path stays whole
	if short, err := filepath.Rel(dir, path); err == nil && filepath.IsLocal(short) && dir != "/" {
		return short
	}
	return path
}

func asTOML(value any) string {
	if table, ok := value.(map[string]any); ok {
		var pairs []string
		for _, key := range slices.Sorted(maps.Keys(table)) {
			pairs = append(pairs, key+" = "+asTOML(table[key]))
		}
		return "{ " + strings.Join(pairs, ", ") + " }"
	}
	var text bytes.Buffer
	out := json.NewEncoder(&text)
	out.SetEscapeHTML(false)
	_ = out.Encode(value) // it came as JSON
	return strings.TrimSpace(text.String())
}

func (c *cli) initCommand() *cobra.Command {
	var params protocol.InitParams
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write .berth/ for this project: a config, a prompt and, for docker, a Dockerfile",
		Long: "Write the files that .berth/ lacks, and change none that is there. " +
			"The project's package manager decides setup and private.",
		Example: "  berth init\n  berth init --allow @packages\n  berth init --template loop --agent claude --backend docker --cache",
		Args:    noArgs,
		RunE:    request(c, protocol.ProjectInit, flagsOnly(&params), func(r protocol.InitResult) { printInit(r, params) }),
	}
	cmd.Flags().StringVar(&params.Template, "template", "", "blank (the default), loop or implement-and-review")
	cmd.Flags().StringSliceVar(&params.Agents, "agent", nil, "the project's `AGENT`; a second one reviews, and all go in the Dockerfile")
	cmd.Flags().StringVar(&params.Backend, "backend", "", "the project's backend")
	cmd.Flags().BoolVar(&params.Cache, "cache", false, "let new sandboxes start with a filled package cache")
	cmd.Flags().StringArrayVar(&params.Allow, "allow", nil, "close all hosts but those of this `RULE`, such as @packages")
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // fails only for a flag that is not there
	return c.withJSON(cmd)
}

func printInit(result protocol.InitResult, params protocol.InitParams) {
	next := `berth run "THE TASK"`
	for _, path := range result.Created {
		fmt.Println(printable(shortPath(path)))
		if strings.HasSuffix(path, ".sh") {
			next = shortPath(path) + ` NAME "TASK"`
		}
	}
	for _, path := range result.Kept {
		printNote("%s is there already, and is kept", shortPath(path))
	}
	if len(result.Kept) > 0 {
		return
	}
	if len(result.Detected) > 0 {
		printNote("[deps] is filled in for %s", strings.Join(result.Detected, " and "))
	}
	if len(params.Allow) == 0 {
		printNote(`to reach only package registries and forges, turn on the line network.allow = ["@packages"]`)
	}
	printNote("commit these for your team, and start with: %s", next)
}

func (c *cli) trustCommand() *cobra.Command {
	var yes, revoke bool
	cmd := &cobra.Command{
		Use:   "trust",
		Short: "Show what the project's config asks for, and accept it",
		Long: "Show the settings of the project's config that reach beyond the sandbox, and ask whether to accept them.\n" +
			"The answer holds until the file changes.",
		Example: "  berth trust\n  berth trust --yes",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			if yes && revoke {
				return usageError("trust takes --yes or --revoke, not both")
			}
			if revoke {
				trust, err := client.Call(ctx, host, protocol.TrustRevoke, protocol.TrustParams{})
				return report(c, trust, err, func(protocol.Trust) {
					printNote("nothing in this project's config is trusted now; its sandboxes keep what they have")
				})
			}
			trust, err := client.Call(ctx, host, protocol.TrustGet, protocol.TrustParams{})
			if err != nil {
				return err
			}
			if !c.json {
				printAsks(os.Stdout, trust)
			} else if !yes && !trust.Trusted {
				printAsks(os.Stderr, trust)
			}
			if !trust.Trusted {
				trust, err = grant(ctx, host, trust, yes)
			}
			return report(c, trust, err, func(trust protocol.Trust) {
				if len(trust.Asks) == 0 {
					printNote("the project's config asks for nothing that needs trust")
				} else {
					printNote("this config is trusted until it changes")
				}
			})
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "accept it without asking")
	cmd.Flags().BoolVar(&revoke, "revoke", false, "take the trust back")
	return c.withJSON(cmd)
}

func printAsks(out io.Writer, trust protocol.Trust) {
	start := ""
	if out == os.Stderr {
		start = clearLine()
	}
	for _, s := range trust.Asks {
		setting := s.Key + " = " + asTOML(s.Value)
		if s.Dropped {
			setting = "no longer " + setting
		}
		fmt.Fprintf(out, "%s%s\n    %s\n", start, printable(sourceOf(s)+": "+setting), printable(s.NeedsTrust))
		for _, file := range s.Files {
			fmt.Fprintf(out, "    %s:\n", printable(file.Path))
			for line := range strings.Lines(file.Text) {
				fmt.Fprintf(out, "    | %s\n", printableKeeping(strings.TrimSuffix(line, "\n"), "\t"))
			}
		}
	}
}

// grant trusts the config. It asks the user first, unless they gave --yes.
func grant(ctx context.Context, host *client.Client, trust protocol.Trust, yes bool) (protocol.Trust, error) {
	refusal := protocol.Errorf(protocol.KindUntrusted, "the config of %s is not trusted", trust.Directory)
	if !yes && !canAsk() {
		return trust, refusal.WithHint("there is no terminal to ask on; `berth trust --yes` accepts it")
	}
	if !yes {
		if confirmed, err := confirm(ctx, "Trust this?"); !confirmed {
			return trust, cmp.Or(err, error(refusal))
		}
	}
	return client.Call(ctx, host, protocol.TrustGrant, protocol.GrantTrustParams{
		TrustParams: protocol.TrustParams{Directory: trust.Directory}, Digest: trust.Digest,
	})
}

// retryAfterTrust runs a verb again once the user has trusted the config that stopped it. Such a verb has done nothing yet.
func retryAfterTrust(ctx context.Context, host *client.Client, run func() error) error {
	err := run()
	if !protocol.IsKind(err, protocol.KindUntrusted) || len(protocol.AsError(err).Paths) == 0 || !canAsk() {
		return err
	}
	trust, err := client.Call(ctx, host, protocol.TrustGet, protocol.TrustParams{Directory: protocol.AsError(err).Paths[0]})
	if err != nil {
		return err
	}
	printNote("the project's config asks for more than a sandbox gets by default:")
	printAsks(os.Stderr, trust)
	if _, err := grant(ctx, host, trust, false); err != nil {
		return err
	}
	return run()
}

func (c *cli) imageCommand() *cobra.Command {
	return group(&cobra.Command{
		Use: "image", Short: "Build, pull and remove images", Example: "  berth image build",
	}, c.imageBuildCommand(),
		c.onImage(&cobra.Command{
			Use: "pull [IMAGE]", Short: "Get an image ahead of time: by default the project's, which is built if it has a Dockerfile",
			Example: "  berth image pull\n  berth image pull node:22",
		}, protocol.ImagePull),
		c.onImage(&cobra.Command{
			Use: "rm [IMAGE]", Aliases: []string{"remove"}, Short: "Remove an image that no sandbox has: by default the project's",
			Example: "  berth image rm my-image",
		}, protocol.ImageRemove))
}

func (c *cli) imageBuildCommand() *cobra.Command {
	var params protocol.BuildImageParams
	cmd := &cobra.Command{
		Use:     "build",
		Short:   "Build the project's Dockerfile, or the built-in one",
		Long:    "Build an image and print its name. Without --tag it takes the place of the one that sandboxes get from that Dockerfile.",
		Example: "  berth image build\n  berth image build --dockerfile tools/Dockerfile --tag my-image",
		Args:    noArgs,
		RunE:    request(c, protocol.ImageBuild, flagsOnly(&params), printImage),
	}
	cmd.Flags().StringVarP(&params.Dockerfile, "dockerfile", "f", "", "build this `FILE`")
	cmd.Flags().StringVarP(&params.Tag, "tag", "t", "", "give the image this `NAME`")
	cmd.Flags().StringVar(&params.Context, "context", "", "let COPY read this `DIR` (default the top of the project)")
	cmd.Flags().StringArrayVar((*[]string)(&params.Args), "build-arg", nil,
		"set the build argument `NAME[=VALUE]`; a bare name passes yours")
	cmd.Flags().BoolVar(&params.NoCache, "no-cache", false, "run every step again, as for newer agents")
	return c.withJSON(cmd)
}

func (c *cli) onImage(cmd *cobra.Command, method protocol.Request[protocol.ImageParams, protocol.Image]) *cobra.Command {
	var params protocol.ImageParams
	cmd.Args, cmd.RunE = wantArgs(0, 1, ""), request(c, method, flagsAndArg(&params, &params.Image), printImage)
	return c.withJSON(cmd)
}

func printImage(image protocol.Image) {
	if image.ID == "" {
		printNote("there is no image %s", image.Image)
	} else {
		fmt.Println(image.Image)
	}
}
