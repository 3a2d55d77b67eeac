package login

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
)

// Timeout bounds the reading or the writing of a sandbox's login files.
const Timeout = 5 * time.Second

// Exchange is one pass over the login files of a sandbox.
type Exchange struct {
	Client *guest.Client
	Link   Link
	// Profile may be none. Ledger is a file in the sandbox's own directory, and Salt is for its placeholders.
	Profile, Ledger, Salt string
	// Agents are those whose logins the sandbox gets. It loses what it has of the profile's other logins.
	Agents []string
	// Refill brings back the profile's logins that were deleted inside. Without it they stay away, so that logging out works.
	Refill bool
	// SetAside also takes out the logins that were made inside, and PutBack returns them.
	SetAside, PutBack bool
}

// Status is what a sandbox has of one agent's logins.
type Status struct {
	// LoggedIn says that it has one that the agent can use.
	LoggedIn bool
	Loans    []Loan
	// Providers names those that it has a login for. Inside names those whose tokens it got from the profile, and
	// sends by itself, and Hosts the servers that those logins name. A login that was made inside opens no host.
	Providers, Inside, Hosts []string
	// Withheld names the providers whose keys the sandbox cannot be given.
	Withheld []string
	// Own names the logins that were made inside, by provider, or by "" for an agent that has only one. NewOwn says that one is new.
	Own    []string
	NewOwn bool

	// inside has the logins that were found, by their file's path.
	inside map[string]parts
}

// Paths lists the files inside that Sync looks at.
func (p *Profiles) Paths() (paths []string) {
	for _, files := range p.Files {
		for _, file := range files {
			paths = append(paths, file.pathInside())
		}
	}
	return paths
}

// Sync gives a sandbox the logins that it is to have, and takes the profile's others out. A login that was made inside stays there,
// and takes the place of the profile's. The result lacks the agents whose files could not be read. Calls for one sandbox must not overlap.
func (p *Profiles) Sync(ctx context.Context, x Exchange) (map[string]Status, error) {
	before := newLedger()
	if err := load(x.Ledger, &before); err != nil {
		return nil, err
	}
	var syncs []*agentSync
	var reading sync.WaitGroup
	for _, agent := range slices.Sorted(maps.Keys(p.Files)) {
		a := &agentSync{Exchange: x, profiles: p, agent: agent, before: before, after: newLedger()}
		syncs = append(syncs, a)
		reading.Go(func() { a.err = a.plan(ctx) })
	}
	reading.Wait()
	// A login that was made inside must be on the host's disk before it is taken out.
	if x.SetAside {
		kept := before
		kept.Own = merged(p, syncs).Own
		if !kept.equal(before) {
			if err := save(x.Ledger, kept); err != nil {
				return nil, err
			}
		}
	}
	statuses, errs := map[string]Status{}, []error{}
	var unchecked error
	for _, a := range syncs {
		if a.err == nil {
			a.err = a.write(ctx)
		}
		if a.err == nil {
			statuses[a.agent] = a.status
		} else if !errors.Is(a.err, errBeingWritten) {
			errs = append(errs, a.err)
		}
		unchecked = cmp.Or(unchecked, a.unchecked)
	}
	if after := merged(p, syncs); !after.equal(before) {
		errs = append(errs, save(x.Ledger, after))
	}
	return statuses, cmp.Or(errors.Join(errs...), unchecked)
}

// merged returns the next ledger. An agent whose sync has failed keeps its entries, and any login of its own that was found.
func merged(p *Profiles, syncs []*agentSync) ledger {
	all := newLedger()
	for _, a := range syncs {
		for _, file := range p.Files[a.agent] {
			if a.err == nil {
				all.take(a.after, file)
			} else {
				all.take(a.before, file)
				all.take(ledger{Own: a.after.Own}, file)
			}
		}
	}
	return all
}

// ErrUnchecked is Sync's error if all else has worked. That login counts as the sandbox's own until a later exchange has checked it.
var ErrUnchecked = errors.New("a renewal could not be checked")

// errBeingWritten is for a file that is not whole. It is looked at again when it next changes.
var errBeingWritten = errors.New("the file is being written")

// agentSync is an exchange for the files of one agent.
type agentSync struct {
	Exchange
	profiles      *Profiles
	agent         string
	before, after ledger
	files         []*openFile
	status        Status
	// err ends the exchange for this agent. unchecked says that a renewal is still to be checked.
	err, unchecked error
}

// openFile is a login file with the logins that it has, and those that the profile has for it.
type openFile struct {
	File
	members        document
	inside, stored parts
	// lostSecret says that a token or a key has been taken out.
	changed, lostSecret bool
}

