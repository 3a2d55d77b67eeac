// Package hostguard protects the host from what sandboxes can write. Whenever berth mounts a host path, opens
// a host file or runs a host program for a caller, it goes through a Guard. It knows no sandbox, only directories.
package hostguard

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/spelling"
	"github.com/berth/berth/session/internal/store"
)

// Guard knows the places on the host that need care.
type Guard struct {
	StateDir string
	// Worktrees lists the directories that hold sandboxes' worktrees. It may be nil.
	Worktrees func() []string
	// Writable lists the host directories that sandboxes can write at this moment, or could before their removal.
	Writable func() []string
}

func (g Guard) worktreeDirs() []string {
	if g.Worktrees == nil {
		return nil
	}
	return g.Worktrees()
}

// IsBerths reports whether a path lies in berth's state or among the worktrees of its sandboxes, and so is no tree of the user's own.
func (g Guard) IsBerths(path string) bool {
	return backends.Within(path, g.StateDir) || backends.WithinAny(path, g.worktreeDirs())
}

// Host returns the caller as backends and host programs must see it.
func (g Guard) Host(c Caller) backends.Caller {
	return backends.Caller{Env: c.Env, Umask: c.Umask, Untrusted: g.Writable(), Reporter: c.Reporter}
}

// Trusts reports whether a path exists, and no sandbox could have chosen what it holds.
func (g Guard) Trusts(path string) bool { return g.Host(Caller{}).Trusts(path) }

// LookPath finds a host program on the caller's PATH, where no sandbox could have put it.
func (g Guard) LookPath(caller Caller, name string) (string, error) {
	return g.Host(caller).LookPath(name)
}

// Caller is the client on whose behalf a request is made.
type Caller struct {
	Dir        string
	Location   project.Location
	Env        protocol.Env
	ConfigFile string
	// Umask is nil if it is not known.
	Umask *uint32
	// Reporter is nil if no request is waiting for news.
	Reporter backends.Reporter
}

// NewCaller describes a client that works in dir, an absolute path.
func NewCaller(dir string, env protocol.Env, configFile string) (Caller, error) {
	resolved, err := spelling.Resolve(dir)
	if info, statErr := os.Stat(resolved); errors.Join(err, statErr) != nil || !info.IsDir() || !filepath.IsAbs(dir) {
		return Caller{}, protocol.Errorf(protocol.KindNotFound, "there is no directory %s", dir)
	}
	return Caller{Dir: resolved, Location: project.Find(resolved), Env: env, ConfigFile: configFile}, nil
}

// Unattended stands for a sandbox's user in work that no request is waiting for.
func Unattended(record store.Record) Caller {
	return Caller{Env: record.HostEnv, Umask: record.Umask, ConfigFile: record.ConfigFile}
}

// Project is the path that identifies the caller's project.
func (c Caller) Project() string { return c.Location.Project }

// Reporting returns the caller with a reporter for one request.
func (c Caller) Reporting(reporter backends.Reporter) Caller {
	c.Reporter = reporter
	return c
}

// InTreeOf returns the caller as if in the tree that a sandbox was made from.
func (c Caller) InTreeOf(record store.Record) Caller {
	c.Location = project.Location{Tree: record.Tree, Project: record.Project}
	return c
}

// Warn reports a warning, if anyone listens.
func (c Caller) Warn(message string) { backends.Caller{Reporter: c.Reporter}.Warn(message) }

// Progress names the step under way, if anyone listens.
func (c Caller) Progress(message string) { backends.Caller{Reporter: c.Reporter}.Progress(message, 0) }

// Absolute makes a path that the caller typed absolute. It does not clean it, since a mount's target may follow.
func (c Caller) Absolute(name string) string {
	switch {
	case name == "~" || strings.HasPrefix(name, "~/") || strings.HasPrefix(name, "~:"):
		return c.Env.Get("HOME") + name[1:]
	case filepath.IsAbs(name):
		return name
	default:
		return c.Dir + "/" + name
	}
}

// ResolveEnv gives each bare name the caller's value, or else its value in previous.
func (c Caller) ResolveEnv(entries, previous protocol.Env) (protocol.Env, error) {
	var resolved protocol.Env
	for _, entry := range entries {
		name, _, hasValue := strings.Cut(entry, "=")
		if err := CheckVariable(entry); err != nil {
			return nil, err
		}
		if hasValue {
			resolved = append(resolved, entry)
		} else if value, ok := previous.With(c.Env...).Lookup(name); ok {
			resolved = append(resolved, name+"="+value)
		} else {
			c.Warn(name + " is not set in your environment, so it is not passed")
		}
	}
	return resolved, nil
}

// CheckVariable checks NAME=VALUE, or a bare NAME. Its error leaves the value out, since that may be a secret.
func CheckVariable(entry string) error {
	if name, _, _ := strings.Cut(entry, "="); name == "" || strings.ContainsAny(name, " \t\n") || strings.ContainsRune(entry, 0) {
		return protocol.Errorf(protocol.KindInvalidParams, "%q cannot be set as a variable", name).
			WithHint("write NAME=VALUE, or NAME to pass on yours")
	}
	return nil
}
