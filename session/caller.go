package session

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
)

// Caller is the client on whose behalf a request is made.
type Caller struct {
	dir        string
	location   project.Location
	env        protocol.Env
	configFile string
	reporter   backends.Reporter
}

// Reporter passes news of a request to the user. Its methods must not block.
type Reporter = backends.Reporter

// NewCaller describes a client that works in dir, an absolute path.
func NewCaller(dir string, env protocol.Env, configFile string) (Caller, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	if info, statErr := os.Stat(resolved); errors.Join(err, statErr) != nil || !info.IsDir() || !filepath.IsAbs(dir) {
		return Caller{}, protocol.Errorf(protocol.KindNotFound, "there is no directory %s", dir)
	}
	return Caller{dir: resolved, location: project.Find(resolved), env: env, configFile: configFile}, nil
}

// Project is the path that identifies the caller's project.
func (c Caller) Project() string { return c.location.Project }

// Reporting returns the caller with a reporter for one request.
func (c Caller) Reporting(reporter Reporter) Caller {
	c.reporter = reporter
	return c
}

func (c Caller) warn(message string) { backends.Caller{Reporter: c.reporter}.Warn(message) }

// onHost is the caller as backends and host programs must see it.
func (r *Registry) onHost(c Caller) backends.Caller {
	return backends.Caller{Env: c.env, Untrusted: r.writableBySandboxes(), Reporter: c.reporter}
}

// Greet tells the backends of a client that has just come.
func (r *Registry) Greet(caller Caller) {
	for _, backend := range r.config.Backends {
		if greeter, ok := backend.(backends.Greeter); ok {
			greeter.Greet(caller.env)
		}
	}
}

// LookPath finds a host program on the caller's PATH, where no sandbox could have put it.
func (r *Registry) LookPath(caller Caller, name string) (string, error) {
	return r.onHost(caller).LookPath(name)
}

// writableBySandboxes includes the directories of removed sandboxes, which may
// have left something there.
func (r *Registry) writableBySandboxes() []string {
	var dirs []string
	for _, s := range r.all() {
		for _, mount := range s.snapshot().Spec.Mounts {
			if !mount.ReadOnly {
				dirs = append(dirs, mount.Source)
			}
		}
	}
	return dirs
}

// resolveEnv gives each bare name the caller's value, or else its value in previous.
func (c Caller) resolveEnv(entries, previous protocol.Env) (protocol.Env, error) {
	var resolved protocol.Env
	for _, entry := range entries {
		name, _, hasValue := strings.Cut(entry, "=")
		if err := checkVariable(entry); err != nil {
			return nil, err
		}
		if hasValue {
			resolved = append(resolved, entry)
		} else if value, ok := previous.With(c.env...).Lookup(name); ok {
			resolved = append(resolved, name+"="+value)
		} else {
			c.warn(name + " is not set in your environment, so it is not passed")
		}
	}
	return resolved, nil
}

func checkVariable(entry string) error {
	if name, _, _ := strings.Cut(entry, "="); name == "" || strings.ContainsAny(name, " \t\n") || strings.ContainsRune(entry, 0) {
		// The value is left out of the message, since it may be a secret.
		return protocol.Errorf(protocol.KindInvalidParams, "%q cannot be set as a variable", name).WithHint("write NAME=VALUE, or NAME to pass on yours")
	}
	return nil
}
