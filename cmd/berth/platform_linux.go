package main

import (
	"path/filepath"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/microvm"
	"github.com/berth/berth/backends/native"
	"github.com/berth/berth/backends/sbx"
)

// platformMains are the hidden verbs of this system's own backends.
var platformMains = map[string]func(args []string) error{
	native.Verb: func([]string) error { return native.Main() }, microvm.Verb: microvm.Main,
}

// platformBackends are those on offer, the default first.
func platformBackends(state string, guests *guest.Binaries, engines *docker.Backend) []backends.Backend {
	return []backends.Backend{
		native.New(filepath.Join(state, "native"), guests), engines, microvm.New(filepath.Join(state, "microvm"), guests, engines),
		sbx.New(filepath.Join(state, "sbx")),
	}
}
