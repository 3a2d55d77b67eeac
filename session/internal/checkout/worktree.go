package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// On the host, a worktree checkout is an ordinary locked linked worktree, and so
// is each submodule in it. Inside, a private git directory is mounted at the path
// that its .git file names, and borrows the host's objects read-only.
//
// The host's entry under worktrees/ is written here and not by `git worktree
// add`, which picks the name itself and refuses a directory that has files: the
// name must be recorded first, and a restore has files.

// plainIndex keeps the index in a form that any git inside can read, so that it can be copied.
var plainIndex = []string{
	"-c", "core.splitIndex=false", "-c", "core.untrackedCache=false", "-c", "index.sparse=false",
	"-c", "index.skipHash=false", "-c", "index.version=2",
}

// syncedRef is the host's ref for the commit at which both sides last stood.
func (c *Host) syncedRef(i int) string { return c.pinPrefix() + "synced-" + strconv.Itoa(i) }

// Attach does the host's part of a new checkout. Where the layout does not depend
// on the files, they are still being written when it returns, so that the sandbox
// can start meanwhile. The caller must call written, which waits for them.
func (c *Host) Attach(ctx context.Context, w LayoutOptions) (written func() error, err error) {
	written = func() error { return nil }
	if !c.HasWorktree() {
		return written, nil
	}
	c.Caller.Progress("checking out "+c.Branch, 0)
	for i, r := range c.Repos {
		h, err := c.open(ctx, r.CommonDir)
		if err := errors.Join(err, written()); err != nil {
			return written, err
		}
		s, err := c.shape(ctx, h, r)
		private := c.ownPath("git", i)
		if err == nil {
			err = errors.Join(os.MkdirAll(private, 0o777), os.MkdirAll(c.Worktrees, 0o700), os.MkdirAll(c.dir(r), 0o777))
		}
		if err == nil {
			err = c.link(ctx, h, r, r.Base, s.sparse, s.files["info/sparse-checkout"])
		}
		if err != nil {
			return written, err
		}
		// The files take longest, and need neither the branch nor the rest.
		worktree := h.At(r.GitDir, c.dir(r))
		written = inBackground(func() error { return populate(ctx, worktree, r, private) })
		if err := c.seedWorktree(ctx, h, i, r, s); err != nil {
			return written, err
		}
	}
	if len(w.Hide)+len(w.Private)+len(w.Mounts) > 0 {
		err = written()
	}
	return written, err
}

// inBackground starts work, and returns what waits for its outcome, any number of times.
func inBackground(work func() error) func() error {
	outcome := make(chan error, 1)
	go func() { outcome <- work() }()
	return sync.OnceValue(func() error { return <-outcome })
}

func populate(ctx context.Context, worktree git.Repo, r Repo, private string) error {
	// With fewer files, more workers only take the cores that the sandbox needs to start.
	args := append([]string{
		"-c", fmt.Sprint("checkout.workers=", min(runtime.NumCPU(), 8)), "-c", "checkout.thresholdForParallelism=5000",
	}, plainIndex...)
	if err := worktree.Run(ctx, append(args, "read-tree", "--reset", "-u", r.Base)...); err != nil {
		return err
	}
	return copyIndex(filepath.Join(r.GitDir, "index"), filepath.Join(private, "index"))
}

// seedWorktree makes the branch, the pins and the git directory that the sandbox sees.
func (c *Host) seedWorktree(ctx context.Context, h *git.Host, i int, r Repo, s seed) error {
	s, err := c.addRefs(ctx, h, r, s, c.branchOf(r))
	if err != nil {
		return err
	}
	var u git.Updates
	c.pinSeeded(&u, s.tips)
	u.Set(c.syncedRef(i), r.Base)
	if !r.Submodule && c.OwnBranch {
		u.Move(git.Heads+c.Branch, "", r.Base)
	}
	if err := u.Apply(ctx, h.Repo, "create "+c.Name); err != nil {
		return err
	}
	s.files["objects/info/alternates"] = strings.Join(r.Stores, "\n") + "\n"
	private, pointer := c.ownPath("git", i), "gitdir: "+r.GitDir+"\n"
	return errors.Join(
		writeFiles(private, s.files), os.MkdirAll(filepath.Join(private, git.Heads), 0o755), os.MkdirAll(filepath.Join(private, "hooks"), 0o755),
		os.WriteFile(c.ownPath("gitfile", i), []byte(pointer), 0o644),
	)
}

