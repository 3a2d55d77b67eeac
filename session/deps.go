package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/deps"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// CopySpare is what Config.Copier must run.
func CopySpare(ctx context.Context, from, to string) error { return deps.CopySpare(ctx, from, to) }

// cacheVolume is the name of the package cache's.
const cacheVolume = "cache"

func cacheVolumes(instance store.Instance) []backends.Volume {
	if instance.Cache == "" {
		return nil
	}
	return []backends.Volume{{Name: cacheVolume, Target: toolchain.CacheDir, Incidental: true}}
}

// cacheEnv is not for root, who would leave files that the user cannot change.
func cacheEnv(instance store.Instance) protocol.Env {
	if instance.Cache == "" {
		return nil
	}
	return toolchain.CacheEnv()
}

// planDeps completes the config's part with what the backend has resolved.
func (l *locked) planDeps(p *provisioning, resolved backends.Resolved, code backends.Code) store.Deps {
	o, record := p.settings, l.Record()
	plan, hasUsersTools := o.Deps, settings.ShowsHostTools(l.Backend, o.Image)
	plan.Reuse = plan.Reuse && hasUsersTools && slices.ContainsFunc(kindsOf(record), deps.CanReuse)
	if !plan.HasCommands() && !plan.Reuse && !protocol.On(o.Cache) {
		return plan
	}
	// These could show in what an install writes, or give it access to private packages.
	// The network's rules are not among them, so that a sandbox without a network can start from a result.
	options := []any{o.Copy, o.Hide, o.Mounts, o.Dotfiles, o.RegistryCredentials, o.GitCredentials, protocol.On(o.SSHAgent)}
	carried := p.secrets.Tools
	plan.Settings = deps.Digest(config.Show(options), protocol.On(o.Cache), p.secrets.Env, o.Config.Derived, carried.Env, carried.Files)
	switch {
	case !hasUsersTools && resolved.ImageID != "":
		plan.Tools = deps.Digest(resolved.ImageID)
	case !hasUsersTools:
		plan.Tools = deps.Digest(o.Backend, o.Image, resolved.Arch)
	case o.KeepTools && record.Deps.Tools != "":
		plan.Tools = record.Deps.Tools
	default:
		plan.Tools = deps.Digest(toolchain.Versions(p.caller.Env, record.Tree), code.VersionFiles)
	}
	return plan
}

func kindsOf(record store.Record) []toolchain.Kind {
	if !record.ComesFromProject() {
		return nil
	}
	return toolchain.KindsIn(record.Tree)
}

// withDependencyDirs adds the directories that the config's install writes, so that in a shared checkout it spares the user's own.
func withDependencyDirs(private []string, record store.Record, plan store.Deps) []string {
	if !record.SharesUserTree() || len(plan.Install) == 0 {
		return private
	}
	for _, kind := range kindsOf(record) {
		for glob := range strings.FieldsSeq(kind.Dirs) {
			if kind.Install != "" && !slices.Contains(private, glob) && !fileset.Covers(private, glob) {
				private = append(slices.Clone(private), glob)
			}
		}
	}
	return private
}

// depsJob returns a job that can look at the sandbox's dependencies. One that is to change them needs more.
func (s *Sandbox) depsJob(client *guest.Client, state checkout.State, instance store.Instance) *deps.Job {
	record := s.Record()
	volumes, _ := s.Backend.(backends.VolumeLocator)
	return &deps.Job{
		Sandbox: deps.Sandbox{Guest: client, State: state, Instance: instance, Volumes: volumes},
		Store:   s.registry.deps, Project: record.Project, Kinds: kindsOf(record), Installed: record.Installed,
	}
}

// depsJob returns one that can install.
func (f *filling) depsJob(occasion deps.Occasion) *deps.Job {
	l, p := f.l, f.p
	job := l.depsJob(f.live.Guest, f.live.State, p.instance)
	job.Occasion, job.Caller, job.OnlyKey = occasion, l.registry.Guard.Host(p.caller), p.onlyDeps
	job.History, job.Untracked, job.Exposures = f.live.Host, f.live.Untracked, l.registry.exposures
	job.IsPristine = func(ctx context.Context) bool {
		isOthers := func(m backends.Mount) bool { return deps.IsExposed(l.registry.exposures(), m.Source) }
		hasOnlyCommit := f.live.HasOwnBranch() && !p.includesDirty
		return hasOnlyCommit && !slices.ContainsFunc(p.instance.Layout.Mounts, isOthers) && f.live.StartsAtUsersCommit(ctx)
	}
	job.Run = func(ctx context.Context, reporter Reporter, kind string, hooks []store.Hook) error {
		return l.runHooks(ctx, p.caller.Reporting(reporter), p.instance, p.secrets, kind, hooks)
	}
	job.Write = func(ctx context.Context, write func() error) error {
		return f.noteSetUp(ctx, func() error {
			end := l.conn.Load().keeper.BeginSetUp(ctx)
			err := write()
			end()
			if err == nil && f.isRebuilt() {
				err = f.restored.UndoSetUp(ctx)
			}
			if err != nil {
				return err
			}
			return f.live.IgnorePaths(ctx, job.WorkspaceDirs())
		})
	}
	if occasion == deps.Created && (f.live.SharesUserTree() || p.includesDirty) && len(f.live.Repos) > 0 {
		job.PrepareElsewhere = f.prepareElsewhere
	}
	return job
}

