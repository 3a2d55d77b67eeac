package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

// Remove fetches a sandbox's commits, stops it, takes it off the host's repository
// and sets its files aside for Restore. With Force it deletes them, also for a
// sandbox that was removed before.
func (r *Registry) Remove(ctx context.Context, caller Caller, params protocol.RemoveParams) (protocol.RemoveResult, error) {
	s, err := r.Get(caller, params.Sandbox)
	if protocol.IsKind(err, protocol.KindNotFound) {
		return protocol.RemoveResult{}, nil
	}
	if err == nil {
		err = s.cancelRuns(ctx, "the sandbox was removed")
	}
	if err != nil {
		return protocol.RemoveResult{}, err
	}
	return s.remove(ctx, caller, removal{force: params.Force, byID: params.Sandbox == s.ID()})
}

// removal says how to remove a sandbox. With onlyClean it stays if the host lacks any of its work.
type removal struct{ force, byID, onlyClean bool }

func (s *Sandbox) remove(ctx context.Context, caller Caller, how removal) (protocol.RemoveResult, error) {
	if err := s.take(ctx); err != nil {
		return protocol.RemoveResult{}, err
	}
	defer s.release()
	return s.removeNow(ctx, caller, how)
}

// removeNow is for the holder of the turn.
func (s *Sandbox) removeNow(ctx context.Context, caller Caller, how removal) (result protocol.RemoveResult, err error) {
	record := s.snapshot()
	switch {
	case s.isPurged() || record.Phase == store.Removed && !how.force:
		return result, nil
	case record.Phase == store.Removed && record.NameReused && !how.byID:
		// Repeating the removal of a later sandbox must not reach this one.
		s.registry.onHost(caller).Warn(fmt.Sprintf("an earlier %s is kept; `berth rm --force %s` deletes it", record.Name, record.ID))
		return result, nil
	case record.Phase == store.Live:
		s.seal()
		if result.Lacks = s.depart(ctx, caller, how.force); ctx.Err() != nil || how.onlyClean && len(result.Lacks) > 0 {
			return result, ctx.Err()
		}
		record.Departure = &store.Departure{Lacks: result.Lacks}
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	intent, act := store.Removing, s.setAside
	if how.force || record.Phase == store.Creating || record.Phase == store.Purging {
		intent, act = store.Purging, s.destroy
	}
	if err = s.amend(func(r *store.Record) { r.Phase, r.Departure = intent, record.Departure }); err == nil {
		if result.KeptBranch, err = act(ctx, caller); err != nil {
			err = errors.Join(err, s.withdraw(ctx, record.Phase))
		}
	}
	if err != nil {
		return protocol.RemoveResult{}, fmt.Errorf("remove %s: %w", record.Name, err)
	}
	result.Sandbox, result.Purged = new(s.describe()), s.isPurged()
	return result, nil
}

// departPatience bounds the last look at a sandbox, which may hang, and silencePatience the wait for a first word.
const departPatience, silencePatience = 2 * time.Minute, 15 * time.Second

func answers(ctx context.Context, client *guest.Client) error {
	brief, cancel := context.WithTimeout(ctx, silencePatience)
	defer cancel()
	if _, _ = client.Stat(brief, "/"); brief.Err() != nil {
		return cmp.Or(ctx.Err(), errors.New("its guest does not answer"))
	}
	return nil
}

// depart takes the last look, for which a stopped sandbox is started.
func (s *Sandbox) depart(ctx context.Context, caller Caller, force bool) (lacks []string) {
	kind := s.snapshot().Checkout
	if kind == protocol.CheckoutShared || force && kind == protocol.CheckoutMountless {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, departPatience)
	defer cancel()
	var err error
	if s.connected() == nil {
		err = s.resume(ctx)
	}
	if err == nil {
		err = answers(ctx, s.link)
	}
	if err == nil {
		err = s.withGit(ctx, caller, s.link, func(c *checkout.Live) error {
			lacks = c.CheckUnsavedWork(ctx)
			return nil
		})
	}
	if err != nil {
		return []string{checkout.Unchecked(err)}
	}
	return lacks
}

// withdraw takes back an intent that the backend refused, so that the next host
// does not do what the user was told had failed. Once the instance has gone, the
// intent stands, and is finished when it can be.
func (s *Sandbox) withdraw(ctx context.Context, before store.Phase) error {
	defer s.keepTrying()
	if before == store.Live && s.connected() == nil {
		problem := s.rejoin(ctx)
		if s.setProblem(problem); errors.Is(problem, backends.ErrMissing) {
			s.setProblem(errors.New("its removal stopped halfway"))
			return nil
		}
	}
	return s.setPhase(before)
}

func (s *Sandbox) setAside(ctx context.Context, caller Caller) (kept string, err error) {
	spec := s.snapshot().Spec
	if err := s.halt(ctx, spec); err != nil {
		return "", err
	}
	// A repository that git must stay out of would leave the removal halfway.
	if err := s.checkout(caller).CheckHosts(ctx); err != nil {
		return "", err
	}
	if err := errors.Join(s.backend.Discard(ctx, spec), s.discardLeftovers(ctx)); err != nil {
		return "", err
	}
	s.withdrawName()
	if err := s.withGit(ctx, caller, nil, func(c *checkout.Live) (err error) {
		kept, err = c.Detach(ctx)
		return err
	}); err != nil {
		return "", err
	}
	return kept, s.amend(func(r *store.Record) { r.Phase, r.RemovedAt, r.NameReused = store.Removed, now(), false })
}

// destroy deletes everything of the sandbox but an unmerged branch, the record last.
func (s *Sandbox) destroy(ctx context.Context, caller Caller) (kept string, err error) {
	// Without a placement, nothing was ever made.
	if record := s.snapshot(); record.Spec.Placement != nil {
		if err := s.checkout(caller).CheckHosts(ctx); err != nil {
			return "", err
		}
		s.logFailure("keep the logins", s.syncLogins(ctx, s.connected(), false))
		if err := s.backend.Purge(ctx, record.Spec); err != nil {
			return "", err
		}
		s.disconnect()
		if err := s.withGit(ctx, caller, nil, func(c *checkout.Live) (err error) {
			kept, err = c.Purge(ctx, !holdsName(record))
			return err
		}); err != nil {
			return "", err
		}
	}
	s.withdrawName()
	if err := s.deleteRecord(); err != nil {
		return "", err
	}
	s.registry.forget(s)
	s.registry.store.KeepReserve()
	return kept, nil
}

func (s *Sandbox) deleteRecord() error {
	s.loginTurn.Lock()
	defer s.loginTurn.Unlock()
	s.saving.Lock()
	defer s.saving.Unlock()
	if err := s.registry.store.Delete(s.ID()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.purged, s.record.Phase = true, store.Purging
	return nil
}
