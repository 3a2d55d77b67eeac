// Package objects is the bare git repository in which one project's checkpoints keep their trees and contents. Git gives them
// sharing, compression and diffs. The repository has no refs: whoever collects its garbage names the trees that must stay.
package objects

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/git"
)

// settings make writing cheap, since a turn waits for it. Collect finds the deltas later.
var settings = git.Config{
	{"core.compression", "1"}, {"core.bigFileThreshold", "8m"}, {"fastimport.unpackLimit", "0"}, {"pack.writeReverseIndex", "false"},
	{"pack.threads", "1"}, {"pack.windowMemory", "64m"},
	// Nothing is ever checked out, and these would refuse some of the names that users have.
	{"core.protectNTFS", "false"}, {"core.protectHFS", "false"},
}

// Repository is one such repository. It is safe for concurrent use.
type Repository struct {
	Dir string
	// users is read-locked by whoever relies on an object that no saved checkpoint has yet, or may lose meanwhile. It is only
	// ever write-locked with TryLock, so a sandbox that hangs with it delays no other.
	users sync.RWMutex
	// initMu is held while the repository is made.
	initMu sync.Mutex
}

// Session is a use of the repository, during which none of its objects goes.
type Session struct {
	*git.Host
	caller  backends.Caller
	release func()
}

// Open makes the repository if need be. The caller must call Close.
func (r *Repository) Open(caller backends.Caller) (*Session, error) {
	h, err := git.OpenPrivate(caller, r.Dir)
	if err != nil {
		return nil, err
	}
	r.users.RLock()
	r.initMu.Lock()
	defer r.initMu.Unlock()
	if !git.IsPrivate(r.Dir) {
		if err := errors.Join(os.MkdirAll(r.Dir, 0o700), git.InitPrivate(r.Dir, settings)); err != nil {
			r.users.RUnlock()
			return nil, err
		}
	}
	return &Session{h, caller, r.users.RUnlock}, nil
}

// Close ends the session.
func (s *Session) Close() { s.release() }

func (r *Repository) packDir() string { return filepath.Join(r.Dir, "objects", "pack") }

// Usage returns the bytes that the repository takes, and the number of its packs.
func (r *Repository) Usage() (size int64, packs int) {
	files, _ := os.ReadDir(r.packDir()) // there may be none
	for _, file := range files {
		if info, err := file.Info(); err == nil {
			size += info.Size()
		}
		if strings.HasSuffix(file.Name(), ".pack") {
			packs++
		}
	}
	return size, packs
}

// SizeOf returns the bytes that these trees take together.
func (s *Session) SizeOf(ctx context.Context, trees []string) (int64, error) {
	out, err := s.WithInput(lines(trees)).Line(ctx, "rev-list", "--objects", "--disk-usage", "--stdin")
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(out, 10, 64)
}

func lines(ids []string) string {
	var text strings.Builder
	for _, id := range ids {
		text.WriteString(id + "\n")
	}
	return text.String()
}

// A collection waits up to idleTimeout for a moment when no session is open.
const idleTimeout, idleInterval = 30 * time.Second, 20 * time.Millisecond

// ErrInUse is the error of a collection that found no such moment.
var ErrInUse = errors.New("the checkpoints are in use")

// WhenIdle calls act at a moment when no session is open. Sessions that begin meanwhile wait for it.
func (r *Repository) WhenIdle(ctx context.Context, act func() error) error {
	for deadline := time.Now().Add(idleTimeout); !r.users.TryLock(); {
		if time.Now().After(deadline) || !async.Sleep(ctx, idleInterval) {
			return errors.Join(ctx.Err(), ErrInUse)
		}
	}
	defer r.users.Unlock()
	return act()
}

// Collect packs the trees that roots returns, and deletes all else. Two calls must not overlap.
// The long part runs beside other sessions, and only what they have added meanwhile is packed without them.
func (r *Repository) Collect(ctx context.Context, caller backends.Caller, roots func() ([]string, error)) error {
	h, err := git.OpenPrivate(caller, r.Dir)
	if err != nil {
		return err
	}
	first, err := roots()
	if err != nil {
		return err
	}
	main, err := r.pack(ctx, h, lines(first))
	if err != nil {
		return err
	}
	return r.WhenIdle(ctx, func() error {
		all, err := roots()
		if err != nil {
			return err
		}
		keep := []string{main}
		if added := slices.DeleteFunc(all, func(tree string) bool { return slices.Contains(first, tree) }); len(added) > 0 {
			rest, err := r.pack(ctx, h, lines(added)+"--not\n"+lines(first))
			if err != nil {
				return err
			}
			keep = append(keep, rest)
		}
		return r.deleteAllBut(keep)
	})
}

// pack writes a pack of revisions, and returns its name without an extension. A failure leaves nothing, since the disk may be full.
func (r *Repository) pack(ctx context.Context, h *git.Host, revisions string) (string, error) {
	id, err := h.WithInput(revisions).ID(ctx, "pack-objects", "--revs", "--quiet", "--delta-base-offset", "objects/pack/pack")
	if err != nil {
		err = errors.Join(err, removeMatching(r.packDir(), func(name string) bool { return strings.HasPrefix(name, "tmp_") }))
	}
	return "pack-" + id, err
}

func (r *Repository) deleteAllBut(packs []string) error {
	isLeftover := func(name string) bool { return strings.HasPrefix(name, scratchPrefix) }
	return errors.Join(removeMatching(r.Dir, isLeftover), removeMatching(r.packDir(), func(name string) bool {
		return !slices.Contains(packs, strings.TrimSuffix(name, filepath.Ext(name)))
	}))
}

func removeMatching(dir string, matches func(name string) bool) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if matches(entry.Name()) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}
