package hostrepo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Worktree is a locked linked worktree of a sandbox. Its entry, the directory GitDir under worktrees/, is
// written here and not by `git worktree add`, which picks the name itself and refuses a directory that
// has files: the name must be recorded first, and a restore has files.
type Worktree struct {
	CommonDir, GitDir string
	// Top is the sandbox's workspace, and Path the worktree's place in it, which for a submodule is not ".".
	Top, Path string
	// Sandbox is the name that git shows as the reason for the lock.
	Sandbox string
}

func (w Worktree) dir() string { return filepath.Join(w.Top, w.Path) }

// staging is where the entry is put together and taken apart, so that a host git never sees half of one.
func (w Worktree) staging() string { return filepath.Join(w.CommonDir, filepath.Base(w.GitDir)) }

// Link makes the directory a worktree, on branch or, if that is "", detached at head. It writes no other file there.
func (w Worktree) Link(ctx context.Context, h *git.Host, branch, head string, sparse Sparse) error {
	files := map[string]string{
		"gitdir": filepath.Join(w.dir(), ".git") + "\n", "commondir": "../..\n", "HEAD": head + "\n",
		"locked": "in use by the berth sandbox " + w.Sandbox + "\n",
	}
	setHead := []string{"update-ref", "--no-deref", "HEAD", head}
	if branch != "" {
		files["HEAD"], setHead = "ref: "+git.Heads+branch+"\n", []string{"symbolic-ref", "HEAD", git.Heads + branch}
	}
	if sparse.settings != nil {
		files["info/sparse-checkout"], files["config.worktree"] = sparse.patterns, sparse.settings.String()
	}
	reftable := h.Config.Get("extensions.refstorage") == "reftable"
	if reftable {
		files["HEAD"], files["refs/heads"], files["reftable/tables.list"] = "ref: refs/heads/.invalid\n", "", ""
	}
	if err := errors.Join(writeFiles(w.staging(), files), os.MkdirAll(filepath.Dir(w.GitDir), 0o777)); err != nil {
		return err
	}
	if err := w.WritePointer(); err != nil {
		return err
	}
	if err := os.Rename(w.staging(), w.GitDir); err != nil || !reftable {
		return err
	}
	return h.At(w.GitDir, "").Run(ctx, setHead...)
}

// Pointer is the text of the worktree's .git file.
func (w Worktree) Pointer() []byte { return []byte("gitdir: " + w.GitDir + "\n") }

// WritePointer writes that file, in place of whatever a sandbox has left there.
func (w Worktree) WritePointer() error {
	root, err := os.OpenRoot(w.Top)
	if err != nil {
		return err
	}
	defer root.Close()
	name := filepath.Join(w.Path, ".git")
	if err := errors.Join(root.MkdirAll(w.Path, 0o777), root.RemoveAll(name)); err != nil {
		return err
	}
	return root.WriteFile(name, w.Pointer(), 0o644)
}

// Unlink takes the entry off the repository, and leaves the files.
func (w Worktree) Unlink() error {
	if err := os.RemoveAll(w.staging()); err != nil || !fileset.Exists(w.GitDir) {
		return err
	}
	if err := os.Rename(w.GitDir, w.staging()); err != nil {
		return err
	}
	return os.RemoveAll(w.staging())
}

// plainIndex keeps the index in a form that any git inside can read, so that it can be copied.
var plainIndex = []string{
	"-c", "core.splitIndex=false", "-c", "core.untrackedCache=false", "-c", "index.sparse=false",
	"-c", "index.skipHash=false", "-c", "index.version=2",
}

// CheckOut writes the files of a commit, and copies their index into the sandbox's private git directory.
func (w Worktree) CheckOut(ctx context.Context, h *git.Host, commit, private string) error {
	// With fewer files, more workers only take the cores that the sandbox needs to start.
	workers := []string{"-c", fmt.Sprint("checkout.workers=", min(runtime.NumCPU(), 8)), "-c", "checkout.thresholdForParallelism=5000"}
	args := slices.Concat(workers, plainIndex, []string{"read-tree", "--reset", "-u", commit})
	if err := h.At(w.GitDir, w.dir()).Run(ctx, args...); err != nil {
		return err
	}
	return copyIndex(w.GitDir, private)
}

