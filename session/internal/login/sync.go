package login

import (
	"bytes"
	"context"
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
	"github.com/berth/berth/session/internal/async"
)

// syncTimeout bounds one exchange of logins with a sandbox, and syncPause paces them.
const syncTimeout, syncPause = 5 * time.Second, 20 * time.Millisecond

// Syncer keeps the logins of one sandbox in step with its profile. It is safe for concurrent use.
type Syncer struct {
	profiles        *Profiles
	profile, ledger string
	changed         async.Signal

	syncMu sync.Mutex // is held during an exchange, and guards closed
	closed bool
}

// Syncer returns that of a sandbox with this profile, which may be none. ledger is a file in the sandbox's own directory.
func (p *Profiles) Syncer(profile, ledger string) *Syncer {
	return &Syncer{profiles: p, profile: profile, ledger: ledger, changed: async.NewSignal()}
}

func (s *Syncer) hasProfile() bool { return s.profile != "" && s.profile != protocol.NoProfile }

// ProfileChanged asks for an exchange in the background, if that profile is the sandbox's.
func (s *Syncer) ProfileChanged(profile string) {
	if profile == s.profile {
		s.changed.Notify()
	}
}

// Sync does one exchange, as Profiles.Sync describes. It does nothing if client is nil.
// Its error, like those that Connect reports, completes the sentence "the logins of the sandbox ...".
func (s *Syncer) Sync(ctx context.Context, client *guest.Client, refill bool) error {
	if client == nil || !s.hasProfile() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	if s.closed {
		return nil
	}
	if err := s.profiles.Sync(ctx, client, s.profile, s.ledger, refill); err != nil {
		return fmt.Errorf("are not in step with the profile %s: %w", s.profile, err)
	}
	return nil
}

// Connect syncs now, and then whenever either side changes, until life ends. Each new failure goes to warn.
func (s *Syncer) Connect(ctx, life context.Context, workers *async.Group, client *guest.Client, warn func(error)) {
	if !s.hasProfile() {
		return
	}
	last := ""
	report := func(err error) {
		if err != nil && err.Error() != last && life.Err() == nil && !async.IsClosed(client.Done()) {
			last = err.Error()
			warn(err)
		}
	}
	if next, err := client.Notify(ctx, s.profiles.Paths()); err != nil {
		report(fmt.Errorf("cannot be watched: %w", err))
	} else {
		workers.Go(func() {
			for next() == nil {
				s.changed.Notify()
			}
		})
	}
	report(s.Sync(ctx, client, true))
	workers.Go(func() {
		for async.Sleep(life, syncPause) {
			select {
			case <-s.changed:
				report(s.Sync(life, client, false))
			case <-life.Done():
			}
		}
	})
}

// Close waits for an exchange under way and allows no more, so that the ledger's directory can be deleted.
func (s *Syncer) Close() {
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	s.closed = true
}

// ledger holds, for one sandbox, a hash of each login as it was when it last agreed with the profile.
type ledger struct {
	Format int `json:"format"`
	// Agreed is by a file's path, followed by "#" and the provider if the file has several.
	Agreed map[string]string `json:"agreed"`
}

// of returns the hashes of one file's parts.
func (l ledger) of(file File) map[string]string {
	agreed := map[string]string{}
	for key, sum := range l.Agreed {
		if owner, part, _ := strings.Cut(key, "#"); owner == file.Path {
			agreed[part] = sum
		}
	}
	return agreed
}

func hash(login string) string {
	if login == "" {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(login)))
}

// Paths lists the files inside that Sync looks at.
func (p *Profiles) Paths() (paths []string) {
	for _, files := range p.Files {
		for _, file := range files {
			paths = append(paths, file.inside())
		}
	}
	return paths
}

func (f File) inside() string { return path.Join(guest.Home, f.Path) }

