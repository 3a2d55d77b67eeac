// Package cli has berth's verbs. Each is a client of the host, except for those that become the host.
package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/host"
	"github.com/berth/berth/rpc/protocol"
)

// Program is what package main supplies.
type Program struct {
	Version string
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
		Example: "  berth run --agent claude --prompt 'fix the failing test'\n  berth create fix\n  berth exec fix -- make test\n" +
			"  berth diff fix\n  berth merge fix --rm",
		Version:       c.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.PersistentFlags().StringVarP(&c.dir, "directory", "C", "", "act as if started in `DIR`")
	root.AddCommand(
		c.runCommand(), c.agentCommand(), c.runsCommand(), c.logsCommand(), c.waitCommand(), c.cancelCommand(), c.loginCommand(),
		c.createCommand(), c.lsCommand(), c.inspectCommand(), c.pathCommand(),
		c.startCommand(), c.stopCommand(), c.recreateCommand(), c.rmCommand(), c.restoreCommand(),
		c.pruneCommand(), c.pinCommand("pin", "Keep a sandbox from prune and from expiry", true),
		c.pinCommand("unpin", "Let prune take a sandbox again", false),
		c.initCommand(), c.trustCommand(), c.configCommand(), c.imageCommand(),
		c.execCommand(), c.shellCommand(), c.cpCommand(), c.watchCommand(),
		c.statusCommand(), c.diffCommand(), c.fetchCommand(), c.mergeCommand(), c.applyCommand(), c.updateCommand(), c.uploadPackCommand(),
		c.sshCommand(), c.sshConfigCommand(), c.sshListenCommand(), c.openCommand(), c.portCommand(), c.netCommand(), c.secretCommand(),
		c.sshProxyCommand(),
		c.serveCommand(), c.hostCommand(), c.hostProcessCommand(), c.doctorCommand(), c.versionCommand(),
	)
	offerChoices(root)
	showSwitchesPlainly(root)
	return root
}

// choices are the values that a shell offers for a flag of that name, on any verb.
var choices = map[string]string{
	"backend": "native docker microvm sbx", "checkout": "worktree shared clone mountless", "network": "proxy none direct",
	"template": "blank loop implement-and-review",
}

func offerChoices(root *cobra.Command) {
	for _, cmd := range root.Commands() {
		for name, values := range choices {
			if cmd.Flags().Lookup(name) != nil {
				// It fails only if called twice.
				_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(strings.Fields(values), cobra.ShellCompDirectiveNoFileComp))
			}
		}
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
