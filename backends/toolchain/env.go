package toolchain

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
)

// setEnv works out the variables. venv has the places of the user's active virtual environment on both sides, if there is one.
func (f *finder) setEnv(path []string, venv relocate.Move) {
	var first, own, rest []string
	for _, dir := range path {
		inside := f.inWorkspace(relocate.Link(dir, []relocate.Move{venv}))
		switch {
		case inside != dir && len(rest) == 0 || backends.Within(dir, venv.From):
			first = append(first, inside)
		default:
			rest = append(rest, inside)
		}
	}
	locators := localeVariables
	for _, m := range f.inUse {
		f.View.Env, locators = append(f.View.Env, m.Inside...), locators+" "+m.Locators
		for _, dir := range strings.Fields(m.OwnBin) {
			own = append(own, guest.Home+"/"+dir)
		}
		if m.Shell != "" {
			f.Shell += m.Shell + "\n"
		}
		for name, text := range m.RootFiles {
			if f.Files == nil {
				f.Files = map[string]string{}
			}
			f.Files[name] = text
		}
	}
	// What the sandbox installs for itself comes before the host's copy of the same tool, as it would have replaced that.
	if userBin := guest.Home + "/.local/bin"; !slices.Contains(own, userBin) {
		own = append(own, userBin)
	}
	f.View.Env = append(f.View.Env, "PATH="+strings.Join(slices.Concat(first, own, rest), ":"))
	locators += " " + strings.Join(All(func(m Manager) string {
		if m.Programs+m.Root.Place == "" {
			return m.Locators
		}
		return ""
	}), " ")
	for _, entry := range f.Env {
		name, value, _ := strings.Cut(entry, "=")
		if inside := f.valueInside(value); inside != "" && (Matches(locators, name) || isInConda(f.Env, name, value)) {
			f.View.Env = append(f.View.Env, name+"="+inside)
		}
	}
}

// inWorkspace returns the sandbox's own copy of a path in the user's tree. Any other path stays as it is.
func (f *finder) inWorkspace(path string) string {
	if resolved := resolveExisting(path); f.inProject(resolved) && backends.Within(resolved, f.Tree) && f.Workspace != "" {
		return relocate.Link(resolved, f.movedTree())
	}
	return path
}

// resolveExisting resolves the links in as much of an absolute path as exists.
func resolveExisting(path string) string {
	if resolved, _, err := backends.Trace(path); err == nil || path == filepath.Dir(path) {
		return resolved
	}
	return filepath.Join(resolveExisting(filepath.Dir(path)), filepath.Base(path))
}

// valueInside adapts a variable that is a list of paths: those that the sandbox does not see are left out.
// In any other, such as a compiler's flags, a path that leads nowhere is ignored or is an error, as on the host.
func (f *finder) valueInside(value string) string {
	if !filepath.IsAbs(value) || strings.Contains(value, " -") {
		return value
	}
	var kept []string
	for _, path := range strings.Split(value, ":") {
		if inside := f.inWorkspace(path); !filepath.IsAbs(path) || inside != path || f.Sees(path) {
			kept = append(kept, inside)
		}
	}
	return strings.Join(kept, ":")
}

// Sees reports whether a host path, or a part of it, is shown.
func (t Tools) Sees(path string) bool {
	resolved, _, err := backends.Trace(path)
	shown := append(SystemDirs(), t.Paths...)
	for _, root := range t.Roots {
		shown = append(shown, root.Path)
	}
	return err == nil && (backends.WithinAny(resolved, shown) || slices.Contains(t.Prefixes, resolved))
}
