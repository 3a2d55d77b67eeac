package cli

import (
	"context"
	"fmt"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/sshgw"
)

// SSHProxyVerb is written into SSH configs that users keep, so it cannot change.
const SSHProxyVerb = "__ssh-proxy"

func (c *cli) sshCommand() *cobra.Command {
	return c.onSandbox(&cobra.Command{
		Use:     "ssh NAME [-- COMMAND...]",
		Short:   "Open a sandbox's workspace with ssh",
		Long:    "Run your own ssh against a sandbox, starting in its workspace. As always with ssh, a shell reads the command.",
		Example: "  berth ssh fix\n  berth ssh fix -- git log --oneline",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			target, err := client.Call(ctx, host, protocol.SSHTarget, protocol.SandboxParams{Sandbox: args[0]})
			if err != nil {
				return err
			}
			if target.Client == "" {
				return protocol.Errorf(protocol.KindUnavailable, "ssh is not on the PATH").
					WithHint("install OpenSSH's client, or use `berth shell`")
			}
			argv := []string{"ssh", "-F", target.ConfigFile, "-o", "SetEnv=" + sshgw.WorkspaceVariable + "=1", "--", target.Host}
			return fmt.Errorf("run %s: %w", target.Client, syscall.Exec(target.Client, append(argv, args[1:]...), os.Environ()))
		}),
	})
}

func (c *cli) sshConfigCommand() *cobra.Command {
	var install, uninstall bool
	cmd := &cobra.Command{
		Use:     "ssh-config",
		Short:   "Print an SSH config that reaches every sandbox, or include it in yours",
		Example: "  berth ssh-config --install\n  scp notes.md fix.myproject.berth:\n  berth ssh-config > berth.conf",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			method := protocol.SSHInstall
			switch {
			case install && uninstall:
				return usageError("ssh-config takes --install or --uninstall, not both")
			case uninstall:
				method = protocol.SSHUninstall
			case !install:
				config, err := client.Call(ctx, host, protocol.SSHConfig, protocol.Empty{})
				return report(c, config, err, func(config protocol.SSHConfigResult) { fmt.Print(config.Text) })
			}
			result, err := client.Call(ctx, host, method, protocol.Empty{})
			return report(c, result, err, func(result protocol.SSHInstallResult) {
				switch {
				case !result.Changed:
					printNote("%s needs no change", result.File)
				case install:
					printNote("added to %s: %s", result.File, result.Line)
				default:
					printNote("removed from %s: %s", result.File, result.Line)
				}
			})
		}),
	}
	cmd.Flags().BoolVar(&install, "install", false, "add one Include line to ~/.ssh/config")
	cmd.Flags().BoolVar(&uninstall, "uninstall", false, "remove that line")
	return c.withJSON(cmd)
}

func (c *cli) sshListenCommand() *cobra.Command {
	var params protocol.SSHListenParams
	cmd := &cobra.Command{
		Use:     "ssh-listen NAME",
		Short:   "Open the SSH gateway on a loopback port, for a client that has no ProxyCommand",
		Long:    "Open the SSH gateway on a loopback port until Ctrl-C, and print what a client needs to reach a sandbox there.",
		Example: "  berth ssh-listen fix --port 2222",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			target, err := client.Call(ctx, host, protocol.SSHTarget, protocol.SandboxParams{Sandbox: args[0]})
			if err != nil {
				return err
			}
			listener, err := client.Call(ctx, host, protocol.SSHListen, params)
			if err := report(c, listener, err, func(listener protocol.SSHListenResult) {
				printFields([][]string{
					{"host", "127.0.0.1"}, {"port", fmt.Sprint(listener.Port)}, {"user", target.Host},
					{"key", target.IdentityFile}, {"host key", listener.Fingerprint}, {"directory", target.Workspace},
				})
			}); err != nil {
				return err
			}
			select {
			case <-host.Done():
				return client.ErrHostGone
			case <-ctx.Done():
				return nil
			}
		}),
	}
	cmd.Flags().Uint16Var(&params.Port, "port", 0, "listen on this `PORT` (default a free one)")
	return c.withJSON(c.onSandbox(cmd))
}

// sshProxyCommand is ssh's ProxyCommand. It is told the state directory, because
// an editor's ssh need not have the environment of the user's shell.
func (c *cli) sshProxyCommand() *cobra.Command {
	return &cobra.Command{
		Use:                SSHProxyVerb + " STATE_DIR HOST",
		Hidden:             true,
		DisableFlagParsing: true,
		Args:               wantArgs(2, 2, "a state directory and a host"),
		RunE: func(cmd *cobra.Command, args []string) error {
			options := c.options()
			options.StateDir, options.Dir = args[0], "/"
			conn, err := client.SSH(cmd.Context(), options, args[1])
			if err != nil {
				return err
			}
			// Errors are not reported here, because ssh tells of a broken connection itself.
			go func() {
				copyPipe(conn, os.Stdin)
				_ = conn.CloseWrite()
			}()
			copyPipe(os.Stdout, conn)
			return nil
		},
	}
}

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
				// A local editor may run what the sandbox's files name. Without a repository this call fails, and there are no alerts.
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
	return c.withJSON(c.onSandbox(cmd))
}

func offerInstall(ctx context.Context, host *client.Client) error {
	if yes, _ := confirm(ctx, "Your editor finds sandboxes through one Include line in ~/.ssh/config. Add it?"); !yes {
		return protocol.Errorf(protocol.KindUnavailable, "your SSH config does not know berth's sandboxes").
			WithHint("`berth ssh-config --install` adds one line to it")
	}
	_, err := client.Call(ctx, host, protocol.SSHInstall, protocol.Empty{})
	return err
}
