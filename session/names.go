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

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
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

func newID() string {
	var id [6]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}

var (
	adjectives = strings.Fields("amber bold brisk calm clear deep eager fair fleet fond hardy keen lucid merry nimble quiet rapid snug steady tidy vivid warm wise young")
	nouns      = strings.Fields("anchor beacon buoy cove cutter dory ferry fjord galley gull haven heron inlet jetty keel ketch mast otter pier quay reef skiff sloop tern")
)

// Find returns the sandbox with that name in the caller's project, or with that id in any.
func (r *Registry) Find(caller Caller, ref string) (*Sandbox, error) {
	if s := r.find(caller, ref, false); s != nil {
		return s, nil
	}
	if r.find(caller, ref, true) != nil {
		return nil, errRemoved(ref)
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

// FindSSHHost returns the sandbox that an SSH host name stands for.
func (r *Registry) FindSSHHost(host string) (*Sandbox, error) {
	for _, s := range r.all() {
		if record := s.snapshot(); holdsName(record) && strings.EqualFold(sshHost(record), host) {
			return s, nil
		}
	}
	return nil, protocol.Errorf(protocol.KindNotFound, "no sandbox has the SSH host %q", host).WithHint("`berth inspect NAME` shows a sandbox's")
}

// find looks among the removed sandboxes or among the others. Of several
// removed ones with one name, it takes the one that was removed last.
func (r *Registry) find(caller Caller, ref string, removed bool) *Sandbox {
	var byName, byID *Sandbox
	for _, s := range r.all() {
		switch record := s.snapshot(); {
		case holdsName(record) == removed:
		case record.Project == caller.Project() && record.Name == ref:
			if byName == nil || record.RemovedAt.After(byName.snapshot().RemovedAt) {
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

// holdsName is false from the moment that a sandbox has been removed.
func holdsName(record store.Record) bool { return record.RemovedAt.IsZero() }

// withdrawName ends what others know the sandbox by: their subscriptions, and its SSH key.
func (s *Sandbox) withdrawName() {
	s.registry.feeds.end(s)
	if record := s.snapshot(); s.registry.config.Released != nil {
		s.registry.config.Released(sshHost(record), record.ID)
	}
}

func errRemoved(name string) error {
	return protocol.Errorf(protocol.KindNotFound, "the sandbox %q was removed", name).WithHint("`berth restore %s` brings it back", name)
}

// checkFree ignores case, as SSH host names do. r.mu is held.
func (r *Registry) checkFree(project, name string) error {
	for _, s := range r.sandboxes {
		if record := s.snapshot(); holdsName(record) && record.Project == project && strings.EqualFold(record.Name, name) {
			return protocol.Errorf(protocol.KindAlreadyExists, "there is a sandbox %q in %s already", record.Name, project).
				WithHint("use it, remove it, or choose another name")
		}
	}
	return nil
}

// noteReuse marks the removed sandboxes whose name s has taken.
func (r *Registry) noteReuse(s *Sandbox) error {
	taken := s.snapshot()
	for _, other := range r.all() {
		if old := other.snapshot(); !holdsName(old) && !old.NameReused && old.Project == taken.Project && old.Name == taken.Name {
			if err := other.amend(func(r *store.Record) { r.NameReused = true }); err != nil {
				return err
			}
		}
	}
	return nil
}

// freeName makes up a name. r.mu is held.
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

var notInLabel = lazy.Regexp(`[^a-z0-9]+`)

// hostLabel makes text one label of a host name.
func hostLabel(text string, limit int) string {
	label := strings.TrimLeft(notInLabel().ReplaceAllString(strings.ToLower(text), "-"), "-")
	return strings.TrimRight(label[:min(len(label), limit)], "-")
}

// projectLabel is the project's directory name, with a hash if another project has that. r.mu is held.
func (r *Registry) projectLabel(project string) string {
	var taken []string
	for _, s := range r.sandboxes {
		record := s.snapshot()
		if record.Project == project {
			return record.ProjectLabel
		}
		taken = append(taken, record.ProjectLabel)
	}
	label := hostLabel(filepath.Base(project), 40)
	if label == "" || slices.Contains(taken, label) {
		sum := sha256.Sum256([]byte(project))
		label = strings.TrimPrefix(fmt.Sprintf("%s-%x", label, sum[:4]), "-")
	}
	return label
}

func sshHost(record store.Record) string {
	return strings.ToLower(record.Name) + "." + record.ProjectLabel + ".berth"
}
