package checkout

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// lfsObject is where git-lfs keeps a file, below a git directory.
func lfsObject(id string) string { return path.Join("lfs/objects", id[:2], id[2:4], id) }

// setUpLFS returns the settings that make git-lfs work inside, if it is there and needed.
func (c *Live) setUpLFS(ctx context.Context) (git.Config, error) {
	var settings git.Config
	for _, r := range c.Repos {
		if !r.LFS {
			continue
		}
		h, err := c.open(ctx, r.CommonDir)
		if err != nil {
			return nil, err
		}
		inside := git.Inside(c.Guest, "/").Run(ctx, "lfs", "version") == nil
		if inside {
			settings = append(slices.Clone(git.LFSFilter), [2]string{"lfs.skipDownloadErrors", "true"})
		}
		switch {
		case inside && h.LFS:
		case c.SharesUserTree():
			if !inside {
				c.warn("git-lfs is not in the sandbox, so git there would commit large files as they are")
			}
		case !h.LFS:
			c.warn("git-lfs is not installed, so large files are only pointers")
		default:
			c.warn("git-lfs is not in the sandbox, so large files are only pointers")
			if err := c.backToPointers(ctx, r); err != nil {
				return nil, err
			}
		}
	}
	return settings, nil
}

// backToPointers undoes the host's checkout of large files, which a git without the filter would commit whole.
func (c *Live) backToPointers(ctx context.Context, r Repo) error {
	if !c.HasWorktree() {
		return nil
	}
	paths, err := c.inside(r).Fields(ctx, "ls-files", "-z", "--", ":(attr:filter=lfs)")
	if err != nil && !errors.Is(err, git.ErrNotInside) {
		return err
	}
	var present []string
	for _, name := range paths {
		if c.Guest.Remove(ctx, path.Join(c.dir(r), name), false) == nil {
			present = append(present, name)
		}
	}
	if len(present) == 0 {
		return nil
	}
	return c.inside(r).WithInput(strings.Join(present, "\x00")).Run(ctx, "checkout-index", "-u", "-z", "--stdin")
}

// sendLFS copies the large files of a commit into a sandbox that owns its objects.
func (c *Live) sendLFS(ctx context.Context, h *git.Host, r Repo, commit string) error {
	if !r.LFS || !h.LFS {
		return nil
	}
	listing, err := h.Output(ctx, "lfs", "ls-files", "--long", commit)
	if err != nil {
		return err
	}
	var names []string
	for line := range strings.Lines(listing) {
		if id, _, _ := strings.Cut(line, " "); git.IsID(id) {
			names = append(names, lfsObject(id))
		}
	}
	root, err := os.OpenRoot(h.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return c.Guest.CopySome(ctx, root, names, r.GitDir)
}

// receiveLFS copies back the large files that the host does not have. Without them its merge would fail.
func (c *Live) receiveLFS(ctx context.Context, h *git.Host, r Repo) error {
	store := path.Join(r.GitDir, "lfs/objects")
	if _, err := c.Guest.Stat(ctx, store); protocol.IsKind(err, protocol.KindNotFound) {
		return nil
	}
	found, err := review.RunTool(ctx, c.Guest, "find", store, "-type", "f")
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(h.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	for line := range strings.Lines(found) {
		id := path.Base(strings.TrimSpace(line))
		if len(id) != 2*sha256.Size || !git.IsID(id) || fileset.Exists(filepath.Join(h.Dir, lfsObject(id))) {
			continue
		}
		content := &verified{ctx: ctx, client: c.Guest, path: path.Join(r.GitDir, lfsObject(id)), id: id, hash: sha256.New()}
		if err := root.MkdirAll(path.Dir(lfsObject(id)), 0o777); err != nil {
			return err
		}
		if err := archive.Replace(archive.Place{Root: root, Path: lfsObject(id)}, 0o644, content); err != nil {
			return fmt.Errorf("copy a large file back: %w", err)
		}
	}
	return nil
}

// verified reads a file inside, and fails at its end unless it has the hash that it is named after.
type verified struct {
	ctx      context.Context
	client   *guest.Client
	path, id string
	hash     hash.Hash
	offset   int64
	part     protocol.ReadResult
}

func (v *verified) Read(p []byte) (n int, err error) {
	if len(v.part.Data) == 0 && !v.part.EOF {
		if v.part, err = v.client.Read(v.ctx, v.path, v.offset, 4<<20); err != nil {
			return 0, err
		}
		v.offset += int64(len(v.part.Data))
		v.hash.Write(v.part.Data)
	}
	if len(v.part.Data) > 0 {
		n = copy(p, v.part.Data)
		v.part.Data = v.part.Data[n:]
		return n, nil
	}
	if hex.EncodeToString(v.hash.Sum(nil)) != v.id {
		return 0, fmt.Errorf("%s does not match its name", v.path)
	}
	return 0, io.EOF
}
