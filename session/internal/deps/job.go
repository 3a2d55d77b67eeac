package deps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/deps/installed"
	"github.com/berth/berth/session/internal/store"
)

// Occasion says in what state a Job finds a sandbox.
type Occasion int

// The occasions.
const (
	// Created is for a sandbox that nobody has used.
	Created Occasion = iota
	// Missing is for one that has its files without their dependencies, as from a checkpoint.
	Missing
	// Stale is for one whose dependencies do not fit its files.
	Stale
	// Repair runs the install whatever is stored.
	Repair
)

// History answers questions about the commit that a sandbox has started at.
type History interface {
	StartsOnMainBranch(ctx context.Context) bool
	StartsAfter(ctx context.Context, commit string) bool
}

// Job gives one sandbox its dependencies.
type Job struct {
	Sandbox
	Store    *Store
	Project  string
	Occasion Occasion
	Caller   backends.Caller
	// Kinds are those of the user's tree, and Untracked the files that a Created sandbox has got from there.
	Kinds     []toolchain.Kind
	Untracked []string
	// OnlyKey is set in a sandbox that is made just to prepare the result with that key.
	OnlyKey string
	// Installed is what the sandbox had. The job brings it up to date.
	Installed store.Installed

	// Run runs commands inside, and stops at the first that fails.
	Run func(ctx context.Context, reporter backends.Reporter, kind string, hooks []store.Hook) error
	// Write calls write, whose files are then not the sandbox's work. Afterwards it has git ignore WorkspaceDirs.
	Write func(ctx context.Context, write func() error) error
	// IsPristine reports whether a Created sandbox holds only a commit of the user's own, and sees nothing that another can write.
	IsPristine func(context.Context) bool
	// Exposures lists those of the sandboxes that have a record.
	Exposures func() []Exposure
	History   History
	// PrepareElsewhere, which may be nil, has a pristine sandbox make the result with a key, if its inputs are committed.
	PrepareElsewhere func(ctx context.Context, key string)

	// NeedsSetUp is set once the setup hooks have to run again, since what they wrote among the dependencies is gone or stale.
	NeedsSetUp bool

	// copied are the directories that have come from the user's tree, and copiedKeys the keys of their results.
	copied, copiedKeys []string
	// hadOwn says that the sandbox had added to its dependencies.
	hadOwn bool
	// cacheIsKept says that there is a result with the package cache for these inputs.
	cacheIsKept bool
}

func (j *Job) plan() store.Deps { return j.Instance.Deps }

func (j *Job) commit() string {
	if len(j.Repos) == 0 {
		return ""
	}
	return j.Repos[0].Base
}

// Provide copies what is prepared, and installs the rest.
func (j *Job) Provide(ctx context.Context) error {
	j.hadOwn = j.Occasion != Created && j.Occasion != Missing && j.HasOwnPackages(ctx, j.Installed)
	if err := j.provide(ctx); err != nil {
		return err
	}
	j.Installed.Dropped, j.Installed.Unfinished = false, false
	// Without commands in the config, a repair has installed nothing.
	if j.Occasion != Repair || len(j.plan().Install) > 0 {
		j.Installed.InputsBefore = ""
	}
	return nil
}

// Finish follows the setup hooks.
func (j *Job) Finish(ctx context.Context) error {
	j.keepCache(ctx)
	if j.hadOwn || len(j.Installed.Dirs) == 0 {
		return nil
	}
	now, err := j.Guest.ScanTrees(ctx, snapshot.Spec{}, func(snapshot.Entry) error { return nil })
	j.Installed.At = now.At
	return err
}

func (j *Job) provide(ctx context.Context) error {
	install, build := slices.Clone(j.plan().Install), j.plan().Build
	if len(install) == 0 && j.Occasion != Created && j.Occasion != Repair {
		var err error
		if install, err = j.usualCommands(ctx); err != nil {
			return err
		}
	}
	for _, kind := range j.Kinds {
		if !j.mayReuse(kind, install) {
			continue
		}
		if reused, err := j.reuse(ctx, kind); err != nil {
			return err
		} else if reused {
			install = slices.DeleteFunc(install, func(hook store.Hook) bool { return isCommandOf(kind, hook) })
		}
	}
	switch {
	case len(install)+len(build) == 0:
		return j.warmCache(ctx)
	case !j.plan().HasCommands() || j.Occasion == Repair || !j.ComesFromProject():
		return j.installAlone(ctx, install)
	}
	return j.installOnce(ctx, install, build)
}

func isCommandOf(kind toolchain.Kind, hook store.Hook) bool {
	return hook.Run == kind.Install || hook.Run == kind.Unlocked
}

// areUsual reports whether berth knows what the commands do: each installs one kind of project, and they do not depend on each other.
func (j *Job) areUsual(commands []store.Hook) bool {
	return !slices.ContainsFunc(commands, func(hook store.Hook) bool {
		return !slices.ContainsFunc(j.Kinds, func(kind toolchain.Kind) bool { return isCommandOf(kind, hook) })
	})
}

