package backends

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

// Caller is the client on whose behalf the host acts. The host's own directory
// and environment belong to whoever happened to start it, and are never used.
type Caller struct {
	Env protocol.Env
	// Umask is for the files that are made for the caller. If it is nil, the host's own holds.
	Umask *uint32
	// Untrusted lists host directories whose contents must not be relied on,
	// because a sandbox can write them. They have no links in them.
	Untrusted []string
	// Settings are read only by Check and Resolve.
	Settings Settings
	// Reporter may be nil.
	Reporter Reporter
}

// Reporter passes the progress and the warnings of a request to the user.
type Reporter interface {
	// Progress names the step under way. percent is 0 if unknown.
	Progress(message string, percent int)
	Warn(message string)
}

// Progress reports a step, if anyone listens.
func (c Caller) Progress(message string, percent int) {
	if c.Reporter != nil {
		c.Reporter.Progress(message, percent)
	}
}

// Warn reports a warning, if anyone listens.
func (c Caller) Warn(message string) {
	if c.Reporter != nil {
		c.Reporter.Warn(message)
	}
}

// LookPath finds a host program on the caller's PATH, passing over every place
// where a sandbox could have put one.
func (c Caller) LookPath(name string) (string, error) {
	for _, dir := range filepath.SplitList(c.SafePath()) {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 && c.Trusts(path) {
			return path, nil
		}
	}
	return "", protocol.Errorf(protocol.KindUnavailable, "%s is not on the PATH", name).
		WithHint("install it outside the directories that sandboxes can write")
}

// SafePath is the caller's PATH without the places that LookPath passes over,
// for host programs that start others.
func (c Caller) SafePath() string {
	dirs := slices.DeleteFunc(filepath.SplitList(c.Env.Get("PATH")), func(dir string) bool {
		return !filepath.IsAbs(dir) || !c.Trusts(dir)
	})
	return strings.Join(dirs, string(filepath.ListSeparator))
}

// Trusts reports whether a path exists, and neither lies in nor leads through a place that a sandbox can write.
func (c Caller) Trusts(path string) bool {
	resolved, links, err := Trace(path)
	return err == nil && !WithinAny(resolved, c.Untrusted) &&
		!slices.ContainsFunc(links, func(link Link) bool { return WithinAny(link.Path, c.Untrusted) })
}

// ProgramRunner is a backend that runs host programs which an earlier caller has chosen.
type ProgramRunner interface {
	// SetUntrusted is called before any other method. untrusted returns the present value of Caller.Untrusted.
	SetUntrusted(untrusted func() []string)
}

// ProgramChecker implements ProgramRunner. A sandbox that is made later may be able to write what was safe when it was chosen.
type ProgramChecker struct{ untrusted func() []string }

// SetUntrusted implements ProgramRunner.
func (v *ProgramChecker) SetUntrusted(untrusted func() []string) { v.untrusted = untrusted }

// Untrusted is the present value of Caller.Untrusted.
func (v *ProgramChecker) Untrusted() []string {
	if v.untrusted == nil {
		return nil
	}
	return v.untrusted()
}

// CheckPrograms fails unless all the programs are still safe to run. It returns path without the directories that are not.
func (v *ProgramChecker) CheckPrograms(path string, programs ...string) (safePath string, err error) {
	now := Caller{Env: protocol.Env{"PATH=" + path}, Untrusted: v.Untrusted()}
	for _, program := range programs {
		if _, err := os.Stat(program); err != nil {
			return "", protocol.Errorf(protocol.KindUnavailable, "%s, which the sandbox was made with, is gone", program).
				WithHint("install it there again")
		}
		if !now.Trusts(program) {
			return "", protocol.Errorf(protocol.KindUnavailable, "%s is not run, since a sandbox can now write it", program).
				WithHint("stop that sandbox, check or reinstall the program, and only then remove that sandbox with --force")
		}
	}
	return now.SafePath(), nil
}