// headFile, in a backup, holds the commit of a HEAD that is to come back detached.
const headFile = "berth-head"

// BackUp copies the entry, which has what the user did there: staged changes, a rebase under way, the repositories
// of submodules. branch is the one that Link would be given. It returns the objects that the copy needs.
func (w Worktree) BackUp(ctx context.Context, h *git.Host, backup, branch string) (needs []string, err error) {
	if err := os.RemoveAll(backup); err != nil {
		return nil, err
	}
	if err := copyEntry(w.GitDir, backup, headFile); err != nil {
		return nil, err
	}
	repo := h.At(w.GitDir, "")
	// An index with conflicts has no tree. Its entries come from commits.
	if tree, err := repo.ID(ctx, "write-tree"); err == nil {
		needs = append(needs, tree)
	}
	head, _ := repo.Commit(ctx, "HEAD")
	if head == "" {
		return needs, nil
	}
	if current, _ := repo.Branch(ctx); branch == "" || current != branch {
		err = os.WriteFile(filepath.Join(backup, headFile), []byte(head), 0o644)
	}
	return append(needs, head), err
}

// Restore is Link for a directory that has its files. It brings back the entry from a backup, or else makes an index of head.
func (w Worktree) Restore(ctx context.Context, h *git.Host, backup, branch, head string, sparse Sparse) error {
	backedUp := fileset.Exists(filepath.Join(backup, "index"))
	if backedUp {
		if err := copyEntry(backup, w.staging(), "reftable"); err != nil {
			return err
		}
		if detached := project.Read(filepath.Join(backup, headFile)); git.IsID(detached) {
			branch, head = "", detached
		}
	}
	if err := w.Link(ctx, h, branch, head, sparse); err != nil || backedUp {
		return err
	}
	repo := h.At(w.GitDir, "")
	if err := repo.Run(ctx, "read-tree", head); err != nil || sparse.settings == nil {
		return err
	}
	// The files that a sparse checkout leaves out must not show as deleted.
	names, err := repo.Fields(ctx, "ls-files", "-z")
	if err != nil {
		return err
	}
	rules := "--exclude-from=" + filepath.Join(w.GitDir, "info", "sparse-checkout")
	included, err := repo.Fields(ctx, "ls-files", "-z", "--cached", "--ignored", rules)
	if err != nil {
		return err
	}
	absent := slices.DeleteFunc(names, func(name string) bool {
		_, in := slices.BinarySearch(included, name)
		return in || fileset.Exists(filepath.Join(w.dir(), name))
	})
	return repo.WithInput(strings.Join(absent, "\x00")).Run(ctx, "update-index", "--skip-worktree", "-z", "--stdin")
}

// copyEntry copies an entry without its index's lock, and without one more name.
func copyEntry(from, to, without string) error {
	if err := os.CopyFS(to, os.DirFS(from)); err != nil {
		return err
	}
	err := errors.Join(os.RemoveAll(filepath.Join(to, without)), os.RemoveAll(filepath.Join(to, "index.lock")))
	if err != nil || !fileset.Exists(filepath.Join(from, "index")) {
		return err
	}
	return copyIndex(from, to)
}

// copyIndex copies between git directories. It keeps the time too, by which git knows which entries it cannot trust.
func copyIndex(fromDir, toDir string) error {
	from, to := filepath.Join(fromDir, "index"), filepath.Join(toDir, "index")
	info, err := os.Stat(from)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	if err := os.WriteFile(to, data, 0o644); err != nil {
		return err
	}
	return os.Chtimes(to, info.ModTime(), info.ModTime())
}

func writeFiles(dir string, files map[string]string) error {
	for name, text := range files {
		name = filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o777); err != nil {
			return err
		}
		if err := os.WriteFile(name, []byte(text), 0o666); err != nil {
			return err
		}
	}
	return nil
}
