package deps

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/docker/go-units"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/deps/filetree"
	"github.com/berth/berth/session/internal/git"
)

// baseline is a sandbox before an install.
type baseline struct {
	entries   listing
	gitConfig string
	// untracked has the digests of the workspace's small untracked files.
	untracked map[string]string
}

// maxGiven is the size above which an untracked file is taken for data, which no install reads.
const maxGiven = 1 << 20

func (j *Job) takeBaseline(ctx context.Context) (before baseline, err error) {
	if before.entries, err = j.scan(ctx, nil); err != nil {
		return before, err
	}
	// The package cache is kept whole, with what it had from an earlier install.
	maps.DeleteFunc(before.entries, func(name string, _ snapshot.Entry) bool { return backends.Within(name, cacheRoot) })
	var names []string
	kept := slices.Concat(j.copied, before.entries.installed())
	for key, entry := range before.entries {
		name, inWorkspace := strings.CutPrefix(key, workspaceRoot+"/")
		isUntracked := entry.Mode.HasContent() && entry.Flags&snapshot.Tracked == 0
		if inWorkspace && isUntracked && entry.Size <= maxGiven && !backends.WithinAny(key, kept) {
			names = append(names, name)
		}
	}
	if before.untracked, err = j.digestFiles(ctx, names); err != nil {
		return before, err
	}
	before.gitConfig, err = j.readGitConfig(ctx)
	return before, err
}

// capture makes a result of all that has changed since before.
func (j *Job) capture(ctx context.Context, m manifest, before baseline) (*result, error) {
	after, err := j.scan(ctx, nil)
	if err != nil {
		return nil, err
	}
	// What has been copied from the user's tree is a result of its own.
	for _, entries := range []listing{before.entries, after} {
		maps.DeleteFunc(entries, func(name string, _ snapshot.Entry) bool { return backends.WithinAny(name, j.copied) })
	}
	added, replaced := compare(before.entries, after)
	if m.Replaces, err = j.checkReplaced(ctx, before.entries, replaced); err != nil {
		return nil, err
	}
	if m.GitConfig, err = j.addedGitConfig(ctx, before.gitConfig); err != nil {
		return nil, err
	}
	m.Dirs, m.Given = after.installed(), map[string]string{}
	for _, name := range slices.Concat(j.Untracked, m.Replaces) {
		if name = strings.TrimPrefix(name, workspaceRoot+"/"); before.untracked[name] != "" {
			m.Given[name] = before.untracked[name]
		}
	}
	kept := slices.DeleteFunc(slices.Clone(m.Replaces), func(name string) bool { return after[name].Mode == 0 })
	return j.keep(ctx, m, slices.Concat(added, kept))
}

// compare returns the topmost of the paths that are new, and the files that have changed or gone.
// A directory of dependencies is always new, since the scans have not looked inside.
func compare(before, after listing) (added, replaced []string) {
	dependencies := map[string]bool{}
	isNew := func(name string) bool { return before[name].Mode == 0 && after[name].Mode != 0 }
	for name, entry := range after {
		dependencies[name] = entry.Flags&snapshot.Dependency != 0
		if (isNew(name) || dependencies[name]) && !isNew(path.Dir(name)) {
			added = append(added, name)
		}
	}
	for name, entry := range before {
		isInDependency := false
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			isInDependency = isInDependency || dependencies[dir]
		}
		if entry.Mode.HasContent() && entry.Stamp != after[name].Stamp && !isInDependency && !dependencies[name] {
			replaced = append(replaced, name)
		}
	}
	return slices.Sorted(slices.Values(added)), slices.Sorted(slices.Values(replaced))
}

// checkReplaced fails if the install has changed a file that another sandbox could have with other contents.
// It leaves out the tracked files that are as they were.
func (j *Job) checkReplaced(ctx context.Context, before listing, replaced []string) (changed []string, err error) {
	isTracked := func(name string) bool { return before[name].Flags&snapshot.Tracked != 0 }
	var differing, foreign []string
	if slices.ContainsFunc(replaced, isTracked) {
		differing, err = git.Inside(j.Guest, j.Workspace).Fields(ctx, "diff", "--name-only", "--no-renames", "-z", "HEAD")
		if err != nil {
			return nil, err
		}
	}
	for _, key := range replaced {
		name, inWorkspace := strings.CutPrefix(key, workspaceRoot+"/")
		switch {
		case isTracked(key) && !slices.ContainsFunc(differing, func(other string) bool { return backends.Within(name, other) }):
			continue
		case inWorkspace && (isTracked(key) || before[key].Size > maxGiven) && !fileset.Covers(j.inputGlobs(), name):
			foreign = append(foreign, name)
		}
		changed = append(changed, key)
	}
	if len(foreign) > 0 {
		return nil, fmt.Errorf("the install changes %s, which deps.inputs does not name", fileset.Summary(foreign))
	}
	return changed, nil
}

func (j *Job) addedGitConfig(ctx context.Context, before string) (string, error) {
	after, err := j.readGitConfig(ctx)
	if err != nil || after == before {
		return "", err
	}
	old, oldErr := git.ParseConfig(ctx, j.Caller, before)
	now, err := git.ParseConfig(ctx, j.Caller, after)
	added := slices.DeleteFunc(now, func(setting [2]string) bool { return slices.Contains(old, setting) })
	return added.String(), errors.Join(oldErr, err)
}

// budget is the room that is left for a result.
type budget struct {
	limit int64
	used  atomic.Int64
}

// entryCost is about what the disk spends on an entry, however small.
const entryCost = 512

func (b *budget) spend(size int64) error {
	if size > b.limit || b.used.Add(size+entryCost) > b.limit {
		return fmt.Errorf("they are larger than deps.max_size, which is %s", units.BytesSize(float64(b.limit)))
	}
	return nil
}

// keep makes a result of some of the sandbox's paths.
func (j *Job) keep(ctx context.Context, m manifest, names []string) (*result, error) {
	j.Caller.Progress("keeping a copy for the next sandbox", 0)
	room := &budget{limit: j.plan().Limits.MaxSize}
	return j.Store.add(ctx, m, func(files *os.Root) error {
		for _, name := range names {
			if err := j.copyOut(ctx, name, files, room); err != nil {
				return err
			}
		}
		return nil
	})
}

// copyOut reads the host's own disk if the files are there.
func (j *Job) copyOut(ctx context.Context, name string, files *os.Root, room *budget) error {
	mount, isOwn := j.ownMount(j.abs(name))
	if !isOwn {
		return fmt.Errorf("the install writes %s, which is in a mount", j.abs(name))
	}
	if mount.Source == "" {
		if err := files.MkdirAll(path.Dir(name), 0o755); err != nil {
			return err
		}
		_, err := j.Guest.CopyOut(ctx, j.abs(name), archive.Place{Root: files, Path: name, Admit: room.spend}, "")
		return err
	}
	from, err := os.OpenRoot(mount.Source)
	if err != nil {
		return err
	}
	defer from.Close()
	within := path.Clean("./" + strings.TrimPrefix(j.abs(name), mount.Target))
	return filetree.Copy(ctx, from, within, files, name, func(_ *os.Root, _ string, info fs.FileInfo) error { return room.spend(info.Size()) })
}
