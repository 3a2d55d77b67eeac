package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/store"
)

// Recreate attaches a new instance to the sandbox's volumes, and sets it up. It is made from the flags of the
// create and from the present config and the caller's environment and tools. If it cannot be had, the old instance stays.
func (s *Sandbox) Recreate(ctx context.Context, caller Caller, params protocol.RecreateParams) (result protocol.RecreateResult, err error) {
	if err := s.takeLive(ctx); err != nil {
		return result, err
	}
	defer s.release()
	record := s.snapshot()
	if runs := s.workingRuns(); len(runs) > 0 {
		return result, protocol.Errorf(protocol.KindBusy, "%s is at work in %s", runs[0].ID(), record.Name).WithHint("wait for it, or cancel it")
	}
	if processes := s.processes(ctx); processes != "" {
		result.Lost = append(result.Lost, processes)
	}
	if record.Rooted {
		result.Lost = append(result.Lost, "what root commands have installed or changed")
	}
	if params.DryRun {
		result.Sandbox = s.Inspect(ctx, caller)
		return result, nil
	}
	err = s.recreate(ctx, caller, recreation{skipHooks: params.SkipHooks, lost: result.Lost})
	result.Sandbox = s.describe()
	return result, err
}

// recreation says how a sandbox is recreated. unasked is for one that has drifted, and forgiving for
// one that has no instance to fall back on, where a hook that fails must not lock the user's work in.
type recreation struct {
	unasked, forgiving, skipHooks bool
	lost                          []string
}

// recreate is for the holder of the turn, as are the methods below.
func (s *Sandbox) recreate(ctx context.Context, caller Caller, how recreation) error {
	record := s.snapshot()
	next, secrets, options, err := s.replan(ctx, caller, how.unasked)
	if err == nil {
		err = s.checkout(caller).RecreateWorktree(ctx)
	}
	if err != nil {
		return err
	}
	if len(how.lost) > 0 {
		caller.warn(record.Name + " loses " + strings.Join(how.lost, ", and ") + ", besides its /tmp")
	}
	if err := s.replace(ctx, caller, next, secrets, func() error {
		s.startDue = false
		if err := s.shareConfig(ctx, caller, s.link, options.Options); err != nil || how.skipHooks {
			return err
		}
		err := s.setUp(ctx, caller, next, secrets)
		if how.forgiving {
			s.warnOfHook(caller, err)
			return ctx.Err()
		}
		return err
	}); err != nil {
		return err
	}
	defer s.announce(true)
	s.touch()
	err = errors.Join(s.configurePorts(options.Ports), s.amend(func(r *store.Record) { r.HostEnv, r.ConfigFile = git.Essentials(caller.env), caller.configFile }))
	// The new instance stands, and these callers would take an error to mean that it does not.
	if err != nil && (how.unasked || how.forgiving) {
		s.tell(caller, fmt.Sprintf("in %s, %v", record.Name, err))
		return nil
	}
	return err
}

