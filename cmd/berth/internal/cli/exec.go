package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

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

func (c *cli) agentCommand() *cobra.Command {
	var params protocol.PrepareAgentParams
	var cwd string
	cmd := &cobra.Command{
		Use:   "agent [NAME] [flags] [-- ARG...]",
		Short: "Open an agent's own interface in a sandbox",
		Long: "Open an agent's own interface in a sandbox, which is made if need be and is named after the agent by default.\n" +
			"It goes on when the terminal closes or you press Ctrl-\\, and the same command brings it back.",
		Example: "  berth agent --agent claude\n  berth agent fix --agent codex -- --search\n  berth agent fix --resume",
		Args:    func(cmd *cobra.Command, args []string) error { return wantArgs(0, 1, "")(cmd, beforeDash(cmd, args)) },
		RunE: func(cmd *cobra.Command, args []string) error {
			names := beforeDash(cmd, args)
			params.Sandbox = strings.Join(names, "")
			ready, err := c.prepareAgent(cmd, params)
			if err != nil {
				return err
			}
			more := args[len(names):]
			if ready.Open && len(more) > 0 {
				return protocol.Errorf(protocol.KindBusy, "%s is open in %s already, so it cannot take arguments",
					ready.Agent, ready.Sandbox.Name).WithHint("leave them out to get back to it, or use another sandbox")
			}
			command := protocol.Command{Sandbox: ready.Sandbox.ID, Command: more, Cwd: cwd, Env: params.Env}
			return c.openAgent(cmd.Context(), ready, command)
		},
		ValidArgsFunction: c.names(protocol.ListParams{}, false),
	}
	cmd.Flags().StringVar(&params.Agent, "agent", "", "claude, codex, opencode, gemini, pi, or an `AGENT` of your config")
	cmd.Flags().StringVarP(&cwd, "workdir", "w", "", "start in `DIR`: absolute, or relative to the workspace")
	cmd.Flags().BoolVar(&params.Resume, "resume", false, "open the conversation of the sandbox's latest run, or of the run that NAME is")
	sourceFlags(cmd.Flags(), &params.Source)
	optionFlags(cmd.Flags(), &params.Options)
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // fails only for a flag that is not there
	return cmd
}

func beforeDash(cmd *cobra.Command, args []string) []string {
	if at := cmd.ArgsLenAtDash(); at >= 0 {
		return args[:at]
	}
	return args
}

func (c *cli) agentNames(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	return complete(cmd.Context(), c, protocol.AgentList, protocol.Empty{}, func(list protocol.Agents) []string { return list.Agents })
}

func (c *cli) prepareAgent(cmd *cobra.Command, params protocol.PrepareAgentParams) (ready protocol.PrepareAgentResult, err error) {
	err = c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
		ready, err = client.Call(ctx, host, protocol.AgentPrepare, params)
		return err
	})(cmd, nil)
	return ready, err
}

// resetTerminal undoes what an interface that is left halfway has turned on: the other screen, the
// mouse, focus and paste reports, extended keys, a scroll region, a hidden cursor and colours.
const resetTerminal = "\x1b[<9u\x1b[?1047l\x1b[<9u\x1b[>4m\x1b[?1l\x1b[?7h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l" +
	"\x1b[?2004l\x1b[?2026l\x1b[?2031l\x1b[r\x1b[?25h\x1b[m\x1b[999;1H\n"

func (c *cli) openAgent(ctx context.Context, ready protocol.PrepareAgentResult, command protocol.Command) error {
	process, err := client.Exec(ctx, c.options(), onTerminal(protocol.StartParams{Command: command, Agent: ready.Agent, Resume: ready.Run}))
	if err != nil {
		return err
	}
	restore, err := makeRaw()
	if err != nil {
		return errors.Join(err, process.Close())
	}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGWINCH, syscall.SIGHUP, syscall.SIGTERM, syscall.SIGINT)
	// These two end with the program. A failure to send shows in Wait.
	go func() {
		for sig := range signals {
			if sig == syscall.SIGWINCH {
				_ = process.Resize(terminalSize())
			} else {
				detachFrom(process)
			}
		}
	}()
	go func() {
		if forwardKeys(process.Stdin(), os.Stdin) {
			detachFrom(process)
		}
	}()
	status, err := process.Wait(os.Stdout, os.Stderr)
	restore()
	if isTerminal(os.Stdout) && (err != nil || status.Detached || status.Signal != "") {
		fmt.Print(resetTerminal)
	}
	if status.Detached {
		printNote("%s goes on; `berth agent %s --agent %[1]s` brings it back", ready.Agent, ready.Sandbox.Name)
	}
	if err != nil {
		return err
	}
	return exitWith(status)
}

// detachFrom leaves the agent running. It closes the connection itself if the sandbox does not answer soon.
func detachFrom(process client.Process) {
	time.AfterFunc(3*time.Second, func() { _ = process.Close() })
	_ = process.Hangup()
}

// relay joins this program's standard streams to a process, and passes on its status.
func relay(process client.Process) error {
	// This ends with the program. A process need not read its input.
	go func() {
		_, _ = io.CopyBuffer(process.Stdin(), struct{ io.Reader }{os.Stdin}, make([]byte, 128<<10))
		_ = process.Stdin().Close()
	}()
	status, err := process.Wait(os.Stdout, os.Stderr)
	if err != nil {
		return err
	}
	return exitWith(status)
}

// forwardSignals passes on changes of the terminal's size, and the signals that
// ask a program to end. The first of those lets the command clean up and then
// takes its descendants; a second kills all at once; a third gives up on the sandbox.
func forwardSignals(process client.Process) (stop func()) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGWINCH, syscall.SIGTERM, syscall.SIGQUIT)
	// Under nohup, or in the background of a script, these stay ignored.
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGHUP} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	go func() {
		asked := 0
		// A failure to send shows in the process's Wait.
		for sig := range signals {
			if sig == syscall.SIGWINCH {
				_ = process.Resize(terminalSize())
				continue
			}
			asked++
			switch asked {
			case 1:
				_ = process.Cancel(unix.SignalName(sig.(syscall.Signal)))
			case 2:
				_ = process.Cancel("SIGKILL")
			default:
				_ = process.Close()
			}
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
	}
}

func terminalSize() protocol.TerminalSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(file.Fd())); err == nil && cols > 0 {
			return protocol.TerminalSize{Rows: uint16(rows), Cols: uint16(cols)}
		}
	}
	return protocol.TerminalSize{Rows: 24, Cols: 80}
}

// makeRaw hands every key to the command's terminal, if stdin is one.
func makeRaw() (restore func(), err error) {
	if !isTerminal(os.Stdin) {
		return func() {}, nil
	}
	fd := int(os.Stdin.Fd())
	state, err := term.MakeRaw(fd)
	if err != nil {
		return nil, err
	}
	// Dying of a closed stdout would leave the terminal raw.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return func() { _ = term.Restore(fd, state) }, nil // fails if the terminal has gone
}

// awaitStdoutClosed returns when nobody is left to read this program's output.
func awaitStdoutClosed() {
	fds := []unix.PollFd{{Fd: int32(unix.Stdout)}}
	for {
		if _, err := unix.Poll(fds, -1); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if fds[0].Revents&(unix.POLLERR|unix.POLLHUP) == 0 {
		select {} // this system cannot tell
	}
}
