package main

import (
	"context"
	"path/filepath"

	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/cmd/berth/internal/cli"
	"github.com/berth/berth/rpc/host"
	"github.com/berth/berth/session"
	"github.com/berth/berth/sshgw"
)

// backendNames lists the backends without a host. Making one touches no file and no engine.
func backendNames() (names []string) {
	for _, backend := range platformBackends("", nil, docker.New("")) {
		names = append(names, backend.Properties().Name)
	}
	return names
}

// runHost puts the parts of a host together, and serves.
func runHost(ctx context.Context, h *host.Host, executable string) error {
	state := h.StateDir()
	guests := guest.NewBinaries(filepath.Join(state, "guests"), executable)
	var sandboxes *session.Registry
	gateway := sshgw.New(sshgw.Config{
		Dir:    filepath.Join(state, "ssh"),
		Proxy:  []string{executable, cli.SSHProxyVerb, state},
		Locate: func(name string) (sshgw.Sandbox, error) { return sandboxes.FindSSHHost(name) },
	})
	if err := gateway.Refresh(); err != nil {
		h.Log().Error("could not bring the SSH config up to date", "error", err)
	}
	sandboxes = session.Open(session.Config{
		StateDir: state, Guests: guests, Log: h.Log(), UploadPack: []string{executable, cli.UploadPackVerb, state},
		Copier:   []string{executable, copyVerb},
		Released: gateway.Revoke, Backends: platformBackends(state, guests, docker.New(h.ID())),
	})
	return h.Serve(ctx, sandboxes, gateway)
}
