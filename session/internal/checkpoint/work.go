package checkpoint

import (
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
)

// usageTraces are what shells, pagers and editors note in the home about their own use.
var usageTraces = strings.Fields(`.bash_history .ash_history .zsh_history .python_history .node_repl_history
	.lesshst .viminfo .ssh/known_hosts*`)

// isTrace reports whether a file only records how the work was done, as an agent's conversations do.
// Checkpoints hold such a file, but none is kept from expiry for it alone.
func isTrace(file string) bool {
	return matchesAny(below(guest.Home, slices.Concat(usageTraces, agent.StatePaths())), file) &&
		!matchesAny(below(guest.Home, agent.SharedPaths()), file)
}

// Survey looks at a sandbox without taking a checkpoint, for one that is about to be deleted.
func (l Live) Survey(ctx context.Context) (Taken, error) {
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return Taken{}, err
	}
	defer r.objects.Close()
	k, err := l.newLookIn(ctx, r, l.scope().only(l.isOwn), nil)
	if err != nil {
		return Taken{}, err
	}
	return Taken{look: k}, k.run(ctx)
}

// Unlanded describes all that the checkpoint holds and that has not landed: what git names, and every other file that the sandbox wrote.
func (t Taken) Unlanded(survey checkout.GitSurvey) []string {
	k := t.look
	var files []string
	for _, key := range k.unusual {
		if !k.live.isOwn(key) || !k.isWork(key) {
			continue
		}
		if file := k.scope.abs(key); !survey.SpeaksFor(file) && !isTrace(file) {
			files = append(files, key)
		}
	}
	work := slices.Concat(survey.Pending, survey.Dropped)
	if len(files) > 0 {
		work = append(work, "files that no commit holds: "+fileset.Summary(k.scope.allShown(briefly(files))))
	}
	return work
}

// briefly names a nested repository, or a part of a git directory, in place of its many files. It puts the shallowest keys first.
func briefly(keys []string) (brief []string) {
	for _, key := range keys {
		if before, _, inGit := strings.Cut(key, "/.git/"); inGit {
			key = before + "/.git"
		} else if _, name, inGit := gitFile(key); inGit {
			key = path.Join(rootOf(key), rootOf(name))
		}
		brief = append(brief, key)
	}
	slices.Sort(brief)
	brief = slices.Compact(brief)
	slices.SortStableFunc(brief, func(a, b string) int { return strings.Count(a, "/") - strings.Count(b, "/") })
	return brief
}

// NotHeld names what the sandbox has and the checkpoint does not. inInstance are those of them that would end with the instance.
func (t Taken) NotHeld() (all, inInstance []string) {
	k := t.look
	for _, key := range k.keysOf(notTaken) {
		if isInInstance(rootOf(key)) {
			inInstance = append(inInstance, k.scope.shown(key))
		}
		if k.live.isOwn(key) {
			all = append(all, k.scope.shown(key))
		}
	}
	// The sandbox cannot see a hidden file, but the user may have put one in its worktree.
	for _, mount := range k.live.Instance.Spec.Mounts {
		name, inWorktree := strings.CutPrefix(mount.Target, k.checkout.HostPath+"/")
		if inWorktree && k.checkout.HasWorktree() && fileset.Covers(k.live.Instance.Layout.Hide, name) {
			all = append(all, name)
		}
	}
	return all, inInstance
}

// Activity is what has happened in a sandbox since its first checkpoint, or since its work last landed.
type Activity struct {
	// Committed says that a ref or its log has changed. The rest of a repository changes when it is merely read.
	Committed bool
	// InHome says that files there have changed. InWorkspace and Elsewhere name the first few that have changed in other places.
	InHome                 bool
	InWorkspace, Elsewhere []string
}

// SinceSettled compares a checkpoint with that earlier state.
func (l Live) SinceSettled(ctx context.Context, t Taken) (a Activity, err error) {
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return a, err
	}
	defer r.objects.Close()
	if r.list.Settled == t.Tree {
		return a, nil
	}
	k := t.look
	settled, err := r.tree(ctx, r.list.Settled)
	var inWorkspace, elsewhere []string
	for _, key := range differences(settled, k.now) {
		_, name, isGit := gitFile(key)
		switch root := rootOf(key); {
		case !settled[key].Mode.HasContent() && !k.now[key].Mode.HasContent() && k.now[key].Kind != notTaken:
		case isGit || key == refsKey:
			a.Committed = a.Committed || key == refsKey || slices.Contains([]string{"refs", "logs", "packed-refs", "reftable"}, rootOf(name))
		case root == homeRoot || isTrace(k.scope.abs(key)):
			a.InHome = true
		case root == workspaceRoot:
			inWorkspace = append(inWorkspace, key)
		default:
			elsewhere = append(elsewhere, key)
		}
	}
	a.InWorkspace, a.Elsewhere = k.scope.allShown(briefly(inWorkspace)), k.scope.allShown(briefly(elsewhere))
	return a, err
}

// Dropped names the files of the workspace that were in no commit at one checkpoint, and whose content is gone at a later one.
// A file that has been edited further is not dropped, but one that has gone back to its committed state is.
func (l Live) Dropped(ctx context.Context, before, after Entry) ([]string, error) {
	if before.Tree == after.Tree {
		return nil, nil
	}
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return nil, err
	}
	defer r.objects.Close()
	base, err := r.base(ctx)
	if err != nil {
		return nil, err
	}
	old, err := r.delta(ctx, before.Tree, base)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(old, func(key string, n node) bool { return rootOf(key) != workspaceRoot || n.Kind != stored || n.isDir() })
	if len(old) == 0 {
		return nil, nil
	}
	now, err := r.tree(ctx, after.Tree)
	if err != nil {
		return nil, err
	}
	present := map[string]bool{}
	for _, n := range now {
		present[n.ID] = true
	}
	maps.DeleteFunc(old, func(key string, n node) bool {
		return present[n.ID] && (n.Size > 0 || now[key].Mode != 0) || now.hasAbove(key, dependency)
	})
	if len(old) == 0 {
		return nil, nil
	}
	committed := l.committedBlobs(ctx, before.Head)
	var dropped []string
	for key, n := range old {
		if at := committed[key]; at != n.ID && (now[key].Mode == 0 || now[key].Kind == original || at != "" && now[key].ID == at) {
			dropped = append(dropped, key)
		}
	}
	return l.scope().allShown(briefly(dropped)), nil
}

// committedBlobs returns the blobs of a commit in the main repository, by key. There are none if git cannot tell.
func (l Live) committedBlobs(ctx context.Context, commit string) map[string]string {
	blobs := map[string]string{}
	if commit == "" {
		return blobs
	}
	r := l.Checkout.Repos[0]
	entries, _ := git.Inside(l.Checkout.Guest, l.Checkout.TreeOf(r)).Fields(ctx, "ls-tree", "-r", "-z", commit)
	for _, entry := range entries {
		about, name, _ := strings.Cut(entry, "\t")
		blobs[path.Join(workspaceRoot, r.Path, name)] = about[strings.LastIndex(about, " ")+1:]
	}
	return blobs
}
