package toolchain

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/rpc/protocol"
)

const (
	sitePackages = "lib/python*/site-packages"
	// outerVenv stands in for an active virtual environment that lies outside the project.
	outerVenv = guest.Home + "/.cache/berth/venv"
	// layerFile adds the user's packages. Python reads such files in the order of their names, and another may import one of those.
	layerFile = "!berth-host.pth"
	// maxRewritten is the size above which a file is linked to, since it is no script.
	maxRewritten = 256 << 10
)

// addPython lets Python inside import the user's packages, with the sandbox's own code in place of an editable install of
// the project. It installs into a layer of its own over those. The result says where an active virtual environment is inside.
func (f *finder) addPython() (venv relocate.Move) {
	f.addUserSite()
	// A sandbox has the user's own environment or a copy of it, which a tool would make anew if its interpreter were missing.
	if f.Tree != "" {
		f.addInterpreterOf(filepath.Join(f.Tree, ".venv"))
	}
	active := f.Env.Get("VIRTUAL_ENV")
	if !filepath.IsAbs(active) {
		return relocate.Move{}
	}
	venv = relocate.Move{From: filepath.Clean(active), To: outerVenv}
	resolved := resolveExisting(active)
	if f.inProject(resolved) {
		venv.To = f.inWorkspace(resolved)
	}
	isElsewhere := f.inProject(resolved) && (f.Workspace == "" || !backends.Within(resolved, f.Tree))
	if isElsewhere || !has(resolved, "pyvenv.cfg") {
		return relocate.Move{}
	}
	f.View.Env = append(f.View.Env, "VIRTUAL_ENV="+venv.To)
	f.addInterpreterOf(resolved)
	// In a shared sandbox the two have one path, so there can be no layer.
	if venv.To != resolved && f.Show(resolved+"/lib", f.isSafe) != "" {
		f.Prefixes = append(f.Prefixes, resolved)
		f.seeds = append(f.seeds, f.layerOver(resolved, venv))
	}
	return venv
}

// addInterpreterOf shows the Python that a virtual environment was made from, unless a sandbox could have chosen that.
func (f *finder) addInterpreterOf(venv string) {
	if _, links, err := backends.Trace(venv + "/bin/python"); err == nil && f.isSafe(venv) {
		for _, link := range links {
			if filepath.IsAbs(link.Target) && backends.Within(link.Path, venv) {
				f.addProgram(link.Target)
			}
		}
	}
}

// layerOver describes a virtual environment that has the programs and the packages of the user's, and none of its own yet.
func (f *finder) layerOver(dir string, venv relocate.Move) backends.Seed {
	moves := append([]relocate.Move{venv, {From: dir, To: venv.To}}, f.movedTree()...)
	// A checkpoint holds the files at the top of an environment, and not its directories.
	seed := backends.Seed{Dir: venv.To, Unless: "bin", Files: []archive.File{
		{Name: ".gitignore", Text: "*\n"}, {Name: "pyvenv.cfg", Text: readStart(dir+"/pyvenv.cfg", maxRewritten)},
		{Name: "bin/activate", Text: CleanActivate(venv.To)},
	}}
	for _, name := range append(glob(dir, "bin/*"), "lib64") {
		path := filepath.Join(dir, name)
		info, err := os.Lstat(path)
		if err != nil || info.IsDir() || isActivation(name) {
			continue
		}
		file := archive.File{Name: name, Link: path}
		switch {
		case info.Mode().Type() == fs.ModeSymlink:
			target, _ := os.Readlink(path) // it has only just been seen
			file.Link = relocate.Link(target, moves[:2])
		case info.Size() <= maxRewritten:
			file = archive.File{Name: name, Text: relocate.Script(name, readStart(path, maxRewritten), moves[:2]), Program: IsProgram(path)}
		default:
			f.Show(path, f.isSafe)
		}
		seed.Files = append(seed.Files, file)
	}
	for _, site := range glob(dir, sitePackages) {
		seed.Files = append(seed.Files, siteLayer(filepath.Join(dir, site), site, moves)...)
	}
	return seed
}

// CleanActivate returns a script in place of a virtual environment's own, at the end of which people export their keys.
func CleanActivate(venv string) string { return fmt.Sprintf(activate, backends.ShellQuote(venv)) }

const activate = `_OLD_VIRTUAL_PATH=$PATH
export VIRTUAL_ENV=%s
export PATH="$VIRTUAL_ENV/bin:$PATH"
deactivate() { PATH=$_OLD_VIRTUAL_PATH; unset VIRTUAL_ENV _OLD_VIRTUAL_PATH; unset -f deactivate; }
`

