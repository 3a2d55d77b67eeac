// Package toolchain knows the managers of tools and packages that people use. Its table has a row for each, and the
// rest of berth asks the table instead of naming a manager. Find works out what a sandbox must see of the host for the
// user's tools to run in it. The package runs no program.
package toolchain

import (
	"cmp"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

// Manager is a row of the table. A field that lists several things separates them by spaces.
//
// A place is a path that begins with "/", "~" or a variable. Alternatives are separated by "|", and the first whose
// variable is set counts, as in "$NVM_DIR|~/.nvm".
type Manager struct {
	Name string
	// Programs on the PATH show that it is in use. So does a directory of its Root on the PATH.
	Programs string
	// Version is the command that prints its version. SelfPinning says that in a project it runs a version of the project's choice.
	Version     string
	SelfPinning bool

	// Root is where it installs versions. Installations are the layouts that it, or people, install anywhere.
	Root          Root
	Installations []Installation
	// Private are the files of an installation that hold secrets, whatever their mode. One that cannot be empty has "=" and a content.
	Private string
	// System lists directories outside /usr and /opt in which a system-wide copy keeps packages.
	System string
	// Locators are variables that describe the host's tools. One is passed if the sandbox sees the paths in it.
	Locators string
	// Inside are variables, and RootFiles are files, that lead its installs away from the host's read-only directories.
	// OwnBin is where those installs put programs, in the sandbox's home.
	Inside    []string
	RootFiles map[string]string
	OwnBin    string
	// ChosenFor returns the variables for a choice of version that the manager, whose Root is at root, has noted for a directory.
	ChosenFor func(root, dir string) []string
	// Activation has the files from which it sets variables in the user's shell: globs in the project, or after a variable.
	// Those in the project count while ActiveIf, a variable, is set.
	Activation, ActiveIf string
	// ShellLink is a variable that names a link to the version which one shell has chosen. The shell may move it, and a reboot deletes it.
	ShellLink string
	// Shell defines its function for an interactive bash, if it is no program.
	Shell string
	// VersionFiles choose a version for a directory and all below it.
	VersionFiles []VersionFile
	// VersionsInHome says that the manager passes over those at the top of the file system, and looks in the home last.
	VersionsInHome bool

	// Settings are the variables that hold on every backend, less their secrets. A name may have "*" in it.
	Settings string
	Files    []File
	// Secret matches the keys that hold secrets, beyond those that are named like one. Public matches the exceptions.
	Secret, Public string
	// SecretPair matches "key=value", for a secret that its key alone does not give away.
	SecretPair string
	// Proxy has the variables that tell it of a proxy, if it does not read https_proxy. They name {host} and {port}.
	Proxy []string

	// Caches are in the home, TempCaches in /tmp, and Dependencies are names of directories anywhere.
	Caches, TempCaches, Dependencies string
	// Downloads are directories in the home that hold only what it fetches or builds again, by itself or at its install command.
	Downloads string
	// CacheVariables has its variables for the package cache, which they name as {cache}.
	CacheVariables string

	// Projects are the kinds of project that it installs. Manifests are the files in which a project refers to other directories.
	Projects  []Project
	Manifests string
	// Locks are its lock files, which a library often has git ignore.
	Locks string
	// UsedBy are the files, beyond those kinds, by which a project shows that it needs this.
	UsedBy string
}

// Root is a manager's own directory. A sandbox has a private one at the same path, so that it can install further versions.
type Root struct {
	// Place is where it is, and Variable tells the manager so, since the home is another inside.
	Place, Variable string
	// Parts are globs for what appears in it of the user's, less the names in Except. Logins and tokens may lie beside them.
	Parts, Except string
}

// Installation is a directory that has Marker in it. Parts are what its programs need, beyond the usual parts of a prefix.
type Installation struct{ Marker, Parts string }

// Format is the syntax of a file of settings.
type Format int

// The formats. Lines has a "key=value" on each line, and Words has "key value".
const (
	Lines Format = iota
	Words
	TOML
	YAML
	JSON
	XML
	// These dialects of Lines differ in what ends a key, begins a comment and continues a line. Read by another's
	// rules, a secret can become part of a key or of the setting before it.
	NpmINI
	PipINI
	Properties
)

// File is a file of settings, of which a sandbox's home gets a copy without the secrets.
type File struct {
	// Path is the copy's, in the home.
	Path   string
	Format Format
	// Sources are the places that are read, the weakest first. In one, {prefix} is the installation of the manager's program.
	Sources string
	// InProject is the name of such a file in a project, if the manager has that.
	InProject string
	// Keep matches the only keys that are copied, joined by dots. It is for a file that may hold anything.
	Keep string
	// Defaults lie under the user's settings, in a sandbox whose project uses the manager.
	Defaults string
	// HostTools says that the file describes the host's own tools, and means nothing in an image.
	HostTools bool
}

// VersionFile is a file such as .nvmrc. Keep is as in File, and Words may here be a bare version.
type VersionFile struct {
	Name   string
	Format Format
	Keep   string
}

// Project is a kind of project, as `berth init` sets it up.
type Project struct {
	// Of the kinds of one Language, a project is of the one with the highest Rank that has one of its Markers.
	Language, Markers string
	Rank              int
	// Matching, if it is set, is a regular expression for something near the start of a marker.
	Matching string
	// Standard says that this kind also installs the projects of the language's other managers, for a user who lacks those.
	Standard bool
	// Needs is the program that it runs in place of the manager's own, if the project has a wrapper that fetches the manager.
	Needs string
	// Install installs the dependencies. It is "" if Build does that too.
	Install string
	// Build warms the build caches for the project's tests. It runs no test, and leaves no daemon.
	Build string
	// Dirs are globs for the directories in the project that dependencies and build output go to.
	// Outputs are those of them whose tool goes by the times of files.
	Dirs, Outputs string
	// Inputs are globs for the files whose content decides what is installed.
	Inputs string
	// Unlocked takes the place of an Install that needs a lock file, if git ignores that and so a fresh clone lacks it.
	Unlocked string
	// ImageStep installs the manager in the built-in image.
	ImageStep string
}

// Named returns the row of that name, or an empty one.
func Named(name string) Manager {
	if i := slices.IndexFunc(Table, func(m Manager) bool { return m.Name == name }); i >= 0 {
		return Table[i]
	}
	return Manager{}
}

// All joins a list from every row.
func All(field func(Manager) string) (items []string) {
	for _, m := range Table {
		items = append(items, strings.Fields(field(m))...)
	}
	return items
}

// ProxyEnv tells the managers that need it of an HTTP proxy.
func ProxyEnv(host, port string) (env protocol.Env) {
	fill := strings.NewReplacer("{host}", host, "{port}", port)
	for _, m := range Table {
		for _, entry := range m.Proxy {
			env = append(env, fill.Replace(entry))
		}
	}
	return env
}

// CacheDir is where a sandbox has the package cache.
const CacheDir = "/var/cache/berth"

// CacheEnv points the managers at CacheDir.
func CacheEnv() (env protocol.Env) {
	for _, entry := range All(func(m Manager) string { return m.CacheVariables }) {
		env = append(env, strings.ReplaceAll(entry, "{cache}", CacheDir))
	}
	return env
}

// Matches reports whether a name is among patterns.
func Matches(patterns, name string) bool {
	return slices.ContainsFunc(strings.Fields(patterns), func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // the table's patterns are well formed
		return matches
	})
}

