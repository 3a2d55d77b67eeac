//go:build !linux

package main

import (
	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
)

var platformMains map[string]func() error

func platformBackends(string, *guest.Binaries) []backends.Backend { return nil }
