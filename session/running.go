package session

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

// Guest returns the connection to the sandbox's guest, starting the sandbox if it is stopped.
// The connection is shared: the caller must not close it. The sandbox is in use until ctx ends.
func (s *Sandbox) Guest(ctx context.Context) (*guest.Client, error) {
	s.hold(ctx)
	return s.reach(ctx, Caller{})
}

// Use is Guest for a caller who is about to work in the sandbox, which is first brought up to date.
func (s *Sandbox) Use(ctx context.Context, caller Caller) (*guest.Client, error) {
	s.Freshen(ctx, caller)
	s.hold(ctx)
	return s.reach(ctx, caller)
}

// reach is Guest for what does not mind if the sandbox is recreated or removed.
func (s *Sandbox) reach(ctx context.Context, caller Caller) (*guest.Client, error) {
	if !isPassive(ctx) {
		defer s.touch()
	}
	s.mu.Lock()
	open := s.record.Phase == store.Live && !s.sealed && s.lost == nil
	s.mu.Unlock()
	if client := s.connected(); client != nil && open && s.lostFiles() == nil {
		return client, nil
	}
	if err := s.takeLive(ctx); err != nil {
		return nil, err
	}
	defer s.release()
	if s.connected() == nil && isPassive(ctx) {
		return nil, protocol.Errorf(protocol.KindStopped, "%s is stopped", s.snapshot().Name)
	}
	if s.connected() == nil {
		s.seal()
		if err := s.resume(ctx); err != nil {
			if ctx.Err() == nil {
				s.setProblem(err)
			}
			// Any other reason is to be shown until the next start.
			if _, unreachable := s.backend.Status(ctx, s.snapshot().Spec); unreachable != nil {
				s.keepTrying()
			}
			return nil, fmt.Errorf("start %s: %w", s.snapshot().Name, err)
		}
		s.catchUp(ctx, s.connected())
	} else if err := s.lostFiles(); err != nil {
		return nil, err
	}
	s.finishStart(ctx, caller)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.link, nil
}

// Stop cancels the sandbox's runs, ends its processes and keeps its files.
func (s *Sandbox) Stop(ctx context.Context) error {
	if err := s.cancelRuns(ctx, "the sandbox was stopped"); err != nil {
		return err
	}
	if err := s.takeLive(ctx); err != nil {
		return err
	}
	defer s.release()
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	if s.catchUp(ctx, s.connected()); s.connected() != nil {
		s.tally.stale.Store(true)
		await(ctx, listPatience, s.recount())
	}
	if err := s.halt(ctx, s.snapshot().Spec); err != nil {
		return err
	}
	s.setProblem(nil)
	return s.amend(func(*store.Record) {})
}

func (s *Sandbox) connected() *guest.Client {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link == nil {
		return nil
	}
	select {
	case <-s.link.Done():
		return nil
	default:
		return s.link
	}
}

// The methods below are for the holder of the turn.

// resume starts the recorded instance, or a new one if the host now calls for other mounts.
func (s *Sandbox) resume(ctx context.Context) error {
	secrets, err := s.registry.store.Secrets(s.ID())
	if err != nil {
		return err
	}
	record := s.snapshot()
	if err := s.lostFiles(); err != nil {
		return err
	}
	switch status, err := s.backend.Status(ctx, record.Spec); {
	case err != nil:
		return err
	case status == backends.Missing:
		return backends.ErrMissing
	case status == backends.Running:
		return s.connect(ctx, record.Instance, secrets, nil)
	}
	next, _, err := s.layOut(s.checkout(s.unattended()), record.Instance)
	if err != nil {
		return err
	}
	if !slices.Equal(next.Spec.Mounts, record.Spec.Mounts) || !slices.Equal(next.Spec.Volumes, record.Spec.Volumes) {
		if record.Rooted {
			s.tell(Caller{}, record.Name+" needs other mounts than it had, and so loses what root commands have installed or changed")
		}
		return s.renew(ctx, s.unattended(), numbered(next, record), secrets)
	}
	return s.boot(ctx, record.Instance, secrets)
}

// boot starts a stopped instance and connects to it. On failure it is stopped again.
func (s *Sandbox) boot(ctx context.Context, instance store.Instance, secrets store.Secrets) error {
	step, cancel := uncancelled(ctx)
	defer cancel()
	if err := ctx.Err(); err != nil {
		return err
	}
	s.mu.Lock()
	s.alerts, s.startDue = nil, true
	s.mu.Unlock()
	if err := s.backend.Start(step, instance.Spec); err != nil {
		return err
	}
	doubtful := instance.Spec.Mounts
	if s.backend.Properties().OwnMounts {
		doubtful = nil
	}
	if err := s.connect(ctx, instance, secrets, doubtful); err != nil {
		s.logFailure("stop an instance that failed to start", s.backend.Stop(step, instance.Spec))
		return err
	}
	return nil
}

// connectTimeout bounds the wait for an engine or a guest that does not answer.
const connectTimeout = 30 * time.Second

// connect makes the sandbox's link, after checking that the guest sees fresh.
func (s *Sandbox) connect(ctx context.Context, instance store.Instance, secrets store.Secrets, fresh []backends.Mount) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	client, err := s.backend.Connect(ctx, instance.Spec, commandEnv(instance, secrets, userBundle))
	if err != nil {
		return err
	}
	life, end := context.WithCancel(s.registry.ctx)
	if err = checkSeen(ctx, client, fresh); err == nil {
		err = s.openWay(ctx, life, client, instance, secrets)
	}
	if err != nil {
		end()
		_ = client.Close()
		return err
	}
	s.tendLogins(ctx, life, client)
	s.mu.Lock()
	s.link, s.problem, s.lost = client, nil, nil
	close(s.linked)
	s.linked = make(chan struct{})
	s.mu.Unlock()
	s.attend(life, client, instance.Sentinels)
	s.openPorts(life, client)
	// A new sandbox gets its sentry once its files are there.
	if s.snapshot().Phase != store.Creating {
		s.postSentry(ctx, client)
	}
	s.registry.workers.Go(func() {
		select {
		case <-client.Done():
		case <-life.Done():
		}
		end()
		_ = client.Close()
		s.saveNetLog()
		s.linkLost(client)
	})
	return nil
}

// halt stops an instance before it lets go of the link, so that attached commands end as the others do.
func (s *Sandbox) halt(ctx context.Context, spec backends.Spec) error {
	s.logFailure("keep the logins", s.syncLogins(ctx, s.connected(), false))
	if err := s.backend.Stop(ctx, spec); err != nil {
		return err
	}
	s.disconnect()
	return nil
}

func (s *Sandbox) disconnect() {
	s.closePorts()
	s.mu.Lock()
	client := s.link
	s.link = nil
	s.mu.Unlock()
	if client != nil {
		_ = client.Close()
	}
}
