package session

import (
	"context"
	"strings"

	"github.com/berth/berth/rpc/protocol"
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
	if processes := l.processes(ctx); processes != "" {
		result.Lost = append(result.Lost, processes)
	}
	if l.Record().Rooted {
		result.Lost = append(result.Lost, "what root commands have installed or changed")
	}
	if params.DryRun {
		result.Sandbox = s.Inspect(ctx, caller)
		return result, nil
	}
	err = l.recreate(ctx, recreation{skipHooks: params.SkipHooks, lost: result.Lost})
	result.Sandbox = s.describe()
	return result, err
}

// recreation says why and how a sandbox is recreated.
type recreation struct {
	// unasked is for a sandbox that has drifted, and restoring for one that has no instance to fall back on.
	unasked, restoring, skipHooks bool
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
	p := &provisioning{caller: l.caller, settings: &o, secrets: secrets, skipHooks: how.skipHooks, tolerateHooks: how.restoring}
	if err := l.plan(ctx, p); err != nil {
		return err
	}
	p.checkout = l.checkout(l.caller)
	if err := p.checkout.CheckUntracked(ctx, p.instance.Layout); err != nil {
		return err
	}
	if err := p.checkout.RecreateWorktree(ctx); err != nil {
		return err
	}
	if len(how.lost) > 0 {
		l.caller.Warn(l.Record().Name + " loses " + strings.Join(how.lost, ", and ") + ", besides its /tmp")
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

// renew gives the sandbox a new instance like its last, with the present guest.
func (l *locked) renew(ctx context.Context, caller Caller, secrets store.Secrets) (err error) {
	record := l.Record()
	p := &provisioning{
		caller: caller, checkout: l.checkout(caller), instance: numbered(record.Instance, record), secrets: secrets, tolerateHooks: true,
	}
	if p.instance.Spec.Guest, err = l.registry.Guests.Present(record.Spec.Guest); err != nil {
		return err
	}
	return l.provision(ctx, p)
}