// baseDirs are the defaults of the variables of the XDG Base Directory Specification, in the home.
var baseDirs = map[string]string{"XDG_CONFIG_HOME": "/.config", "XDG_DATA_HOME": "/.local/share", "XDG_CACHE_HOME": "/.cache"}

// Locate returns the path of a place for a user with that environment, or "".
func Locate(place string, env protocol.Env) string {
	for alternative := range strings.SplitSeq(place, "|") {
		top, rest, _ := strings.Cut(alternative, "/")
		switch name, isVariable := strings.CutPrefix(top, "$"); {
		case top == "":
			top = "/"
		case top == "~":
			top = env.Get("HOME")
		case isVariable && env.Get(name) == "" && baseDirs[name] != "" && env.Get("HOME") != "":
			top = env.Get("HOME") + baseDirs[name]
		case isVariable:
			top = env.Get(name)
		}
		if filepath.IsAbs(top) && alternative != "" {
			return filepath.Join(top, rest)
		}
	}
	return ""
}

// Kind is a kind of project, with the Name of its manager.
type Kind struct {
	Project
	Manager string
}

// KindsIn returns the best kind for each language that a tree has.
func KindsIn(tree string) (best []Kind) {
	for _, kinds := range CandidatesIn(tree) {
		best = append(best, kinds[0])
	}
	return best
}

// CandidatesIn returns, for each language that a tree has, all the kinds whose markers it has, the best first.
func CandidatesIn(tree string) (languages [][]Kind) {
	for _, m := range Table {
		for _, p := range m.Projects {
			if !p.IsIn(tree) {
				continue
			}
			i := slices.IndexFunc(languages, func(kinds []Kind) bool { return kinds[0].Language == p.Language })
			if i < 0 {
				i, languages = len(languages), append(languages, nil)
			}
			languages[i] = append(languages[i], Kind{p, m.Name})
		}
	}
	for _, kinds := range languages {
		slices.SortStableFunc(kinds, func(a, b Kind) int { return cmp.Compare(b.Rank, a.Rank) })
	}
	return languages
}

// IsIn reports whether a tree has one of the kind's markers.
func (p Project) IsIn(tree string) bool {
	const start = 64 << 10
	return slices.ContainsFunc(strings.Fields(p.Markers), func(name string) bool {
		return has(tree, name) && (p.Matching == "" || regexp.MustCompile(p.Matching).MatchString(readStart(filepath.Join(tree, name), start)))
	})
}
