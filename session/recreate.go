package session

import (
	"context"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// Recreate attaches a new instance to the sandbox's volumes, and sets it up. It is made from the flags of the
// create and from the present config and the caller's environment and tools. If it cannot be had, the old instance stays.
func (s *Sandbox) Recreate(ctx context.Context, caller Caller, params protocol.RecreateParams) (result protocol.RecreateResult, err error) {
	l, err := s.lockAlone(ctx, caller, "")
	if err != nil {
		return result, err
	}
	defer l.unlock(ctx)
	if err := l.checkLive(); err != nil {
		return result, err
	}
	if processes := l.processes(ctx, withoutHooks); processes != "" {
		result.Lost = append(result.Lost, processes)
	}
	if l.Record().Rooted {
		result.Lost = append(result.Lost, "what root commands have installed or changed")
	}
	if params.DryRun {
		result.Sandbox = s.Inspect(ctx, caller)
		return result, nil
	}
	err = l.recreate(ctx, recreation{skipHooks: params.SkipHooks, force: params.Force, lost: result.Lost})
	result.Sandbox = s.describe()
	return result, err
}

// recreation says why and how a sandbox is recreated.
type recreation struct {
	// unasked is for a sandbox that has drifted, and restoring for one that has no instance to fall back on.
	unasked, restoring, skipHooks, force bool
	// files is the checkpoint of a sandbox that is being restored, if it has one.
	files *checkpoint.Source
	// lost describes what ends with the old instance, for a warning.
	lost []string
}

func (l *locked) recreate(ctx context.Context, how recreation) error {
	old, err := l.Secrets()
	if err != nil {
		return err
	}
	o, secrets, err := l.registry.Settings.Renew(l.caller, l.Record(), old, how.unasked)
	if err != nil {
		return err
	}
	p := &provisioning{
		caller: l.caller, settings: &o, secrets: secrets, files: how.files,
		skipHooks: how.skipHooks, tolerateHooks: how.restoring, force: how.force,
	}
	if err := l.plan(ctx, p); err != nil {
		return err
	}
	p.keepsSetUp = how.unasked && !settings.NeedsSetUp(old.Facets, p.secrets.Facets)
	p.instance.NeverSetUp = l.Record().NeverSetUp && (how.skipHooks || how.restoring || p.keepsSetUp)
	p.checkout = l.checkout(l.caller)
	if err := p.checkout.CheckGlobs(ctx, p.instance.Layout); err != nil {
		return err
	}
	if err := p.checkout.RecreateWorktree(ctx); err != nil {
		return err
	}
	if len(how.lost) > 0 {
		l.caller.Warn(l.Record().Name + " loses " + strings.Join(how.lost, ", and "))
	}
	if err := l.provision(ctx, p); err != nil {
		return err
	}
	defer l.announce()
	l.leases.Touch(now())
	err = l.Ports.Configure(o.Ports)
	// The new instance stands, and these callers would take an error to mean that it does not.
	if err != nil && (how.unasked || how.restoring) {
		l.warn(l.caller, "in %s, %v", l.Record().Name, err)
		return nil
	}
	return err
}

// renew gives the sandbox a new instance like its last, with the present guest. files may be nil.
func (l *locked) renew(ctx context.Context, caller Caller, secrets store.Secrets, files *checkpoint.Source) (err error) {
	record := l.Record()
	p := &provisioning{
		caller: caller, checkout: l.checkout(caller), instance: numbered(record.Instance, record), secrets: secrets, files: files,
		tolerateHooks: true,
	}
	if p.instance.Spec.Guest, err = l.registry.Guests.Present(record.Spec.Guest); err != nil {
		return err
	}
	return l.provision(ctx, p)
}

// applyVariables gives the sandbox's next commands the variables that the config now has, and leaves its instance as it is.
func (l *locked) applyVariables(ctx context.Context) error {
	old, err := l.Secrets()
	if err != nil {
		return err
	}
	o, fresh, err := l.registry.Settings.Renew(l.caller, l.Record(), old, true)
	if err != nil {
		return err
	}
	p := &provisioning{caller: l.caller, settings: &o, secrets: fresh}
	if err := l.plan(ctx, p); err != nil {
		return err
	}
	// The record's hash comes last, so that a crash leaves the drift to be found again.
	secrets := old
	secrets.Env, secrets.Facets = p.secrets.Env, settings.WithVariablesOf(old.Facets, p.secrets.Facets)
	if err := l.record.ReplaceSecrets(secrets); err != nil {
		return err
	}
	if client := l.guest(); client != nil {
		if err := client.SetEnv(ctx, l.commandEnv(l.Record().Instance, secrets)); err != nil {
			return err
		}
	}
	return l.record.Update(func(r *store.Record) { r.SpecHash = settings.SpecHash(secrets.Facets) })
}
