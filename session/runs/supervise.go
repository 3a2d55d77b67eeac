package runs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/network"
)

const (
	// termGrace is how long an agent has to clean up before it is killed.
	termGrace = 3 * time.Second
	// An agent that has reported its result is ended after exitGrace of silence, or at the latest after lingerLimit.
	exitGrace, lingerLimit = 10 * time.Second, time.Minute
)

var (
	errLingers = errors.New("the agent did not exit after it had finished, and was ended")
	errIdle    = errors.New("the agent is idle")
	errRefused = errors.New("the agent's login is refused")
)

// supervise runs the agent to its end. The status is nil if berth ended it, and then the error says why, unless the output does.
func (w *worker) supervise(
	ctx context.Context, client *guest.Client, cmd guest.Command, input string, output *agent.Stream,
) (*protocol.ExitStatus, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	killed, kill := context.WithCancel(w.manager.sandboxes.Workers.Ctx)
	defer kill()
	endedByItself := context.AfterFunc(ctx, func() { time.AfterFunc(termGrace, kill) })
	p, err := w.lease.Start(killed, client, cmd)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = p.Cancel("SIGTERM") })() // fails if it has just ended
	// This ends with Wait, and an agent need not read its prompt.
	go func() {
		_, _ = io.WriteString(p.Stdin(), input)
		_ = p.Stdin().Close()
	}()
	watchdog := exitWatchdog{ctx: ctx, end: end, active: async.NewSignal()}
	go func() {
		if awaitIdle(ctx, watchdog.active, w.Idle) {
			end(errIdle)
		}
	}()
	stopLogging := w.logRefusals()
	defer stopLogging()
	after := func() {
		w.noteConversation(output)
		watchdog.heard(output)
	}
	status, err := p.Wait(followedBy{output.Stdout(), after}, followedBy{output.Stderr(), after})
	if endedByItself() {
		return &status, err
	}
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, errRefused):
		return nil, nil
	case errors.Is(cause, errLingers) || errors.Is(cause, errIdle) && output.Over():
		w.note(protocol.EventNotice, "%v", errLingers)
		return nil, nil
	case errors.Is(cause, errIdle):
		return nil, verdict{protocol.RunFailed, fmt.Sprintf("%s was idle for %v", w.agent.Name, w.Idle), "--idle-timeout allows more"}
	default:
		return nil, cause
	}
}

// logRefusals puts the sandbox's refused connections in the run's log, until stop has returned.
func (w *worker) logRefusals() (stop func()) {
	refusals := make(chan protocol.NetRefusal, network.MaxRefusals)
	unsubscribe := w.lease.Sandbox.Network.NotifyRefusals(refusals)
	stopping, stopped := make(chan struct{}), make(chan struct{})
	logRefusal := func(refusal protocol.NetRefusal) {
		if w.loggedRefusals[refusal.Reason] || len(w.loggedRefusals) >= 5*network.MaxRefusals {
			return
		}
		w.loggedRefusals[refusal.Reason] = true
		if refusal.Rule != "" {
			refusal.Reason += fmt.Sprintf("; `berth net allow %s %s` allows it", refusal.Sandbox, refusal.Rule)
		}
		w.note(protocol.EventNotice, "%s", refusal.Reason)
	}
	go func() {
		defer close(stopped)
		for {
			select {
			case refusal := <-refusals:
				logRefusal(refusal)
			case <-stopping:
				for range len(refusals) {
					logRefusal(<-refusals)
				}
				return
			}
		}
	}()
	return func() {
		unsubscribe()
		close(stopping)
		<-stopped
	}
}

// followedBy is a writer that calls after once each write is done.
type followedBy struct {
	io.Writer
	after func()
}

func (f followedBy) Write(p []byte) (int, error) {
	defer f.after()
	return f.Writer.Write(p)
}

// exitWatchdog ends an agent that has finished, or cannot go on, and does not exit.
type exitWatchdog struct {
	ctx    context.Context
	end    context.CancelCauseFunc
	active async.Signal
	// lingering is set while the agent has reported its result and not exited. goOn ends that wait if it turns out to have more to say.
	lingering async.Signal
	goOn      context.CancelFunc
}

func (d *exitWatchdog) heard(output *agent.Stream) {
	d.active.Notify()
	switch {
	case output.Refused():
		d.end(errRefused)
	case output.Over() && d.lingering == nil:
		ctx, goOn := context.WithTimeout(d.ctx, lingerLimit)
		lingering := async.NewSignal()
		d.lingering, d.goOn = lingering, goOn
		go func() {
			if awaitIdle(ctx, lingering, exitGrace) || errors.Is(ctx.Err(), context.DeadlineExceeded) {
				d.end(errLingers)
			}
		}()
	case output.Over():
		d.lingering.Notify()
	case d.lingering != nil:
		d.goOn()
		d.lingering = nil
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
