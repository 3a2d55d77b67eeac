package toolchain

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/rpc/protocol"
)

// Tools are what it takes to make the caller's PATH work inside. They are stored.
type Tools struct {
	View
	// Secret is what to hide of the system directories.
	Secret []string `json:"secret"`
	// ProgramDirs are the directories of programs that are not the distribution's.
	ProgramDirs []string `json:"programDirs"`
	// OwnPath has the directories of the PATH in which the user has a language or a manager of their own.
	OwnPath []string `json:"ownPath,omitempty"`
	// Roots are the managers' own directories, and Prefixes the other installations that are shown.
	Roots    []ShownRoot `json:"roots,omitempty"`
	Prefixes []string    `json:"prefixes,omitempty"`
	// Files go in the root file system, by path. Shell is for an interactive bash.
	Files map[string]string `json:"files,omitempty"`
	Shell string            `json:"shell,omitempty"`
	// Search is what they were found from, and the stamp is of the directories that were read.
	Search *Search `json:"search,omitempty"`
	backends.DirStamp
}

// Search is all that Find depends on, apart from the disk. It holds no secret.
type Search struct {
	// Env has those of the caller's variables that locate tools.
	Env protocol.Env `json:"env"`
	// Hidden lists host paths of which nothing may show.
	Hidden []string `json:"hidden,omitempty"`
	backends.Code
}

// NewSearch picks what Find needs from a request.
func NewSearch(env protocol.Env, req backends.Request) Search {
	names := "HOME PATH VIRTUAL_ENV GEM_HOME PYTHONUSERBASE XDG_*_HOME " + localeVariables
	for _, m := range Table {
		names += " " + m.Locators + " " + m.Root.Variable
	}
	patterns := strings.Fields(names)
	s := Search{Hidden: req.Secret, Code: req.Code}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		if slices.ContainsFunc(patterns, func(pattern string) bool { return Matches(pattern, name) }) || isInConda(env, name, value) {
			s.Env = append(s.Env, entry)
		}
	}
	return s
}

const localeVariables = "LANG LANGUAGE LC_* TZ"

var fallbackPath = []string{"/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"}

type finder struct {
	Tools
	Search
	untrusted []string
	home      string
	// seen has the directories of programs and the files that have been followed.
	seen map[string]bool
	// inUse are the managers that the user has.
	inUse []Manager
	seeds []backends.Seed
}

func newFinder(s Search, untrusted []string) *finder {
	f := &finder{Search: s, untrusted: untrusted, seen: map[string]bool{}}
	f.home, _, _ = backends.Trace(cmp.Or(s.Env.Get("HOME"), "/")) // a home that is not there holds nothing
	return f
}

// Find looks through the user's PATH. untrusted is as in backends.Caller. The seeds are for a sandbox that lacks them.
func (s Search) Find(untrusted []string) (Tools, []backends.Seed) {
	f := newFinder(s, untrusted)
	f.resolveShellLinks()
	s.Env = f.Env
	f.Tools.Search, f.Files = &s, maps.Clone(s.VersionFiles)
	var path []string
	for _, dir := range slices.Concat(filepath.SplitList(s.Env.Get("PATH")), fallbackPath) {
		if dir = filepath.Clean(dir); filepath.IsAbs(dir) && !slices.Contains(path, dir) && !IsWindowsDrive(dir) {
			path = append(path, dir)
		}
	}
	f.findManagers(path)
	for _, dir := range path {
		f.addPrograms(dir, true)
		if f.hasUsersVersion(dir) {
			f.OwnPath = append(f.OwnPath, dir)
		}
	}
	f.addVersions()
	venv := f.addPython()
	f.addGems()
	f.addCondaEnvironments()
	f.setEnv(path, venv)
	f.View.Env = f.View.Env.With()
	f.Secret = slices.Clone(s.Hidden)
	if f.home != "/" && f.home != "" {
		f.Secret = append(f.Secret, f.home)
	}
	// The project may lie in a system directory such as /opt or /usr/src.
	if s.Project != "" && !slices.ContainsFunc(SystemDirs(), func(dir string) bool { return backends.Within(dir, s.Project) }) {
		f.Secret = append(f.Secret, s.Project)
	}
	f.DirStamp = backends.StampDirs(f.Dirs)
	return f.Tools, f.seeds
}

// resolveShellLinks puts the version that the caller's shell has chosen in the place of the link to it, so that the choice lasts.
func (f *finder) resolveShellLinks() {
	for _, name := range All(func(m Manager) string { return m.ShellLink }) {
		link := f.Env.Get(name)
		if !filepath.IsAbs(link) {
			continue
		}
		version := new(View).follow(link, f.mayShow)
		if version == "" {
			continue
		}
		path := filepath.SplitList(f.Env.Get("PATH"))
		for i, dir := range path {
			path[i] = relocate.Link(dir, []relocate.Move{{From: link, To: version}})
		}
		f.Env = f.Env.With(name+"="+version, "PATH="+strings.Join(path, ":"))
	}
}

