package landing

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

const (
	// lockTimeout is the wait for another git to let go of the index. An editor's does so within moments.
	lockTimeout, lockPause = 5 * time.Second, 20 * time.Millisecond
	// writeTimeout bounds the writing of the files, which may be done by a sandbox that shares the tree and hangs.
	writeTimeout = 10 * time.Minute
	// cancelGrace is how long a cancelled write may go on before it is undone.
	cancelGrace = 3 * time.Second
)

// Intent is what a landing in one work tree has set out to do. It is recorded before anything is touched.
type Intent struct {
	Tree      string `json:"tree"`
	CommonDir string `json:"commonDir"`
	// From and To are set once files may be written. They are commits of only those files, before and after.
	From string `json:"from,omitempty"`
	To   string `json:"to,omitempty"`
	Move Move   `json:"move,omitzero"`
	// Record is what the record of applies becomes if the landing succeeds, for the sandbox's repository at the path Repo.
	Repo   string `json:"repo,omitempty"`
	Record string `json:"record,omitempty"`
}

// Transaction is one landing in one work tree. It holds git's own lock on that tree's index, from Begin to Close.
type Transaction struct {
	// Edits lead from the user's files to the result. With any of Conflicts or InTheWay, there is none.
	Edits []git.Difference
	// Conflicts are files that the user has changed on the same lines. InTheWay are their own changes that block a move of the branch.
	Conflicts, InTheWay []string

	to      Destination
	intent  Intent
	overlay git.Overlay
	gitDir  *os.Root
	disk    *disk
	// staged is what the index is to have at the paths that are touched, and differs says that git would not leave it so by itself.
	staged  git.Files
	differs bool
}

// The names of the scratch indexes. The landing is over when the one named final has been moved away.
const (
	workingIndex = "working"
	finalIndex   = "final"
)

// scratch names a file in the transaction's directory. That is in the git directory, because git may run in a sandbox that shares the tree.
func (t *Transaction) scratch(name string) string {
	return filepath.Join("berth-landing-"+t.to.ID, name)
}

func (t *Transaction) absolute(name string) string { return filepath.Join(t.gitDir.Name(), name) }

func (d Destination) open(intent Intent) (t *Transaction, err error) {
	at := project.At(intent.Tree)
	if at.CommonDir != d.Dir || at.IsBare() {
		return nil, protocol.Errorf(protocol.KindNotFound, "%s is not a work tree of %s", intent.Tree, d.Dir)
	}
	t = &Transaction{to: d, intent: intent}
	t.gitDir, err = os.OpenRoot(at.GitDir)
	return t, err
}

