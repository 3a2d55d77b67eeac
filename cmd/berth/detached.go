package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/charmbracelet/x/ansi"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

const (
	detachedPrefix = "exec-"
	followPause    = 150 * time.Millisecond
)

// detachedCommands returns the command with that id, or all of the sandbox with that name. For a run it returns none.
func detachedCommands(ctx context.Context, host *client.Client, ref string) (commands []protocol.DetachedParams, err error) {
	_, runErr := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: ref})
	if !protocol.IsKind(runErr, protocol.KindNotFound) {
		return nil, runErr
	}
	if sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: ref}); err == nil {
		for _, command := range sandbox.Detached {
			commands = append(commands, protocol.DetachedParams{Sandbox: sandbox.ID, Exec: command.Exec})
		}
		if commands == nil {
			err = protocol.Errorf(protocol.KindNotFound, "%s has no detached command", ref).WithHint("for an agent's log, give an id that `berth runs` lists")
		}
		return commands, err
	}
	if !strings.HasPrefix(ref, detachedPrefix) {
		return nil, runErr
	}
	command, err := findDetached(ctx, host, ref)
	if err != nil {
		return nil, err
	}
	return []protocol.DetachedParams{command}, nil
}

func findDetached(ctx context.Context, host *client.Client, id string) (protocol.DetachedParams, error) {
	list, err := client.Call(ctx, host, protocol.SandboxList, protocol.ListParams{All: true})
	for _, sandbox := range list.Sandboxes {
		for _, command := range sandbox.Detached {
			if command.Exec == id {
				return protocol.DetachedParams{Sandbox: sandbox.ID, Exec: id}, nil
			}
		}
	}
	if err == nil {
		err = protocol.Errorf(protocol.KindNotFound, "there is no detached command %q", id).WithHint("`berth inspect NAME` lists a sandbox's")
	}
	return protocol.DetachedParams{}, err
}

func (c *cli) killDetached(ctx context.Context, host *client.Client, id string) error {
	command, err := findDetached(ctx, host, id)
	if err != nil {
		return err
	}
	result, err := client.Call(ctx, host, protocol.ExecKill, command)
	return report(c, result, err, func(protocol.Empty) {})
}

// showOutput prints what the commands have written, and with follow what they write until all have ended.
func (c *cli) showOutput(ctx context.Context, host *client.Client, commands []protocol.DetachedParams, follow bool) error {
	several, last := len(commands) > 1, ""
	for ; len(commands) > 0; time.Sleep(followPause) {
		var running []protocol.DetachedParams
		for _, command := range commands {
			part, err := client.Call(ctx, host, protocol.ExecLogs, command)
			for ; err == nil && len(part.Data) > 0; part, err = client.Call(ctx, host, protocol.ExecLogs, command) {
				if several && last != command.Exec {
					printNote("%s:", command.Exec)
				}
				if last = command.Exec; part.Offset > command.Offset {
					printWarning(fmt.Sprintf("%d bytes of output are no longer kept", part.Offset-command.Offset))
				}
				if err := report(c, part, nil, printOutput); err != nil {
					return err
				}
				command.Offset = part.Offset + int64(len(part.Data))
			}
			if err != nil && (!several || !protocol.IsKind(err, protocol.KindNotFound)) {
				return err
			} else if err != nil {
				printWarning(protocol.AsError(err).Message)
			}
			if part.More && follow {
				running = append(running, command)
			}
		}
		if commands = running; len(running) == 0 {
			break
		}
	}
	return nil
}

// printOutput is exact, except on a terminal, which a sandbox must not be able to steer.
func printOutput(part protocol.LogsResult) {
	if isTerminal(os.Stdout) {
		fmt.Print(printableKeeping(ansi.Strip(string(part.Data)), "\n\r\t"))
	} else {
		fmt.Print(string(part.Data))
	}
}