// plan reads the files and edits them in memory.
func (a *agentSync) plan(ctx context.Context) error {
	names := map[string]bool{}
	a.status.inside = map[string]parts{}
	for _, file := range a.profiles.Files[a.agent] {
		f, err := a.open(ctx, file)
		if err != nil {
			return err
		}
		a.files, a.status.inside[file.Path] = append(a.files, f), maps.Clone(f.inside)
		for _, part := range slices.Concat(slices.Collect(maps.Keys(f.inside)), slices.Collect(maps.Keys(f.stored))) {
			names[part] = true
		}
	}
	for _, part := range slices.Sorted(maps.Keys(names)) {
		a.planPart(ctx, part)
	}
	return nil
}

func (a *agentSync) open(ctx context.Context, file File) (*openFile, error) {
	data, err := read(ctx, a.Client, file.pathInside())
	if err != nil {
		return nil, err
	}
	f := &openFile{File: file}
	switch f.members, err = open(data); {
	case errors.Is(err, errTooManyMembers):
		return nil, fmt.Errorf("read %s: %w", file.pathInside(), err)
	case err != nil && data != nil && !a.Refill:
		return nil, errBeingWritten
	}
	f.inside = file.split(file.Fields.pick(f.members))
	for key, text := range a.before.Own {
		owner, part, _ := strings.Cut(key, "#")
		if owner != file.Path || hasSecret(f.inside[part]) {
			continue
		}
		if a.PutBack {
			members, _ := open([]byte(text)) // the host wrote it
			f.remove(part)
			maps.Copy(f.members, members)
			f.inside, f.changed = file.split(file.Fields.pick(f.members)), true
		} else if a.SetAside {
			a.after.Own[key] = text
		}
	}
	a.profiles.mu.Lock()
	a.profiles.learn(f.inside.join())
	a.profiles.mu.Unlock()
	f.stored, err = a.profiles.stored(a.Profile, file)
	return f, err
}

// planPart deals with one provider's login, or with the agent's only one, which may be spread over its files.
func (a *agentSync) planPart(ctx context.Context, part string) {
	own := map[*openFile]bool{}
	for _, f := range a.files {
		if hasSecret(f.inside[part]) && !a.isCopy(f, part) && !a.takeRenewal(ctx, f, part) {
			own[f] = true
		}
	}
	if len(own) > 0 {
		a.status.LoggedIn, a.status.Own = true, append(a.status.Own, part)
		a.status.Providers = append(a.status.Providers, part)
	}
	for _, f := range a.files {
		switch {
		case own[f]:
			a.keepOwn(f, part)
		case len(own) == 0 && slices.Contains(a.Agents, a.agent) && f.stored[part] != "":
			a.lend(f, part)
		// The name of an account that the user signed in to inside may be the same as the profile's.
		case a.isCopy(f, part) && (len(own) == 0 || hasSecret(f.inside[part]) || isStandIn(f.inside[part])):
			f.remove(part)
		}
	}
}

// isCopy reports whether a login inside has come from the profile, and has no refresh token or key that the profile never had.
func (a *agentSync) isCopy(f *openFile, part string) bool {
	login, key := f.inside[part], f.key(part)
	switch refresh := f.refreshToken(part, login); {
	case login == "":
		return false
	case hasSecret(login) && a.before.Refresh[key] == "" && f.hasMoreFields(part):
		return false // the profile lacks those, such as a company's server
	case hash(login) == a.before.Agreed[key]:
		return true
	case !hasSecret(login):
		return isStandIn(login)
	case f.describe(part, login).Handling == Withheld:
		return false // only the user can have brought it in
	case refresh != "" && (hash(refresh) == a.before.Refresh[key] || refresh == f.refreshToken(part, f.stored[part])):
		return true
	}
	return within(secrets(decode(login)), secrets(decode(f.stored[part])))
}

// hasMoreFields reports whether a login inside has fields that no profile keeps, or that the profile's copy of it lacks.
// It is false for an agent that has only one login.
func (f *openFile) hasMoreFields(part string) bool {
	kept := decode(f.inside[part])
	if stored := decode(f.stored[part]); within(secrets(kept), secrets(stored)) {
		kept = stored
	}
	listed, _ := kept[part].(object)
	return len(unlistedFields(f.members[part], listed)) > 0
}

// unlistedFields names the members of a provider's login that have a value, and are not among those that were kept.
func unlistedFields(login []byte, kept object) []string {
	written, _ := open(login) // what is no object has none
	return slices.DeleteFunc(slices.Sorted(maps.Keys(written)), func(name string) bool {
		return kept[name] != nil || string(written[name]) == `""` || string(written[name]) == "null"
	})
}

