package login

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// format is the version of the files that this package writes. One of a later format is left untouched.
const format = 1

// Profiles is a directory with a file for each profile. It is safe for concurrent use.
type Profiles struct {
	Dir string
	// Files are those of each agent's login, by its name.
	Files map[string][]File
	// Changed is told the name of a profile that has changed. It must not block.
	Changed func(profile string)

	// renewals has a *renewal for each slot. renewing is held for reading during each.
	renewals sync.Map
	renewing sync.RWMutex

	mu sync.Mutex // is held from reading a profile to writing it, and guards the rest
	// unsaved has the profiles that could not be written, by name. One may hold the only refresh token that is still good.
	unsaved map[string]profile
	// known holds the latest secrets that this process has seen in a profile or a sandbox.
	known []string
}

// maxKnown bounds Profiles.known.
const maxKnown = 512

type profile struct {
	Format int `json:"format"`
	// Entries are by their file's path.
	Entries map[string]entry `json:"entries"`
}

type entry struct {
	// Login is in canonical form.
	Login     string    `json:"login"`
	UpdatedAt time.Time `json:"updatedAt"`
}

var validName = lazy.Regexp(`^[a-z0-9][a-z0-9_-]*$`)

// CheckName refuses what is no profile's name.
func CheckName(name string) error {
	if validName().MatchString(name) && len(name) < 64 {
		return nil
	}
	return protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid name for a profile", name).
		WithHint("use up to 63 small letters, digits, '-' and '_'")
}

func (p *Profiles) path(name string) string { return filepath.Join(p.Dir, name+".json") }

// edit reads a profile, which may not exist yet, and saves it if change says so. One that is left empty goes.
func (p *Profiles) edit(name string, change func(entries map[string]entry) bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	stored, pending := p.unsaved[name]
	if !pending {
		stored.Format = format
		if err := load(p.path(name), &stored); err != nil {
			return err
		}
	}
	if stored.Entries == nil {
		stored.Entries = map[string]entry{}
	}
	changed := change(stored.Entries)
	for _, e := range stored.Entries {
		p.learn(decode(e.Login))
	}
	if !changed {
		if pending {
			_ = p.write(name, stored) // the failure has been reported, and the next call tries again
		}
		return nil
	}
	defer p.Changed(name)
	return p.write(name, stored)
}

// write is called with mu held.
func (p *Profiles) write(name string, stored profile) error {
	delete(p.unsaved, name)
	if len(stored.Entries) == 0 {
		return os.RemoveAll(p.path(name))
	}
	err := save(p.path(name), stored)
	if err != nil {
		if p.unsaved == nil {
			p.unsaved = map[string]profile{}
		}
		p.unsaved[name] = stored
	}
	return err
}

// stored returns the logins that a profile has for one file.
func (p *Profiles) stored(name string, file File) (logins parts, err error) {
	if name == "" || name == protocol.NoProfile {
		return nil, nil
	}
	err = p.edit(name, func(entries map[string]entry) bool {
		logins = file.split(decode(entries[file.Path].Login))
		return false
	})
	return logins, err
}

// Adopt puts in a profile the logins that a sandbox has made between two of its statuses, in which the user signed in.
func (p *Profiles) Adopt(name, agent string, before, after Status) error {
	return p.edit(name, func(entries map[string]entry) (changed bool) {
		for _, part := range after.Own {
			if !slices.ContainsFunc(p.Files[agent], func(file File) bool {
				login := after.inside[file.Path][part]
				return hasSecret(login) && !isStandIn(login) && login != before.inside[file.Path][part]
			}) {
				continue
			}
			// An agent's files make up one login, so nothing of the old one stays.
			for _, file := range p.Files[agent] {
				stored := file.split(decode(entries[file.Path].Login))
				delete(stored, part)
				if login := after.inside[file.Path][part]; login != "" && !isStandIn(login) {
					stored.put(part, login)
				}
				entries[file.Path], changed = entry{canonical(stored.join()), time.Now().UTC()}, true
			}
		}
		return changed
	})
}

// learn is called with mu held.
func (p *Profiles) learn(login object) {
	for _, secret := range secrets(login) {
		if !slices.Contains(p.known, secret) {
			p.known = append(slices.Clone(p.known[max(0, len(p.known)-maxKnown):]), secret)
		}
	}
}

// Secrets returns the tokens and keys to keep out of logs. The slice is never changed.
func (p *Profiles) Secrets() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.known
}

// Has reports whether a profile has an agent's login, with a token or a key. One that cannot be read has none.
func (p *Profiles) Has(name, agent string) bool {
	logins, _ := p.list(name)
	return slices.ContainsFunc(logins, func(l protocol.Login) bool { return l.Agent == agent })
}

// List lists every login.
func (p *Profiles) List() ([]protocol.Login, error) {
	all := []protocol.Login{}
	files, err := os.ReadDir(p.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return all, nil
	}
	for _, file := range files {
		if name, ok := strings.CutSuffix(file.Name(), ".json"); ok && validName().MatchString(name) {
			logins, listErr := p.list(name)
			all, err = append(all, logins...), errors.Join(err, listErr)
		}
	}
	return all, err
}

