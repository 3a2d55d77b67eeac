package deps

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/store"
)

// The kinds of hook, as their commands and the user are told.
const installKind, buildKind = "install", "build"

func commandsOf(hooks ...[]store.Hook) (commands []string) {
	for _, hook := range slices.Concat(hooks...) {
		commands = append(commands, hook.Run)
	}
	return commands
}

// describe returns the manifest of the result that some commands would make in this sandbox.
func (j *Job) describe(ctx context.Context, what string, commands ...[]string) (manifest, error) {
	m := j.newManifest(what)
	inputs, isKnown, err := j.inputs(ctx)
	m.Family = Digest(j.Project, j.plan().Tools, j.plan().Settings, commands)
	m.Key = Digest(m.Family, inputs, j.copiedKeys)
	if !isKnown {
		m.Commit = j.commit()
	}
	return m, err
}

// restrict keeps a result that this sandbox is about to make from those that do not have its scripts in their history, unless those
// are on the main branch. The user may have checked out a stranger's branch, and a shared sandbox may commit and take that back.
func (j *Job) restrict(ctx context.Context, m *manifest) {
	if IsExposed(j.Exposures(), j.Tree) || !j.History.StartsOnMainBranch(ctx) {
		m.Ancestor = j.commit()
	}
}

// mayStartFrom checks what a result asks of a sandbox beyond its key.
func (j *Job) mayStartFrom(ctx context.Context, m *manifest) bool {
	switch {
	case m.Workspace != j.Workspace && isCommonPath(m.Workspace) && len(m.Mentions) > 0:
		return false
	case m.Commit != "" && m.Commit != j.commit():
		return false
	case m.Ancestor != "" && m.Ancestor != j.commit() && !j.History.StartsAfter(ctx, m.Ancestor):
		return false
	}
	return len(m.Given) == 0 || j.Occasion != Created || j.checkBasis(ctx, m.Given) == nil
}

// isEnough reports whether a copy of a result leaves the sandbox as its commands would.
func (j *Job) isEnough(ctx context.Context, m *manifest, install []store.Hook) bool {
	// A copy replaces nothing in the home, where an unknown command may have installed other versions.
	if j.Occasion == Stale && (len(m.Loose) == maxLoose || !j.areUsual(install) || j.checkRoom(ctx, m.Dirs) != nil) {
		return false
	}
	// Nor is it written to the user's tree, which must have those files already.
	var inUsersTree []string
	for _, name := range slices.Concat(m.Loose, m.Dirs) {
		if _, isOwn := j.ownMount(j.abs(name)); j.SharesUserTree() && !isOwn {
			inUsersTree = append(inUsersTree, j.abs(name))
		}
	}
	if len(inUsersTree) == 0 {
		return true
	}
	_, all, err := j.exist(ctx, inUsersTree)
	return err == nil && all
}

// installOnce starts from the result of the commands, and makes that if there is none.
func (j *Job) installOnce(ctx context.Context, install, build []store.Hook) error {
	built := commandsOf(build)
	// Go and Gradle file what they compile under its path. All clones have the same, so they gain from a result of their own.
	if len(build) > 0 && !j.FilesOnHost() {
		built = append(built, j.Workspace)
	}
	m, err := j.describe(ctx, strings.Join(commandsOf(install, build), "; "), commandsOf(install), built)
	if err != nil || j.OnlyKey != "" && j.OnlyKey != m.Key {
		return err
	}
	wanted := search{
		key: m.Key, caller: j.Caller, circumstances: Digest(j.commit(), j.Instance.SpecHash),
		mayLead: func() bool { return j.Occasion == Created && j.IsPristine(ctx) },
		fits: func(other *manifest) bool {
			return other.Key == m.Key && j.mayStartFrom(ctx, other) && j.isEnough(ctx, other, install)
		},
	}
	r, lead, err := j.Store.find(ctx, wanted)
	if r == nil && lead == nil && err == nil && j.PrepareElsewhere != nil {
		j.PrepareElsewhere(ctx, m.Key)
		r = j.Store.acquire(wanted.fits)
	}
	switch {
	case err != nil:
		return err
	case r != nil && j.OnlyKey != "":
		j.Store.release(r, j.plan().Limits)
		return nil
	case r != nil:
		j.cacheIsKept = true
		return j.place(ctx, r, "")
	case lead != nil:
		defer j.Store.land(lead)
	}
	if err := j.seedCache(ctx, m.Family); err != nil {
		return err
	}
	if lead == nil {
		return j.installAlone(ctx, install)
	}
	j.cacheIsKept = true
	j.restrict(ctx, &m)
	return j.Write(ctx, func() error { return j.lead(ctx, lead, m, install, build) })
}

