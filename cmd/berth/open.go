package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) openCommand() *cobra.Command {
	var params protocol.EditorParams
	cmd := &cobra.Command{
		Use:   "open NAME",
		Short: "Open a sandbox's workspace in your editor",
		Long: "Open the workspace over SSH in VS Code, a fork of it or Zed, or print what to enter in JetBrains Gateway.\n" +
			"A remote window of VS Code lets the sandbox run commands on your machine: review with `berth diff` first.",
		Example: "  berth open fix\n  berth open fix --editor zed\n  berth open fix --editor nvim --local",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := client.Call(ctx, host, protocol.EditorCommand, params)
			if err != nil || c.json {
				return report(c, result, err, nil)
			}
			if params.Local {
				// An editor there obeys the sandbox's files. Where there is no repository, there is nothing to compare them with.
				changes, _ := client.Call(ctx, host, protocol.ChangesList, protocol.SandboxParams{Sandbox: args[0]})
				printAlerts(changes.Alerts...)
			} else if !result.Target.Installed {
				if err := offerInstall(ctx, host); err != nil && result.Command != nil {
					return err
				} else if err != nil {
					printError(err)
				}
			}
			if result.Command == nil {
				fmt.Println("In JetBrains Gateway, make a new SSH connection with:")
				printFields([][]string{
					{"  Host", result.Target.Host}, {"  Port", "22"}, {"  Username", guest.UserName},
					{"  Authentication", "OpenSSH config and authentication agent"}, {"  Project directory", result.Target.Workspace},
				})
				return nil
			}
			return fmt.Errorf("run %s: %w", result.Command[0], syscall.Exec(result.Command[0], result.Command, os.Environ()))
		}),
	}
	cmd.Flags().StringVar(&params.Editor, "editor", "", "the editor's `PROGRAM`, such as code, cursor or zed, or jetbrains")
	cmd.Flags().BoolVar(&params.Local, "local", false, "open the workspace's directory on the host")
	return c.reporting(c.onSandbox(cmd))
}

func offerInstall(ctx context.Context, host *client.Client) error {
	if !confirm(ctx, "Your editor finds sandboxes through one Include line in ~/.ssh/config. Add it?") {
		return protocol.Errorf(protocol.KindUnavailable, "your SSH config does not know berth's sandboxes").WithHint("`berth ssh-config --install` adds one line to it")
	}
	_, err := client.Call(ctx, host, protocol.SSHInstall, protocol.Empty{})
	return err
}

// confirm is false without a terminal.
func confirm(ctx context.Context, question string) bool {
	if !isTerminal(os.Stdin) || !isTerminal(os.Stderr) {
		return false
	}
	fmt.Fprint(os.Stderr, question, " [y/N] ")
	answers := make(chan string, 1)
	// If ctx ends first, so does the program.
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		return answer == "y" || answer == "yes"
	case <-ctx.Done():
		return false
	}
}
