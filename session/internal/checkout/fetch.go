package checkout

import (
	"cmp"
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
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// maxBranches bounds the refs that one repository inside can put on the host.
const maxBranches = 1000

// Fetch brings every branch of every repository to the host, under the sandbox's remote name.
func (c *Live) Fetch(ctx context.Context) (protocol.FetchResult, error) {
	return c.fetch(ctx, true, func(found) bool { return true })
}

// fetch is Fetch for the repositories that are wanted. asked has the meaning that it has for Sync.
func (c *Live) fetch(ctx context.Context, asked bool, wanted func(found) bool) (protocol.FetchResult, error) {
	result := protocol.FetchResult{Refs: []protocol.FetchedRef{}}
	if c.SharesUserTree() {
		return result, nil
	}
	if c.task != nil {
		return c.fetchTask(ctx)
	}
	if err := c.syncAndWarn(ctx, asked); err != nil {
		return result, err
	}
	all, err := c.repositories(ctx)
	if err != nil {
		return result, err
	}
	// One repository that cannot be fetched does not hold up the others.
	var errs []error
	byHost := map[*git.Host][]protocol.FetchedRef{}
	for _, f := range slices.DeleteFunc(all, func(f found) bool { return !wanted(f) }) {
		h, refs, err := c.fetchRepo(ctx, f)
		errs = append(errs, err)
		if err == nil {
			byHost[h], result.Refs = append(byHost[h], refs...), append(result.Refs, refs...)
		}
	}
	for h, refs := range byHost {
		errs = append(errs, c.remote().Track(ctx, h, refs))
	}
	return result, errors.Join(errs...)
}

// destination is the host's repository for a sandbox's: the one it came from, or else the project's.
func (c *Host) destination(ctx context.Context, f found) (*git.Host, error) {
	return c.open(ctx, cmp.Or(f.CommonDir, c.CommonDir))
}

var notInRefName = lazy.Regexp(`[^A-Za-z0-9_-]+`)

// refPrefix begins the host's refs for the branches of the repository with that Path.
func (c *Host) refPrefix(repo string) string {
	if c.ComesFromProject() || repo == "." {
		return c.remote().Prefix()
	}
	return c.remote().Prefix() + strings.Trim(notInRefName().ReplaceAllString(repo, "-"), "-") + "/"
}

func (c *Live) fetchRepo(ctx context.Context, f found) (*git.Host, []protocol.FetchedRef, error) {
	h, err := c.destination(ctx, f)
	if err != nil {
		return nil, nil, err
	}
	tips, known, err := c.tips(ctx, f)
	if err != nil {
		return nil, nil, err
	}
	shared, err := c.sharedTips(ctx, h)
	if err != nil {
		return nil, nil, err
	}
	prefix := c.refPrefix(f.Path)
	var wants []string
	var refs []protocol.FetchedRef
	for _, tip := range tips {
		// A branch that is still as it came from the host holds no work.
		if tip.Name == c.branchOf(f.Repo) || !c.isSeeded(ctx, tip.ID) {
			wants = append(wants, tip.ID)
			refs = append(refs, protocol.FetchedRef{Ref: prefix + tip.Name, SHA: tip.ID, Repository: f.label()})
		}
	}
	return h, refs, c.receive(ctx, h, f.Repo, wants, append(known, shared...))
}

// sharedTips lists commits that both sides are likely to have.
func (c *Host) sharedTips(ctx context.Context, h *git.Host) ([]string, error) {
	refs, err := h.Refs(ctx, string(c.pins()), c.remote().Prefix())
	tips := slices.Clone(c.allSeeds(ctx))
	for _, ref := range refs {
		tips = append(tips, ref.ID)
	}
	return tips, err
}

// tips returns a repository's branches by their short names, and a HEAD that is
// on none as "detached". known is where its remotes stand.
func (c *Live) tips(ctx context.Context, f found) (tips []git.Ref, known []string, err error) {
	repo := c.inside(f.Repo)
	refs, err := repo.Refs(ctx, git.Heads, "refs/remotes/")
	for _, ref := range refs {
		if name, isBranch := strings.CutPrefix(ref.Name, git.Heads); !isBranch {
			known = append(known, ref.ID)
		} else if !f.linked {
			tips = append(tips, git.Ref{Name: name, ID: ref.ID})
		}
	}
	if len(tips) > maxBranches {
		return nil, nil, protocol.Errorf(protocol.KindRefused, "%s has more than %d branches", c.TreeOf(f.Repo), maxBranches)
	}
	branch, branchErr := repo.Branch(ctx)
	head, headErr := repo.Commit(ctx, "HEAD")
	if branch == "" && head != "" {
		name := "detached"
		for slices.ContainsFunc(tips, func(tip git.Ref) bool { return tip.Name == name || strings.HasPrefix(tip.Name, name+"/") }) {
			name += "-head"
		}
		tips = append(tips, git.Ref{Name: name, ID: head})
	}
	return tips, known, errors.Join(err, branchErr, headErr)
}

// related reports whether a repository inside shares its history with its destination.
func (c *Live) related(ctx context.Context, f found) bool {
	h, err := c.destination(ctx, f)
	if err != nil || f.CommonDir != "" {
		return err == nil
	}
	// A failure here means that no relation could be shown.
	roots, _ := c.inside(f.Repo).Output(ctx, "rev-list", "--max-parents=0", "HEAD", "--")
	has, _ := h.Has(ctx, slices.DeleteFunc(strings.Fields(roots), func(id string) bool { return !git.IsID(id) }))
	return slices.ContainsFunc(has, func(id string) bool { return hostrepo.OnBranch(ctx, h, id) })
}

// mainRepo returns the place among all of the repository that is the project's.
func (c *Live) mainRepo(ctx context.Context, all []found) (int, error) {
	if c.ComesFromProject() {
		return 0, nil
	}
	var paths []string
	main := -1
	for i, f := range all {
		if !f.linked && !f.Submodule && cmp.Or(f.CommonDir, c.CommonDir) == c.CommonDir && c.related(ctx, f) {
			main, paths = i, append(paths, f.Path)
		}
	}
	if len(paths) != 1 {
		return -1, protocol.Errorf(protocol.KindUnsupported, "%s must hold exactly one clone of %s for that, and holds %d %s",
			c.Name, c.Tree, len(paths), fileset.Summary(paths)).
			WithHint("`berth fetch %s` brings the commits of all its repositories", c.Name).
			WithActions(protocol.ChangesFetch.Action("Fetch its commits", protocol.SandboxParams{Sandbox: c.ref()}))
	}
	return main, nil
}

// receive copies commits out of the sandbox, with their large files. known are commits that both sides may have.
func (c *Live) receive(ctx context.Context, h *git.Host, r Repo, wants, known []string) error {
	if c.SharesUserTree() || len(wants) == 0 {
		return nil
	}
	known = slices.DeleteFunc(append(known, r.Base), func(id string) bool { return id == "" })
	if err := h.Receive(ctx, c.inside(r), wants, known); err != nil {
		return fmt.Errorf("fetch from %s: %w", c.Name, err)
	}
	return c.receiveLFS(ctx, h, r)
}

// send copies a commit with its history and large files into the sandbox.
func (c *Live) send(ctx context.Context, h *git.Host, r Repo, tip string) error {
	if c.HasWorktree() && !c.Pooled {
		return c.pins().Keep(ctx, h, tip) // it reads the host's own objects
	}
	known, err := c.sharedTips(ctx, h)
	if err != nil {
		return err
	}
	if r.Base != "" {
		known = append(known, r.Base)
	}
	// A worktree reads the host's large files.
	if err := h.Send(ctx, c.inside(r), []string{tip}, known); err != nil || c.HasWorktree() {
		return err
	}
	return c.sendLFS(ctx, h, r, tip)
}

func (c *Live) syncAndWarn(ctx context.Context, asked bool) error {
	notes, err := c.Sync(ctx, asked)
	for _, note := range notes {
		c.Caller.Warn(note)
	}
	return err
}

// lfsObject is where git-lfs keeps a file, below a git directory.
func lfsObject(id string) string { return path.Join("lfs/objects", id[:2], id[2:4], id) }

// lfsGitDir is the git directory inside that has a repository's large files.
func (r Repo) lfsGitDir() string { return cmp.Or(r.SharedGitDir, r.GitDir) }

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
			settings = slices.Clone(git.LFSFilter)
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
		if c.Guest.Remove(ctx, path.Join(c.TreeOf(r), name), false) == nil {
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
	return c.Guest.CopySome(ctx, root, names, r.lfsGitDir())
}

// receiveLFS copies back the large files that the host does not have. Without them its merge would fail.
func (c *Live) receiveLFS(ctx context.Context, h *git.Host, r Repo) error {
	store := path.Join(r.lfsGitDir(), "lfs/objects")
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
		content := &verified{ctx: ctx, client: c.Guest, path: path.Join(r.lfsGitDir(), lfsObject(id)), id: id, hash: sha256.New()}
		if err := root.MkdirAll(path.Dir(lfsObject(id)), 0o777&^os.FileMode(h.Umask())); err != nil {
			return err
		}
		if err := archive.Replace(archive.Place{Root: root, Path: lfsObject(id)}, 0o666&^os.FileMode(h.Umask()), content); err != nil {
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