// lead runs the commands for all who wait, and keeps the result. That it cannot be kept is no failure of this sandbox's.
func (j *Job) lead(ctx context.Context, lead *flight, m manifest, install, build []store.Hook) error {
	before, err := j.takeBaseline(ctx)
	if err != nil {
		return err
	}
	if err := j.Run(ctx, lead, installKind, install); err != nil {
		if ctx.Err() == nil {
			lead.failure = err
		}
		return err
	}
	if err := j.Run(ctx, lead, buildKind, build); err != nil && ctx.Err() == nil {
		j.Caller.Warn(fmt.Sprintf("the build caches may be cold: %v", err))
	}
	r, err := j.capture(ctx, m, before)
	if ctx.Err() != nil && r == nil {
		return ctx.Err()
	}
	if err != nil {
		lead.futile = true
		j.Caller.Warn(fmt.Sprintf("the dependencies are not kept for the next sandbox: %v", err))
		return j.noteInstalled(ctx)
	}
	j.note(r.Dirs)
	j.kept(r)
	return nil
}

// kept releases a result that this sandbox has made.
func (j *Job) kept(r *result) {
	j.noteResult(r)
	if (placement{Sandbox: j.Sandbox, store: j.Store, result: r}).canRename() {
		j.Store.askForSpares(r)
	}
	j.Store.release(r, j.plan().Limits)
}

// installAlone runs the commands for this sandbox alone. A build would only make it wait for caches that nobody else gets.
func (j *Job) installAlone(ctx context.Context, install []store.Hook) error {
	if len(install) == 0 || j.OnlyKey != "" {
		return nil
	}
	return j.Write(ctx, func() error {
		if err := j.Run(ctx, j.Caller.Reporter, installKind, install); err != nil {
			return err
		}
		return j.noteInstalled(ctx)
	})
}

func (j *Job) noteInstalled(ctx context.Context) error {
	entries, err := j.scan(ctx, nil, workspaceRoot)
	j.note(slices.DeleteFunc(entries.installed(), func(name string) bool {
		_, isOwn := j.ownMount(j.abs(name))
		return !isOwn
	}))
	return err
}

// seedCache fills the package cache from the latest result of a family, whatever its inputs were.
func (j *Job) seedCache(ctx context.Context, family string) error {
	if j.Instance.Cache == "" || j.Occasion == Stale {
		return nil
	}
	r := j.Store.acquire(func(m *manifest) bool { return m.Family == family && j.mayStartFrom(ctx, m) })
	if r == nil {
		return nil
	}
	return j.place(ctx, r, cacheRoot)
}

// describeCache is for a sandbox in which only setup fills the package cache.
func (j *Job) describeCache(ctx context.Context) (manifest, error) {
	return j.describe(ctx, "the package cache", nil, nil, commandsOf(j.Instance.Setup))
}

func (j *Job) warmCache(ctx context.Context) error {
	if j.Instance.Cache == "" || j.Occasion != Created && j.Occasion != Missing {
		return nil
	}
	m, err := j.describeCache(ctx)
	if err != nil {
		return err
	}
	if r := j.Store.acquire(func(other *manifest) bool { return other.Key == m.Key && j.mayStartFrom(ctx, other) }); r != nil {
		j.cacheIsKept = true
		return j.place(ctx, r, cacheRoot)
	}
	return j.seedCache(ctx, m.Family)
}

// keepCache makes a result of the package cache that the setup hooks have filled, if there is none yet.
func (j *Job) keepCache(ctx context.Context) {
	if j.Instance.Cache == "" || j.cacheIsKept || len(j.Instance.Setup) == 0 || j.Occasion != Created || !j.IsPristine(ctx) {
		return
	}
	m, err := j.describeCache(ctx)
	var r *result
	if err == nil {
		j.restrict(ctx, &m)
		r, err = j.keep(ctx, m, []string{cacheRoot})
	}
	if err == nil {
		j.kept(r)
	} else if ctx.Err() == nil {
		j.Caller.Warn(fmt.Sprintf("the package cache is not kept for the next sandbox: %v", err))
	}
}