// link makes a directory a worktree of the host's repository, on the sandbox's branch or else at head.
func (c *Host) link(ctx context.Context, h *git.Host, r Repo, head string, sparse git.Config, patterns string) error {
	// Checking that the branch is free and checking it out are one step.
	defer land(r.CommonDir)()
	files := map[string]string{
		"gitdir": filepath.Join(c.dir(r), ".git") + "\n", "commondir": "../..\n", "HEAD": head + "\n",
		"locked": "in use by the berth sandbox " + c.Name + "\n",
	}
	setHead := []string{"update-ref", "--no-deref", "HEAD", head}
	if !r.Submodule && !c.isReleased() {
		if !c.OwnBranch {
			if err := c.checkBranchFree(ctx, h); err != nil {
				return err
			}
		}
		files["HEAD"], setHead = "ref: "+git.Heads+c.Branch+"\n", []string{"symbolic-ref", "HEAD", git.Heads + c.Branch}
	}
	if sparse != nil {
		files["info/sparse-checkout"], files["config.worktree"] = patterns, sparse.String()
	}
	reftable := h.Config.Get("extensions.refstorage") == "reftable"
	if reftable {
		files["HEAD"], files["refs/heads"], files["reftable/tables.list"] = "ref: refs/heads/.invalid\n", "", ""
	}
	// A host git must never see half an entry.
	err := errors.Join(writeFiles(staging(r), files), os.MkdirAll(filepath.Dir(r.GitDir), 0o777), c.writePointer(r))
	if err == nil {
		err = os.Rename(staging(r), r.GitDir)
	}
	if err != nil || !reftable {
		return err
	}
	return h.At(r.GitDir, "").Run(ctx, setHead...)
}

func (c *Host) writePointer(r Repo) error {
	root, err := os.OpenRoot(c.HostPath)
	if err != nil {
		return err
	}
	defer root.Close()
	name := filepath.Join(r.Path, ".git")
	if err := errors.Join(root.MkdirAll(r.Path, 0o777), root.RemoveAll(name)); err != nil {
		return err
	}
	return root.WriteFile(name, []byte("gitdir: "+r.GitDir+"\n"), 0o644)
}

func (c *Host) checkBranchFree(ctx context.Context, h *git.Host) error {
	tree, err := c.checkedOutAt(ctx, h, c.Branch)
	if tree != "" {
		return protocol.Errorf(protocol.KindBusy, "the branch %s is checked out at %s", c.Branch, tree).
			WithHint("choose another, or start a new one from it with --base %s", c.Branch)
	}
	return cmp.Or(err, checkAtRest(h, c.Branch))
}

// checkAtRest refuses a branch that some work tree has left for a rebase or a bisection, and will come back to.
func checkAtRest(h *git.Host, branch string) error {
	return cmp.Or(checkMovable(h, branch), checkNotNamed(h, branch, "bisected", "BISECT_START"))
}

// checkMovable refuses a branch that a rebase would move back.
func checkMovable(h *git.Host, branch string) error {
	return checkNotNamed(h, branch, "rebased", "rebase-merge/head-name", "rebase-apply/head-name")
}

func checkNotNamed(h *git.Host, branch, doing string, files ...string) error {
	for _, dir := range gitDirs(h.Dir) {
		for _, file := range files {
			if name := strings.TrimSpace(project.Read(filepath.Join(dir, file))); name != "" && strings.TrimPrefix(name, git.Heads) == branch {
				return protocol.Errorf(protocol.KindBusy, "the branch %s is being %s", branch, doing).WithHint("finish or abort that first")
			}
		}
	}
	return nil
}

// checkedOutAt returns the work tree that has a branch checked out, or "".
func (c *Host) checkedOutAt(ctx context.Context, h *git.Host, branch string) (string, error) {
	fields, err := h.Fields(ctx, "for-each-ref", "--format=%00%(refname)%00=%(worktreepath)%00", git.Heads+branch)
	if len(fields) < 2 || fields[0] != git.Heads+branch {
		return "", err
	}
	// For the main work tree, git may name the repository itself.
	switch tree := fields[1][1:]; {
	case tree != h.Dir:
		return tree, err
	case h.Config.Bool("core.bare"):
		return "", err
	case project.At(c.Tree).GitDir == h.Dir:
		return c.Tree, err
	default:
		return project.MainTree(h.Dir), err
	}
}

// staging is where a worktree's entry is put together and taken apart.
func staging(r Repo) string { return filepath.Join(r.CommonDir, filepath.Base(r.GitDir)) }

// unlink takes a worktree's entry off the host's repository.
func unlink(r Repo) error {
	err := os.RemoveAll(staging(r))
	if exists(r.GitDir) {
		err = errors.Join(err, os.Rename(r.GitDir, staging(r)), os.RemoveAll(staging(r)))
	}
	return err
}

func writeFiles(dir string, files map[string]string) error {
	for name, text := range files {
		name = filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o777), os.WriteFile(name, []byte(text), 0o666)); err != nil {
			return err
		}
	}
	return nil
}

// copyIndex keeps the time too, by which git knows which entries it cannot trust.
func copyIndex(from, to string) error {
	info, err := os.Stat(from)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(to, data, 0o644), os.Chtimes(to, info.ModTime(), info.ModTime()))
}

// gitDirs lists the git directory of each of a repository's work trees.
func gitDirs(commonDir string) []string {
	dirs := []string{commonDir}
	linked, _ := os.ReadDir(filepath.Join(commonDir, "worktrees")) // there may be none
	for _, entry := range linked {
		dirs = append(dirs, filepath.Join(commonDir, "worktrees", entry.Name()))
	}
	return dirs
}
