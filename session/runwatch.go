package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
)

const (
	// termGrace is how long an agent has to clean up before it is killed.
	termGrace = 3 * time.Second
	// An agent that has said its last is ended after exitGrace of silence, or at the latest after lingerLimit.
	exitGrace, lingerLimit = 10 * time.Second, time.Minute
)

var (
	errLingers = errors.New("the agent did not exit after it had finished, and was ended")
	errIdle    = errors.New("the agent is idle")
	errRefused = errors.New("the agent's login is refused")
)

// supervise runs the agent to its end. The status is nil if berth ended it, and then the error says why, unless the output does.
func (w *worker) supervise(ctx context.Context, client *guest.Client, cmd guest.Command, input string, output *agent.Stream) (*protocol.ExitStatus, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	killed, kill := context.WithCancel(w.registry.ctx)
	defer kill()
	spare := context.AfterFunc(ctx, func() { time.AfterFunc(termGrace, kill) })
	p, err := w.sandbox.start(killed, w.caller, client, cmd, func() {})
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = p.Cancel("SIGTERM") })() // fails if it has just ended
	// This ends with Wait, and an agent need not read its prompt.
	go func() {
		_, _ = io.WriteString(p.Stdin(), input)
		_ = p.Stdin().Close()
	}()
	guard := vigil{ctx: ctx, end: end, active: make(chan struct{}, 1)}
	go func() {
		if awaitIdle(ctx, guard.active, w.idle) {
			end(errIdle)
		}
	}()
	defer w.tellOfRefusals()()
	after := func() {
		w.noteConversation(output)
		guard.heard(output)
	}
	status, err := p.Wait(followedBy{output.Stdout(), after}, followedBy{output.Stderr(), after})
	if spare() {
		return &status, err
	}
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, errRefused):
		return nil, nil
	case errors.Is(cause, errLingers) || errors.Is(cause, errIdle) && output.Over():
		w.note(protocol.EventNotice, "%v", errLingers)
		return nil, nil
	case errors.Is(cause, errIdle):
		return nil, verdict{protocol.RunFailed, fmt.Sprintf("%s was idle for %v", w.agent.Name, w.idle), "--idle-timeout allows more"}
	default:
		return nil, cause
	}
}

// tellOfRefusals puts the sandbox's in the run's log, until the function that it returns has returned.
func (w *worker) tellOfRefusals() (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	tell := func(refusal protocol.NetRefusal) {
		if w.told[refusal.Reason] || len(w.told) >= 5*maxRefusalNews {
			return
		}
		if w.told[refusal.Reason] = true; refusal.Rule != "" {
			refusal.Reason += fmt.Sprintf("; `berth net allow %s %s` allows it", refusal.Sandbox, refusal.Rule)
		}
		w.note(protocol.EventNotice, "%s", refusal.Reason)
	}
	go func() {
		defer close(stopped)
		for {
			select {
			case refusal := <-w.refusals:
				tell(refusal)
			case <-stopping:
				for range len(w.refusals) {
					tell(<-w.refusals)
				}
				return
			}
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}

type followedBy struct {
	io.Writer
	after func()
}

func (f followedBy) Write(p []byte) (int, error) {
	defer f.after()
	return f.Writer.Write(p)
}

// vigil ends an agent that has finished, or cannot go on, and does not exit.
type vigil struct {
	ctx    context.Context
	end    context.CancelCauseFunc
	active chan struct{}
	// lingering is set while the agent has said its last, and goOn then ends that wait.
	lingering chan struct{}
	goOn      context.CancelFunc
}

func (v *vigil) heard(output *agent.Stream) {
	nudge(v.active)
	switch {
	case output.Refused():
		v.end(errRefused)
	case output.Over() && v.lingering == nil:
		ctx, goOn := context.WithTimeout(v.ctx, lingerLimit)
		lingering := make(chan struct{}, 1)
		v.lingering, v.goOn = lingering, goOn
		go func() {
			if awaitIdle(ctx, lingering, exitGrace) || errors.Is(ctx.Err(), context.DeadlineExceeded) {
				v.end(errLingers)
			}
		}()
	case output.Over():
		nudge(v.lingering)
	case v.lingering != nil:
		v.goOn()
		v.lingering = nil
	}
}

// awaitIdle reports true once nothing has come from active for limit, and false when ctx ends. It counts
// ticks and not the time between them, so a machine that was asleep or paused has not been idle.
func awaitIdle(ctx context.Context, active <-chan struct{}, limit time.Duration) bool {
	step := max(min(limit/10, time.Second), time.Millisecond)
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for quiet := time.Duration(0); quiet <= limit; {
		select {
		case <-ticker.C:
			quiet += step
		case <-active:
			quiet = 0
		case <-ctx.Done():
			return false
		}
	}
	return true
}
