package runs

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/hostguard"
)

// An agent on its own interface does not tell berth of its turns. So a checkpoint is taken before it starts, whenever its
// edits pause, and when it ends.

const (
	// editPause is how long the edits must rest, and maxEditing how long they may go on, before a checkpoint.
	editPause, maxEditing = 2 * time.Second, 2 * time.Minute
	// interfacePoll is how often the guest is asked whether an interface is still open, since that outlives its client.
	interfacePoll = 2 * time.Second
)

// interfaces knows which sandboxes are being followed.
type interfaces struct {
	mu sync.Mutex
	// reopened has a key for each such sandbox. It is true if an interface has been opened since the last poll began.
	reopened map[string]bool
}

// interfaceState is what an agent is doing on its own interface.
type interfaceState struct {
	Agent    string
	Activity protocol.Activity
	// Message is the question or the failure, and Title the first line of the first prompt, if the agent tells them.
	Message, Title string
	Since          time.Time
	// Run is the one whose conversation it has resumed, if any.
	Run string
}

// states returns those of a sandbox's open interfaces. It does not wait for the sandbox.
func (i *interfaces) states(sandboxID string) []interfaceState { return nil }

// open reports whether the sandbox needs a follower.
func (i *interfaces) open(id string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	_, followed := i.reopened[id]
	if i.reopened == nil {
		i.reopened = map[string]bool{}
	}
	i.reopened[id] = followed
	return !followed
}

// leave reports whether the follower of a sandbox that has no open interface may end.
func (i *interfaces) leave(id string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.reopened[id] {
		i.reopened[id] = false
		return false
	}
	delete(i.reopened, id)
	return true
}

// beforeInterface takes the checkpoint before an agent starts, and none if the user only comes back to it.
func beforeInterface(ctx context.Context, l *session.Lease, client *guest.Client, name string) {
	if open, _ := client.Terminals(ctx); slices.Contains(open, name) {
		return
	}
	if _, err := l.TakeCheckpoint(ctx, checkpoint.About{Reason: protocol.CheckpointBeforeTurn, Label: name}); err != nil {
		l.Caller.Warn("what " + name + " does cannot be undone: " + err.Error())
	}
}

// adoptInterfaces follows those that were opened under an earlier host.
func (m *Manager) adoptInterfaces(s *session.Sandbox) {
	ctx := session.Passively(m.sandboxes.Workers.Ctx, true)
	if s.AwaitAdoption(ctx) && hasInterface(ctx, s.Acquire(ctx, hostguard.Unattended(s.Record()), "")) {
		m.followInterfaces(s)
	}
}

func hasInterface(ctx context.Context, l *session.Lease) bool {
	client, err := l.Guest(ctx)
	if err != nil {
		return false
	}
	open, _ := client.Terminals(ctx) // a sandbox that cannot answer has stopped
	return len(open) > 0
}

// followInterfaces takes the sandbox's checkpoints for as long as it has an open interface. It does not keep the sandbox in use.
func (m *Manager) followInterfaces(s *session.Sandbox) {
	if !m.interfaces.open(s.ID()) {
		return
	}
	m.sandboxes.Workers.Go(func() {
		m.follow(s)
		for !m.interfaces.leave(s.ID()) {
			m.follow(s)
		}
	})
}

func (m *Manager) follow(s *session.Sandbox) {
	ctx, stop := context.WithCancel(session.Passively(m.sandboxes.Workers.Ctx, true))
	defer stop()
	l := s.Acquire(ctx, hostguard.Unattended(s.Record()).Reporting(projectReporter{m, s}), "")
	edited := async.NewSignal()
	if _, edits, err := s.Watch(ctx, l.Caller, 0); err == nil {
		m.sandboxes.Workers.Go(func() {
			for range edits {
				edited.Notify()
			}
		})
	} else if hasInterface(ctx, l) {
		l.Caller.Warn("no checkpoint is taken of " + s.Record().Name + " until its agent ends: " + err.Error())
	}
	failure := ""
	take := func(reason protocol.CheckpointReason) {
		_, err := l.TakeCheckpoint(ctx, checkpoint.About{Reason: reason, OnlyIfChanged: true})
		if err != nil && err.Error() != failure && hasInterface(ctx, l) {
			failure = err.Error()
			l.Caller.Warn(failure)
		}
	}
	poll := time.NewTicker(interfacePoll)
	defer poll.Stop()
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
		case <-poll.C:
			if !hasInterface(ctx, l) {
				take(protocol.CheckpointAfterTurn)
				return
			}
			continue
		case <-ctx.Done():
			return
		case <-pause:
		case <-overdue:
		}
		pause, overdue = nil, nil
		take(protocol.CheckpointPause)
	}
}

// projectReporter passes warnings to the clients of a sandbox's project.
type projectReporter struct {
	manager *Manager
	sandbox *session.Sandbox
}

func (projectReporter) Progress(string, int) {}

func (r projectReporter) Warn(message string) {
	r.manager.sandboxes.Events.Warn(r.sandbox.Record().Project, "%s", message)
}
