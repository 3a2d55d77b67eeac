package session

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/store"
)

// maxAncestry bounds the sources that a fork remembers, whose conversations it can go on with.
const maxAncestry = 100

// Fork makes an independent sandbox that is as this one is, or was at a checkpoint. It has this one's flags and the present config.
func (s *Sandbox) Fork(ctx context.Context, caller Caller, params protocol.ForkParams) (*Sandbox, error) {
	r, source := s.registry, s.Record()
	if params.Name != "" {
		if err := checkName(params.Name); err != nil {
			return nil, err
		}
		if err := r.checkFree(source.Project, params.Name); err != nil {
			return nil, err
		}
	}
	held := s.Acquire(ctx, caller, "a fork")
	defer held.Release()
	entry, err := held.forkPoint(ctx, params.From)
	if err != nil {
		return nil, err
	}
	source = s.Record()
	caller.Location = project.At(source.Tree)
	caller.Location.Project = source.Project
	record, err := r.forkRecord(source, entry, params)
	if err != nil {
		return nil, err
	}
	old, err := s.Secrets()
	if err != nil {
		return nil, err
	}
	old.Salt = ""
	o, secrets, err := r.Settings.Renew(caller, record, old, false)
	if err != nil {
		return nil, err
	}
	p := &provisioning{caller: caller, settings: &o, secrets: secrets, formerWorkspace: source.Workspace, files: &checkpoint.Source{
		History: s.History, Checkout: s.checkout(caller), Entry: entry, Extent: checkpoint.Everything,
	}}
	p.neverSetUp = source.NeverSetUp
	l, err := r.createFrom(ctx, record, p, Purpose{Holder: "its creation"}, func(l *locked) error {
		if source.SharesUserTree() {
			return l.forkShared(ctx, p, source)
		}
		return l.fork(ctx, p, source)
	})
	if err != nil {
		return nil, err
	}
	defer l.Release()
	for _, note := range l.Sandbox.monitor.Sync(ctx) {
		caller.Warn(note)
	}
	if _, err := l.TakeCheckpoint(ctx, checkpoint.About{Reason: protocol.CheckpointFork, Label: "from " + source.Name}); err != nil {
		caller.Warn(err.Error())
	}
	return l.Sandbox, nil
}

// forkPoint finds the checkpoint that ref names. Without one it is the present state, which for a removed sandbox is its last.
func (l *Lease) forkPoint(ctx context.Context, ref string) (checkpoint.Entry, error) {
	switch s := l.Sandbox; {
	case ref != "":
		return s.History.Find(ref)
	case s.Record().IsRemoved():
		return s.History.Last()
	}
	return l.TakeCheckpoint(ctx, checkpoint.About{Reason: protocol.CheckpointFork})
}

// forkRecord is the record of a fork before its settings are resolved.
func (r *Registry) forkRecord(source store.Record, entry checkpoint.Entry, params protocol.ForkParams) (store.Record, error) {
	origin := protocol.ForkOrigin{Sandbox: source.Name, SandboxID: source.ID, Checkpoint: entry.ID}
	record := store.Record{
		Name: params.Name, Project: source.Project, Backend: cmp.Or(params.Backend, source.Backend), Flags: source.Flags,
		ImageAgents: source.ImageAgents, LaterRules: source.LaterRules, AgentHosts: source.AgentHosts,
		Ancestry: slices.Insert(slices.Clone(source.Ancestry[:min(len(source.Ancestry), maxAncestry)]), 0, origin),
	}
	record.FlagAgent, record.Installed.Dirs = source.FlagAgent, source.Installed.Dirs
	record.Tree, record.Checkout, record.Services, record.Flags.Profile = source.Tree, source.Checkout, source.Services, source.Profile
	// A fork is independent, so it cannot share the user's tree as well.
	if source.SharesUserTree() {
		record.Checkout, record.Flags.Checkout = protocol.CheckoutWorktree, ""
		if entry.Head == "" {
			record.Checkout = protocol.CheckoutMountless
		}
	}
	backend, err := r.Settings.Backend(record.Backend)
	if err != nil || record.Backend == source.Backend {
		return record, err
	}
	record.Flags.Backend, record.Flags.Runtime = record.Backend, ""
	if !backend.Properties().Images {
		record.Flags.Image, record.Flags.Dockerfile = "", ""
	}
	return record, nil
}

// forkBranch is the branch that the config asks for, or "".
func (l *locked) forkBranch(p *provisioning) string {
	return strings.ReplaceAll(p.settings.Config.Branch, "{name}", l.Record().Name)
}

// fork is create for a sandbox that has its source's repositories.
func (l *locked) fork(ctx context.Context, p *provisioning, source store.Record) error {
	c := l.checkout(p.caller)
	p.checkout = c
	workspace, err := l.chooseWorkspace(p)
	if err != nil {
		return err
	}
	if err := c.PlanFork(ctx, source.State, p.files.Entry.Bases, l.forkBranch(p), workspace); err != nil {
		return err
	}
	l.record.Stage(func(r *store.Record) { r.State = c.State })
	l.announce()
	if err := l.plan(ctx, p); err != nil {
		return err
	}
	if err := l.registry.markNameReused(l.Record()); err != nil {
		return err
	}
	if err := l.record.Update(func(r *store.Record) { r.Instance = p.instance }); err != nil {
		return err
	}
	if err := c.AttachFork(ctx, p.files.Checkout, source.PrivateDirs()); err != nil {
		return err
	}
	p.populate = func(*checkout.Live) error {
		l.configureForkPorts(p)
		return nil
	}
	return l.provision(ctx, p)
}

// configureForkPorts only warns, since the source may hold a port that the options name.
func (l *locked) configureForkPorts(p *provisioning) {
	if err := l.Ports.Configure(p.settings.Ports); err != nil {
		p.caller.Warn(fmt.Sprintf("in %s, %v", l.Record().Name, err))
	}
}

// forkShared makes an ordinary sandbox at the commit that the user's tree was at, for the checkpoint's files to be laid over.
func (l *locked) forkShared(ctx context.Context, p *provisioning, source store.Record) error {
	var from protocol.Source
	if head := p.files.Entry.Head; head != "" {
		if err := p.files.PrepareSharedFork(ctx, p.settings.Hide); err != nil {
			return err
		}
		from = protocol.Source{Base: head}
		p.target = source.Target
	}
	return l.create(ctx, p, from)
}
