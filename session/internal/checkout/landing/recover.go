package landing

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// UndoMessage begins the reflog entry of a branch that is moved back after a landing that was cut short.
const UndoMessage = "undo the merge of "

// Recover ends a landing that an earlier host had begun. One that has not finished by itself is undone, which it reports.
func (d Destination) Recover(ctx context.Context, intent Intent) (undone bool, err error) {
	running, err := d.awaitScript(ctx)
	if err != nil {
		return false, err
	}
	_ = running.Close()
	t, err := d.open(intent)
	if protocol.IsKind(err, protocol.KindNotFound) {
		return false, d.Save(Intent{Tree: intent.Tree}, true)
	}
	if err != nil {
		return false, err
	}
	if undone = intent.To != "" && !t.finished(); undone {
		scratch := filepath.Join(d.OwnDir, "undo")
		defer os.RemoveAll(scratch)
		if t.overlay, err = d.Overlay(scratch, intent.Tree); err == nil {
			err = t.rollBack(ctx)
		}
	}
	return undone, errors.Join(err, t.Close())
}

// rollBack puts back the files and the branch. It leaves alone what the user has changed since, and can be repeated.
func (t *Transaction) rollBack(ctx context.Context) error {
	edits, err := t.to.Differences(ctx, t.intent.From, t.intent.To)
	if err != nil {
		return err
	}
	before, _ := git.Sides(edits)
	index := "undo-" + rand.Text()
	if err := t.read(ctx, index, before, t.intent.To); err != nil {
		return err
	}
	var back []git.Difference
	for _, d := range edits {
		now := t.disk.files[d.Path]
		// Git deletes a file before it writes the new one.
		if now != d.Old && (now == d.New || !now.Exists() || t.isStartOf(ctx, now, d.New) || t.isStartOf(ctx, now, d.Old)) {
			back = append(back, git.Difference{Path: d.Path, Old: now, New: d.Old})
		}
	}
	var sides Intent
	if err := t.keepSides(ctx, &sides, back); err != nil {
		return err
	}
	const script = `umask "$1"; git read-tree -m -u --no-recurse-submodules "$2" "$3"`
	if err := t.runScript(ctx, t.scratch(index), script, sides.From, sides.To); err != nil {
		return err
	}
	if m := t.intent.Move; m.Branch != "" {
		repo := t.to.At(t.gitDir.Name(), "")
		if at, err := repo.Commit(ctx, git.Heads+m.Branch); err != nil {
			return err
		} else if at == m.New {
			if err := repo.UpdateRefs(ctx, UndoMessage+t.to.Sandbox, git.Move(git.Heads+m.Branch, m.New, m.Old)); err != nil {
				return err
			}
		}
	}
	unbegun := Intent{Tree: t.intent.Tree, CommonDir: t.intent.CommonDir}
	if err := t.to.Save(unbegun, false); err != nil {
		return err
	}
	t.intent = unbegun
	return nil
}

// isStartOf reports whether a file is another one, cut short.
func (t *Transaction) isStartOf(ctx context.Context, part, whole git.Entry) (same bool) {
	if !part.IsFile() || !whole.IsFile() {
		return false
	}
	parts, wholes := t.overlay.ReadBlobs(ctx, []string{part.ID}), t.overlay.ReadBlobs(ctx, []string{whole.ID})
	defer parts.Close()
	defer wholes.Close()
	digest := func(content io.Reader, size int64) []byte {
		hash := sha256.New()
		_, _ = io.CopyN(hash, content, size) // what is too short gives another digest
		return hash.Sum(nil)
	}
	// A file that cannot be read counts as the user's.
	_ = parts.Next(func(size int64, start io.Reader) error {
		return wholes.Next(func(_ int64, all io.Reader) error {
			same = bytes.Equal(digest(start, size), digest(all, size))
			return nil
		})
	})
	return same
}