// replan keeps, if unasked, the tools, proxies, services and keys that the sandbox has, since the caller may be an editor that has none.
func (s *Sandbox) replan(ctx context.Context, caller Caller, unasked bool) (next store.Instance, secrets store.Secrets, options settings, err error) {
	record := s.snapshot()
	old, err := s.registry.store.Secrets(record.ID)
	if err != nil {
		return next, secrets, options, err
	}
	options, err = s.registry.options(caller.from(record), recreationFlags(record, old), func() []string { return record.ImageAgents })
	if err == nil && unasked && s.buildsUnreviewed(options) {
		err = protocol.Errorf(protocol.KindRefused, "a sandbox can write its Dockerfile")
	}
	if denied := record.LaterRules.Deny; err == nil && options.Network == protocol.NetworkDirect && len(denied) > 0 {
		err = protocol.Errorf(protocol.KindUnsupported, "%s is denied %s, and the network %q has no rules", record.Name, denied[0], options.Network).
			WithHint("keep the mode proxy in the config, or lift the rule with `berth net allow`")
	}
	if err == nil {
		sameServices := unasked && slices.Equal(facetsOf(options, "")["services"], old.Facets["services"])
		if sameServices {
			options.services = record.Services
		}
		s.dropMovedKeys(caller, options.services, old.Keys)
		if secrets, err = s.registry.gatherSecrets(caller, options, old); sameServices {
			secrets.Keys = old.Keys
		}
	}
	if err == nil {
		err = options.adopt(caller)
	}
	if err != nil {
		return next, secrets, options, err
	}
	options.keepTools = unasked
	next, err = s.plan(ctx, caller, options, &secrets)
	if unasked && len(secrets.Proxies) == 0 {
		secrets.Proxies = old.Proxies
	}
	if unasked && slices.Equal(secrets.Facets["network.ca_certs"], old.Facets["network.ca_certs"]) {
		secrets.Certificates = string(egress.Certificates([]byte(old.Certificates), []byte(secrets.Certificates)))
	}
	if unasked && len(secrets.HelperEnv) > 0 {
		secrets.HelperEnv = old.HelperEnv.With(secrets.HelperEnv...)
	}
	if err == nil {
		err = s.checkout(caller).CheckUntracked(ctx, next.Wishes)
	}
	return next, secrets, options, err
}

// replace makes next the sandbox's instance and leaves it live and running.
// Until the one write that swaps them, next is recorded as a leftover, and
// afterwards the old one is, so a crash at any point leaves exactly one. ready comes last before that write.
func (s *Sandbox) replace(ctx context.Context, caller Caller, next store.Instance, secrets store.Secrets, ready func() error) error {
	old, wasRunning := s.snapshot(), s.connected() != nil
	s.seal()
	next, covered, err := s.layOut(s.checkout(caller), next)
	if err != nil {
		return err
	}
	if err := s.amend(func(r *store.Record) { r.Leftovers = append(slices.Clone(r.Leftovers), next.Spec) }); err != nil {
		return err
	}
	err = s.createInstance(ctx, caller, next)
	if err == nil {
		// Two instances must not write the same volumes.
		step, cancel := uncancelled(ctx)
		defer cancel()
		if err = s.halt(step, old.Spec); err == nil {
			if err = s.swapIn(ctx, caller, next, secrets, covered, ready); err != nil {
				s.disconnect()
			}
		}
	}
	step, cancel := uncancelled(ctx)
	defer cancel()
	if leftErr := s.discardLeftovers(step); leftErr != nil {
		s.registry.onHost(caller).Warn(fmt.Sprintf("an unused instance is left until the next host starts: %v", leftErr))
	}
	if err != nil && wasRunning && s.connected() == nil {
		s.setProblem(s.resume(step))
		s.keepTrying()
		s.finishStart(step, caller)
	}
	return err
}

// renew is replace for an instance like the last. Only what root has set up needs doing again, and a failure must not lock the user's work in.
func (s *Sandbox) renew(ctx context.Context, caller Caller, next store.Instance, secrets store.Secrets) error {
	return s.replace(ctx, caller, next, secrets, func() error {
		s.warnOfHook(caller, s.runHooks(ctx, caller, next, secrets, "setup", asRoot(next.Setup)))
		return ctx.Err()
	})
}

func (s *Sandbox) swapIn(ctx context.Context, caller Caller, next store.Instance, secrets store.Secrets, covered []string, ready func() error) error {
	if err := s.boot(ctx, next, secrets); err != nil {
		return err
	}
	c := s.checkout(s.unattended().Reporting(caller.reporter))
	live := c.With(s.link) // only the holder of the turn sets it
	if err := cmp.Or(live.Refill(ctx), live.IgnorePaths(ctx, covered)); err != nil {
		return err
	}
	if err := ready(); err != nil {
		return err
	}
	s.noteDrift(s.snapshot(), drift{})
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
