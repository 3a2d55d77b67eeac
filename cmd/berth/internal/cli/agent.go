package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) agentCommand() *cobra.Command {
	var params protocol.PrepareAgentParams
	var cwd string
	cmd := &cobra.Command{
		Use:   "agent [NAME] [flags] [-- ARG...]",
		Short: "Open an agent's own interface in a sandbox",
		Long: "Open an agent's own interface in a sandbox, which is made if need be and is named after the agent by default.\n" +
			"It goes on when the terminal closes or you press Ctrl-\\, and the same command brings it back.",
		Example: "  berth agent --agent claude\n  berth agent fix --agent codex -- --search",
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
			return c.openAgent(cmd.Context(), ready, protocol.Command{Sandbox: ready.Sandbox.ID, Command: more, Cwd: cwd, Env: params.Env})
		},
		ValidArgsFunction: c.names(protocol.ListParams{}, false),
	}
	cmd.Flags().StringVar(&params.Agent, "agent", "", "claude, codex, opencode, gemini, pi, or an `AGENT` of your config")
	cmd.Flags().StringVarP(&cwd, "workdir", "w", "", "start in `DIR`: absolute, or relative to the workspace")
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
	process, err := client.Exec(ctx, c.options(), onTerminal(protocol.StartParams{Command: command, Agent: ready.Agent}))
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
	go forwardKeys(process)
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

// detachKeys are Ctrl-\ as a terminal sends it: plain, in kitty's protocol, and with xterm's modifyOtherKeys.
var detachKeys = [][]byte{{0x1c}, []byte("\x1b[92;5u"), []byte("\x1b[92;5:1u"), []byte("\x1b[27;5;92~")}

func forwardKeys(process client.Process) {
	for buf := make([]byte, 32<<10); ; {
		n, err := os.Stdin.Read(buf)
		// A pressed key arrives by itself. The same bytes among others are part of a paste.
		if slices.ContainsFunc(detachKeys, func(key []byte) bool { return bytes.Equal(buf[:n], key) }) {
			detachFrom(process)
			return
		}
		if _, writeErr := process.Stdin().Write(buf[:n]); err != nil || writeErr != nil {
			return
		}
	}
}