func (f File) refreshToken(part, login string) string {
	return at(login, f.describe(part, login).Refresh)
}

// takeRenewal reports whether a changed login has been accepted as a renewal of the one that was copied in.
func (a *agentSync) takeRenewal(ctx context.Context, f *openFile, part string) bool {
	key := f.key(part)
	if f.stored[part] == "" || a.before.Refresh[key] == "" && a.before.Agreed[key] != hash(f.stored[part]) {
		return false
	}
	renewed, err := a.profiles.acceptRenewal(ctx, a.Link, slot{a.Profile, f.Path, part}, f.File, f.inside[part])
	if err != nil {
		a.unchecked = fmt.Errorf("%w for %s: %w", ErrUnchecked, a.agent, err)
	}
	if renewed == "" {
		if err != nil {
			a.after.take(ledger{Agreed: only(a.before.Agreed, key), Refresh: only(a.before.Refresh, key)}, f.File)
		}
		return false
	}
	// The tokens inside are spent.
	f.stored[part] = renewed
	f.remove(part)
	return true
}

func only(all map[string]string, key string) map[string]string {
	if all[key] == "" {
		return nil
	}
	return map[string]string{key: all[key]}
}

// keepOwn records a login that was made inside, with the fields that berth does not know.
func (a *agentSync) keepOwn(f *openFile, part string) {
	members, key := document{}, f.key(part)
	for name := range decode(f.inside[part]) {
		members[name] = f.members[name]
	}
	a.after.Own[key] = string(members.text())
	a.status.NewOwn = a.status.NewOwn || a.before.Own[key] == ""
	if a.SetAside {
		f.remove(part)
	}
}

// lend gives the sandbox what it may have of one of the profile's logins.
func (a *agentSync) lend(f *openFile, part string) {
	wanted, key := f.stored[part], f.key(part)
	credential := f.describe(part, wanted)
	refresh := at(wanted, credential.Refresh)
	switch credential.Handling {
	case Withheld:
		a.status.Withheld = append(a.status.Withheld, credential.Provider)
		f.remove(part)
		return
	case Held:
		sum := hmac.New(sha256.New, []byte(a.Salt))
		fmt.Fprintf(sum, "login %q", key)
		loan := Loan{
			Target:      credential.Target,
			Placeholder: fmt.Sprintf("%s%x", egress.PlaceholderPrefix, sum.Sum(nil)[:16]),
			profiles:    a.profiles, agent: a.agent, file: f.File, slot: slot{a.Profile, f.Path, part}, link: a.Link,
		}
		a.status.Loans = append(a.status.Loans, loan)
		wanted, refresh = canonical(credential.StandIn(loan.Placeholder)), ""
	case Copied:
		a.status.Inside, a.status.Hosts = append(a.status.Inside, part), append(a.status.Hosts, credential.Hosts...)
		if refresh != "" {
			a.after.Refresh[key] = hash(refresh)
		}
	}
	a.status.LoggedIn = a.status.LoggedIn || hasSecret(f.stored[part])
	a.status.Providers = append(a.status.Providers, part)
	a.after.Agreed[key] = hash(wanted)
	login, asGiven := f.inside[part], hash(wanted) == a.before.Agreed[key]
	loggedOut := login == "" && asGiven && !a.Refill
	// Where refresh tokens do not rotate, each sandbox renews its own access token.
	renewedInside := asGiven && refresh != "" && f.refreshToken(part, login) == refresh && !isRemnant(login, wanted)
	if login == wanted || loggedOut || renewedInside {
		return
	}
	f.remove(part)
	for name, value := range decode(wanted) {
		f.members.set(name, value)
	}
	f.changed = true
}

// remove takes a login out of the file, and keeps all else.
func (f *openFile) remove(part string) {
	f.lostSecret = f.lostSecret || hasSecret(f.inside[part])
	for name := range decode(f.inside[part]) {
		delete(f.members, name)
		f.changed = true
	}
	delete(f.inside, part)
}

// write saves the files that have changed. A check of a renewal may have used up ctx, and the sandbox must still get the new tokens.
func (a *agentSync) write(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), Timeout)
	defer cancel()
	for _, f := range a.files {
		if f.lostSecret && f.Backups != "" && err == nil {
			if err = a.Client.Remove(ctx, path.Join(guest.Home, f.Backups), true); protocol.IsKind(err, protocol.KindNotFound) {
				err = nil
			}
		}
		switch {
		case !f.changed || err != nil:
		case len(f.members) == 0:
			// Some agents take the file's being there for a login.
			err = a.Client.Remove(ctx, f.pathInside(), false)
		default:
			err = write(ctx, a.Client, f.pathInside(), f.members)
		}
	}
	return err
}