// isActivation includes virtualenvwrapper's hooks.
func isActivation(name string) bool {
	return Matches("bin/[aA]ctivate bin/[aA]ctivate.* bin/pre*activate bin/post*activate", name)
}

// ActivationScripts lists those of a prefix, if it is a virtual environment. They may hold secrets.
func ActivationScripts(prefix string) []string {
	if !has(prefix, "pyvenv.cfg") {
		return nil
	}
	return slices.DeleteFunc(glob(prefix, "bin/*"), func(name string) bool { return !isActivation(name) })
}

func (f *finder) movedTree() []relocate.Move {
	if f.Workspace == "" {
		return nil
	}
	return []relocate.Move{{From: f.Tree, To: f.Workspace}}
}

// rewriteHook gives the paths in one of importHooks their places inside.
func rewriteHook(name, text string, moves []relocate.Move) string {
	return string(relocate.File(name, []byte(text), moves))
}

func readHook(site, name string) string {
	return readStart(filepath.Join(site, name), maxRewritten) + "\n"
}

// siteLayer returns the files, below name, that put a directory of packages on Python's path.
func siteLayer(site, name string, moves []relocate.Move) []archive.File {
	files := []archive.File{{Name: name + "/" + layerFile, Text: site + "\n"}}
	// Python reads the .pth files only of its own directories.
	for _, hook := range importHooks(site) {
		files = append(files, archive.File{Name: name + "/" + hook, Text: rewriteHook(hook, readHook(site, hook), moves)})
	}
	return files
}

// importHooks lists the files by which editable installs, and some packages, change what Python imports.
func importHooks(site string) (names []string) {
	for _, name := range glob(site, "*") {
		if Matches("*.pth __editable__*.py _editable_impl_*.py", name) {
			names = append(names, name)
		}
	}
	return names
}

// addUserSite fills the sandbox's own ~/.local/lib, which every Python outside a virtual environment reads and installs to.
func (f *finder) addUserSite() {
	base := Locate("$PYTHONUSERBASE|~/.local", f.Env)
	moves := f.movedTree()
	sites := map[string][]archive.File{}
	for _, site := range glob(base, sitePackages) {
		if dir := f.show(filepath.Join(base, site)); dir != "" {
			sites[site] = siteLayer(dir, site, moves)
		}
	}
	for _, prefix := range f.pythonPrefixes() {
		for _, site := range glob(prefix, sitePackages) {
			for _, hook := range importHooks(filepath.Join(prefix, site)) {
				text := readHook(filepath.Join(prefix, site), hook)
				if inside := rewriteHook(hook, text, moves); inside != text {
					sites[site] = append(sites[site], archive.File{Name: site + "/" + hook, Text: inside})
				}
			}
		}
	}
	for site, files := range sites {
		f.seeds = append(f.seeds, backends.Seed{Dir: guest.Home + "/.local", Unless: site, Files: files})
	}
	slices.SortFunc(f.seeds, func(a, b backends.Seed) int { return cmp.Compare(a.Unless, b.Unless) })
}

// pythonPrefixes lists the installations that may have an editable install of the project, outside virtual environments.
func (f *finder) pythonPrefixes() []string {
	prefixes := slices.Clone(f.Prefixes)
	for _, root := range f.Roots {
		for _, part := range root.Parts() {
			if strings.Contains(part, "/") && !strings.HasPrefix(part, "shims/") {
				prefixes = append(prefixes, filepath.Join(root.Path, part))
			}
		}
	}
	return slices.DeleteFunc(prefixes, func(prefix string) bool {
		return f.Workspace == "" || has(prefix, "pyvenv.cfg") || !has(prefix, "bin/python3")
	})
}

// isInConda reports whether a variable is a path in the active conda environment, as GDAL_DATA and CC are after its activation.
func isInConda(env protocol.Env, name, value string) bool {
	prefix := env.Get("CONDA_PREFIX")
	return filepath.IsAbs(prefix) && backends.Within(value, prefix) && !strings.ContainsAny(value[len(prefix):], ": ") &&
		!Matches("_ PWD OLDPWD SHELL HOME TMPDIR VIRTUAL_ENV GEM_HOME *_ROOT_PREFIX XDG_*", name)
}

// addCondaEnvironments lets the active one be found by its name. The first directory on the list takes new ones.
func (f *finder) addCondaEnvironments() {
	if dir := filepath.Dir(f.Env.Get("CONDA_PREFIX")); filepath.Base(dir) == "envs" {
		f.View.Env = append(f.View.Env, "CONDA_ENVS_PATH="+guest.Home+"/.conda/envs:"+f.inWorkspace(dir))
	}
}
