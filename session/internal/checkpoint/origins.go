package checkpoint

import (
	"context"
	"fmt"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/git"
)

// origin is a commit whose files a sandbox started with. Its pool has them, so checkpoints store only what differs.
type origin struct {
	Repo   int    `json:"repo"`
	Key    string `json:"key"`
	Commit string `json:"commit"`
}

// originsOf lists those of a checkout whose pools have been filled.
func originsOf(c *checkout.Host) (origins []origin) {
	for i, pool := range c.OwnPools() {
		if r := c.Repos[i]; r.Origin != "" && pool.Exists() {
			origins = append(origins, origin{i, path.Join(workspaceRoot, r.Path), r.Origin})
		}
	}
	return origins
}

// holderOf returns the origin that a key belongs to. A submodule comes after what holds it.
func holderOf(origins []origin, key string) (holder origin) {
	for _, o := range origins {
		if strings.HasPrefix(key, o.Key+"/") {
			holder = o
		}
	}
	return holder
}

// listingLife is how long an origin's listing stays in memory after its last use.
const listingLife = 2 * time.Minute

// baseCache holds the files of origins, which most of a project's sandboxes have in common.
type baseCache struct {
	mu    sync.Mutex
	bases map[string]*base
}

// base is the files of some origins. Its trees are shared, and must not be changed.
type base struct {
	expiry *time.Timer
	// plain has the modes that git gives files under the common umask.
	plain tree

	mu     sync.Mutex
	umask  uint32
	masked tree
}

func (b *baseCache) get(ctx context.Context, c *checkout.Host, origins []origin) (*base, error) {
	key := fmt.Sprint(origins)
	var pools []*git.Host
	for _, o := range origins {
		pool, err := c.OpenPool(o.Repo)
		if err != nil {
			return nil, err
		}
		// Two partial clones of one commit may have different files.
		pools = append(pools, pool)
		if pool.IsPartial() {
			key += pool.Dir
		}
	}
	if known := b.lookUp(key, nil); known != nil {
		return known, nil
	}
	plain := tree{}
	for i, o := range origins {
		entries, err := pools[i].ListTree(ctx, o.Commit)
		if err != nil {
			return nil, fmt.Errorf("read the commit that the sandbox was made from: %w", err)
		}
		if i == 0 {
			plain = make(tree, len(entries))
		}
		addOriginals(plain, o.Key, entries)
	}
	return b.lookUp(key, &base{plain: plain}), nil
}

// lookUp returns the base with that key. If there is none it adds and returns fresh, which may be nil.
func (b *baseCache) lookUp(key string, fresh *base) *base {
	b.mu.Lock()
	defer b.mu.Unlock()
	if known := b.bases[key]; known != nil {
		known.expiry.Reset(listingLife)
		return known
	}
	if fresh == nil {
		return nil
	}
	if b.bases == nil {
		b.bases = map[string]*base{}
	}
	b.bases[key] = fresh
	fresh.expiry = time.AfterFunc(listingLife, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.bases, key)
	})
	return fresh
}

const commonUmask = 0o022

var plainModes = map[string]snapshot.Mode{
	"100644": snapshot.File | 0o644, "100755": snapshot.File | 0o755, "120000": snapshot.Link | 0o777,
	git.ModeTree: snapshot.Dir | 0o755, git.ModeGitlink: snapshot.Dir | 0o755,
}

func addOriginals(to tree, prefix string, entries []git.TreeEntry) {
	for _, entry := range entries {
		key, n := prefix+"/"+entry.Path, node{Mode: plainModes[entry.Mode], Kind: stored}
		switch {
		case n.isDir():
			to[key] = n
		case n.Mode != 0 && entry.Size >= 0:
			n.Kind, n.ID, n.Size = original, entry.ID, entry.Size
			to[key] = n
		}
	}
}

// withUmask returns the files as git checks them out under a umask.
func (b *base) withUmask(umask uint32) tree {
	if umask == commonUmask {
		return b.plain
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.masked == nil || b.umask != umask {
		b.umask, b.masked = umask, make(tree, len(b.plain))
		for key, n := range b.plain {
			if n.Mode.Type() != snapshot.Link {
				n.Mode = (n.Mode | commonUmask) &^ snapshot.Mode(umask)
			}
			b.masked[key] = n
		}
	}
	return b.masked
}

// usualUmask guesses the umask that most of the files were checked out under. A wrong guess only costs room.
func usualUmask(entries []snapshot.Entry) uint32 {
	counts, usual := map[uint32]int{}, uint32(commonUmask)
	for _, entry := range entries {
		if entry.Blob == "" || entry.Mode.Type() != snapshot.File {
			continue
		}
		umask := 0o666 &^ entry.Mode.Permissions()
		umask |= umask & 0o444 >> 2 // who may not read may not execute
		counts[umask]++
		if counts[umask] > counts[usual] {
			usual = umask
		}
	}
	return usual
}