func (p *Profiles) list(name string) (logins []protocol.Login, err error) {
	err = p.edit(name, func(entries map[string]entry) bool {
		logins = p.loginsIn(name, entries)
		return false
	})
	return logins, err
}

// loginsIn passes over an agent of which there is only an account's name or the like.
func (p *Profiles) loginsIn(name string, entries map[string]entry) (logins []protocol.Login) {
	for _, agent := range slices.Sorted(maps.Keys(p.Files)) {
		login, usable := protocol.Login{Profile: name, Agent: agent}, false
		for _, file := range p.Files[agent] {
			stored := entries[file.Path]
			usable = usable || hasSecret(stored.Login)
			if stored.UpdatedAt.After(login.UpdatedAt) {
				login.UpdatedAt = stored.UpdatedAt
			}
		}
		if usable {
			logins = append(logins, login)
		}
	}
	return logins
}

// Import puts the logins of the user whose environment is env into a profile: one agent's, or with "" all.
// warn is told of what is left out of a provider's login.
func (p *Profiles) Import(name, agent string, env protocol.Env, warn func(string)) ([]protocol.Login, error) {
	var imported []protocol.Login
	var unreadable error
	var notes []string
	err := p.edit(name, func(entries map[string]entry) bool {
		for _, owner := range slices.Sorted(maps.Keys(p.Files)) {
			found, usable := map[string]entry{}, false
			for _, file := range p.Files[owner] {
				if owner != cmp.Or(agent, owner) {
					continue
				}
				members, err := file.readOnHost(env)
				unreadable = cmp.Or(unreadable, err)
				notes = append(notes, file.leftOut(owner, members)...)
				stored := file.split(decode(entries[file.Path].Login))
				for part, login := range file.split(file.Fields.pick(members)) {
					if stored.put(part, login) {
						found[file.Path], usable = entry{canonical(stored.join()), time.Now().UTC()}, usable || hasSecret(login)
					}
				}
			}
			if usable {
				maps.Copy(entries, found)
				imported = append(imported, protocol.Login{Profile: name, Agent: owner, UpdatedAt: time.Now().UTC()})
			}
		}
		return len(imported) > 0
	})
	for _, note := range notes {
		warn(note)
	}
	return imported, cmp.Or(err, unreadable)
}

// leftOut describes what a file has for each provider that a profile cannot hold.
func (f File) leftOut(agent string, members document) (notes []string) {
	if f.Fields[EachProvider] == nil {
		return nil
	}
	picked := f.Fields.pick(members)
	for _, provider := range slices.Sorted(maps.Keys(members)) {
		kept, _ := picked[provider].(object)
		if lost := unlistedFields(members[provider], kept); len(lost) > 0 {
			notes = append(notes, fmt.Sprintf("%s's login for %.64q is imported without %.200s, since berth keeps only known fields with plain "+
				"values; if it does not work so, sign in inside the sandbox", agent, provider, strings.Join(lost, ", ")))
		}
	}
	return notes
}

// readOnHost returns no members for a file that is missing or empty.
func (f File) readOnHost(env protocol.Env) (members document, err error) {
	data, err := os.ReadFile(f.OnHost(env))
	text := protocol.DecodeText(data)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(text)) == 0 {
		return document{}, nil
	}
	if err == nil {
		members, err = open(text)
	}
	if err != nil {
		return document{}, protocol.Errorf(protocol.KindInvalidConfig, "cannot read a login from %s: %v", f.OnHost(env), err).
			WithHint("mend that file, or log in with `berth login add`")
	}
	return members, nil
}

// OnHost is where a user with that environment has the file.
func (f File) OnHost(env protocol.Env) string {
	return cmp.Or(f.Moved.In(env), filepath.Join(env.Get("HOME"), f.Path))
}

// Remove takes one agent's login out of a profile, or with "" deletes it. It returns what went.
func (p *Profiles) Remove(name, agent string) (logins []protocol.Login, err error) {
	err = p.edit(name, func(entries map[string]entry) bool {
		logins = slices.DeleteFunc(p.loginsIn(name, entries), func(l protocol.Login) bool { return l.Agent != cmp.Or(agent, l.Agent) })
		before := len(entries)
		for owner, files := range p.Files {
			for _, file := range files {
				if owner == cmp.Or(agent, owner) {
					delete(entries, file.Path)
				}
			}
		}
		return len(entries) < before
	})
	return logins, err
}

// load leaves v as it is if there is no file.
func load(path string, v any) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var header struct{ Format int }
	switch {
	case err != nil:
		return err
	case json.Unmarshal(text, &header) == nil && header.Format > format:
		return fmt.Errorf("%s was written by a newer berth", path)
	case json.Unmarshal(text, v) != nil:
		// The decoder's own words could quote a secret.
		return protocol.Errorf(protocol.KindFailed, "%s is damaged", path).WithHint("delete it, and log in again")
	}
	return nil
}

func save(path string, v any) error {
	text, err := json.MarshalIndent(v, "", "  ")
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return err
	}
	return atomicwriter.WriteFile(path, append(text, '\n'), 0o600)
}
