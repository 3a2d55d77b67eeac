package checkpoint

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// Source is a checkpoint that a new instance gets its files from.
type Source struct {
	History  *History
	Checkout *checkout.Host
	Entry    Entry
	Extent   Extent
	// withheld is set by PrepareSharedFork.
	withheld checkout.Withheld
}

// Extent says how much of a checkpoint a new instance needs.
type Extent int

// The extents.
const (
	// InstanceFiles is for a recreated sandbox: its /tmp, and what its user wrote elsewhere in an image.
	InstanceFiles Extent = iota
	// AllButHostFiles is for a removed one whose worktree was kept. Its volumes should be there too, and then are not touched.
	AllButHostFiles
	Everything
)

// Restoration puts the files of a Source in a new instance.
type Restoration struct {
	live   Live
	source Source
	// Rebuilt says that the home or the workspace had to be written, so that set-up has to run again.
	Rebuilt bool
	// given are the files that set-up had written in the source.
	given map[string]setUpFile
	// hasSystemFiles says that some of its files are outside the usual roots, and isSetUp that their turn has come.
	hasSystemFiles, isSetUp bool
}

// Restore writes them. It takes no checkpoint first, so nobody may have worked in the instance.
func (l Live) Restore(ctx context.Context, source Source) (*Restoration, error) {
	r := &Restoration{live: l, source: source, given: source.History.readSetUp().Files}
	if r.isFork() {
		if err := r.inheritSetUp(); err != nil {
			return nil, err
		}
	}
	p, err := r.write(ctx, func(*plan, string) bool { return true })
	if err != nil {
		return nil, fmt.Errorf("restore the checkpoint %s: %w", source.Entry.ID, err)
	}
	if err := r.checkForkedGit(ctx); err != nil {
		return nil, err
	}
	for key := range p.want {
		r.hasSystemFiles = r.hasSystemFiles || rootOf(key) == systemRoot
	}
	for _, key := range p.keys {
		r.Rebuilt = r.Rebuilt || !isInInstance(rootOf(key)) && p.now[key].Mode == 0
	}
	r.Rebuilt = r.Rebuilt || source.Extent == Everything
	if r.Rebuilt && !l.Checkout.SharesUserTree() {
		l.Checkout.RefreshIndexes(ctx)
	}
	lost := slices.DeleteFunc(p.lacking, func(key string) bool { return p.want[key].Kind != notTaken || p.now[key].Mode != 0 })
	if len(lost) > 0 {
		l.Checkout.Caller.Warn(l.Checkout.Name + " lacks what was too large for a checkpoint: " + fileset.Summary(p.scope.allShown(lost)))
	}
	return r, nil
}

func (r *Restoration) isFork() bool { return r.source.History.record.ID != r.live.record.ID }

// changesCheckout says that the source is shared and the fork is not, so that the fork has a git directory of its own making.
func (r *Restoration) changesCheckout() bool {
	return r.source.Checkout.Checkout != r.live.Checkout.Checkout
}

// inheritSetUp makes the files that were no work in the source none in the fork. They are known there by their content alone.
func (r *Restoration) inheritSetUp() error {
	list := r.live.readSetUp()
	for key, file := range r.given {
		if _, own := list.Files[key]; !own || !isGitRoot(rootOf(key)) {
			list.Files[key] = setUpFile{Mode: file.Mode, ID: file.ID, LeftOut: file.LeftOut}
		}
	}
	return r.live.writeSetUp(list)
}

// UndoSetUp follows a set-up that was run only for the dependencies. It puts back the files that this has overwritten,
// and takes away those that the sandbox had deleted.
func (r *Restoration) UndoSetUp(ctx context.Context) error {
	r.source.Extent = Everything
	_, err := r.write(ctx, func(p *plan, key string) bool {
		_, wasGiven := r.given[key]
		return p.want[key].Mode != 0 || wasGiven
	})
	return err
}

// Overwritten lists the files of the workspace that were work at a checkpoint, and have changed since. It takes another to hold them.
func (l Live) Overwritten(ctx context.Context, since Taken) (names []string, now Taken, err error) {
	now, err = l.Take(ctx, About{Reason: protocol.CheckpointBeforeOverwrite, Label: "undoing set-up", OnlyIfChanged: true})
	if err != nil {
		return nil, now, err
	}
	for _, key := range since.look.unusual {
		name, inWorkspace := workFile(key)
		if inWorkspace && l.isOwn(key) && since.look.isWork(key) && !now.look.now[key].same(since.look.now[key]) {
			names = append(names, name)
		}
	}
	return names, now, nil
}

