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
	// A shared sandbox can commit in the user's tree, and take that back once its scripts have run here.
	if !j.IsUsersAlone(j.Tree) {
		m.Ancestor = j.commit()
	}
	j.ancestors = slices.DeleteFunc(j.Store.ancestorsOf(m.Family), func(commit string) bool { return !j.StartsAfter(ctx, commit) })
	return m, err
}

func (j *Job) searchFor(ctx context.Context, m manifest, fits func(*manifest) bool) search {
	return search{
		key: m.Key, caller: j.Caller, circumstances: Digest(j.commit(), j.Instance.SpecHash),
		mayLead: func() bool { return j.Occasion == Created && j.IsPristine(ctx) },
		fits:    func(other *manifest) bool { return other.Key == m.Key && j.mayStartFrom(other) && fits(other) },
	}
}

func (j *Job) mayStartFrom(m *manifest) bool {
	canMove := m.Workspace == j.Workspace || !isCommonPath(m.Workspace) || len(m.Mentions) == 0
	follows := m.Ancestor == "" || m.Ancestor == j.commit() || slices.Contains(j.ancestors, m.Ancestor)
	return canMove && follows && (m.Commit == "" || m.Commit == j.commit())
}

// installOnce starts from the result of the commands, and makes that if there is none.
func (j *Job) installOnce(ctx context.Context, install, build []store.Hook) error {
	m, err := j.describe(ctx, strings.Join(commandsOf(install, build), "; "), commandsOf(install), commandsOf(build))
	if err != nil || j.OnlyKey != "" && j.OnlyKey != m.Key {
		return err
	}
	// A copy replaces only directories of dependencies, so whatever else an earlier install has written would stay as it is.
	wanted := j.searchFor(ctx, m, func(other *manifest) bool { return j.Occasion != Stale || !other.Loose && j.areUsual(install) })
	r, lead, err := j.Store.find(ctx, wanted)
	if r == nil && lead == nil && err == nil && j.PrepareElsewhere != nil {
		j.PrepareElsewhere(ctx, m.Key)
		r = j.Store.acquire(wanted.fits)
	}
	switch {
	case err != nil:
		return err
	case r != nil && j.OnlyKey != "":
		j.Store.putBack(r)
		return nil
	case r != nil:
		j.hasCache, j.cacheIsKept = true, true
		return j.place(ctx, r, "")
	case lead == nil:
		return j.installAlone(ctx, install)
	}
	defer j.Store.land(lead)
	j.cacheIsKept = true
	if err := j.seedCache(ctx, m.Family); err != nil {
		return err
	}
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
	if j.Store.canRenameInto(j.Sandbox) {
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
	if j.Instance.Cache == "" || j.hasCache {
		return nil
	}
	r := j.Store.acquire(func(m *manifest) bool { return m.Family == family && j.mayStartFrom(m) })
	if r == nil {
		return nil
	}
	j.hasCache = true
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
	if r := j.Store.acquire(j.searchFor(ctx, m, func(*manifest) bool { return true }).fits); r != nil {
		j.cacheIsKept = true
		return j.place(ctx, r, cacheRoot)
	}
	return j.seedCache(ctx, m.Family)
}

// KeepCache follows the setup hooks, and makes a result of the package cache that they have filled, if there is none yet.
func (j *Job) KeepCache(ctx context.Context) {
	if j.Instance.Cache == "" || j.cacheIsKept || len(j.Instance.Setup) == 0 || j.Occasion != Created || !j.IsPristine(ctx) {
		return
	}
	m, err := j.describeCache(ctx)
	var r *result
	if err == nil {
		r, err = j.keep(ctx, m, []string{cacheRoot})
	}
	if err == nil {
		j.kept(r)
	} else if ctx.Err() == nil {
		j.Caller.Warn(fmt.Sprintf("the package cache is not kept for the next sandbox: %v", err))
	}
}
