// Package environ makes a command's environment fit the sandbox, whichever way the command came in: it has a runtime
// directory, a locale that is installed, and a terminal that is described.
package environ

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
)

const runtimeVariable = "XDG_RUNTIME_DIR"

// runtimeDir is in the one place that every backend has in memory, so it is empty at each start and in no checkpoint.
func runtimeDir() string { return "/dev/shm/run-" + strconv.Itoa(os.Getuid()) }

// WithDefaults adds to the environment of the backend or the image what a login to a desktop would have.
func WithDefaults(env protocol.Env) protocol.Env {
	if unix.Access(env.Get(runtimeVariable), unix.W_OK) != nil && os.MkdirAll(runtimeDir(), 0o700) == nil {
		env = env.With(runtimeVariable + "=" + runtimeDir())
	}
	if env.Get("LANG") == "" && hasLocale(defaultLocale) {
		env = env.With("LANG=" + defaultLocale)
	}
	return env
}

// WithTerminal sees to it that programs find a description of TERM. It installs those that are offered and that the sandbox
// lacks. A terminal that is still unknown is then called by the name that all terminals answer to.
func WithTerminal(env protocol.Env, offered map[string][]byte) protocol.Env {
	// ncurses goes on to its usual directories for an entry that this one lacks.
	dir, fitted := filepath.Join(runtimeDir(), "terminfo"), env
	for term, entry := range offered {
		if guest.FindTerminfo(env, term) == nil && install(dir, term, entry) == nil {
			fitted = env.With("TERMINFO=" + dir)
		}
	}
	if guest.FindTerminfo(fitted, env.Get("TERM")) == nil {
		return fitted.With("TERM=" + guest.DefaultTerm)
	}
	return fitted
}

func install(dir, term string, entry []byte) error {
	name := filepath.Join(dir, term[:1], term)
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	place, err := archive.Source(name)
	if err != nil {
		return err
	}
	defer place.Root.Close()
	return archive.Replace(place, 0o644, bytes.NewReader(entry))
}