func (r *Registry) exposures() (all []deps.Exposure) {
	for _, record := range r.records() {
		// One that is still being created has run nothing but the user's own set-up.
		if record.Phase != store.Creating || len(record.Ancestry) > 0 {
			all = append(all, r.exposuresOf(record, record.RemovedAt)...)
		}
	}
	return all
}

// exposuresOf lists the user's directories that a sandbox could write from its creation until a time.
func (r *Registry) exposuresOf(record store.Record, until time.Time) (all []deps.Exposure) {
	for _, mount := range record.Spec.Mounts {
		isOwn := backends.Within(mount.Source, r.StateDir) || record.HasWorktree() && backends.Within(mount.Source, record.HostPath)
		isCovered := slices.ContainsFunc(all, func(e deps.Exposure) bool { return backends.Within(mount.Source, e.Dir) })
		if !mount.ReadOnly && !isOwn && !isCovered {
			all = append(all, deps.Exposure{Dir: mount.Source, From: record.CreatedAt, Until: until})
		}
	}
	return all
}

// rememberExposures is for a sandbox whose record is about to go. That of a tree with nothing to copy is of no interest.
func (r *Registry) rememberExposures(record store.Record) error {
	exposures := r.exposuresOf(record, cmp.Or(record.RemovedAt, now()))
	return r.deps.Remember(slices.DeleteFunc(exposures, func(e deps.Exposure) bool {
		return e.Dir == record.Tree && !slices.ContainsFunc(kindsOf(record), deps.CanReuse)
	}))
}

// provideDeps comes before the setup hooks. It returns nil if the instance keeps the dependencies that the sandbox has.
func (f *filling) provideDeps(ctx context.Context) (*deps.Job, error) {
	p := f.p
	var job *deps.Job
	switch {
	case p.skipHooks || p.instance.NeverSetUp:
		return nil, nil
	case f.isFirst() && !f.isFork():
		job = f.depsJob(deps.Created)
	case f.isRebuilt():
		job = f.depsJob(deps.Missing)
	case f.setsUpAsUser():
		job = f.depsJob(deps.Repair)
		if job.Installed.Dropped {
			job.Occasion = deps.Missing
		}
	default:
		return nil, nil
	}
	err := job.Provide(ctx)
	if err != nil && ctx.Err() == nil && (p.tolerateHooks || f.isFork()) {
		f.l.warn(p.caller, "in %s, %v", f.l.Record().Name, err)
		job.Installed.InputsBefore, job.Installed.Dropped, job.Installed.Unfinished = knownStale, false, false
		return job, nil
	}
	return job, err
}

// errDepsPrepared ends the creation of a sandbox that was made only to install.
var errDepsPrepared = errors.New("the dependencies are prepared")

// prepareElsewhere has a sandbox of its own make a result, at this one's commit and with its options. That sandbox
// never finishes its creation, so nothing is left of it even after a crash. If it fails, this one installs for itself.
func (f *filling) prepareElsewhere(ctx context.Context, key string) {
	record := f.l.Record()
	params := protocol.CreateParams{Name: "deps-" + strings.ToLower(rand.Text()[:6]), Options: settings.OriginalFlags(record, f.p.secrets)}
	params.Base, params.Branch, params.IncludeDirty = f.live.Repos[0].Base, "berth/"+params.Name, new(false)
	if record.SharesUserTree() {
		params.Checkout = protocol.CheckoutWorktree
	}
	caller := f.p.caller.Reporting(progressOnly{f.p.caller})
	_, err := f.l.registry.Create(ctx, caller, params, Purpose{Holder: "its creation", imageAgents: record.ImageAgents, onlyDeps: key})
	if !errors.Is(err, errDepsPrepared) && ctx.Err() == nil {
		f.l.logFailure("prepare dependencies in another sandbox", err)
	}
}

// progressOnly keeps from the user the warnings about a sandbox that they have not asked for.
type progressOnly struct{ caller Caller }

func (r progressOnly) Progress(message string, _ int) { r.caller.Progress(message) }
func (progressOnly) Warn(string)                      {}

// Prepared lists the prepared dependencies that go with a listing of sizes.
func (r *Registry) Prepared(caller Caller, params protocol.ListParams) []protocol.Prepared {
	if !params.Size {
		return nil
	}
	return slices.DeleteFunc(r.deps.List(), func(p protocol.Prepared) bool { return !params.All && p.Project != caller.Project() })
}
