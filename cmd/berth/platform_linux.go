package main

import (
	"path/filepath"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/native"
)

// platformMains are the hidden verbs of this system's own backends.
var platformMains = map[string]func() error{native.Verb: native.Main}

// platformBackends come before the portable ones, so the first is the default.
func platformBackends(state string, guests *guest.Binaries) []backends.Backend {
	return []backends.Backend{native.New(filepath.Join(state, "native"), guests)}
}
