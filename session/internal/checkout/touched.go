package checkout

import (
	"context"
	"crypto/sha1" //nolint:gosec // git names its objects with it
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const (
	// maxTouched bounds the files of one sandbox that are compared with others'.
	maxTouched  = 200_000
	touchedFile = "touched.json"
)

// Touched holds the project's files that a sandbox has changed, by their path in the user's tree.
type Touched map[string]Touch

// Touch is one such file.
type Touch struct {
	// Inside is its path there, and Base its blob at the base, or "".
	Inside string `json:"inside"`
	Base   string `json:"base,omitempty"`
	// Same says that the user's file is as in the sandbox. Agreed is the value that Own had when that was last so, as after an apply.
	Same   bool   `json:"same,omitempty"`
	Agreed string `json:"agreed,omitempty"`
	// Stamp changes whenever the user's file does. Own is that file's SHA-256, or "" if it is as at the base.
	Stamp string `json:"stamp,omitempty"`
	Own   string `json:"own,omitempty"`
}

// Contested reports whether the user has changed the file too, in a way that the sandbox has not had.
func (t Touch) Contested() bool { return t.Own != "" && t.Own != t.Agreed }

// addTouch records a changed file, unless its repository is not the project's.
func (s State) addTouch(touched Touched, f found, name, base string) {
	below, err := filepath.Rel(s.Tree, f.Tree)
	if err != nil || !filepath.IsLocal(below) || !fs.ValidPath(name) || len(name) > 1024 || len(touched) == maxTouched {
		return
	}
	if _, known := touched[path.Join(below, name)]; !known {
		touched[path.Join(below, name)] = Touch{Inside: path.Join(s.TreeOf(f.Repo), name), Base: base}
	}
}

// Touched lists the changed files for the overlaps.
func (r *Review) Touched(ctx context.Context) (Touched, error) {
	touched := Touched{}
	for _, p := range r.parts {
		bases, err := p.Bases(ctx)
		if err != nil {
			return nil, err
		}
		for name, base := range bases {
			if !base.IsGitlink() {
				r.live.addTouch(touched, p.found, name, base.ID)
			}
		}
	}
	return touched, nil
}

// LoadTouched returns what was last saved. The file is only a cache, so a damaged one counts as empty.
func (c *Host) LoadTouched() Touched {
	var touched Touched
	if text, err := os.ReadFile(filepath.Join(c.Dir, touchedFile)); err != nil || json.Unmarshal(text, &touched) != nil || touched == nil {
		return Touched{}
	}
	return touched
}

// SaveTouched keeps the files for when the sandbox is stopped.
func (c *Host) SaveTouched(touched Touched) error {
	text, err := json.Marshal(touched)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(c.Dir, touchedFile), text, 0o600)
}

// clockLag is how far a file's time can lag behind the clock.
const clockLag = 20 * time.Millisecond

// MayHaveTouched reports whether the sandbox may have changed, since a time, one of another's files that is not among its known ones.
// It runs no git, and goes by the files' times. Only in a worktree can it rule that out.
func (s State) MayHaveTouched(files, known Touched, since time.Time) bool {
	if !s.HasWorktree() {
		return len(files) > 0
	}
	root, err := os.OpenRoot(s.HostPath)
	if err != nil {
		return true
	}
	defer root.Close()
	for name, t := range files {
		if _, isKnown := known[name]; isKnown {
			continue
		}
		// A file that the other has added is missing from any sandbox that has left it alone.
		changed, err := changeTime(root, name)
		if err == nil && changed.After(since.Add(-clockLag)) || err != nil && (t.Base != "" || !errors.Is(err, fs.ErrNotExist)) {
			return true
		}
	}
	return false
}

func changeTime(root *os.Root, name string) (time.Time, error) {
	dir, err := root.OpenFile(path.Dir(name), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return time.Time{}, err
	}
	defer dir.Close()
	var info unix.Stat_t
	err = unix.Fstatat(int(dir.Fd()), path.Base(name), &info, unix.AT_SYMLINK_NOFOLLOW)
	return time.Unix(0, info.Ctim.Nano()), err
}

