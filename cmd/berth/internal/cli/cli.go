// Package cli has berth's verbs. Each is a client of the host, except for those that become the host.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/host"
	"github.com/berth/berth/rpc/protocol"
)

// Program is what package main supplies.
type Program struct {
	Version string
	// Backends are the names of this system's backends, the default first.
	Backends []string
	// RunHost gives a listening host its backends, and serves until ctx ends.
	RunHost func(ctx context.Context, h *host.Host, executable string) error
}

const (
	exitFailure = 1
	exitUsage   = 2
)

// exitError ends the program with a chosen status. Without a cause it prints nothing.
type exitError struct {
	code  int
	cause error
}

func (e exitError) Error() string { return fmt.Sprint(e.cause) }
func (e exitError) Unwrap() error { return e.cause }

// failIf makes a command fail that has already printed why.
func failIf(failed bool) error {
	if failed {
		return exitError{code: exitFailure}
	}
	return nil
}

func usageError(format string, args ...any) error {
	return protocol.Errorf(protocol.KindInvalidParams, format, args...)
}

// ExitStatus prints err, if it has something to say, and returns the status to exit with.
func ExitStatus(err error) int {
	if err == nil {
		return 0
	}
	exit := exitError{exitFailure, err}
	if !errors.As(err, &exit) && protocol.IsKind(err, protocol.KindInvalidParams) {
		exit.code = exitUsage
	}
	if exit.cause != nil {
		printError(exit.cause)
	}
	return exit.code
}

// Run runs the verb that args name.
func Run(program Program, args []string) error {
	root := newRoot(program)
	root.SetArgs(args)
	// Whatever fails before a verb starts is wrong usage.
	started := false
	root.PersistentPreRun = func(*cobra.Command, []string) { started = true }
	cmd, err := root.ExecuteContextC(context.Background())
	if err != nil && !started {
		return protocol.Errorf(protocol.KindInvalidParams, "%s", oneLine(err.Error())).WithHint("see `%s --help`", cmd.CommandPath())
	}
	return err
}

func newRoot(program Program) *cobra.Command {
	c := &cli{Program: program}
	root := &cobra.Command{
		Use:   "berth",
		Short: "Give each coding agent a sandbox, without losing sight of it",
		Example: "  berth run 'fix the failing test'\n  berth inbox\n  berth create fix\n  berth exec fix -- make test\n" +
			"  berth diff fix\n  berth merge fix --rm",
		Version:       c.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.PersistentFlags().StringVarP(&c.dir, "directory", "C", "", "act as if started in `DIR`")
	root.AddCommand(
		c.runCommand(), c.inboxCommand(), c.sendCommand(), c.agentCommand(),
		c.runsCommand(), c.logsCommand(), c.waitCommand(), c.cancelCommand(), c.loginCommand(),
		c.createCommand(), c.lsCommand(), c.inspectCommand(), c.pathCommand(),
		c.startCommand(), c.stopCommand(), c.recreateCommand(), c.rmCommand(), c.restoreCommand(),
		c.pruneCommand(), c.pinCommand("pin", "Keep a sandbox from prune and from expiry", true),
		c.pinCommand("unpin", "Let prune take a sandbox again", false),
		c.initCommand(), c.trustCommand(), c.configCommand(), c.imageCommand(),
		c.execCommand(), c.shellCommand(), c.cpCommand(), c.watchCommand(),
		c.fetchCommand(), c.uploadPackCommand(),
		c.sshCommand(), c.sshConfigCommand(), c.sshListenCommand(), c.openCommand(), c.portCommand(), c.netCommand(), c.secretCommand(),
		c.sshProxyCommand(),
		c.serveCommand(), c.hostCommand(), c.hostProcessCommand(), c.doctorCommand(), c.versionCommand(),
	)
	root.AddCommand(checkpointVerbs{c}.commands()...)
	root.AddCommand(changeVerbs{c}.commands()...)
	offerChoices(root, program.Backends)
	refuseRepeats(root)
	showSwitchesPlainly(root)
	return root
}

// offerChoices has a shell complete the values of some flags on any verb, and lists the backends in the help.
func offerChoices(parent *cobra.Command, backends []string) {
	choices := map[string][]string{
		"backend": backends, "checkout": {"worktree", "shared", "clone", "mountless"}, "network": {"proxy", "none", "direct"},
		"template": {"blank", "loop", "implement-and-review"},
	}
	for _, cmd := range parent.Commands() {
		if flag := cmd.Flags().Lookup("backend"); flag != nil && cmd.Name() != "fork" {
			flag.Usage += fmt.Sprintf(": %s (the default), %s", backends[0], strings.Join(backends[1:], ", "))
		}
		for name, values := range choices {
			if cmd.Flags().Lookup(name) != nil {
				// It fails only if called twice.
				_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
			}
		}
		offerChoices(cmd, backends)
	}
}

// showSwitchesPlainly blanks the suffix that pflag adds to a switch in the help, and keeps the columns aligned.
func showSwitchesPlainly(root *cobra.Command) {
	const added = "[=true|false]"
	usual := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		var text strings.Builder
		out := cmd.OutOrStderr()
		cmd.SetOut(&text)
		err := usual(cmd)
		cmd.SetOut(out)
		fmt.Fprint(out, strings.ReplaceAll(text.String(), added, strings.Repeat(" ", len(added))))
		return err
	})
}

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

// request returns the body of a command that makes one request and reports the reply. params turns the command's
// arguments into the request. The optional verdict can make the command fail because of a reply that has been printed.
func request[P, R any](
	c *cli, method protocol.Request[P, R], params func(args []string) P, plain func(R), verdict ...func(R) error,
) func(*cobra.Command, []string) error {
	return c.connected(func(ctx context.Context, host *client.Client, args []string) error {
		result, err := client.Call(ctx, host, method, params(args))
		if err := report(c, result, err, plain); err != nil || len(verdict) == 0 {
			return err
		}
		return verdict[0](result)
	})
}

func noParams([]string) protocol.Empty { return protocol.Empty{} }

func sandboxArg(args []string) protocol.SandboxParams {
	return protocol.SandboxParams{Sandbox: args[0]}
}

// flagsOnly gives params as the flags have set them.
func flagsOnly[P any](params *P) func([]string) P { return func([]string) P { return *params } }

// flagsAndArg is flagsOnly for a command whose one argument, if it is given, sets a field of params.
func flagsAndArg[P any](params *P, field *string) func([]string) P {
	return func(args []string) P {
		*field = cmp.Or(strings.Join(args, ""), *field)
		return *params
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
