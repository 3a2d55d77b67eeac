package runs

import (
	"context"
	"slices"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkpoint"
)

// An agent on its own interface does not wait for a checkpoint, and not every one tells of its turns. So a checkpoint is taken before
// it starts, whenever edits pause, after each turn that it tells of, and when it ends.

// editPause is how long the edits must rest, and maxEditing how long they may go on, before a checkpoint.
const editPause, maxEditing = 2 * time.Second, 2 * time.Minute

// beforeInterface takes the checkpoint before an agent starts, and none if the user only comes back to it.
func beforeInterface(ctx context.Context, l *session.Lease, client *guest.Client, name string) {
	if open, _ := client.Terminals(ctx); slices.Contains(open, name) {
		return
	}
	if _, err := l.TakeCheckpoint(ctx, checkpoint.About{Reason: protocol.CheckpointBeforeTurn, Label: name}); err != nil {
		l.Caller.Warn("what " + name + " does cannot be undone: " + err.Error())
	}
}

// checkpointInterfaces takes a sandbox's checkpoints until closed. changed tells of new states.
func (m *Manager) checkpointInterfaces(ctx context.Context, l *session.Lease, changed async.Signal, closed <-chan struct{}) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	edited := m.watchEdits(ctx, l)
	failure := ""
	take := func(about checkpoint.About) {
		about.OnlyIfChanged = true
		_, err := l.TakeCheckpoint(ctx, about)
		if err != nil && err.Error() != failure && hasInterface(ctx, l) {
			failure = err.Error()
			l.Caller.Warn(failure)
		}
	}
	var states []interfaceState
	// The agent may have begun to edit before the watch did.
	pause, overdue := time.After(editPause), time.After(maxEditing)
	for {
		select {
		case <-edited:
			pause = time.After(editPause)
			if overdue == nil {
				overdue = time.After(maxEditing)
			}
			continue
		case <-changed:
			before := states
			states = m.interfaces.states(l.Sandbox.ID())
			for _, state := range states {
				if hasStopped(before, state) {
					take(checkpoint.About{Reason: protocol.CheckpointAfterTurn, Label: state.Agent, Prompt: state.prompt})
				}
			}
			continue
		case <-closed:
			take(checkpoint.About{Reason: protocol.CheckpointAfterTurn})
			return
		case <-ctx.Done():
			return
		case <-pause:
		case <-overdue:
		}
		pause, overdue = nil, nil
		about := checkpoint.About{Reason: protocol.CheckpointPause}
		if i := slices.IndexFunc(states, interfaceState.isWorking); i >= 0 {
			about.Prompt = states[i].prompt
		}
		take(about)
	}
}

func (s interfaceState) isWorking() bool { return s.Activity == protocol.ActivityWorking }

// hasStopped reports whether an agent has worked since the old states, and no longer does.
func hasStopped(old []interfaceState, state interfaceState) bool {
	return !state.isWorking() && slices.ContainsFunc(old, func(before interfaceState) bool {
		return before.Agent == state.Agent && (before.isWorking() || before.turns != state.turns)
	})
}

func (m *Manager) watchEdits(ctx context.Context, l *session.Lease) async.Signal {
	edited := async.NewSignal()
	if _, edits, err := l.Sandbox.Watch(ctx, l.Caller, 0); err == nil {
		m.sandboxes.Workers.Go(func() {
			for range edits {
				edited.Notify()
			}
		})
	} else if hasInterface(ctx, l) {
		l.Caller.Warn("no checkpoint is taken of " + l.Sandbox.Record().Name + " while its agent works: " + err.Error())
	}
	return edited
}