// usualCommands stand in for the config's, for the kinds whose dependencies a sandbox has or had.
func (j *Job) usualCommands(ctx context.Context) (commands []store.Hook, err error) {
	if j.SharesUserTree() || len(j.Kinds) == 0 {
		return nil, nil
	}
	entries, err := j.scan(ctx, nil, workspaceRoot)
	if err != nil {
		return nil, err
	}
	has := func(names string) bool {
		return slices.ContainsFunc(strings.Fields(names), func(name string) bool { return entries[workspaceRoot+"/"+name].Mode != 0 })
	}
	for _, kind := range j.Kinds {
		dir := strings.TrimPrefix(kind.Dirs, "**/")
		isProvided := slices.Contains(j.Installed.Dirs, workspaceRoot+"/"+dir)
		switch {
		case !CanReuse(kind) || !isProvided && (j.Occasion != Stale || !has(dir)):
		case !isProvided && j.Instance.HasUserSetUp():
			j.NeedsSetUp = true // it has the user's own way to install
		case kind.Unlocked != "" && !has(toolchain.Named(kind.Manager).Locks):
			commands = append(commands, store.Hook{Run: kind.Unlocked, Timeout: store.DefaultHookTimeout})
		default:
			commands = append(commands, store.Hook{Run: kind.Install, Timeout: store.DefaultHookTimeout})
		}
	}
	return commands, nil
}

// CanReuse reports whether a kind of project has its dependencies in the tree, from where they could be copied.
func CanReuse(kind toolchain.Kind) bool {
	return kind.Install != "" && kind.Dirs != "" && kind.Outputs == ""
}

// mayReuse reports whether a copy of the user's dependencies could take the place of one of the commands or, without any, is welcome.
func (j *Job) mayReuse(kind toolchain.Kind, install []store.Hook) bool {
	if !j.plan().Reuse || j.Occasion == Repair || !CanReuse(kind) {
		return false
	}
	if len(install) > 0 {
		return j.areUsual(install) && slices.ContainsFunc(install, func(hook store.Hook) bool { return isCommandOf(kind, hook) })
	}
	// A private directory starts empty, and a setup that installs would delete the copy.
	installs := func(hook store.Hook) bool { return strings.Contains(hook.Run, kind.Install) }
	isPrivate := fileset.Covers(j.Instance.Layout.Private, strings.TrimPrefix(kind.Dirs, "**/"))
	return j.Occasion != Stale && !j.SharesUserTree() && !isPrivate && !slices.ContainsFunc(j.Instance.Setup, installs)
}

func (j *Job) reuse(ctx context.Context, kind toolchain.Kind) (reused bool, err error) {
	r, whyNot := j.findUsers(ctx, kind)
	if r == nil {
		// With a command to install them, the user misses nothing.
		if whyNot != nil && !errors.Is(whyNot, installed.ErrNone) && ctx.Err() == nil && j.Occasion == Created && len(j.plan().Install) == 0 {
			const remedy = "install afresh in your tree or in the sandbox, or leave that to berth with `berth init`"
			j.Caller.Warn(fmt.Sprintf("your %s is not copied: %v; %s", strings.TrimPrefix(kind.Dirs, "**/"), whyNot, remedy))
		}
		return false, ctx.Err()
	}
	j.copied, j.copiedKeys = append(j.copied, r.Dirs...), append(j.copiedKeys, r.Key)
	return true, j.place(ctx, r, "")
}

// checkRoom fails unless a copy with those directories of dependencies can take the place of all that the sandbox has of their kind.
func (j *Job) checkRoom(ctx context.Context, dirs []string) error {
	if tracked, err := j.tracked(ctx, dirs); err != nil || len(tracked) > 0 {
		return cmp.Or(err, installed.ErrNone)
	}
	if j.Occasion != Stale {
		return nil
	}
	// pip keeps the packages that no file asks for.
	if j.hadOwn && slices.ContainsFunc(dirs, func(dir string) bool { return path.Base(dir) == ".venv" }) {
		return errors.New("the sandbox has packages of its own")
	}
	entries, err := j.scan(ctx, nil, workspaceRoot)
	for _, has := range entries.installed() {
		// The packages of a workspace's member would hide those at the top, and only the manager knows whether it is one.
		if !slices.Contains(dirs, has) && slices.ContainsFunc(dirs, func(dir string) bool { return path.Base(dir) == path.Base(has) }) {
			return fmt.Errorf("the copy lacks %s", has)
		}
	}
	return err
}

// place copies a result, or only one of its roots, and releases it.
func (j *Job) place(ctx context.Context, r *result, only string) error {
	defer j.Store.release(r, j.plan().Limits)
	if r.Note != "" && j.Occasion == Created {
		j.Caller.Warn(r.Note)
	}
	tracked, err := j.tracked(ctx, r.Dirs)
	if err != nil {
		return err
	}
	if only == "" {
		j.note(slices.DeleteFunc(slices.Clone(r.Dirs), func(dir string) bool { return slices.Contains(tracked, dir) }))
	}
	err = j.Write(ctx, func() error {
		return placement{Sandbox: j.Sandbox, store: j.Store, result: r, occasion: j.Occasion, only: only}.run(ctx)
	})
	if err != nil {
		return fmt.Errorf("copy the prepared dependencies: %w", err)
	}
	j.noteResult(r)
	return nil
}

func (j *Job) note(dirs []string) {
	j.Installed.Provided, j.NeedsSetUp = true, true
	j.Installed.Dirs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(j.Installed.Dirs, dirs))))
}

func (j *Job) noteResult(r *result) {
	if !slices.Contains(j.Installed.Results, r.id) {
		j.Installed.Results = append(slices.Clone(j.Installed.Results), r.id)
	}
}

// WorkspaceDirs lists the workspace's directories of dependencies, relative to it.
func (j *Job) WorkspaceDirs() (dirs []string) {
	for _, name := range j.Installed.Dirs {
		if dir, inWorkspace := strings.CutPrefix(name, workspaceRoot+"/"); inWorkspace {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

func (j *Job) newManifest(what string) manifest {
	return manifest{Project: j.Project, What: what, Limits: j.plan().Limits, Workspace: j.Workspace}
}
