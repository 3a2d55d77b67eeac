package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// execFlags are those that exec and shell share.
func execFlags(cmd *cobra.Command, command *protocol.Command) {
	cmd.Flags().StringVarP(&command.Cwd, "workdir", "w", "", "start in `DIR`: absolute, or relative to the workspace")
	cmd.Flags().StringArrayVarP((*[]string)(&command.Env), "env", "e", nil, "set `NAME[=VALUE]`; a bare name passes yours")
	cmd.Flags().BoolVar(&command.Root, "root", false, "run as root, where the backend has one")
}

func (c *cli) execCommand() *cobra.Command {
	var command protocol.Command
	var terminal, detach bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "exec NAME [flags] -- COMMAND [ARG...]",
		Short: "Run a command in a sandbox",
		Long: "Run a command in a sandbox, with stdin connected, and exit with its status: 128+N after signal N,\n" +
			"126 or 127 if it cannot be started, 125 if berth itself fails.",
		Example: "  berth exec fix -- make test\n  berth exec fix -t -- htop\n  berth exec fix --root -- apt-get install -y jq",
		Args:    wantArgs(2, -1, "the name of a sandbox and a command"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() > 1 || timeout < 0 || detach && (terminal || timeout > 0) {
				return usageError("exec takes one name before --, a timeout above zero, and neither -t nor --timeout with --detach")
			}
			command.Sandbox, command.Command = args[0], args[1:]
			command.TimeoutMs = (timeout + time.Millisecond - 1).Milliseconds()
			if detach {
				return asOwnFailure(c.connected(detached(command))(cmd, args))
			}
			return asOwnFailure(c.attached(cmd.Context(), startParams(command, terminal)))
		},
	}
	execFlags(cmd, &command)
	cmd.Flags().BoolVarP(&terminal, "tty", "t", false, "give the command a terminal")
	cmd.Flags().DurationVar(&timeout, "timeout", 0, "kill the command and its descendants after this `DURATION`, such as 90s")
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "print an id for logs and cancel, and leave it running")
	return c.onSandbox(cmd)
}

func (c *cli) shellCommand() *cobra.Command {
	var command protocol.Command
	cmd := &cobra.Command{
		Use:     "shell NAME",
		Short:   "Open a shell in a sandbox",
		Example: "  berth shell fix",
		RunE: func(cmd *cobra.Command, args []string) error {
			command.Sandbox = args[0]
			return asOwnFailure(c.attached(cmd.Context(), startParams(command, isTerminal(os.Stdin))))
		},
	}
	execFlags(cmd, &command)
	return c.onSandbox(cmd)
}

// asOwnFailure gives an error of berth's the exit status that tells it from a failure of the command.
func asOwnFailure(err error) error {
	if err == nil || errors.As(err, new(exitError)) {
		return err
	}
	return exitError{protocol.ExitOwnFailure, err}
}

func exitWith(status protocol.ExitStatus) error {
	switch {
	case status.TimedOut:
		return exitError{status.ExitCode, errors.New("the command timed out and was killed")}
	case status.ExitCode != 0:
		return exitError{code: status.ExitCode}
	}
	return nil
}

func detached(command protocol.Command) verb {
	return func(ctx context.Context, host *client.Client, _ []string) error {
		result, err := client.Call(ctx, host, protocol.ExecRun, protocol.RunParams{Command: command, Detach: true})
		if err != nil {
			return err
		}
		fmt.Fprint(os.Stderr, result.Stderr)
		if result.Exec != "" {
			fmt.Println(result.Exec)
		}
		return exitWith(result.ExitStatus)
	}
}

func onTerminal(params protocol.StartParams) protocol.StartParams {
	params.Terminal = new(terminalSize())
	for _, name := range []string{"TERM", "COLORTERM"} {
		if os.Getenv(name) != "" {
			params.Env = append(protocol.Env{name}, params.Env...)
		}
	}
	return params
}

func startParams(command protocol.Command, terminal bool) protocol.StartParams {
	if terminal {
		return onTerminal(protocol.StartParams{Command: command})
	}
	return protocol.StartParams{Command: command}
}

func (c *cli) attached(ctx context.Context, params protocol.StartParams) error {
	process, err := client.Exec(ctx, c.options(), params)
	if err != nil {
		return err
	}
	defer forwardSignals(process)()
	if params.Terminal != nil {
		restore, err := makeRaw()
		if err != nil {
			return errors.Join(err, process.Close())
		}
		defer restore()
	}
	return relay(process)
}

func (c *cli) cpCommand() *cobra.Command {
	var params protocol.CopyParams
	return c.withJSON(&cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy a file or a directory into or out of a sandbox",
		Long: "Copy as `cp -R` does. One side is NAME:PATH, where a relative path starts at the workspace and ~ is the home.\n" +
			"Links are copied, not followed. SOURCE/. copies a directory's contents. Write ./a:b for a host file with a colon.",
		Example: "  berth cp notes.md fix:docs/\n  berth cp fix:dist .",
		Args: cobra.MatchAll(wantArgs(2, 2, "a source and a destination"), func(_ *cobra.Command, args []string) error {
			from, fromInside := splitRemote(args[0])
			to, toInside := splitRemote(args[1])
			switch {
			case fromInside == toInside:
				return usageError("exactly one side of cp must be NAME:PATH")
			case fromInside:
				params = protocol.CopyParams{PathParams: from, HostPath: args[1], Direction: protocol.CopyOut}
			default:
				params = protocol.CopyParams{PathParams: to, HostPath: args[0], Direction: protocol.CopyIn}
			}
			return nil
		}),
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			params.Umask = new(uint32(syscall.Umask(0o077))) // this program makes no file itself
			result, err := client.Call(ctx, host, protocol.FSCopy, params)
			return report(c, result, err, func(protocol.CopyResult) {})
		}),
	})
}

func splitRemote(arg string) (protocol.PathParams, bool) {
	name, path, found := strings.Cut(arg, ":")
	return protocol.PathParams{Sandbox: name, Path: path}, found && name != "" && !strings.Contains(name, "/")
}
