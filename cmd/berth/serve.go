package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/host"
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
				return serveStandalone(ctx, c.options())
			}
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

func serveStandalone(ctx context.Context, options client.Options) error {
	stateDir, _, err := options.Paths()
	if err != nil {
		return err
	}
	h, err := host.Listen(host.Config{StateDir: stateDir, Executable: options.Executable, Version: version(), Standalone: true})
	if err != nil {
		return err
	}
	hostCtx, stopHost := context.WithCancel(context.WithoutCancel(ctx))
	stopped := make(chan error)
	go func() { stopped <- runHost(hostCtx, h, options.Executable) }()
	options.NoStart = true
	err = serveStdio(ctx, options)
	stopHost()
	return errors.Join(err, <-stopped)
}
