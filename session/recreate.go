package session

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/store"
)

// Recreate attaches a new instance to the sandbox's volumes. It is made from the
// flags of the create and from the caller's present config, environment and
// tools. If it cannot be had, the old instance stays.
func (s *Sandbox) Recreate(ctx context.Context, caller Caller) error {
	if err := s.takeLive(ctx); err != nil {
		return err
	}
	defer s.release()
	if runs := s.workingRuns(); len(runs) > 0 {
		return protocol.Errorf(protocol.KindBusy, "%s is at work in %s", runs[0].ID(), s.snapshot().Name).WithHint("wait for it, or cancel it")
	}
	next, secrets, options, err := s.replan(ctx, caller)
	if err != nil {
		return err
	}
	if err := s.replace(ctx, caller, next, secrets); err != nil {
		return err
	}
	defer s.announce(true)
	return errors.Join(s.configurePorts(options.Ports), s.shareConfig(ctx, caller, s.link, options.Options), s.amend(func(r *store.Record) { r.HostEnv = git.Essentials(caller.env) }))
}

func (s *Sandbox) replan(ctx context.Context, caller Caller) (next store.Instance, secrets store.Secrets, options settings, err error) {
	record := s.snapshot()
	secrets, err = s.registry.store.Secrets(record.ID)
	if err != nil {
		return next, secrets, options, err
	}
	flags := record.Flags
	flags.Backend, flags.Checkout, flags.Env = record.Backend, record.Checkout, secrets.FlagEnv
	options, err = s.registry.options(caller, flags)
	if denied := record.LaterRules.Deny; err == nil && options.Network == protocol.NetworkDirect && len(denied) > 0 {
		err = protocol.Errorf(protocol.KindUnsupported, "%s is denied %s, and the network %q has no rules", record.Name, denied[0], options.Network).
			WithHint("keep the mode proxy in the config, or lift the rule with `berth net allow`")
	}
	if err == nil {
		s.dropMovedKeys(caller, options.services, secrets.Keys)
		secrets, err = s.registry.gatherSecrets(caller, options, secrets)
	}
	if err != nil {
		return next, secrets, options, err
	}
	next, err = s.plan(ctx, caller, options)
	if err == nil {
		err = s.checkout(caller).CheckUntracked(ctx, next.Wishes)
	}
	return next, secrets, options, err
}

// replace makes next the sandbox's instance and leaves it live and running.
// Until the one write that swaps them, next is recorded as a leftover, and
// afterwards the old one is, so a crash at any point leaves exactly one.
func (s *Sandbox) replace(ctx context.Context, caller Caller, next store.Instance, secrets store.Secrets) error {
	old, wasRunning := s.snapshot(), s.connected() != nil
	next, covered, err := s.layOut(s.checkout(caller), next)
	if err != nil {
		return err
	}
	if err := s.amend(func(r *store.Record) { r.Leftovers = append(slices.Clone(r.Leftovers), next.Spec) }); err != nil {
		return err
	}
	step, cancel := uncancelled(ctx)
	defer cancel()
	err = s.createInstance(ctx, caller, next)
	if err == nil {
		// Two instances must not write the same volumes.
		if err = s.halt(step, old.Spec); err == nil {
			if err = s.swapIn(ctx, next, secrets, covered); err != nil {
				s.disconnect()
			}
		}
	}
	if leftErr := s.discardLeftovers(step); leftErr != nil {
		s.registry.onHost(caller).Warn(fmt.Sprintf("an unused instance is left until the next host starts: %v", leftErr))
	}
	if err != nil && wasRunning && s.connected() == nil {
		s.setProblem(s.resume(step))
	}
	return err
}

func (s *Sandbox) swapIn(ctx context.Context, next store.Instance, secrets store.Secrets, covered []string) error {
	if err := s.boot(ctx, next, secrets); err != nil {
		return err
	}
	c := s.checkout(s.unattended())
	c.Guest = s.link // only the holder of the turn sets it
	if err := c.IgnorePaths(ctx, covered); err != nil {
		return err
	}
	if err := s.registry.store.SaveSecrets(s.ID(), secrets); err != nil {
		return err
	}
	return s.amend(func(r *store.Record) {
		others := slices.DeleteFunc(slices.Clone(r.Leftovers), func(spec backends.Spec) bool { return spec.Instance == next.Spec.Instance })
		r.Instance, r.Leftovers, r.Phase = next, append(others, r.Spec), store.Live
		r.Detached = nil // their output was in the old instance
	})
}

func (s *Sandbox) discardLeftovers(ctx context.Context) error {
	leftovers := s.snapshot().Leftovers
	if len(leftovers) == 0 {
		return nil
	}
	for _, spec := range leftovers {
		if err := s.backend.Discard(ctx, spec); err != nil {
			return err
		}
	}
	return s.amend(func(r *store.Record) { r.Leftovers = nil })
}
