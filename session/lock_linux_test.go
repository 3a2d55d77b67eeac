package session

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lease"
)

// wantWaiting checks that a request ends only because its caller gives up.
func wantWaiting(t *testing.T, what string, request func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if err := request(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%s did not wait: %v", what, err)
	}
}

func TestAnOperationThatEndsTheInstanceWaitsForATask(t *testing.T) {
	for name, operate := range map[string]func(context.Context, *Sandbox, Caller) error{
		"stop": func(ctx context.Context, s *Sandbox, caller Caller) error { return s.Stop(ctx, caller) },
		"recreate": func(ctx context.Context, s *Sandbox, caller Caller) error {
			_, err := s.Recreate(ctx, caller, protocol.RecreateParams{})
			return err
		},
		"remove": func(ctx context.Context, s *Sandbox, caller Caller) error {
			_, err := s.registry.Remove(ctx, caller, protocol.RemoveParams{Sandbox: s.ID(), Force: true})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newLab(t, "native", nil)
			s := l.create(protocol.Options{}).Sandbox
			client := s.guest()
			merge := s.Acquire(t.Context(), l.caller(), "a merge")
			defer merge.Release()
			rig.Must(t, merge.Protect(t.Context(), lease.Terms{Holder: "a merge", Kind: lease.Task}))

			wantWaiting(t, name, func(ctx context.Context) error { return operate(ctx, s, l.caller()) })
			if s.guest() != client {
				t.Fatal("the instance ended under the task")
			}

			merge.Release()
			rig.Must(t, operate(t.Context(), s, l.caller()))
			if s.guest() == client {
				t.Error("the instance still runs")
			}
		})
	}
}

func TestNoAgentBeginsDuringAnOperation(t *testing.T) {
	t.Parallel()
	l := newLab(t, "native", nil)
	s := l.create(protocol.Options{}).Sandbox
	operation, err := s.lockAlone(t.Context(), l.caller(), "")
	rig.Must(t, err)
	run := s.Acquire(t.Context(), l.caller(), "a run")
	defer run.Release()
	begin := func(ctx context.Context) error {
		return run.Protect(ctx, lease.Terms{Holder: "a run", Kind: lease.Agent})
	}

	wantWaiting(t, "the agent", begin)
	operation.unlock(t.Context())
	rig.Must(t, begin(t.Context()))

	_, err = s.Recreate(t.Context(), l.caller(), protocol.RecreateParams{})
	if !protocol.IsKind(err, protocol.KindBusy) {
		t.Errorf("a recreate under the agent: %v", err)
	}
}

func TestAutomaticWorkYieldsToALeaseAndHoldsBackNewOnes(t *testing.T) {
	t.Parallel()
	l := newLab(t, "native", nil)
	s := l.create(protocol.Options{}).Sandbox
	shell := s.Acquire(t.Context(), l.caller(), "a shell")
	user, err := s.whenIdle(t.Context(), l.caller(), nil, func(*locked) error { return errors.New("it acted under a lease") })
	rig.Must(t, err)
	wantIn(t, user, "a shell")
	shell.Release()

	user, err = s.whenIdle(t.Context(), l.caller(), nil, func(*locked) error {
		late := s.Acquire(t.Context(), l.caller(), "a late command")
		defer late.Release()
		wantWaiting(t, "a late command", func(ctx context.Context) error {
			_, err := late.Guest(ctx)
			return err
		})
		return nil
	})
	if user != "" || err != nil {
		t.Errorf("the idle sandbox was left alone: %q, %v", user, err)
	}
}