// Contest compares the files with the user's own. The hashes in earlier are reused for files that have not changed.
// Without a guest, a file counts as the same on both sides only if it was so before.
func (c *Host) Contest(ctx context.Context, touched, earlier Touched) (Touched, error) {
	return c.contest(ctx, touched, earlier, func(t Touch) bool { return t.Same && t.Own == t.Agreed })
}

// Contest is Host.Contest, but reads the sandbox's files to see which are the same as the user's.
func (c *Live) Contest(ctx context.Context, touched, earlier Touched) (Touched, error) {
	return c.contest(ctx, touched, earlier, func(t Touch) bool { return t.Own != "" && t.Own == c.insideVersion(ctx, t.Inside) })
}

func (c *Host) contest(ctx context.Context, touched, earlier Touched, same func(Touch) bool) (Touched, error) {
	if len(touched) == 0 || c.SharesUserTree() || c.Tree == c.CommonDir {
		return touched, nil
	}
	root, err := os.OpenRoot(c.Tree)
	if err != nil {
		return touched, err
	}
	defer root.Close()
	touched = maps.Clone(touched)
	var unsure []string
	for name, t := range touched {
		old := earlier[name]
		t.Stamp, t.Own, t.Agreed = stampIn(root, name), old.Own, old.Agreed
		if t.Stamp != old.Stamp || t.Base != old.Base {
			var regular bool
			t.Own, regular = ownVersion(root, name, t.Base)
			if t.Own != "" && t.Base != "" && regular {
				unsure = append(unsure, name)
			}
		}
		touched[name] = t
	}
	err = c.dropFiltered(ctx, touched, unsure)
	for name, t := range touched {
		t.Same = same(t)
		if t.Same {
			t.Agreed = t.Own
		}
		touched[name] = t
	}
	return touched, err
}

// absent stands for the hash of a file that is not there.
const absent = "absent"

func stampIn(root *os.Root, name string) string {
	info, err := root.Lstat(name)
	if err != nil {
		return absent
	}
	return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano())
}

// ownVersion returns the SHA-256 of the user's file or link, or "" if its bytes are those of the blob base.
func ownVersion(root *os.Root, name, base string) (hash string, regular bool) {
	var content io.Reader
	info, err := root.Lstat(name)
	if err == nil && info.Mode().IsRegular() {
		if file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
			defer file.Close()
			content, regular = io.LimitReader(file, info.Size()), true
		}
	} else if target, linkErr := root.Readlink(name); err == nil && linkErr == nil {
		content = strings.NewReader(target)
	}
	if content == nil {
		if base == "" {
			return "", false
		}
		return absent, false
	}
	plain, blob := sha256.New(), sha256.New()
	if len(base) == 2*sha1.Size {
		blob = sha1.New() //nolint:gosec // see the import
	}
	fmt.Fprintf(blob, "blob %d\x00", info.Size())
	if _, err := io.Copy(io.MultiWriter(plain, blob), content); err == nil && hex.EncodeToString(blob.Sum(nil)) == base {
		return "", regular
	}
	return hex.EncodeToString(plain.Sum(nil)), regular
}

func (c *Live) insideVersion(ctx context.Context, file string) string {
	info, err := c.Guest.Stat(ctx, file)
	switch {
	case err != nil || info.Type == protocol.FileDirectory:
		return absent
	case info.Type == protocol.FileSymlink:
		return fmt.Sprintf("%x", sha256.Sum256([]byte(info.Target)))
	}
	content, _ := c.Guest.ReadHashed(ctx, file, 0, 0) // what cannot be read counts as different
	return content.Hash
}

// dropFiltered clears Own where the user's file differs from the base only by line endings or git-lfs.
func (c *Host) dropFiltered(ctx context.Context, touched Touched, names []string) error {
	if len(names) == 0 {
		return nil
	}
	tree, err := c.userTree(ctx)
	if err != nil {
		return err
	}
	var list strings.Builder
	for _, name := range names {
		list.WriteString(git.Quote(name) + "\n")
	}
	out, err := tree.WithInput(list.String()).Output(ctx, "hash-object", "--stdin-paths")
	for i, id := range strings.Fields(out) {
		if i < len(names) && touched[names[i]].Base == id {
			t := touched[names[i]]
			touched[names[i]] = Touch{Inside: t.Inside, Base: t.Base, Stamp: t.Stamp}
		}
	}
	return err
}
