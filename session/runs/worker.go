package runs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

const (
	// A step that has lost its connection to the sandbox is done again, unless that has happened maxLosses times within lossWindow.
	maxLosses, lossWindow = 10, time.Minute
	// enginePoll is how often a run tries for a sandbox whose engine is out of reach.
	enginePoll = time.Second
)

// worker does a run's steps, on one goroutine. All that a step leaves for the next is in the record, so another host can take over.
type worker struct {
	*Run
	in *inputs
	// host ends with the host. The run does not end then: it is left as it is.
	host context.Context
	// lease is nil only for a run that an earlier host left, whose sandbox has gone.
	lease *session.Lease
	// client is the connection that the present step has used, and loss is the error with which the last one ended.
	client *guest.Client
	loss   error
	// keysLent lets the agent's requests go on, which wait from when its keys are out of force.
	keysLent func()
	// isAdopted lets those go on who wait to learn how the run stands.
	isAdopted func()
	// readTurn is the number of the last turn whose output this host has read to its end.
	readTurn int
	// loggedRefusals has the reasons of the refusals that are in the log.
	loggedRefusals map[string]bool
}

// newWorker returns the context that the run's stop ends.
func newWorker(run *Run) (*worker, context.Context) {
	w := &worker{Run: run, in: run.inputs.Load(), host: run.manager.sandboxes.Workers.Ctx, keysLent: func() {}}
	w.loggedRefusals, w.isAdopted = map[string]bool{}, sync.OnceFunc(func() { close(run.adopted) })
	life, stop := context.WithCancelCause(w.host)
	run.stop = stop
	return w, life
}

// terms are those of the run's lease. A stop or a removal of the sandbox cancels the run.
func (w *worker) terms() lease.Terms {
	cancel := func(reason string) { w.stop(verdict{Status: protocol.RunCancelled, Reason: reason}) }
	return lease.Terms{Holder: holderOf(w.snapshot().Agent, w.id), Kind: lease.Agent, Cancel: cancel}
}

func holderOf(agent, run string) string { return "the agent " + agent + " of " + run }

// work takes the run to its end, or returns when the host ends.
func (w *worker) work(life context.Context) {
	defer w.close()
	if known := w.progress().Verdict; known != nil {
		w.stop(*known)
	}
	// An agent takes a while to end, and a host that comes meanwhile must not let it go on.
	defer context.AfterFunc(life, w.saveCancel(life))()
	var losses []time.Time
	for w.host.Err() == nil && w.isWorking() {
		w.client = nil
		err := w.step(life)
		if err == nil || w.host.Err() != nil {
			continue
		}
		end, isVerdict := errors.AsType[verdict](err)
		if !isVerdict && life.Err() == nil && w.client != nil && w.client.IsClosed() {
			losses = append(losses[max(0, len(losses)-maxLosses):], time.Now())
			if w.loss = err; len(losses) <= maxLosses || time.Since(losses[0]) > lossWindow {
				continue
			}
		}
		if !isVerdict && !errors.As(context.Cause(life), &end) {
			end = failed(err.Error(), protocol.AsError(err).Hint)
		}
		w.logFailure("read the rest of an agent's output", w.readRest(end))
		end.Reason = w.redact(end.Reason)
		w.advance(func(p *store.RunProgress) { p.Step, p.Verdict = store.StepEnd, &end })
	}
	w.keysLent()
	if w.host.Err() == nil {
		w.conclude()
	}
}

func (w *worker) saveCancel(life context.Context) func() {
	return func() {
		if end, ok := errors.AsType[verdict](context.Cause(life)); ok && w.isWorking() {
			w.advance(func(p *store.RunProgress) {
				if takesMessages(*p) {
					p.Verdict = &end
				}
			})
		}
	}
}

// step does the next step, which saves the one after it. An error ends the run.
func (w *worker) step(life context.Context) error {
	progress := w.progress()
	if !progress.Deadline.IsZero() {
		timedOut := failed(fmt.Sprint("the run timed out after ", w.snapshot().Plan.Timeout), "")
		defer time.AfterFunc(time.Until(progress.Deadline), func() { w.stop(timedOut) }).Stop()
	}
	if life.Err() != nil {
		return context.Cause(life)
	}
	if progress.Step != store.StepAgent {
		w.keysLent()
		w.isAdopted()
	}
	switch progress.Step {
	case store.StepQueue:
		return w.awaitSlot(life)
	case store.StepPrompt:
		return w.fillPrompt(life)
	case store.StepAgent:
		return w.runAgent(life)
	case store.StepRetry:
		return w.retry(life)
	case store.StepDecide:
		return w.decide(life)
	case store.StepCheck:
		return w.check(life)
	}
	return fmt.Errorf("this berth does not know the step %q, which a newer one has saved", progress.Step)
}

// endUnlessMessaged ends the run, unless a message waits for the agent. A message that comes later starts a new run.
func (w *worker) endUnlessMessaged(end verdict) {
	end.Reason = w.redact(end.Reason)
	w.advance(func(p *store.RunProgress) {
		if p.Step = store.StepDecide; len(p.Messages) == 0 {
			p.Step, p.Verdict = store.StepEnd, &end
		}
	})
}

// errMessaged is the cause with which untilMessage ends its context.
var errMessaged = errors.New("the user has sent a message")

// untilMessage returns a context that ends once a message waits for the agent or, if urgent is set, is to interrupt it.
func (w *worker) untilMessage(ctx context.Context, urgent bool) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		for p := w.progress(); len(p.Messages) == 0 || urgent && !p.Interrupt; p = w.progress() {
			select {
			case <-w.messaged:
			case <-ctx.Done():
				return
			}
		}
		cancel(errMessaged)
	})
	return ctx, func() {
		cancel(nil)
		watching.Wait()
	}
}

// setWaiting shows what the run waits for or, given "", that it is at work again.
func (w *worker) setWaiting(reason string) {
	if reason = w.redact(reason); w.snapshot().WaitingFor == reason {
		return
	}
	w.update(func(r *store.RunRecord) {
		r.Status, r.WaitingFor, r.WaitingUntil = protocol.RunWaiting, reason, time.Time{}
		if reason == "" {
			r.Status = protocol.RunRunning
		}
	})
	w.manager.announce(w.Run)
}

// connect returns the sandbox's guest. It waits for as long as the sandbox's engine is out of reach.
func (w *worker) connect(ctx context.Context) (*guest.Client, error) {
	for waited := false; ; waited = true {
		w.lease.Caller.Env = w.in.forHost()
		client, err := w.lease.Guest(ctx)
		if err == nil && waited {
			w.setWaiting("")
		}
		if err == nil || ctx.Err() != nil || !w.lease.Sandbox.Retrying() {
			w.client = client
			return client, err
		}
		w.setWaiting("its sandbox cannot be reached")
		w.isAdopted()
		async.Sleep(ctx, enginePoll)
	}
}

// awaitRequest returns what the run was asked, once this host has the secrets that the run needs. Only a new host waits.
func (w *worker) awaitRequest(ctx context.Context) (request, error) {
	if err := w.in.await(ctx, func(missing []string) {
		w.setWaiting(keysReason(missing))
		w.isAdopted()
	}); err != nil {
		return request{}, err
	}
	w.setWaiting("")
	w.lease.Caller.Env = w.in.forHost()
	asked, err := w.in.request()
	w.addSecretsOf(asked)
	return asked, err
}

func (w *worker) close() {
	if w.lease != nil {
		w.lease.Release()
	}
	w.logFailure("close a run's log", w.journal.End())
	w.inputs.Store(nil)
	w.stop(nil)
	close(w.done)
	w.isAdopted()
}
