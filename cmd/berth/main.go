// Command berth gives each coding agent a sandbox. This package is the wiring, and the only place
// that names concrete backends. The verbs are in internal/cli.
package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/server"
	"github.com/berth/berth/cmd/berth/internal/cli"
	"github.com/berth/berth/session"
)

// copyVerb makes a spare copy of prepared dependencies.
const copyVerb = "__copy"

// release is set by the linker for a release build.
var release string

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && release == "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	if release == "" {
		return "devel"
	}
	return release
}

func main() { os.Exit(cli.ExitStatus(run(os.Args[1:]))) }

func run(args []string) error {
	// These run inside sandboxes, and skip the setting up of the CLI.
	if len(args) > 0 && args[0] == guest.Verb {
		return server.Main(args[1:])
	}
	if len(args) > 0 && platformMains[args[0]] != nil {
		return platformMains[args[0]](args[1:])
	}
	if len(args) == 3 && args[0] == copyVerb {
		return session.CopySpare(context.Background(), args[1], args[2])
	}
	return cli.Run(cli.Program{Version: version(), Backends: backendNames(), RunHost: runHost}, args)
}
