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
	// killTimeout is how long the guest then has to confirm its end.
	killTimeout = 10 * time.Second
	// An agent that has reported its result is ended after exitGrace of silence, or at the latest after lingerLimit.
	exitGrace, lingerLimit = 10 * time.Second, time.Minute
)

var (
	errLingers = errors.New("the agent did not exit after it had finished, and was ended")
	errIdle    = errors.New("the agent is idle")
	errRefused = errors.New("the agent's login is refused")
)

// supervise follows the agent to its end. The status is nil if berth ended it, and then the error says why, unless the output does.
func (t *turn) supervise(ctx context.Context) (*protocol.ExitStatus, error) {
	p, from, err := t.client.FollowJob(t.host, t.job, 0)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(t.host, func() { _ = p.Close() })()
	ctx, t.end = context.WithCancelCause(ctx)
	defer t.end(nil)
	t.offset = from
	exited := make(chan struct{})
	defer close(exited)
	endedByItself := context.AfterFunc(ctx, func() { t.terminate(p, exited) })
	watchdog, idleLimit := exitWatchdog{ctx: ctx, end: t.end, active: async.NewSignal()}, t.snapshot().Plan.Idle
	go func() {
		if awaitIdle(ctx, watchdog.active, idleLimit) {
			watchdog.end(errIdle)
		}
	}()
	stopLogging := t.logRefusals()
	defer stopLogging()
	reader := func(into io.Writer) io.Writer {
		return writerFunc(func(piece []byte) {
			t.offset += int64(len(piece))
			_, _ = into.Write(piece) // a stream takes all
			t.buffer.advanceTo(t.offset)
			t.saveFindings()
			t.checkTokens(ctx)
			watchdog.heard(t.output)
		})
	}
	status, err := p.Wait(reader(t.output.Stdout()), reader(t.output.Stderr()))
	if endedByItself() || t.client.IsClosed() && err != nil {
		return &status, err
	}
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, errRefused):
		return nil, nil
	case errors.Is(cause, errLingers) || errors.Is(cause, errIdle) && t.output.Over():
		t.note("%v", errLingers)
		return nil, nil
	case errors.Is(cause, errIdle):
		return nil, failed(fmt.Sprintf("%s was idle for %v", t.start.agent.Name, idleLimit), "--idle-timeout allows more")
	default:
		return nil, cause
	}
}

// terminate asks the agent to end, then kills it, and at last gives up on a guest that hangs. A host that is ending leaves it alone.
// Each of its messages fails if the agent has just ended.
func (t *turn) terminate(p *guest.Process, exited <-chan struct{}) {
	if t.host.Err() != nil {
		return
	}
	_ = p.Cancel(t.start.agent.InterruptSignal())
	if async.Wait(t.host, termGrace, exited) || t.host.Err() != nil {
		return
	}
	_ = p.Cancel("SIGKILL")
	if !async.Wait(t.host, killTimeout, exited) {
		_ = p.Close()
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
		w.note("%s", refusal.Reason)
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

// writerFunc is a writer that cannot fail.
type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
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
