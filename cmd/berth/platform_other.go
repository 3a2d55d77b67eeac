//go:build !linux

package main

import (
	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
)

var platformMains map[string]func(args []string) error

func platformBackends(_ string, _ *guest.Binaries, engines *docker.Backend) []backends.Backend {
	return []backends.Backend{engines}
}
