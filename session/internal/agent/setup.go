package agent

import (
	"path"
	"runtime"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/session/internal/login"
)

// Setup describes where an agent reads the user's instructions, skills and settings. Package agentconfig copies them.
//
// A setting is named by its keys with dots between them, where "*" stands for any key.
type Setup struct {
	// Dirs are in the home, and Project has what it reads in any directory of a project. Later settings go before earlier ones.
	Dirs    []Dir
	Project []Part
	// Above are the instructions that it also reads in the directories above a project, and AboveDir is where in the home
	// it finds their copies.
	Above    []string
	AboveDir string
	// Omitted has the reason for each setting that cannot work inside, or "" if berth puts its own in that place.
	Omitted map[string]string
	// Paths are the settings whose values are more files to read, and Servers those that describe MCP servers.
	Paths, Servers []string
	// Variables are those of the user's that choose a model, and are passed on. A "*" stands for any text.
	Variables []string
	// Selectors are the variables that lead it away from the provider of its login: switches, and addresses of gateways.
	Selectors []string
	// Machine has the settings for the whole machine, the weakest first. A sandbox's /etc is not berth's to write,
	// so their copy is merged into MachineCopy, which is the path of the user's own settings from the home.
	Machine     []MachineFile
	MachineCopy string
	// Deciding are the settings that choose a provider. A "*" may also stand for a part of a key.
	Deciding []string
}

// MachineFile is a file of settings that an administrator has written.
type MachineFile struct {
	// Place is written as in the toolchain table, and may have a "*" in its last name.
	Place string
	// Enforced says that it goes before the user's settings and the project's, and not after them.
	Enforced bool
	// Only, if set, has the settings at its top that count.
	Only []string
	// Encoded names the member of a property list that has the settings, in base64.
	Encoded string
}

// machineDir returns an agent's directory of settings for the whole machine.
func machineDir(linux, macOS string) string {
	if runtime.GOOS == "darwin" {
		return "/Library/Application Support/" + macOS
	}
	return "/etc/" + linux
}

// managedPreferences are the files in which macOS has an application's settings from a device's management.
func managedPreferences(domain, encoded string) (files []MachineFile) {
	for _, dir := range []string{"", "{user}/"} {
		files = append(files, MachineFile{Place: "/Library/Managed Preferences/" + dir + domain + ".plist", Enforced: true, Encoded: encoded})
	}
	return files
}

// Dir is a directory of an agent's.
type Dir struct {
	// Path starts at the home. Moved says where it is for a user who has set a variable.
	Path  string
	Moved login.Move
	Parts []Part
}

// Part is a file or a directory of a set-up.
type Part struct {
	// Name may have a "*" in a Dir.
	Name string
	Kind PartKind
	// Variable, if set, has the file's path on the host, in place of Name.
	Variable string
	// As is the copy's path from the Dir, if that is not Name.
	As string
	// ByProject names the object whose keys are the paths of projects, with "." for the whole file. The copy keeps only this project.
	ByProject string
	// Pick, if set, returns the JSON that is copied of a file which holds more than settings, or "" for none.
	Pick func(file gjson.Result, tree string) string
}

// Holds reports whether a path of a project is the part or a file in it, in any directory.
func (p Part) Holds(name string) bool { return strings.Contains("/"+name+"/", "/"+p.Name+"/") }

// MayBeIn reports whether a path of a project is that of a directory which would have the part.
func (p Part) MayBeIn(name string) bool { return strings.HasPrefix(p.Name, path.Base(name)+"/") }

// PartKind says how a Part is copied.
type PartKind int

const (
	// Instructions are Markdown, which may import other files as @PATH.
	Instructions PartKind = iota
	// Written are the other files that the user writes, such as skills and commands.
	Written
	// Installed are files that the agent downloads and updates.
	Installed
	// Settings are JSON or TOML, and may hold secrets.
	Settings
	// Variables are a .env file. It is read for keys, and never copied.
	Variables
)

// parts lists those of one kind, whose names have spaces between them.
func parts(kind PartKind, names string) (all []Part) {
	for name := range strings.FieldsSeq(names) {
		all = append(all, Part{Name: name, Kind: kind})
	}
	return all
}

// sharedSkills is where most agents look for skills besides their own directories.
var sharedSkills = Dir{Path: ".agents", Parts: parts(Written, "skills")}

// The reasons for which a setting is left out.
const (
	runsOnHost = "it runs a program of your machine for a credential"
	nested     = "the agent's own sandbox cannot start within berth's"
)

// writtenPaths lists the user's own writing in the home, as patterns.
func (s Setup) writtenPaths() (paths []string) {
	for _, dir := range s.Dirs {
		for _, part := range dir.Parts {
			if part.Kind == Instructions || part.Kind == Written {
				paths = append(paths, path.Join(dir.Path, part.Name))
			}
		}
	}
	return paths
}
