package checkpoint

import (
	"crypto/sha1" //nolint:gosec // git names objects by it
	"encoding/hex"
	"fmt"
	"hash"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/checkpoint/objects"
	"github.com/berth/berth/session/internal/git"
)

// kind says where a file's content is to be had. The values are stored.
type kind byte

const (
	// stored content is in the project's store, and original content in the commit that the sandbox was made from.
	stored   kind = 'f'
	original kind = 'o'
	// A file that set-up wrote, and a directory of dependencies, are left out because they can be made again.
	setUp      kind = 's'
	dependency kind = 'd'
	// notTaken is left out although it may be work, because it is too large or cannot be read.
	notTaken kind = 'n'
)

// node is what is at one path. It is zero if there is nothing.
type node struct {
	Mode snapshot.Mode
	Kind kind
	Size int64
	// ID is the content's blob, in hexadecimal. It is "" for a directory, and for a file that has not been read.
	ID string
	// ModTime is kept for a stored file, in nanoseconds. It does not make two nodes differ.
	ModTime int64
	// Stamp is that of the file on disk. Recent says that it cannot vouch for ID.
	Stamp  uint64
	Recent bool
}

func (n node) isDir() bool { return n.Mode.Type() == snapshot.Dir }

// isHeld reports whether the node can be written back.
func (n node) isHeld() bool { return n.Kind == stored || n.Kind == original }

// same reports whether two nodes are known to be alike. Of a file that is left out, only the stamp can tell.
func (n node) same(other node) bool {
	switch {
	case n.Mode != other.Mode:
		return false
	case n.Mode == 0:
		return true
	case n.isDir():
		return n.Kind == other.Kind
	case n.isHeld() && other.isHeld():
		return n.ID == other.ID && n.ID != ""
	}
	return n.Kind == other.Kind && n.Stamp == other.Stamp
}

// tree is the whole state of a sandbox, by key: the name of a root, followed by a path in that.
type tree map[string]node

// differences lists the keys at which two trees differ, in sorted order.
func differences(a, b tree) (keys []string) {
	for key, n := range a {
		if !n.same(b[key]) {
			keys = append(keys, key)
		}
	}
	for key, n := range b {
		if _, inBoth := a[key]; !inBoth && n.Mode != 0 {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

// delta is how a tree differs from the files of the sandbox's origins. A zero node in it is a deletion. Only this is stored.
type delta map[string]node

func (t tree) plus(d delta) tree {
	sum := make(tree, len(t)+len(d))
	maps.Copy(sum, t)
	for key, n := range d {
		sum[key] = n
		if n.Mode == 0 {
			delete(sum, key)
		}
	}
	return sum
}

// hasAbove reports whether a directory above key is of that kind.
func (t tree) hasAbove(key string, k kind) bool {
	for key = path.Dir(key); key != "."; key = path.Dir(key) {
		if t[key].Kind == k {
			return true
		}
	}
	return false
}

// Git refuses the name .git, and keeps neither empty directories nor most of a mode. So in a delta's git tree each node is
// a blob whose name begins with its kind and mode, as in o100644_name, and the directories above it are written _name.
// A stored file has its time there too, and one that is left out its stamp. All but stored files are the empty blob.

func (n node) edit(key string) objects.Edit {
	dir, name := path.Split(key)
	if dir != "" {
		dir = "_" + strings.ReplaceAll(dir[:len(dir)-1], "/", "/_") + "/"
	}
	about, id := fmt.Sprintf("%c%o", n.Kind, n.Mode), objects.EmptyBlob
	switch {
	case n.Mode == 0:
		about = "x"
	case n.isDir() || n.Kind == original:
	case n.Kind == stored:
		about, id = about+fmt.Sprintf("-%x", n.ModTime), n.ID
	default:
		about += fmt.Sprintf("-%x", n.Stamp)
	}
	return objects.Edit{Path: dir + about + "_" + name, ID: id}
}

// edits turns the git tree of one delta into that of another.
func edits(from, to delta) (all []objects.Edit) {
	unchanged := func(a, b node) bool {
		return a.same(b) && a.Kind == b.Kind && (a.Kind != stored || a.ModTime == b.ModTime)
	}
	for key, old := range from {
		if next, stays := to[key]; !stays || !unchanged(old, next) {
			all = append(all, objects.Edit{Path: old.edit(key).Path})
		}
	}
	for key, next := range to {
		if old, was := from[key]; !was || !unchanged(old, next) {
			all = append(all, next.edit(key))
		}
	}
	return all
}

// decode reads a delta from the listing of its git tree.
func decode(entries []git.TreeEntry, base tree) (delta, error) {
	d := delta{}
	for _, entry := range entries {
		if entry.Mode == git.ModeTree {
			continue
		}
		dir, leaf := path.Split(entry.Path)
		about, name, _ := strings.Cut(leaf, "_")
		key := strings.ReplaceAll("/"+dir, "/_", "/")[1:] + name
		if about == "x" {
			d[key] = node{}
			continue
		}
		modeText, stampText, hasStamp := strings.Cut(about[min(1, len(about)):], "-")
		mode, err := strconv.ParseUint(modeText, 8, 32)
		var stamp uint64
		if hasStamp && err == nil {
			stamp, err = strconv.ParseUint(stampText, 16, 64)
		}
		if err != nil || entry.Size < 0 {
			return nil, fmt.Errorf("a checkpoint is damaged at %q", entry.Path)
		}
		n := node{Mode: snapshot.Mode(mode), Kind: kind(about[0]), Stamp: stamp}
		if n.Kind == original {
			n.ID, n.Size = base[key].ID, base[key].Size
		} else if n.Kind == stored && !n.isDir() {
			n.ID, n.Size, n.ModTime, n.Stamp = entry.ID, entry.Size, int64(stamp), 0
		}
		d[key] = n
	}
	return d, nil
}

// blobHasher works out the id that git gives content of a known size.
type blobHasher struct{ hash.Hash }

func newBlobHasher(algorithm hash.Hash, size int64) blobHasher {
	fmt.Fprintf(algorithm, "blob %d\x00", size)
	return blobHasher{algorithm}
}

// newStoreHasher is for the store, which uses SHA-1 whatever the project does.
func newStoreHasher(size int64) blobHasher { return newBlobHasher(sha1.New(), size) } //nolint:gosec // as above

func (h blobHasher) id() string { return hex.EncodeToString(h.Sum(nil)) }
