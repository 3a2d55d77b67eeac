package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/host"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) serveCommand() *cobra.Command {
	var standalone bool
	cmd := &cobra.Command{
		Use:     "serve",
		Short:   "Speak JSON-RPC on stdio, for an editor",
		Long:    "Speak JSON-RPC on stdio, framed as in LSP. The per-user host does the work, and is started if need be.",
		Example: "  berth serve\n  berth serve --standalone",
		Args:    noArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			// A write to a closed stdout would otherwise skip all clearing up.
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
			if standalone {
				return c.serveStandalone(ctx, c.options())
			}
			// A relay only waits. With more threads, the runtime would wake an idle one for each message.
			runtime.GOMAXPROCS(1)
			return serveStdio(ctx, c.options())
		},
	}
	cmd.Flags().BoolVar(&standalone, "standalone", false, "be the host, in this process, instead of attaching to the shared one")
	// LSP client libraries add this to the command that they are given.
	cmd.Flags().Bool("stdio", true, "accepted and ignored")
	return cmd
}

func serveStdio(ctx context.Context, options client.Options) error {
	server, err := client.Stdio(ctx, options)
	if err != nil {
		return err
	}
	defer server.Close()
	// Both end with the program. An editor that has died leaves no request running.
	ended := make(chan error, 2)
	go func() { ended <- relay(server) }()
	go func() {
		awaitStdoutClosed()
		ended <- nil
	}()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
		return nil
	}
}

func (c *cli) serveStandalone(ctx context.Context, options client.Options) error {
	stateDir, _, err := options.Paths()
	if err != nil {
		return err
	}
	h, err := host.Listen(host.Config{StateDir: stateDir, Executable: options.Executable, Version: c.Version, Standalone: true})
	if err != nil {
		return err
	}
	hostCtx, stopHost := context.WithCancel(context.WithoutCancel(ctx))
	stopped := make(chan error)
	go func() { stopped <- c.RunHost(hostCtx, h, options.Executable) }()
	options.NoStart = true
	err = serveStdio(ctx, options)
	stopHost()
	return errors.Join(err, <-stopped)
}

// hostProcessCommand is the per-user host, as a client starts it.
func (c *cli) hostProcessCommand() *cobra.Command {
	return &cobra.Command{
		Use:    host.Verb + " STATE_DIR",
		Hidden: true,
		Args:   wantArgs(1, 1, "a state directory"),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			executable, err := os.Executable()
			if err != nil {
				return err
			}
			h, err := host.Listen(host.Config{StateDir: args[0], Executable: executable, Version: c.Version})
			if errors.Is(err, host.ErrLocked) {
				return exitError{host.ExitLocked, err}
			}
			if err == nil {
				err = h.Detach()
			}
			if err != nil {
				return err
			}
			return c.RunHost(ctx, h, executable)
		},
	}
}

func (c *cli) hostCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:     "host",
		Short:   "Look at, restart or stop the per-user host",
		Example: "  berth host status",
	}, c.withJSON(&cobra.Command{
		Use:     "status",
		Short:   "Describe the host, without starting one",
		Example: "  berth host status --json",
		Args:    noArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			info, err := c.hostStatus(cmd.Context())
			return report(c, info, err, printHost)
		},
	}), c.withJSON(&cobra.Command{
		Use:     "restart",
		Short:   "Have a new host take over, while sandboxes and runs go on",
		Long:    "End the host and start this berth in its place. Runs take their API keys from this shell's environment again.",
		Example: "  berth host restart",
		Args:    noArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := client.StopHost(cmd.Context(), c.options()); err != nil {
				return err
			}
			return request(c, protocol.HostStatus, noParams, printHost)(cmd, args)
		},
	}), &cobra.Command{
		Use:   "stop",
		Short: "End the host, and leave sandboxes running",
		Long: "End the host. Sandboxes and detached commands go on, without network, until the next command starts a new one.\n" +
			"Runs wait for that one, and then go on.",
		Example: "  berth host stop",
		Args:    noArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return client.StopHost(cmd.Context(), c.options()) },
	})
}

func (c *cli) hostStatus(ctx context.Context) (protocol.HostInfo, error) {
	options := c.options()
	options.NoStart = true
	host, err := client.Dial(ctx, options)
	if errors.Is(err, client.ErrNoHost) {
		stateDir, _, err := options.Paths()
		return protocol.HostInfo{StateDir: stateDir}, err
	}
	if err != nil {
		return protocol.HostInfo{}, err
	}
	defer host.Close()
	return client.Call(ctx, host, protocol.HostStatus, protocol.Empty{})
}

func printHost(info protocol.HostInfo) {
	if !info.Running {
		printFields([][]string{{"host", "not running"}, {"state", info.StateDir}})
		return
	}
	mode := "running"
	if info.Standalone {
		mode = "running, standalone"
	}
	printFields([][]string{
		{"host", mode}, {"pid", strconv.Itoa(info.Pid)}, {"version", info.Version}, {"started", ago(info.StartedAt)},
		{"state", info.StateDir}, {"clients", strconv.Itoa(info.Clients)}, {"running sandboxes", strconv.Itoa(info.Sandboxes)},
		{"runs under way", strconv.Itoa(info.Runs)},
	})
}

func (c *cli) doctorCommand() *cobra.Command {
	var params protocol.DoctorParams
	return c.withJSON(&cobra.Command{
		Use:   "doctor [NAME]",
		Short: "Check what berth needs, or what differs between your tree and a sandbox",
		Long: "Check what berth needs, and say how to fix what is missing.\n" +
			"With NAME, compare your tree with that sandbox: tools, settings, registries, git and paths outside the project.",
		Example:           "  berth doctor\n  berth doctor fix",
		Args:              wantArgs(0, 1, ""),
		ValidArgsFunction: c.names(protocol.ListParams{}, false),
		RunE: request(c, protocol.HostDoctor, flagsAndArg(&params, &params.Sandbox), printChecks, func(result protocol.DoctorResult) error {
			return failIf(slices.ContainsFunc(result.Checks, func(check protocol.Check) bool { return check.Status == protocol.CheckFailed }))
		}),
	})
}

func printChecks(result protocol.DoctorResult) {
	for _, check := range result.Checks {
		fmt.Printf("%-8s %-8s %s\n", check.Status, check.Name, printable(check.Detail))
		if check.Hint != "" {
			fmt.Printf("%17s %s\n", "", printHint(check.Hint))
		}
	}
}

func (c *cli) versionCommand() *cobra.Command {
	return c.withJSON(&cobra.Command{
		Use:     "version",
		Short:   "Print berth's version",
		Example: "  berth version",
		Args:    noArgs,
		RunE: func(*cobra.Command, []string) error {
			return report(c, protocol.Program{Name: "berth", Version: c.Version}, nil, func(p protocol.Program) {
				fmt.Printf("%s %s %s/%s\n", p.Name, p.Version, runtime.GOOS, runtime.GOARCH)
			})
		},
	})
}
