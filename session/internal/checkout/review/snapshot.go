package review

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/git"
)

// A snapshot for review reads the smallest uncommitted files, up to these limits. Each of the rest gets a stand-in.
const (
	// MaxShown is the size of the largest file whose lines are counted and shown.
	MaxShown      = 64 << 20
	maxShownTotal = 256 << 20
	maxShownFiles = 20_000
	// maxNesting bounds the depth of repositories in each other.
	maxNesting = 10
)

// Dirty is what a commit of everything would have to stage.
type Dirty struct {
	// Names are to be added or updated, after Removed have been taken out.
	Names, Removed []string
	// Nested are the repositories whose files are among Names. Worktrees are further work trees of some repository, and are left out.
	Nested, Worktrees []string
	// Unread are those of Names that are too large for a review, each with a stamp that changes when it does.
	Unread map[string]uint64
	// Key differs whenever a snapshot would. Settled is false if a file has changed too lately for that to hold.
	Key     string
	Settled bool
}

// Paths lists all that would change.
func (d Dirty) Paths() []string { return slices.Concat(d.Names, d.Removed) }

// Dirty lists what is uncommitted, and stamps each file. pointers are the committed pointers to repositories that are no submodules.
// The paths in ignored stay as the index has them.
func (t Tree) Dirty(ctx context.Context, state State, pointers, ignored []string) (Dirty, error) {
	names := slices.DeleteFunc(state.ToAdd(), func(name string) bool { return slices.Contains(ignored, name) })
	d := Dirty{Names: names, Removed: state.Deleted, Unread: map[string]uint64{}, Settled: true}
	if err := t.addNested(ctx, &d, append(repositoriesAmong(state.Untracked), pointers...)); err != nil {
		return d, err
	}
	files := make([]string, len(d.Names))
	for i, name := range d.Names {
		files[i] = t.Dir + "/" + name
	}
	// Stamps only save work. Without them every file is read, every time.
	entries, err := t.Guest.StatFiles(ctx, files)
	if err != nil {
		entries, d.Settled = nil, false
	}
	key := sha256.New()
	fmt.Fprint(key, state.Raw, state.Operation, state.Parents, state.Stashed, ignored)
	for i, entry := range entries {
		entries[i].Path = d.Names[i]
		fmt.Fprintf(key, "%s\x00%d", d.Names[i], entry.Stamp)
		// A submodule's directory does not change with its commit.
		if entry.Flags&snapshot.Recent != 0 || entry.Mode.Type() == snapshot.Dir {
			d.Settled = false
		}
	}
	d.Key = string(key.Sum(nil))
	entries = slices.DeleteFunc(entries, func(entry snapshot.Entry) bool { return !entry.Mode.HasContent() })
	slices.SortStableFunc(entries, func(a, b snapshot.Entry) int { return cmp.Compare(a.Size, b.Size) })
	var total int64
	for i, entry := range entries {
		total += entry.Size
		if entry.Size > MaxShown || total > maxShownTotal || i >= maxShownFiles {
			d.Unread[entry.Path] = entry.Stamp
		}
	}
	return d, ctx.Err()
}

