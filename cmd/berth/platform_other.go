//go:build !linux

package main

import (
	"path/filepath"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/sbx"
)

var platformMains map[string]func(args []string) error

func platformBackends(state string, _ *guest.Binaries, engines *docker.Backend) []backends.Backend {
	return []backends.Backend{engines, sbx.New(filepath.Join(state, "sbx"))}
}