// IsWindowsDrive reports whether dir is one of those that WSL adds to PATH.
func IsWindowsDrive(dir string) bool {
	rest, ok := strings.CutPrefix(dir+"/", "/mnt/")
	return ok && len(rest) > 1 && rest[1] == '/'
}

// inProject is false for all if the project holds the home, as "/" does, which says nothing about the tools in it.
func (f *finder) inProject(path string) bool {
	return slices.ContainsFunc([]string{f.Project, f.Tree}, func(top string) bool {
		return backends.Within(path, top) && !backends.Within(f.home, top)
	})
}

// mayShow keeps out whatever is or holds something that the sandbox must not see, and whatever a sandbox could have redirected.
func (f *finder) mayShow(path string) bool { return !f.inProject(path) && f.isSafe(path) }

func (f *finder) isSafe(path string) bool {
	holds := func(other string) bool { return backends.Within(other, path) }
	return !backends.WithinAny(path, f.Hidden) && !backends.WithinAny(path, f.untrusted) &&
		!backends.WithinAny(path, []string{"/dev", "/proc", "/sys"}) && !slices.ContainsFunc(f.Hidden, holds) &&
		!slices.ContainsFunc([]string{f.home, f.Project, f.Tree, "/tmp", "/var/tmp", "/etc", "/run"}, holds)
}

// show is View.Show, except that a root shows its own parts.
func (f *finder) show(path string) string {
	resolved := f.follow(path, f.mayShow)
	if _, inRoot := f.rootOf(resolved); resolved != "" && !inRoot {
		f.Add(View{Paths: []string{resolved}})
	}
	return resolved
}

func (f *finder) rootOf(path string) (ShownRoot, bool) {
	i := slices.IndexFunc(f.Roots, func(r ShownRoot) bool { return backends.Within(path, r.Path) })
	if i < 0 {
		return ShownRoot{}, false
	}
	return f.Roots[i], true
}

// findManagers notes the managers that the PATH leads to, and their roots.
func (f *finder) findManagers(path []string) {
	var dirs []string
	for _, dir := range path {
		f.Dirs = append(f.Dirs, dir)
		if resolved, _, err := backends.Trace(dir); err == nil && !slices.Contains(dirs, resolved) {
			dirs = append(dirs, resolved)
		}
	}
	for _, m := range Table {
		place := Locate(m.Root.Place, f.Env)
		root, _, _ := backends.Trace(cmp.Or(place, "/"))
		if place == "" {
			root = ""
		}
		isInUse := slices.ContainsFunc(dirs, func(dir string) bool {
			return backends.Within(dir, root) || slices.ContainsFunc(strings.Fields(m.Programs), func(name string) bool { return has(dir, name) })
		})
		// A manager that is a function of the shell may have chosen the system's version.
		if !isInUse && (root == "" || m.Programs != "" || f.Env.Get(m.Root.Variable) == "") {
			continue
		}
		f.inUse = append(f.inUse, m)
		if root != "" && f.follow(place, f.mayShow) != "" {
			f.Roots = append(f.Roots, ShownRoot{Path: root, Manager: m.Name})
			f.View.Env = append(f.View.Env, m.Root.Variable+"="+place)
			if m.ChosenFor != nil && f.Tree != "" {
				f.View.Env = append(f.View.Env, m.ChosenFor(root, f.Tree)...)
			}
		}
	}
}

// addVersions shows what the managers' versions lead to outside their roots. Any of them may be chosen inside.
func (f *finder) addVersions() {
	for _, root := range f.Roots {
		for _, part := range root.Parts() {
			path := filepath.Join(root.Path, part)
			for _, bin := range []string{"bin", "installation/bin"} {
				if !strings.HasPrefix(part, "shims/") && has(path, bin) {
					f.addPrograms(filepath.Join(path, bin), false)
				}
			}
			// An install or an upgrade changes the directory of the versions.
			if dir := filepath.Dir(path); !slices.Contains(f.Dirs, dir) {
				f.Dirs = append(f.Dirs, dir)
			}
		}
	}
}

