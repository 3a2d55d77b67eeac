// Command berth gives each coding agent a sandbox. This package is the CLI and
// the wiring: every verb is a client of the host, and only here are concrete
// backends named.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/server"
	"github.com/berth/berth/rpc/protocol"
)

// release is set by the linker for a release build.
var release string

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && release == "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	if release == "" {
		return "devel"
	}
	return release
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

func main() {
	err := run(os.Args[1:])
	if err == nil {
		return
	}
	exit := exitError{exitFailure, err}
	if !errors.As(err, &exit) && protocol.IsKind(err, protocol.KindInvalidParams) {
		exit.code = exitUsage
	}
	if exit.cause != nil {
		printError(exit.cause)
	}
	os.Exit(exit.code)
}

func run(args []string) error {
	// These run inside sandboxes, and skip the setting up of the CLI.
	if len(args) > 0 && args[0] == guest.Verb {
		return server.Main(args[1:])
	}
	if len(args) > 0 && platformMains[args[0]] != nil {
		return platformMains[args[0]](args[1:])
	}
	root := newRoot()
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

func newRoot() *cobra.Command {
	c := &cli{}
	root := &cobra.Command{
		Use:           "berth",
		Short:         "Give each coding agent a sandbox, without losing sight of it",
		Example:       "  berth run --agent claude --prompt 'fix the failing test'\n  berth create fix\n  berth exec fix -- make test\n  berth diff fix\n  berth merge fix --rm",
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.PersistentFlags().StringVarP(&c.dir, "directory", "C", "", "act as if started in `DIR`")
	root.AddCommand(
		c.runCommand(), c.agentCommand(), c.runsCommand(), c.logsCommand(), c.waitCommand(), c.cancelCommand(), c.loginCommand(),
		c.createCommand(), c.lsCommand(), c.inspectCommand(), c.pathCommand(),
		c.startCommand(), c.stopCommand(), c.recreateCommand(), c.rmCommand(), c.restoreCommand(),
		c.pruneCommand(), c.pinCommand("pin", "Keep a sandbox from prune and from expiry", true), c.pinCommand("unpin", "Let prune take a sandbox again", false),
		c.initCommand(), c.trustCommand(), c.configCommand(), c.imageCommand(),
		c.execCommand(), c.shellCommand(), c.cpCommand(), c.watchCommand(),
		c.statusCommand(), c.diffCommand(), c.fetchCommand(), c.mergeCommand(), c.applyCommand(), c.updateCommand(), c.uploadPackCommand(),
		c.sshCommand(), c.sshConfigCommand(), c.sshListenCommand(), c.openCommand(), c.portCommand(), c.netCommand(), c.secretCommand(), c.sshProxyCommand(),
		c.serveCommand(), c.hostCommand(), hostProcessCommand(), c.doctorCommand(), c.versionCommand(),
	)
	offerChoices(root)
	showSwitchesPlainly(root)
	return root
}
