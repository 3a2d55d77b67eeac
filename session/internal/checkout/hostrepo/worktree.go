package hostrepo

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/rpc/protocol"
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

// Pointer is the text of a .git file that names a git directory.
func Pointer(gitDir string) []byte { return []byte("gitdir: " + gitDir + "\n") }

// WritePointer writes the worktree's .git file, in place of whatever a sandbox has left there.
// A regular file is not replaced, since a running sandbox would lose the mount that covers it.
func (w Worktree) WritePointer() error {
	root, err := os.OpenRoot(w.Top)
	if err != nil {
		return err
	}
	defer root.Close()
	name := filepath.Join(w.Path, ".git")
	if info, err := root.Lstat(name); err != nil || !info.Mode().IsRegular() {
		if err := errors.Join(root.MkdirAll(w.Path, 0o777), root.RemoveAll(name)); err != nil {
			return err
		}
	} else if project.Read(filepath.Join(w.Top, name)) == string(Pointer(w.GitDir)) {
		return nil
	}
	return root.WriteFile(name, Pointer(w.GitDir), 0o644)
}

// Unlink takes the entry off the repository, and leaves the files. It also leaves an empty worktrees/, which a shared sandbox mounts.
func (w Worktree) Unlink() error {
	if err := os.RemoveAll(w.staging()); err != nil || !fileset.Exists(w.GitDir) {
		return err
	}
	worktrees := &locksOf(w.CommonDir).worktrees
	worktrees.Lock()
	err := os.Rename(w.GitDir, w.staging())
	worktrees.Unlock()
	if err != nil {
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

// MaxSeedRefs bounds the host's refs that a sandbox starts with. The newest are taken.
const MaxSeedRefs = 500

// Seed is the start of a git directory that has the shape of one of the user's, and none of its secrets or programs.
type Seed struct {
	// Files has the text of each file, by its path in the git directory.
	Files map[string]string
	// Tips are the objects that its refs need, and Older those of the user's refs that are too many to be among them.
	Tips, Older []string
	Sparse      Sparse
}

// Sparse describes a sparse checkout. It is zero for a full one.
type Sparse struct {
	settings git.Config
	patterns string
}

// mirrored lists the settings that say how to read a repository and where it came from. "*" is any subsection.
var mirrored = []string{
	"extensions.objectformat", "extensions.partialclone", "core.filemode", "core.symlinks", "core.ignorecase", "core.autocrlf",
	"core.eol", "core.precomposeunicode", "user.name", "user.email", "lfs.url", "submodule.active",
	"remote.*.url", "remote.*.pushurl", "remote.*.fetch", "remote.*.promisor", "remote.*.partialclonefilter", "remote.*.lfsurl",
	"branch.*.remote", "branch.*.merge", "submodule.*.url", "submodule.*.active", "url.*.insteadof",
}

// NewSeed copies the shape of the user's work tree. Its HEAD is detached at base, and it has no refs yet.
func NewSeed(ctx context.Context, h *git.Host, tree, base string) (*Seed, error) {
	at := project.At(tree)
	_, config, err := h.Worktree(ctx, at.GitDir, "")
	if err != nil {
		return nil, err
	}
	s := &Seed{Files: map[string]string{"HEAD": base + "\n"}, Tips: []string{base}}
	for _, name := range append([]string{"shallow"}, git.RuleFiles...) {
		if text := project.Read(filepath.Join(h.Dir, name)); text != "" {
			s.Files[name] = text
		}
	}
	if config.Bool("core.sparsecheckout") {
		cone := strconv.FormatBool(config.Bool("core.sparsecheckoutcone"))
		s.Sparse.settings = git.Config{{"core.sparsecheckout", "true"}, {"core.sparsecheckoutcone", cone}}
		s.Sparse.patterns = project.Read(filepath.Join(at.GitDir, "info", "sparse-checkout"))
		s.Files["info/sparse-checkout"] = s.Sparse.patterns
	}
	s.Files["config"] = slices.Concat(mirror(config), s.Sparse.settings).String()
	return s, nil
}

// AddRefs adds the host's branches and tags, always with target and never with the work of other sandboxes.
// Unless branch is "", it puts HEAD on that branch, at base.
func (s *Seed) AddRefs(ctx context.Context, h *git.Host, base, branch, target string) error {
	all, err := h.Refs(ctx, "--sort=-creatordate", git.Heads, "refs/remotes/", "refs/tags/")
	refs := map[string]string{}
	for _, ref := range all {
		others := strings.HasPrefix(ref.Name, git.Heads+"berth/") || strings.HasPrefix(ref.Name, "refs/remotes/berth-")
		if ref.Name == git.Heads+target || !others && len(refs) < MaxSeedRefs {
			refs[ref.Name] = ref.ID
		} else if !others {
			s.Older = append(s.Older, ref.ID)
		}
	}
	if branch != "" {
		s.Files["HEAD"], s.Files[git.Heads+branch] = "ref: "+git.Heads+branch+"\n", base+"\n"
		delete(refs, git.Heads+branch)
	}
	var packed strings.Builder
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		packed.WriteString(refs[name] + " " + name + "\n")
		s.Tips = append(s.Tips, refs[name])
	}
	slices.Sort(s.Tips)
	s.Files["packed-refs"], s.Tips = packed.String(), slices.Compact(s.Tips)
	return err
}

// Write puts the seed in a host directory, as a git directory that borrows the objects of stores.
func (s *Seed) Write(dir string, stores []string) error {
	s.Files["objects/info/alternates"] = strings.Join(stores, "\n") + "\n"
	for _, name := range []string{git.Heads, "hooks"} {
		if err := os.MkdirAll(filepath.Join(dir, name), 0o777); err != nil {
			return err
		}
	}
	return writeFiles(dir, s.Files)
}

func mirror(config git.Config) git.Config {
	mirror := git.Config{{"core.repositoryformatversion", "1"}, {"core.bare", "false"}, {"core.logallrefupdates", "true"}}
	for _, setting := range config {
		section, sub, name := git.SplitKey(setting[0])
		key, value := setting[0], setting[1]
		if sub != "" {
			key = section + ".*." + name
		}
		if !slices.Contains(mirrored, key) || section == "remote" && strings.HasPrefix(sub, "berth-") {
			continue
		}
		if section == "url" {
			setting[0] = "url." + git.WithoutCredentials(sub) + "." + name
		}
		if strings.HasSuffix(name, "url") || name == "insteadof" || name == "remote" {
			value = git.WithoutCredentials(value)
		}
		mirror = append(mirror, [2]string{setting[0], value})
	}
	return mirror
}

// Stores adds an object directory to found, and those that it borrows from. It refuses one that allowed rejects.
func Stores(h *git.Host, dir string, found []string, allowed func(dir string) bool) ([]string, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	if os.IsNotExist(err) && len(found) > 0 || slices.Contains(found, resolved) {
		return found, nil // git passes over these too
	}
	if err != nil {
		return nil, err
	}
	if !allowed(resolved) {
		return nil, protocol.Errorf(protocol.KindRefused, "the repository %s has been redirected: it borrows objects from %s",
			h.Dir, resolved).
			WithHint("a sandbox may have done that; look at objects/info/alternates")
	}
	found = append(found, resolved)
	for line := range strings.Lines(project.Read(filepath.Join(resolved, "info", "alternates"))) {
		line = strings.TrimSuffix(line, "\n")
		if line == "" || line[0] == '#' {
			continue
		}
		if unquoted, err := strconv.Unquote(line); err == nil {
			line = unquoted
		}
		if !filepath.IsAbs(line) {
			line = filepath.Join(resolved, line)
		}
		if found, err = Stores(h, line, found, allowed); err != nil {
			return nil, err
		}
	}
	return found, nil
}
