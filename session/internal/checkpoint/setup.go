package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/store"
)

// A checkpoint holds up to smallFiles of the files that set-up wrote, of smallSize each and smallTotal together, so that a
// rewind brings back a deleted .env. The rest can be had only by running set-up again.
const smallFiles, smallSize, smallTotal = 1000, 256 << 10, 2 << 20

// setUpList has the files that berth and the hooks have put in a sandbox. While one is unchanged, it is not work.
type setUpList struct {
	Format int
	// At is the sandbox's time when its instance was last set up, in nanoseconds.
	At    int64
	Files map[string]setUpFile
	// IsNew says that the sandbox has had no checkpoint since its set-up, so that the next shows it before any work.
	IsNew bool
}

type setUpFile struct {
	Stamp uint64
	Mode  snapshot.Mode
	// ID is learnt at the first checkpoint that holds the file. It tells the file again after a rewind or a restore.
	ID string
	// LeftOut says that checkpoints need not hold it, since it can be made again.
	LeftOut bool
}

// clockTick is the longest that Linux gives the same time to the files that are written.
const clockTick = 10 * time.Millisecond

const setUpFileName = "setup.gob"

// readSetUp returns an empty list if there is none, and then every file counts as work.
func (h *History) readSetUp() *setUpList {
	list := &setUpList{}
	if !h.readGob(setUpFileName, list) {
		list = &setUpList{}
	}
	if list.Files == nil {
		list.Files = map[string]setUpFile{}
	}
	return list
}

func (h *History) writeSetUp(list *setUpList) error {
	list.Format = store.Format
	return h.writeGob(setUpFileName, list)
}

// isWork reports whether now has a file at key that is neither as in the sandbox's origin nor as set-up left it.
func (k *look) isWork(key string) bool {
	n := k.now[key]
	return !k.isAsSetUp(key) && (n.Mode.HasContent() || n.Kind == notTaken) && key != refsKey && !n.same(k.originals[key])
}

// isAsSetUp reports whether now has a file at key as berth or a hook wrote it.
func (k *look) isAsSetUp(key string) bool {
	n := k.now[key]
	file, known := k.setUp.Files[key]
	return known && file.Mode == n.Mode && (file.Stamp == n.Stamp || file.ID != "" && file.ID == n.ID)
}

// learnSetUp notes the ids that a checkpoint has worked out, and whether it was the one that a new sandbox awaited.
func (k *look) learnSetUp(settled bool) error {
	learnt := settled
	k.setUp.IsNew = k.setUp.IsNew && !settled
	for key, file := range k.setUp.Files {
		if n := k.now[key]; file.ID == "" && n.ID != "" && n.Stamp == file.Stamp {
			file.ID, learnt = n.ID, true
			k.setUp.Files[key] = file
		}
	}
	if !learnt {
		return nil
	}
	return k.history.writeSetUp(k.setUp)
}

// SetUpFiles lists the absolute paths of the files that berth and the hooks have put in the workspace, whether or not they have changed.
func (l Live) SetUpFiles() (files []string) {
	for key := range l.readSetUp().Files {
		if name, inWorkspace := workFile(key); inWorkspace {
			files = append(files, l.Checkout.Workspace+"/"+name)
		}
	}
	slices.Sort(files)
	return files
}

// NoteCopies notes files in the home that berth has just copied from those of set-up, by their absolute paths.
// Unlike NoteSetUp it looks at no others, since agents may be at work elsewhere in the sandbox.
func (l Live) NoteCopies(ctx context.Context, files []string) error {
	entries, err := l.Checkout.Guest.StatFiles(ctx, files)
	if err != nil {
		return err
	}
	list := l.readSetUp()
	for i, entry := range entries {
		if name, inHome := strings.CutPrefix(files[i], guest.Home+"/"); inHome && entry.Mode.HasContent() {
			list.Files[homeRoot+"/"+name] = setUpFile{Stamp: entry.Stamp, Mode: entry.Mode, LeftOut: entry.Size > smallSize}
		}
	}
	return l.writeSetUp(list)
}

// isOwn reports whether a key is the sandbox's alone, and not part of the user's tree.
func (l Live) isOwn(key string) bool {
	root := rootOf(key)
	return !l.Checkout.SharesUserTree() || root != workspaceRoot && !isGitRoot(root) || l.isPrivate(key)
}