// Begin works out what a change would do to the user's files, and writes none of them. The caller must call Close.
func (d Destination) Begin(ctx context.Context, change Change) (_ *Transaction, err error) {
	p, err := newPlan(ctx, change)
	if err != nil {
		return nil, err
	}
	t, err := d.begin(ctx, change.Tree, change.Overlay)
	if err != nil {
		return nil, err
	}
	t.intent.Move = change.Move
	if err := t.prepare(ctx, p); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (d Destination) begin(ctx context.Context, tree string, overlay git.Overlay) (*Transaction, error) {
	t, err := d.open(Intent{Tree: tree, CommonDir: d.Dir})
	if err != nil {
		return nil, err
	}
	t.overlay = overlay
	if err := d.Save(t.intent, false); err != nil {
		return nil, errors.Join(err, t.gitDir.Close())
	}
	if err := t.lock(ctx); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// lock takes index.lock as git does. The file is linked into place with its content, by which a later host knows it for berth's.
func (t *Transaction) lock(ctx context.Context) error {
	if err := t.gitDir.RemoveAll(t.scratch("")); err != nil {
		return err
	}
	if err := t.gitDir.Mkdir(t.scratch(""), 0o700); err != nil {
		return err
	}
	if err := t.gitDir.WriteFile(t.scratch("lock"), []byte(t.scratch("")), 0o600); err != nil {
		return err
	}
	for began := time.Now(); ; {
		err := t.gitDir.Link(t.scratch("lock"), "index.lock")
		if err != nil && !errors.Is(err, fs.ErrExist) {
			err = t.lockWithoutLinks()
		}
		if !errors.Is(err, fs.ErrExist) {
			return err
		}
		if time.Since(began) > lockTimeout {
			return hostrepo.ErrLocked(t.absolute("index.lock"), "nothing was changed")
		}
		if !async.Sleep(ctx, lockPause) {
			return ctx.Err()
		}
	}
}

// lockWithoutLinks is for file systems such as exFAT.
func (t *Transaction) lockWithoutLinks() error {
	file, err := t.gitDir.OpenFile("index.lock", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(t.scratch(""))
	return errors.Join(err, file.Close())
}

// read reads the user's files at some paths, through a copy of the index with that name.
func (t *Transaction) read(ctx context.Context, index string, paths git.Files, anyID string) error {
	repo, err := hostrepo.OpenTree(ctx, t.overlay.Host, t.intent.Tree, t.to.Sharing)
	if err != nil {
		return err
	}
	if err := copyIndex(t.gitDir, t.scratch(index)); err != nil {
		return err
	}
	root, err := os.OpenRoot(t.intent.Tree)
	if err != nil {
		return err
	}
	if t.disk != nil {
		_ = t.disk.root.Close()
	}
	t.disk = &disk{root: root, git: repo.WithIndex(t.absolute(t.scratch(index))), anyID: anyID}
	t.disk.ignoreCase = t.to.Config.Bool("core.ignorecase")
	return t.disk.read(ctx, paths)
}

func (t *Transaction) prepare(ctx context.Context, p *plan) error {
	if err := t.read(ctx, workingIndex, p.target, p.Target); err != nil {
		return err
	}
	if err := t.checkIdle(ctx); err != nil {
		return err
	}
	wanted, err := p.merge(ctx, t.disk.files)
	if err != nil {
		return err
	}
	t.staged, t.differs = git.Files{}, t.disk.flagged
	for _, name := range p.target.Paths() {
		onDisk := t.disk.files[name]
		result, merged := wanted[name]
		switch {
		case p.blocksMove(name, t.disk.staged[name], onDisk) || !merged && p.Move.Branch != "":
			t.InTheWay = append(t.InTheWay, name)
		case !merged:
			t.Conflicts = append(t.Conflicts, name)
		case result != onDisk:
			t.Edits = append(t.Edits, git.Difference{Path: name, Old: onDisk, New: result})
		}
		t.staged[name] = p.outcome[name]
		if p.outcome[name] == p.target[name] {
			t.staged[name] = t.disk.staged[name]
		}
		t.differs = t.differs || t.staged[name] != result
	}
	for _, d := range t.Edits {
		if !d.New.Exists() {
			continue
		}
		if other := t.disk.inTheWay(d.Path, wanted); other != "" {
			t.InTheWay = append(t.InTheWay, other)
		}
	}
	t.InTheWay = slices.Compact(slices.Sorted(slices.Values(t.InTheWay)))
	return checkRoom(ctx, t.overlay.Repo, t.intent.Tree, t.gitDir.Name(), t.Edits)
}

// checkIdle refuses a tree in which the user's own git has stopped halfway, or that has just left the branch.
func (t *Transaction) checkIdle(ctx context.Context) error {
	busy := t.disk.unmerged
	if t.intent.Move.Branch != "" {
		branch, err := t.to.At(t.gitDir.Name(), "").Branch(ctx)
		if err != nil {
			return err
		}
		busy = busy || branch != t.intent.Move.Branch ||
			slices.ContainsFunc([]string{"MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"}, func(name string) bool {
				return fileset.Exists(t.absolute(name))
			})
	}
	if busy {
		return protocol.Errorf(protocol.KindBusy, "your own git is in the middle of something in %s, and nothing was changed", t.intent.Tree).
			WithHint("finish or abort that first; `git status` there says what it is")
	}
	return nil
}

// Close lets go of the tree. After a write that could not be undone, the tree stays locked for Recover.
func (t *Transaction) Close() error {
	defer t.gitDir.Close()
	if t.disk != nil {
		defer t.disk.root.Close()
	}
	if t.intent.To != "" && !t.finished() {
		return nil
	}
	if project.Read(t.absolute("index.lock")) == t.scratch("") {
		if err := t.gitDir.Remove("index.lock"); err != nil {
			return err
		}
	}
	if err := t.gitDir.RemoveAll(t.scratch("")); err != nil {
		return err
	}
	return t.to.Save(t.intent, true)
}

// RecordFiles returns a record of the user's files at some paths, against a commit. It is in the user's repository.
func (d Destination) RecordFiles(ctx context.Context, overlay git.Overlay, commit string, paths []string) (_ string, err error) {
	before, err := overlay.FilesAt(ctx, commit, paths)
	if err != nil {
		return "", err
	}
	t, err := d.begin(ctx, d.Tree, overlay)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, t.Close()) }()
	if err := t.read(ctx, workingIndex, before, commit); err != nil || t.disk.unmerged {
		return "", err
	}
	record, err := Extend(ctx, overlay, "", before, t.disk.files)
	if err != nil {
		return "", err
	}
	return record, d.Keep(ctx, overlay, []string{record})
}
