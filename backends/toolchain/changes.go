package toolchain

import (
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
)

// Refreshed returns the tools as they are now, so that a link which an upgrade has moved still leads somewhere.
func (t Tools) Refreshed(untrusted []string) Tools {
	if t.Search == nil || !t.Changed() {
		return t
	}
	fresh, _ := t.Search.Find(untrusted)
	return fresh
}

// UsersDirs lists the directories in which a change means that the user has installed, upgraded or removed a tool.
// The distribution's are shown whole, so a change there shows at once. writable has the places that sandboxes can change.
func (t Tools) UsersDirs(writable []string) []string {
	if t.Search == nil {
		return nil
	}
	f := newFinder(*t.Search, writable)
	return slices.DeleteFunc(slices.Clone(t.Dirs), func(dir string) bool {
		resolved := resolveExisting(dir)
		return IsDistributions(resolved) || !f.mayShow(dir) || !f.mayShow(resolved)
	})
}

// Lost lists those of OwnPath that have gone, as the directory of an uninstalled version has.
func (t Tools) Lost() []string {
	return slices.DeleteFunc(slices.Clone(t.OwnPath), func(dir string) bool {
		_, err := os.Stat(dir)
		return err == nil
	})
}

// hasUsersVersion reports whether a directory is in the home and has a program of the table. An editor's own directory has none.
func (f *finder) hasUsersVersion(dir string) bool {
	resolved, _, err := backends.Trace(dir)
	if err != nil || !backends.Within(resolved, f.home) || !f.mayShow(resolved) {
		return false
	}
	return slices.ContainsFunc(f.inUse, func(m Manager) bool {
		return slices.ContainsFunc(strings.Fields(m.Programs), func(name string) bool { return has(resolved, name) })
	})
}