// isPrivate reports whether a key lies in a volume within the workspace, or is the root above such volumes.
func (l Live) isPrivate(key string) bool {
	name, inWorkspace := strings.CutPrefix(key+"/", workspaceRoot+"/")
	return inWorkspace && slices.ContainsFunc(l.Instance.Spec.Volumes, func(volume backends.Volume) bool {
		dir, isPrivate := strings.CutPrefix(volume.Target, l.Checkout.Workspace+"/")
		return isPrivate && (name == "" || strings.HasPrefix(name, dir+"/"))
	})
}

// isSeed reports whether a file is part of the history that a repository was sent, which its pool can send again.
func (l Live) isSeed(key string) bool {
	repo, name, ok := gitFile(key)
	return ok && strings.HasPrefix(name, "objects/pack/") && l.Checkout.Repos[repo].CommonDir != ""
}

// NoteCreated notes what berth has put in a new sandbox.
func (l Live) NoteCreated(ctx context.Context) error {
	entries, _, err := l.scan(ctx, l.scope().only(func(root string) bool {
		return l.isOwn(root) && (root != workspaceRoot || l.Checkout.Copied)
	}))
	if err != nil {
		return err
	}
	list := &setUpList{IsNew: true, Files: map[string]setUpFile{}}
	for _, entry := range entries {
		if entry.Mode.HasContent() && entry.Blob == "" {
			list.Files[entry.Path] = setUpFile{Stamp: entry.Stamp, Mode: entry.Mode, LeftOut: l.isSeed(entry.Path)}
		}
	}
	return l.writeSetUp(list)
}

// NoteSetUp calls run, and notes the files that it has written. One that was work before stays so, whatever run does to it.
// A failure to note them is only logged, since they then count as work.
func (l Live) NoteSetUp(ctx context.Context, run func() error) error {
	s := l.scope().only(l.isOwn)
	before, noteErr := l.lookBeforeSetUp(ctx, s)
	if err := run(); err != nil {
		return err
	}
	if noteErr == nil {
		noteErr = l.noteWritten(ctx, s, before)
	}
	if noteErr != nil && !errors.Is(noteErr, ErrNoGit) {
		l.host.Log.Error("could not note what set-up wrote", "sandbox", l.record.ID, "error", noteErr)
	}
	return ctx.Err()
}

func (l Live) lookBeforeSetUp(ctx context.Context, s scope) (*look, error) {
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return nil, err
	}
	defer r.objects.Close()
	k, err := l.newLookIn(ctx, r, s, discard)
	if err != nil {
		return nil, err
	}
	return k, k.run(ctx)
}

func (l Live) noteWritten(ctx context.Context, s scope, before *look) error {
	entries, _, err := l.scan(ctx, s)
	if err != nil {
		return err
	}
	entries = slices.DeleteFunc(entries, func(entry snapshot.Entry) bool {
		return !entry.Mode.HasContent() || entry.Stamp == before.now[entry.Path].Stamp || before.isWork(entry.Path) || !l.isOwn(entry.Path)
	})
	slices.SortFunc(entries, func(a, b snapshot.Entry) int {
		return cmp.Or(cmp.Compare(strings.Count(a.Path, "/"), strings.Count(b.Path, "/")), strings.Compare(a.Path, b.Path))
	})
	list := l.readSetUp()
	files, room := smallFiles, int64(smallTotal)
	for _, entry := range entries {
		small := files > 0 && entry.Size <= min(room, smallSize)
		if small {
			files, room = files-1, room-entry.Size
		}
		// A new instance gets its /tmp from a checkpoint, also when set-up does not run again.
		root := rootOf(entry.Path)
		canBeMade := (root == workspaceRoot || root == homeRoot) && !small || list.Files[entry.Path].LeftOut
		list.Files[entry.Path] = setUpFile{Stamp: entry.Stamp, Mode: entry.Mode, LeftOut: canBeMade}
	}
	return l.writeSetUp(list)
}

// NoteSystemSetUp says that whatever is outside the usual roots now is the image's, or comes from its set-up.
func (l Live) NoteSystemSetUp(ctx context.Context) error {
	if !l.OwnSystem {
		return nil
	}
	_, at, err := l.scan(ctx, scope{})
	if err != nil {
		return err
	}
	// A file that is written next gets its time from a clock that lags behind.
	time.Sleep(clockTick)
	list := l.readSetUp()
	list.At = at
	return l.writeSetUp(list)
}