// Sync gives a profile the logins that are new in a sandbox, and the sandbox the
// rest. A login that has gone from the sandbox never leaves the profile, and comes
// back only with refill, so that logging out works. One that has only lost its secrets
// comes back at once. ledgerFile is the sandbox's own. Calls for one sandbox must not overlap.
func (p *Profiles) Sync(ctx context.Context, client *guest.Client, name, ledgerFile string, refill bool) error {
	var before ledger
	if err := load(ledgerFile, &before); err != nil {
		return err
	}
	after := ledger{Format: format, Agreed: map[string]string{}}
	files := slices.Concat(slices.Collect(maps.Values(p.Files))...)
	agreed, errs := make([]map[string]string, len(files)), make([]error, len(files))
	var exchanges sync.WaitGroup
	for i, file := range files {
		exchanges.Go(func() {
			if agreed[i], errs[i] = p.syncFile(ctx, client, name, file, before.of(file), refill); errs[i] != nil {
				agreed[i] = before.of(file)
			}
		})
	}
	exchanges.Wait()
	for i, file := range files {
		for part, sum := range agreed[i] {
			after.Agreed[strings.TrimSuffix(file.Path+"#"+part, "#")] = sum
		}
	}
	if !maps.Equal(after.Agreed, before.Agreed) {
		errs = append(errs, save(ledgerFile, after))
	}
	return errors.Join(errs...)
}

// syncFile returns what is agreed afterwards.
func (p *Profiles) syncFile(
	ctx context.Context, client *guest.Client, name string, file File, agreed map[string]string, refill bool,
) (map[string]string, error) {
	data, err := read(ctx, client, file.inside())
	if err != nil {
		return nil, err
	}
	members, err := open(data)
	if errors.Is(err, errTooManyMembers) {
		return nil, fmt.Errorf("read %s: %w", file.inside(), err)
	}
	// A file that is being written in place is looked at again when that ends.
	if err != nil && data != nil && !refill {
		return agreed, nil
	}
	inside := file.split(file.Fields.pick(members))
	fresh := maps.Clone(inside)
	maps.DeleteFunc(fresh, func(part, login string) bool { return hash(login) == agreed[part] })
	var written time.Time
	if len(fresh) > 0 {
		info, _ := client.Stat(ctx, file.inside()) // without a time, the profile's is the newer
		written = info.ModTime
	}
	wanted, err := p.offer(name, file, fresh, agreed, written)
	if err != nil {
		return nil, err
	}
	after := map[string]string{}
	for part, login := range wanted {
		after[part] = hash(login)
		if inside[part] == "" && after[part] == agreed[part] && !refill {
			delete(wanted, part)
		}
	}
	if maps.Equal(wanted, inside) {
		return after, nil
	}
	// Some agents take the file's being there for a login.
	file.Fields.inject(members, wanted.join())
	if len(members) == 0 {
		return after, client.Remove(ctx, file.inside(), false)
	}
	return after, write(ctx, client, file.inside(), members)
}

// offer gives a profile the logins that have changed in a sandbox's file, and returns all that it then has for that file.
func (p *Profiles) offer(name string, file File, fresh parts, agreed map[string]string, written time.Time) (stored parts, err error) {
	err = p.edit(name, func(entries map[string]entry) (changed bool) {
		p.learn(fresh.join())
		stored = file.split(decode(entries[file.Path].Login))
		for part, login := range fresh {
			// If both have changed, the later one counts.
			overtaken := stored[part] != "" && hash(stored[part]) != agreed[part] && written.Before(entries[file.Path].UpdatedAt)
			if login != stored[part] && (!overtaken || isRemnant(stored[part], login)) && stored.put(part, login) {
				changed = true
			}
		}
		if changed {
			entries[file.Path] = entry{canonical(stored.join()), time.Now().UTC()}
		}
		return changed
	})
	return stored, err
}

// Seed sets fields in a JSON file in the home, and keeps all else. fields is given the file as it is. A broken one is left alone.
func Seed(ctx context.Context, client *guest.Client, name string, fields func(current []byte) map[string]any) error {
	name = path.Join(guest.Home, name)
	data, err := read(ctx, client, name)
	members, broken := open(data)
	if err != nil || broken != nil && data != nil {
		return err
	}
	if changed, err := members.merge(fields(data)); err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	} else if !changed {
		return nil
	}
	return write(ctx, client, name, members)
}

// read returns nil for a file that is not there.
func read(ctx context.Context, client *guest.Client, name string) ([]byte, error) {
	content, err := client.Read(ctx, name, 0, maxFile)
	switch {
	case protocol.IsKind(err, protocol.KindNotFound):
		return nil, nil
	case err == nil && !content.EOF:
		err = fmt.Errorf("%s is larger than %d MiB", name, maxFile>>20)
	}
	return append([]byte{}, content.Data...), err
}

func write(ctx context.Context, client *guest.Client, name string, members document) error {
	_, err := client.WriteWith(ctx, name, bytes.NewReader(append(members.text(), '\n')), guest.WriteOptions{Mode: 0o600})
	return err
}