// addPrograms shows a directory of programs and the installation around it. If onPath, it also shows what each program depends on.
func (f *finder) addPrograms(dir string, onPath bool) {
	dir = f.show(dir)
	key := fmt.Sprint(dir, onPath)
	if dir == "" || f.seen[key] || IsDistributions(dir) {
		return
	}
	f.seen[key] = true
	root, inRoot := f.rootOf(dir)
	isOpen := inRoot && root.isOpen(strings.TrimPrefix(cmp.Or(dir[len(root.Path):], "/."), "/"))
	if (!inRoot || onPath && !isOpen) && !slices.Contains(f.ProgramDirs, dir) {
		f.ProgramDirs = append(f.ProgramDirs, dir)
	}
	entries, _ := os.ReadDir(dir) // what cannot be listed cannot be followed
	// The scripts of a large installation depend on nothing outside it, and a manager's shims are all alike.
	scriptsLeft, prefix := 0, filepath.Dir(dir)
	isKnown := inRoot || Matches("bin sbin condabin", filepath.Base(dir)) && f.addInstallation(prefix)
	switch {
	case isOpen && filepath.Base(dir) == "shims":
		scriptsLeft = 1
	case onPath && !isKnown || (onPath || inRoot) && len(entries) <= fewPrograms:
		scriptsLeft = mostScripts
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		// A virtual environment's interpreter is a link to another installation.
		isWanted := onPath || inRoot || strings.HasPrefix(entry.Name(), "python")
		switch {
		case entry.Type() == fs.ModeSymlink && isWanted && !isBeside(path) && IsProgram(path):
			f.addProgram(path)
		case entry.Type().IsRegular() && scriptsLeft > 0 && IsProgram(path):
			scriptsLeft--
			f.addCalledBy(path)
		}
	}
}

// isBeside reports whether a link leads to a file in its own directory.
func isBeside(link string) bool {
	target, err := os.Readlink(link)
	return err == nil && !strings.Contains(target, "/")
}

// addProgram shows a program that another one leads to, with its package.
func (f *finder) addProgram(path string) {
	program := f.show(path)
	if program == "" || f.seen[program] || IsDistributions(filepath.Dir(program)) {
		return
	}
	f.seen[program] = true
	dir := filepath.Dir(program)
	modules, _, inModules := strings.Cut(program, "/node_modules/")
	switch {
	case inModules:
		f.show(modules + "/node_modules")
		return
	case filepath.Base(dir) == "bin":
		f.addPrograms(dir, false)
	case dir != f.home && !f.seen[dir]:
		// An unpacked archive has its libraries beside its program.
		f.seen[dir] = true
		for _, pattern := range append(strings.Fields("*.so *.so.* *.jar node_modules"), prefixParts...) {
			for _, name := range glob(dir, pattern) {
				f.show(filepath.Join(dir, name))
			}
		}
	}
	f.addCalledBy(program)
}

// Of a directory's scripts, mostScripts are read, as far as scriptStart. One with more than fewPrograms is large.
const mostScripts, scriptStart, fewPrograms = 500, 4 << 10, 10

// addCalledBy shows a script's interpreter, and what it hands its arguments on to.
func (f *finder) addCalledBy(script string) {
	text := readStart(script, scriptStart)
	if !strings.HasPrefix(text, "#!") {
		return
	}
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, "#!") && !strings.Contains(line, "$@") && !strings.Contains(line, "$*") {
			continue
		}
		for _, word := range strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune(" \t\r\n\"'!", r) }) {
			if filepath.IsAbs(word) && !f.seen[word] && (IsProgram(word) || IsCode(word)) {
				f.addProgram(word)
				f.seen[word] = true
			}
		}
	}
}

// readStart returns "" for what is no file or cannot be read.
func readStart(path string, size int64) string {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, size))
	return string(text)
}

// addInstallation shows the parts of a prefix, and reports whether the table knows its layout.
func (f *finder) addInstallation(prefix string) (known bool) {
	if prefix == f.home || prefix == "/" {
		return false
	}
	patterns := prefixParts
	// ~/.local/share is where every application keeps its data.
	if prefix != filepath.Join(f.home, ".local") {
		own := partsOf(prefix)
		patterns, known = slices.Concat(patterns, own, []string{"share"}), own != nil
	}
	if slices.Contains(f.Prefixes, prefix) {
		return known
	}
	f.Prefixes = append(f.Prefixes, prefix)
	for _, pattern := range patterns {
		for _, part := range glob(prefix, pattern) {
			// An installation within this one, such as an environment of conda's, has files to keep out too.
			if path := filepath.Join(prefix, part); part != "." && isDir(path) && partsOf(path) != nil {
				f.show(filepath.Join(path, "bin"))
				f.addInstallation(path)
			} else {
				f.show(path)
			}
		}
	}
	return known
}

// addGems lets Ruby find the user's own gems, since it installs elsewhere inside.
func (f *finder) addGems() {
	dirs := append(filepath.SplitList(f.Env.Get("GEM_PATH")), f.Env.Get("GEM_HOME"))
	for _, top := range []string{Locate("~/.gem", f.Env), Locate("$XDG_DATA_HOME/gem", f.Env)} {
		for _, dir := range glob(top, "ruby/*") {
			dirs = append(dirs, filepath.Join(top, dir))
		}
	}
	dirs = slices.DeleteFunc(dirs, func(dir string) bool {
		resolved := f.follow(dir, f.mayShow)
		return !filepath.IsAbs(dir) || resolved == "" || !f.addInstallation(resolved)
	})
	// The final colon keeps Ruby's own directories on the list.
	if len(dirs) > 0 {
		f.Env = f.Env.With("GEM_PATH=" + strings.Join(dirs, ":") + ":")
	}
}
