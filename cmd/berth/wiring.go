package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/host"
	"github.com/berth/berth/session"
	"github.com/berth/berth/sshgw"
)

// hostProcessCommand is the per-user host, as a client starts it.
func hostProcessCommand() *cobra.Command {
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
			h, err := host.Listen(host.Config{StateDir: args[0], Executable: executable, Version: version()})
			if errors.Is(err, host.ErrLocked) {
				return exitError{host.ExitLocked, err}
			}
			if err == nil {
				err = h.Detach()
			}
			if err != nil {
				return err
			}
			return runHost(ctx, h, executable)
		},
	}
}

// runHost puts the parts of a host together, and serves.
func runHost(ctx context.Context, h *host.Host, executable string) error {
	state := h.StateDir()
	guests := guest.NewBinaries(filepath.Join(state, "guests"), executable)
	var sandboxes *session.Registry
	gateway := sshgw.New(sshgw.Config{
		Dir:    filepath.Join(state, "ssh"),
		Proxy:  []string{executable, sshProxyVerb, state},
		Locate: func(name string) (sshgw.Sandbox, error) { return sandboxes.FindSSHHost(name) },
	})
	if err := gateway.Refresh(); err != nil {
		h.Log().Error("could not bring the SSH config up to date", "error", err)
	}
	sandboxes = session.Open(session.Config{
		StateDir: state, Guests: guests, Log: h.Log(), UploadPack: []string{executable, uploadPackVerb, state}, Released: gateway.Revoke,
		Backends: platformBackends(state, guests, docker.New(h.ID())),
	})
	return h.Serve(ctx, sandboxes, gateway)
}
