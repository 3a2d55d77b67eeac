package landing

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// writeScript is one process, so that it ends by itself if the host is killed. The files come last of what git does, since one of
// them may be config that a later git would obey. It takes the umask, the commits From and To, the final index, where that goes,
// the lock, and for a merge the ref, its new and old value and the reason.
const writeScript = `umask "$1"
	if [ -n "$7" ]; then git update-ref ORIG_HEAD "$9"; git update-ref -m "${10}" "$7" "$8" "$9"; fi
	git read-tree -m -u --no-recurse-submodules "$2" "$3"
	mv -f "$4" "$5"; rm -f "$6"`

// Commit writes the files, and moves the branch to a commit that the repository has. repo and record are for the Intent.
// If it fails, all is as it was.
func (t *Transaction) Commit(ctx context.Context, commit, repo, record string) error {
	intent := t.intent
	intent.Move.New, intent.Repo, intent.Record = commit, repo, record
	if err := t.keepSides(ctx, &intent, t.Edits); err != nil {
		return err
	}
	index, destination := t.scratch(finalIndex), t.absolute(t.scratch("done"))
	if err := t.prepareFinalIndex(ctx); err != nil {
		return err
	}
	if t.differs && intent.Move.Branch != "" {
		index = t.scratch(workingIndex)
	}
	move := make([]string, 4)
	if intent.Move.Branch != "" {
		destination, move = t.absolute("index"), []string{git.Heads + intent.Move.Branch, commit, intent.Move.Old, "berth: merge " + t.to.Sandbox}
	}
	if err := t.to.Save(intent, false); err != nil {
		return err
	}
	t.intent = intent
	graceful, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	if t.to.Sharing(intent.Tree) != nil {
		defer context.AfterFunc(ctx, func() { time.AfterFunc(cancelGrace, cancel) })()
	}
	err := t.runScript(graceful, index, writeScript,
		slices.Concat([]string{intent.From, intent.To, t.absolute(t.scratch(finalIndex)), destination, t.absolute("index.lock")}, move)...)
	if t.finished() {
		return nil
	}
	undone, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	if undoErr := t.rollBack(undone); undoErr != nil {
		return fmt.Errorf("%w; undoing that failed too, and berth will try again: %w", err, undoErr)
	}
	return fmt.Errorf("could not write the files in %s, and nothing was changed: %w", intent.Tree, err)
}

// prepareFinalIndex makes the index that a merge leaves. Mostly that is the working one, which git brings up to date as it writes.
func (t *Transaction) prepareFinalIndex(ctx context.Context) error {
	if t.differs && t.intent.Move.Branch != "" {
		if err := copyIndex(t.gitDir, t.scratch(finalIndex)); err != nil {
			return err
		}
		final := t.disk.git.WithIndex(t.absolute(t.scratch(finalIndex)))
		if err := final.SetIndex(ctx, t.staged, t.disk.anyID); err != nil {
			return err
		}
		return t.disk.restoreFlags(ctx, final, t.staged)
	}
	err := t.gitDir.Rename(t.scratch(workingIndex), t.scratch(finalIndex))
	if errors.Is(err, fs.ErrNotExist) {
		return t.disk.git.WithIndex(t.absolute(t.scratch(finalIndex))).Run(ctx, "read-tree", "--empty")
	}
	return err
}

// keepSides sets From and To, and gives the user's repository their objects.
func (t *Transaction) keepSides(ctx context.Context, intent *Intent, edits []git.Difference) (err error) {
	before, after := git.Sides(edits)
	if intent.From, err = commitOf(ctx, t.overlay, before); err != nil {
		return err
	}
	if intent.To, err = commitOf(ctx, t.overlay, after, intent.From); err != nil {
		return err
	}
	return t.to.Keep(ctx, t.overlay, []string{intent.To})
}

// runScript runs one that writes the user's files, with the umask as its first argument. The script inherits a lock on a
// file of the sandbox's, by which a later host can tell when it has ended.
func (t *Transaction) runScript(ctx context.Context, index, script string, args ...string) error {
	repo, err := hostrepo.OpenTree(ctx, t.to.Host, t.intent.Tree, t.to.Sharing)
	if err != nil {
		return err
	}
	running, err := t.to.awaitScript(ctx)
	if err != nil {
		return err
	}
	defer running.Close()
	repo = repo.WithIndex(t.absolute(index)).WithReader(running)
	// An apply writes even the files that a sparse checkout leaves out, since nothing else would hold them.
	if t.intent.Move.Branch == "" {
		repo = repo.WithConfig("core.sparseCheckout=false")
	}
	return repo.Script(ctx, script, append([]string{fmt.Sprintf("%03o", t.to.Umask())}, args...)...)
}

// awaitScript returns that lock, once no script has it.
func (d Destination) awaitScript(ctx context.Context) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(d.OwnDir, "landing.lock"), os.O_RDWR|os.O_CREATE, 0o600)
	for err == nil {
		if err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err == nil {
			return file, nil
		}
		if errors.Is(err, syscall.EWOULDBLOCK) && async.Sleep(ctx, lockPause) {
			err = nil
		}
	}
	_ = file.Close() // it may be nil
	return nil, err
}

// finished reports whether the files have been written, all of them.
func (t *Transaction) finished() bool {
	_, err := t.gitDir.Lstat(t.scratch(finalIndex))
	return t.intent.To != "" && errors.Is(err, fs.ErrNotExist)
}