// PutBack writes some files of the workspace as they were at a checkpoint. The caller has taken one that holds them as they are.
func (l Live) PutBack(ctx context.Context, from Entry, names []string) error {
	r := &Restoration{live: l, source: Source{History: l.History, Checkout: l.Checkout.Host, Entry: from, Extent: Everything}}
	_, err := r.write(ctx, func(_ *plan, key string) bool {
		name, inWorkspace := workFile(key)
		return inWorkspace && slices.ContainsFunc(names, func(wanted string) bool { return backends.Within(wanted, name) })
	})
	return err
}

// Finish writes the files outside the usual roots. They come last, since root's hooks may make their directories.
func (r *Restoration) Finish(ctx context.Context) error {
	if !r.hasSystemFiles {
		return nil
	}
	r.isSetUp = true
	_, err := r.write(ctx, func(_ *plan, key string) bool { return rootOf(key) == systemRoot })
	return err
}

func (r *Restoration) covers(key string) bool {
	root, state := rootOf(key), r.live.Checkout.State
	switch {
	case root == tmpRoot || root == varTmpRoot:
		return true
	case root == systemRoot:
		return r.live.OwnSystem && r.isSetUp
	case r.source.Extent == InstanceFiles:
		return false
	case root == workspaceRoot || isGitRoot(root):
		hidden := r.isFork() && isHidden(r.live.Instance.Layout.Hide, key)
		return !hidden && r.live.isOwn(key) && (r.source.Extent == Everything || !state.FilesOnHost() || r.live.isPrivate(key))
	}
	return true
}

func (r *Restoration) write(ctx context.Context, chosen func(p *plan, key string) bool) (*plan, error) {
	l := r.live
	source, err := r.source.History.open(r.source.Checkout)
	if err != nil {
		return nil, err
	}
	defer source.objects.Close()
	want, err := source.tree(ctx, r.source.Entry.Tree)
	if err != nil {
		return nil, err
	}
	k, err := r.look(ctx, source)
	if err != nil {
		return nil, err
	}
	if r.changesCheckout() {
		if want, err = r.adoptSharedGit(ctx, source, want, k.now); err != nil {
			return nil, err
		}
	}
	both := &plan{now: k.now, want: want}
	p := newPlan(k.scope, k.now, want, func(key string) bool { return r.covers(key) && chosen(both, key) })
	written, err := l.write(ctx, p, source, r.movedPaths())
	if len(written.Failed) > 0 {
		l.Checkout.Caller.Warn(fmt.Sprintf("the user of %s may not write %s", l.Checkout.Name, fileset.Summary(written.Failed)))
	}
	return p, err
}

func (r *Restoration) look(ctx context.Context, source *reader) (*look, error) {
	s := r.live.scope().only(r.covers)
	own, err := source.sibling(r.live.History, r.live.Checkout.Host)
	if err != nil {
		return nil, err
	}
	k, err := r.live.newLookIn(ctx, own, s, discard)
	if err != nil {
		return nil, err
	}
	return k, k.run(ctx)
}

// adoptSharedGit returns want with the fork's own git directory, to which the source's index and any operation in progress are added.
func (r *Restoration) adoptSharedGit(ctx context.Context, source *reader, want, now tree) (tree, error) {
	refs, err := source.text(ctx, want, refsKey)
	if err != nil {
		return nil, err
	}
	if err := r.live.Checkout.CopySharedRefs(ctx, r.source.Checkout, refs, r.source.withheld); err != nil {
		return nil, err
	}
	want = maps.Clone(want)
	maps.DeleteFunc(want, func(key string, _ node) bool {
		repo, name, isGit := gitFile(key)
		return isGit && (repo != 0 || !isWorkTreeState(name))
	})
	for key, n := range now {
		if isGitRoot(rootOf(key)) && want[key].Mode == 0 {
			want[key] = n
		}
	}
	return want, nil
}

// isWorkTreeState reports whether a file of a git directory belongs to one work tree: the index, and the state of a merge or the like.
// Git writes the names of the latter in capitals, apart from a few directories.
func isWorkTreeState(name string) bool {
	top := rootOf(name)
	return top == "index" || strings.HasPrefix(top, "sharedindex.") || strings.HasPrefix(top, "rebase-") || top == "sequencer" ||
		top != "" && top == strings.ToUpper(top)
}

// movedPaths turns the source's paths into the fork's. It is nil if they are the same.
func (r *Restoration) movedPaths() *strings.Replacer {
	from, to := r.source.Checkout.State, r.live.Checkout.State
	if from.Workspace == to.Workspace {
		return nil
	}
	var pairs []string
	for i := range min(len(from.Repos), len(to.Repos)) {
		pairs = append(pairs, from.Repos[i].GitDir+"/", to.Repos[i].GitDir+"/")
	}
	return strings.NewReplacer(append(pairs, from.Workspace+"/", to.Workspace+"/")...)
}
