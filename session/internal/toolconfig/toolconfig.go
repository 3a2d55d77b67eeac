// Package toolconfig carries the settings of the user's package managers into a sandbox, as the toolchain table
// describes them. Addresses and preferences go in. Secrets stay on the host, where package egress adds them to downloads.
package toolconfig

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
)

// Request says whose settings to read, and for which sandbox.
type Request struct {
	Host backends.Caller
	// Tree is the user's work tree, or "".
	Tree string
	// Hide has the globs of the files in it that the sandbox must learn nothing of.
	Hide []string
	// HostTools says that the sandbox runs the host's own programs.
	HostTools bool
	// Lent are the registries whose credentials it may use, as HOST[:PORT].
	Lent []string
	// Earlier are the Choices of the last reading for this sandbox, or nil if it is new.
	Earlier []Choice
}

// Carried is what a sandbox has of the settings. It is stored with its secrets.
type Carried struct {
	Env   protocol.Env `json:"env,omitempty"`
	Files []File       `json:"files,omitempty"`
	// Origins are those of the addresses in the user's own settings, as in https://HOST:PORT, and of the lent registries.
	Origins []string `json:"origins,omitempty"`
	// Registries are those that the user's settings or the project's name. They are not stored.
	Registries []Registry `json:"-"`
	// Directories are those on the host that the settings take packages from. They are not stored.
	Directories []Directory `json:"-"`
	// Authority is the certificate and key, in PEM, with which the host answers for those that have TLS.
	Authority string `json:"authority,omitempty"`
	// HostEnv has the variables with which the credentials are read again. It is kept only if some are lent.
	HostEnv protocol.Env `json:"hostEnv,omitempty"`
	// Choices are those of the project's that count. They are stored even if there are none.
	Choices []Choice `json:"choices,omitzero"`
}

// File is one for the sandbox's home.
type File struct {
	Path string `json:"path"`
	Text string `json:"text,omitempty"`
	// WithProject takes the place of Text if the workspace lacks InProject, which the user's tree has and git does not.
	InProject   string `json:"inProject,omitempty"`
	WithProject string `json:"withProject,omitempty"`
}

// Result is all that the settings come to.
type Result struct {
	Carried
	Credentials []egress.RegistryCredential
	// Certificates are the files of authorities that the settings name.
	Certificates []string
	// Unread says of each file or variable that could not be used why not.
	Unread []string
}

// Registry is a server that a manager downloads from.
type Registry struct {
	// Host is written as in Request.Lent.
	Host, Manager string
	// HasCredential says that the user has one for it, and Lent that the sandbox may use that.
	HasCredential, Lent bool
	// InProject says that only the project names it.
	InProject bool
}

// Directory is a local source of a manager's packages, as in pip's find-links.
type Directory struct{ Path, Manager string }

// reader is one reading of all the settings.
type reader struct {
	Request
	Result
	// variables are the names of those that the result depends on.
	variables []string
	addresses []address
}

// source is the settings of one file of the table, or a manager's variables.
type source struct {
	toolchain.File
	own, project table
}

// Read reads the settings as they are now.
func Read(request Request) Result {
	r := &reader{Request: request, variables: []string{"HOME", "PATH"}}
	r.Choices = []Choice{}
	if r.Tree != "" && r.isWritable(".") {
		r.Choices = append(r.Choices, r.Earlier...)
	}
	r.readManifests()
	for _, m := range toolchain.Table {
		r.readManager(m)
		r.carryVersions(m)
	}
	r.readNetrc()
	r.noteSecretLocators()
	r.listRegistries()
	for _, entry := range r.Host.Env {
		if name, _, _ := strings.Cut(entry, "="); len(r.Lent) > 0 && slices.Contains(r.variables, name) {
			r.HostEnv = append(r.HostEnv, entry)
		}
	}
	return r.Result
}

func (r *reader) readManager(m toolchain.Manager) {
	variables := source{own: table{}}
	for _, entry := range r.Host.Env {
		if name, value, _ := strings.Cut(entry, "="); value != "" && toolchain.Matches(m.Settings, name) {
			variables.own[name], r.variables = value, append(r.variables, name)
		}
	}
	var files []source
	for _, file := range m.Files {
		if !file.HostTools || r.HostTools {
			files = append(files, r.readFile(m, file))
		}
	}
	// A secret and the address that it is for may be in different files.
	all := append(files, variables)
	for _, s := range all {
		r.noteAddresses(m, s)
	}
	for _, s := range files {
		r.carryFile(m, s)
	}
	filter(setting{value: variables.own}, func(s setting) any {
		if value := r.carry(m, variables.File, s, false); value != nil {
			r.Env = append(r.Env, fmt.Sprint(s.key(), "=", value))
		}
		return nil
	})
}

func (r *reader) readFile(m toolchain.Manager, file toolchain.File) source {
	s := source{File: file}
	for _, path := range r.locate(m, file.Sources) {
		if _, err := os.Stat(path); err != nil {
			continue
		}
		t, err := r.readOwn(path, file.Format)
		r.noteFailure(path, err)
		s.own = merge(s.own, t).(table)
	}
	if file.InProject != "" && r.Tree != "" {
		data, err := readInTree(r.Tree, file.InProject, r.Hide)
		if errors.Is(err, errHidden) {
			r.noteFailure(filepath.Join(r.Tree, file.InProject), err)
		}
		if err == nil {
			s.project, err = parse(file.Format, data)
		}
		// A file of the project's that is broken is just as broken inside.
		if err != nil {
			s.project = nil
		}
	}
	return s
}

func (r *reader) noteFailure(path string, err error) {
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		r.Unread = append(r.Unread, fmt.Sprintf("%s is not carried over, since %v", path, err))
	}
}

func (r *reader) carryFile(m toolchain.Manager, s source) {
	own, _ := filter(setting{value: s.own}, func(at setting) any { return r.carry(m, s.File, at, false) }).(table)
	project, _ := filter(setting{value: s.project}, func(at setting) any { return r.carry(m, s.File, at, true) }).(table)
	if s.Defaults != "" && Uses(r.Tree, m.Name) {
		defaults, _ := parse(s.Format, []byte(s.Defaults)) // the table's are well formed
		own = merge(defaults, own).(table)
	}
	file := File{Path: s.Path}
	var err, projectErr error
	if own != nil {
		file.Text, err = render(s.Format, own)
	}
	if project != nil {
		file.InProject = s.InProject
		file.WithProject, projectErr = render(s.Format, merge(own, project).(table))
	}
	r.noteFailure("~/"+s.Path, errors.Join(err, projectErr))
	if file.Text+file.WithProject != "" {
		r.Files = append(r.Files, file)
	}
}

// patterns has the table's regular expressions, compiled.
var patterns sync.Map

// matches is false for an empty pattern.
func matches(pattern, text string) bool {
	if pattern == "" {
		return false
	}
	compiled, known := patterns.Load(pattern)
	if !known {
		compiled, _ = patterns.LoadOrStore(pattern, regexp.MustCompile(pattern))
	}
	return compiled.(*regexp.Regexp).MatchString(text)
}
