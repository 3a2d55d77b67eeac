package session

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	mathrand "math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"golang.org/x/text/cases"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/store"
)

// A name is safe in a path, a git ref and a host name.
var validName = lazy.Regexp(`^[A-Za-z0-9][A-Za-z0-9_-]*(\.[A-Za-z0-9_-]+)*$`)

const maxName = 63

func checkName(name string) error {
	if validName().MatchString(name) && len(name) <= maxName && !strings.HasSuffix(name, ".lock") {
		return nil
	}
	return protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid sandbox name", name).
		WithHint("use up to %d letters, digits, '-', '_' and '.', beginning with a letter or digit", maxName)
}

// NewID returns twelve random hexadecimal digits.
func NewID() string {
	var id [6]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}

var (
	adjectives = strings.Fields(`amber bold brisk calm clear deep eager fair fleet fond hardy keen
		lucid merry nimble quiet rapid snug steady tidy vivid warm wise young`)
	nouns = strings.Fields(`anchor beacon buoy cove cutter dory ferry fjord galley gull haven heron
		inlet jetty keel ketch mast otter pier quay reef skiff sloop tern`)
)

// Find returns the sandbox with that name in the caller's project, or with that id in any.
func (r *Registry) Find(caller Caller, ref string) (*Sandbox, error) {
	if s := r.find(caller, ref, false); s != nil {
		return s, nil
	}
	if removed := r.find(caller, ref, true); removed != nil {
		return nil, errRemoved(removed.Record().Name)
	}
	if err := checkName(ref); err != nil {
		return nil, err
	}
	return nil, protocol.Errorf(protocol.KindNotFound, "there is no sandbox %q in %s", ref, caller.Project()).
		WithHint("`berth ls --all` lists those of every project")
}

// Get is Find that falls back on a removed sandbox.
func (r *Registry) Get(caller Caller, ref string) (*Sandbox, error) {
	s, err := r.Find(caller, ref)
	if removed := r.find(caller, ref, true); err != nil && removed != nil {
		return removed, nil
	}
	return s, err
}

// ByID returns the sandbox with that id, removed or not, or nil.
func (r *Registry) ByID(id string) *Sandbox {
	for _, s := range r.All() {
		if s.ID() == id {
			return s
		}
	}
	return nil
}

// find looks among the removed sandboxes or among the others. Of several
// removed ones with one name, it takes the one that was removed last.
func (r *Registry) find(caller Caller, ref string, removed bool) *Sandbox {
	var byName, byID *Sandbox
	for _, s := range r.All() {
		switch record := s.Record(); {
		case record.HoldsName() == removed:
		case record.Project == caller.Project() && record.Name == ref:
			if byName == nil || record.RemovedAt.After(byName.Record().RemovedAt) {
				byName = s
			}
		case record.ID == ref:
			byID = s
		}
	}
	if byName != nil {
		return byName
	}
	return byID
}

func errRemoved(name string) error {
	return protocol.Errorf(protocol.KindNotFound, "the sandbox %q was removed", name).WithHint("`berth restore %s` brings it back", name)
}

// checkFree ignores case, as SSH host names do.
func (r *Registry) checkFree(project, name string) error {
	for _, record := range r.records() {
		if record.HoldsName() && record.Project == project && strings.EqualFold(record.Name, name) {
			return protocol.Errorf(protocol.KindAlreadyExists, "there is a sandbox %q in %s already", record.Name, project).
				WithHint("use it, remove it, or choose another name")
		}
	}
	return nil
}

// addNamed is add for a new sandbox. It takes the record's name, or else one after the title of its task, or else a made-up one.
func (r *Registry) addNamed(backend backends.Backend, record store.Record, title string, caller Caller) (*locked, error) {
	r.namesMu.Lock()
	defer r.namesMu.Unlock()
	if record.Name == "" {
		record.Name = r.nameAfter(title, record.Project)
	}
	if err := r.checkFree(record.Project, record.Name); err != nil {
		return nil, err
	}
	record.ProjectLabel = r.projectLabel(record.Project)
	l := r.add(backend, record, caller)
	close(l.adopted)
	return l, nil
}

// takeName gives a removed sandbox a name again.
func (l *locked) takeName(name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	l.registry.namesMu.Lock()
	defer l.registry.namesMu.Unlock()
	if err := l.registry.checkFree(l.Record().Project, name); err != nil {
		return protocol.AsError(err).WithHint("restore this one under another name, with --as NAME")
	}
	l.record.Stage(func(r *store.Record) { r.Name, r.RemovedAt = name, time.Time{} })
	return nil
}

// markNameReused marks the removed sandboxes whose name another has taken.
func (r *Registry) markNameReused(taker store.Record) error {
	for _, s := range r.All() {
		if old := s.Record(); !old.HoldsName() && !old.NameReused && old.Project == taker.Project && old.Name == taker.Name {
			if err := s.record.Update(func(r *store.Record) { r.NameReused = true }); err != nil {
				return err
			}
		}
	}
	return nil
}

// maxTitleName bounds a name that is made from a title, before its number.
const maxTitleName = 32

// nameAfter takes the first words of a title. It avoids the names of removed sandboxes too, which `berth restore` goes by.
func (r *Registry) nameAfter(title, dir string) string {
	unaccented := transform.Chain(norm.NFD, runes.Remove(runes.Predicate(func(r rune) bool { return unicode.Is(unicode.Mn, r) || r == '\'' })))
	plain, _, _ := transform.String(unaccented, cases.Fold().String(title)) // what it cannot change is left out below
	stem := project.Label(plain, maxTitleName+1)
	if len(stem) > maxTitleName {
		stem = stem[:max(0, strings.LastIndexByte(stem, '-'))]
	}
	if stem == "" {
		return r.freeName(dir)
	}
	taken := map[string]bool{}
	for _, record := range r.records() {
		if record.Project == dir {
			taken[strings.ToLower(record.Name)] = true
		}
	}
	name := stem
	for number := 2; taken[name]; number++ {
		name = fmt.Sprintf("%s-%d", stem, number)
	}
	return name
}

// freeName makes up a name.
func (r *Registry) freeName(project string) string {
	for attempt := 0; ; attempt++ {
		name := adjectives[mathrand.N(len(adjectives))] + "-" + nouns[mathrand.N(len(nouns))]
		if attempt >= 10 {
			name = fmt.Sprintf("%s-%d", name, attempt)
		}
		if r.checkFree(project, name) == nil {
			return name
		}
	}
}

// projectLabel is the project's directory name, with a hash if another project has that.
func (r *Registry) projectLabel(dir string) string {
	var taken []string
	for _, record := range r.records() {
		if record.Project == dir {
			return record.ProjectLabel
		}
		taken = append(taken, record.ProjectLabel)
	}
	label := project.Label(filepath.Base(dir), 40)
	if label == "" || slices.Contains(taken, label) {
		sum := sha256.Sum256([]byte(dir))
		label = strings.TrimPrefix(fmt.Sprintf("%s-%x", label, sum[:4]), "-")
	}
	return label
}