func repositoriesAmong(untracked []string) (dirs []string) {
	for _, name := range untracked {
		if dir, isRepository := strings.CutSuffix(name, "/"); isRepository {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// addNested adds the files in repositories as those of plain directories. Git takes a directory for a plain one
// if the index has a file below it, so a scratch index is given one, and then git applies all ignore rules by itself.
func (t Tree) addNested(ctx context.Context, d *Dirty, dirs []string) error {
	if len(dirs) == 0 {
		return nil
	}
	index := t.scratch("nested")
	if _, err := RunTool(ctx, t.Guest, "rm", "-f", index, index+".lock"); err != nil {
		return err
	}
	repo := t.Git().WithIndex(index).WithConfig("core.sparseCheckout=false").Literal()
	blob, err := repo.WithInput("").ID(ctx, "hash-object", "--stdin")
	for depth := 0; len(dirs) > 0 && err == nil && depth < maxNesting; depth++ {
		placeholders, entered := git.Files{}, []string{}
		for _, dir := range dirs {
			pointer, _ := t.Guest.Read(ctx, path.Join(t.Dir, dir, ".git"), 0, 4096) // it is mostly a directory
			if path.Base(path.Dir(string(pointer.Data))) == "worktrees" {
				d.Worktrees = append(d.Worktrees, dir)
				continue
			}
			placeholders[dir+"/.berth-placeholder"], entered = git.Entry{Mode: "100644", ID: blob}, append(entered, dir)
		}
		if len(entered) == 0 {
			break
		}
		if err := repo.SetIndex(ctx, placeholders, blob); err != nil {
			return err
		}
		var found git.Status
		found.Untracked, err = repo.Fields(ctx, append([]string{"ls-files", "-z", "--others", "--exclude-standard", "--"}, entered...)...)
		d.Nested, d.Names, dirs = append(d.Nested, entered...), append(d.Names, found.ToAdd()...), repositoriesAmong(found.Untracked)
	}
	d.Names = slices.DeleteFunc(d.Names, func(name string) bool { return slices.Contains(d.Nested, name) })
	d.Removed = slices.Concat(d.Removed, d.Nested)
	return err
}

// Stage makes the index that repo uses match the work tree.
func Stage(ctx context.Context, repo git.Repo, d Dirty) error {
	if len(d.Removed) > 0 {
		if err := repo.WithInput(strings.Join(d.Removed, "\x00")).Run(ctx, "update-index", "--force-remove", "-z", "--stdin"); err != nil {
			return err
		}
	}
	return repo.WithInput(strings.Join(d.Names, "\x00")).Run(ctx, "update-index", "--add", "--remove", "--replace", "-z", "--stdin")
}

// Snapshot is a commit of the files as they are, without those that git ignores.
type Snapshot struct {
	Commit string
	// Git can read it, until the next snapshot or Drop.
	Git git.Repo
}

// snapshotScript makes the directory $1 hold a copy of the index $2, and borrow the repository's objects.
const snapshotScript = `rm -rf "$1"; mkdir -p "$1/info"; git rev-parse --git-path objects >"$1/info/alternates"
	[ ! -e "$2" ] || cp -p "$2" "$1/index"`

// Snapshot commits the files in a scratch index.
// Unless it is to be complete, the files in d.Unread get stand-ins, and the repository gets no new object.
func (t Tree) Snapshot(ctx context.Context, state State, d Dirty, complete bool) (Snapshot, error) {
	repo, index, err := t.withIndexCopy(ctx)
	if err != nil {
		return Snapshot{}, err
	}
	dir := t.scratch("snapshot")
	if err := repo.Script(ctx, snapshotScript, dir, index); err != nil {
		return Snapshot{}, err
	}
	repo = repo.WithIndex(dir + "/index")
	// Without this, glibc returns zlib's buffers to the kernel after each file, which takes longer than the work itself.
	repo = repo.WithEnv("MALLOC_TRIM_THRESHOLD_=8388608")
	if !complete || len(d.Unread) == 0 {
		repo = repo.WithEnv("GIT_OBJECT_DIRECTORY="+dir).WithConfig("core.looseCompression=0", "pack.compression=0", "core.fsync=none")
		d.Names = slices.DeleteFunc(slices.Clone(d.Names), func(name string) bool { return d.Unread[name] != 0 })
	}
	if err := Stage(ctx, inOnePack(ctx, repo, len(d.Names)), d); err != nil {
		return Snapshot{}, err
	}
	if !complete {
		if err := addStandIns(ctx, repo, d.Unread); err != nil {
			return Snapshot{}, err
		}
	}
	tree, err := repo.ID(ctx, "write-tree", "--missing-ok") // whoever reads the tree finds out
	if err != nil {
		return Snapshot{}, err
	}
	commit, err := repo.Scaffold(ctx, tree, state.Parents...)
	return Snapshot{commit, repo}, err
}

// manyFiles is the number from which one pack is quicker to write than an object for each file.
const manyFiles = 100

// inOnePack has git stream many files into one pack, as it does with large ones. Before 2.37 it would make a pack for each.
func inOnePack(ctx context.Context, repo git.Repo, files int) git.Repo {
	if files < manyFiles {
		return repo
	}
	var major, minor int
	version, _ := repo.Line(ctx, "version") // a git that fails does so again
	if _, err := fmt.Sscanf(version, "git version %d.%d", &major, &minor); err != nil || major == 2 && minor < 37 {
		return repo
	}
	return repo.WithConfig("core.bigFileThreshold=1")
}

// standIn is binary, so that a patch has one line for it.
const standIn = "\x00This stands for a file that was too large to read.\n"

func addStandIns(ctx context.Context, repo git.Repo, unread map[string]uint64) error {
	if len(unread) == 0 {
		return nil
	}
	blob, err := repo.WithInput(standIn).ID(ctx, "hash-object", "-w", "--stdin")
	if err != nil {
		return err
	}
	files := git.Files{}
	for name := range unread {
		files[name] = git.Entry{Mode: "100644", ID: blob}
	}
	return repo.SetIndex(ctx, files, blob)
}

// Drop deletes what the last snapshot has left in the sandbox.
func (t Tree) Drop(ctx context.Context) {
	_ = t.Guest.Remove(ctx, t.scratch("snapshot"), true) // the next snapshot tries again
}

// ReplaceFiles makes some files in the work tree those of a commit that has only them. One that the commit lacks is deleted.
// It is the one step here that writes, and it leaves the real index alone.
func (t Tree) ReplaceFiles(ctx context.Context, files git.Files, commit string) error {
	index := t.scratch("replace")
	if _, err := RunTool(ctx, t.Guest, "rm", "-f", index, index+".lock"); err != nil {
		return err
	}
	repo := t.Git().WithIndex(index).WithConfig("core.sparseCheckout=false")
	if err := repo.SetIndex(ctx, files, commit); err != nil {
		return err
	}
	return repo.Run(ctx, "read-tree", "--reset", "-u", "--no-recurse-submodules", commit)
}
