package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const (
	// maxCheckRounds bounds the times that one landing is checked because its target has moved meanwhile.
	maxCheckRounds = 10
	// installedFile has the digest of the inputs for which the checks' tree has dependencies of its own.
	installedFile = checkout.ChecksDir + "/.installed"
)

// CheckObserver hears of checks as they go. Either function may be nil.
type CheckObserver struct {
	Starting func(commands []string)
	Ended    func(protocol.CheckResult)
}

// Checks returns the commands that the lease's work must pass: the config's, and those that RequireChecks has recorded.
func (l *Lease) Checks(context.Context) ([]string, error) {
	checks, err := l.checker(CheckObserver{}).checks()
	return commandsOf(checks), err
}

// RequireChecks records a run's own checks in place of an earlier run's, so that a later merge or push runs them too.
// They are forgotten once all the work has been merged. An empty list changes nothing.
func (l *Lease) RequireChecks(ctx context.Context, commands []string) error {
	if len(commands) == 0 || slices.Equal(commands, l.Sandbox.Record().WorkOf(l.Task).Required) {
		return nil
	}
	return l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		c.Required = commands
		return c.Save(c.State)
	})
}

// Check runs the checks on all the work, uncommitted files included, as it would land. If that very revision has passed them,
// it returns those results and tells the observer nothing. One that fails is an error of KindCheckFailed, beside the results.
func (l *Lease) Check(ctx context.Context, observer CheckObserver) ([]protocol.CheckResult, error) {
	k := l.checker(observer)
	checks, err := k.checks()
	if err != nil || len(checks) == 0 || l.isClosedTask() {
		return nil, err
	}
	return k.check(ctx, checks, checkout.NewGate(commandsOf(checks)))
}

// ConflictsWithTarget tells a conflict between the work and its target, which the agent can solve after Lease.Update, from any other.
// It is also true of the error for an update that is not finished.
func ConflictsWithTarget(err error) bool { return checkout.ConflictsWithTarget(err) }

func commandsOf(checks []store.Hook) (commands []string) {
	for _, check := range checks {
		commands = append(commands, check.Run)
	}
	return commands
}

// checker runs the checks of one work tree. It takes leases of its own, so the terms of its caller's stay as they are.
type checker struct {
	sandbox     *Sandbox
	caller      Caller
	task, runID string
	observer    CheckObserver
}

func (l *Lease) checker(observer CheckObserver) checker {
	return checker{sandbox: l.Sandbox, caller: l.Caller, task: l.Task, runID: l.RunID, observer: observer}
}

func (k checker) name() string { return cmp.Or(k.runID, k.sandbox.Record().Name) }

func (k checker) checks() ([]store.Hook, error) {
	s := k.sandbox
	configured, err := s.registry.Settings.Checks(configReader(k.caller, s.Record()))
	if err != nil {
		return nil, fmt.Errorf("cannot tell which checks the work must pass: %w", err)
	}
	for _, command := range s.Record().WorkOf(k.task).Required {
		configured = append(configured, store.Hook{Run: command, Timeout: settings.DefaultCheckTimeout})
	}
	var checks []store.Hook
	for _, check := range configured {
		if !slices.Contains(commandsOf(checks), check.Run) {
			checks = append(checks, check)
		}
	}
	return checks, nil
}

// cancellably calls work under a lease that a stop or a removal cancels, and then waits for.
func (k checker) cancellably(ctx context.Context, work func(context.Context, *Lease) error) error {
	own, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	l := k.sandbox.Acquire(ctx, k.caller, "its checks")
	defer l.Release()
	l.Task, l.RunID = k.task, k.runID
	stop := func(reason string) {
		cancel(protocol.Errorf(protocol.KindCancelled, "the checks of %s were cancelled: %s", k.name(), reason))
	}
	if err := l.Protect(ctx, lease.Terms{Holder: "its checks", Kind: lease.Task, Cancel: stop}); err != nil {
		return err
	}
	err := work(own, l)
	if own.Err() != nil && ctx.Err() == nil {
		return context.Cause(own)
	}
	return err
}

// check runs the checks on the revision that a gate asks for. Those of one sandbox take turns, since they share a work tree,
// and the sandbox's ports and services.
func (k checker) check(ctx context.Context, checks []store.Hook, gate *checkout.Gate) (results []protocol.CheckResult, err error) {
	err = k.cancellably(ctx, func(ctx context.Context, l *Lease) error {
		leave, err := k.sandbox.registry.turns.Wait(ctx, k.sandbox.ID(), func() { k.caller.Progress("waiting for other checks in the sandbox") })
		if err != nil {
			return err
		}
		defer leave()
		plan, tree, err := l.planChecks(ctx, gate)
		if results = plan.Passed; err != nil || results != nil {
			return err
		}
		if results, err = k.runAll(ctx, tree, checks, plan.Tree != nil); err != nil {
			return err
		}
		return l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error { return c.RecordChecks(plan.Key, results) })
	})
	if err == nil && results[len(results)-1].ExitCode != 0 {
		err = k.errFailed(results[len(results)-1], gate)
	}
	return results, err
}

func (l *Lease) planChecks(ctx context.Context, gate *checkout.Gate) (plan checkout.CheckPlan, tree *sideTree, err error) {
	err = l.WithCheckout(ctx, func(c *checkout.Live) (err error) {
		if plan, err = c.PlanChecks(ctx, gate); err != nil || plan.Passed != nil {
			return err
		}
		if plan.Tree != nil {
			tree, err = l.newSideTree(ctx, c, plan.Tree)
			return err
		}
		dir := startDir(ctx, c.Guest, l.Sandbox.Record())
		tree = &sideTree{SideTree: &checkout.SideTree{Dir: dir, Source: dir, Main: dir}, sandbox: l.Sandbox, caller: l.Caller, client: c.Guest}
		return nil
	})
	return plan, tree, err
}

// runAll stops at the first check that fails. An install that fails counts as one, since the work may have broken it.
func (k checker) runAll(
	ctx context.Context, tree *sideTree, checks []store.Hook, prepare bool,
) (results []protocol.CheckResult, err error) {
	if k.observer.Starting != nil {
		k.observer.Starting(commandsOf(checks))
	}
	ended := func(result protocol.CheckResult) {
		results = append(results, result)
		if k.observer.Ended != nil {
			k.observer.Ended(result)
		}
	}
	if prepare {
		k.caller.Progress("preparing the checks of " + k.name())
		failed, err := tree.prepareChecks(ctx)
		if err != nil {
			return nil, fmt.Errorf("prepare the checks of %s: %w", k.name(), err)
		}
		if failed != nil {
			ended(*failed)
			return results, nil
		}
	}
	for _, check := range checks {
		result, err := tree.run(ctx, "check", check)
		if err != nil {
			return results, err
		}
		ended(result)
		if result.ExitCode != 0 {
			break
		}
	}
	return results, nil
}

// prepareChecks leaves in the tree just the revision, its dependencies, the files from set-up, and the build caches of earlier checks.
func (t *sideTree) prepareChecks(ctx context.Context) (failed *protocol.CheckResult, err error) {
	if err := t.CheckOut(ctx); err != nil {
		return nil, err
	}
	source, err := t.job.In(t.Source).Contents(ctx)
	if err != nil {
		return nil, err
	}
	own, err := t.job.In(t.Dir).Contents(ctx)
	if err != nil {
		return nil, err
	}
	needsInstall, inputs, err := t.needsInstall(ctx)
	if err != nil {
		return nil, err
	}
	packages := own.Untracked(source.Packages)
	keep := slices.Concat(packages, own.Caches)
	installed, _ := t.client.Read(ctx, installedFile, 0, 100) // mostly there is none
	isInstalled := needsInstall && string(installed.Data) == inputs
	if isInstalled {
		packages, keep = nil, slices.Concat(own.Packages, own.Caches)
	} else if _, err := t.client.Write(ctx, installedFile, strings.NewReader("")); err != nil {
		return nil, err
	}
	if err := t.Clean(ctx, keep); err != nil {
		return nil, err
	}
	if _, err := t.mirror(ctx, source, packages); err != nil || !needsInstall {
		return nil, err
	}
	// What an install writes outside its packages has just been cleaned away, so it runs even where it has little left to do.
	if failed, err = t.install(ctx); failed != nil || err != nil {
		return failed, err
	}
	_, err = t.client.Write(ctx, installedFile, strings.NewReader(inputs))
	return nil, err
}

func (k checker) errFailed(result protocol.CheckResult, gate *checkout.Gate) error {
	failure := protocol.Errorf(protocol.KindCheckFailed, "the check %q of %s exited with %d", result.Command, k.name(), result.ExitCode)
	if result.Output != "" {
		failure.Details = strings.Split(result.Output, "\n")
	}
	failure.Hint = fmt.Sprintf("`berth send %s 'Make the checks pass'` hands that to its agent", k.name())
	if k.runID == "" && k.sandbox.Record().LastAgent == "" {
		failure.Hint = fmt.Sprintf("`berth run %s 'Make the checks pass'` hands that to an agent", k.name())
	}
	if len(gate.Remedies) > 0 && !gate.OnTarget {
		failure.Message += ", and nothing has landed"
	}
	if len(gate.Remedies) > 0 {
		failure.Hint += ", and --no-check goes on without them"
	}
	return failure.WithActions(gate.Remedies...)
}

// checkedLanding is a merge or a push, with the checks that it has to pass.
type checkedLanding struct {
	checker
	protocol.Landing
	// queues says that it moves the target, and so waits for the others that do.
	queues bool
}

// run repeats attempt until that no longer stops at its gate, and runs the checks in between. It returns their results if they fail.
func (k checkedLanding) run(ctx context.Context, attempt func(*checkout.Gate) error) (failed []protocol.CheckResult, err error) {
	var checks []store.Hook
	if !k.NoCheck && !k.DryRun {
		if checks, err = k.checks(); err != nil {
			flat := protocol.AsError(err)
			return nil, flat.WithHint("%s", strings.TrimPrefix(flat.Hint+"; --no-check goes on without them", "; "))
		}
	}
	before := k.sandbox.LandedAt(k.task)
	defer func() {
		if !k.sandbox.LandedAt(k.task).Equal(before) && k.sandbox.Record().Phase == store.Live {
			k.sandbox.announce()
		}
	}()
	gate := checkout.NewGate(commandsOf(checks))
	gate.HasTurn = !k.queues
	if err := attempt(gate); !errors.Is(err, checkout.ErrUnchecked) {
		return nil, err
	}
	if k.queues {
		var leave func()
		err := k.cancellably(ctx, func(ctx context.Context, _ *Lease) (err error) {
			leave, err = k.sandbox.registry.turns.Wait(ctx, gate.Queue, func() { k.caller.Progress("waiting for the merges ahead of this one") })
			return err
		})
		if leave != nil {
			defer leave()
		}
		if err != nil {
			return nil, err
		}
		gate.HasTurn = true
	}
	for range maxCheckRounds {
		if results, err := k.check(ctx, checks, gate); err != nil {
			return results, err
		}
		if err := attempt(gate); !errors.Is(err, checkout.ErrUnchecked) {
			return nil, err
		}
	}
	return nil, protocol.Errorf(protocol.KindBusy, "the target of %s keeps moving during its checks, and nothing has landed", k.name()).
		WithHint("try again, or go on without them with --no-check").WithActions(gate.Remedies...)
}

func (k checker) merge(
	ctx context.Context, params protocol.MergeParams, attempt func(*checkout.Gate) (protocol.MergeResult, error),
) (result protocol.MergeResult, err error) {
	failed, err := checkedLanding{k, params.Landing, true}.run(ctx, func(gate *checkout.Gate) (err error) {
		result, err = attempt(gate)
		return err
	})
	if failed != nil {
		result.Checks = failed
	}
	return result, err
}

// dropChecksTree frees the room of the checks' tree after a merge, unless more checks are under way or likely.
func (l *Lease) dropChecksTree(ctx context.Context) {
	s := l.Sandbox
	client := s.guest()
	if client == nil || len(s.Record().OpenTasks()) > 0 {
		return
	}
	waiting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	if leave, err := s.registry.turns.Wait(waiting, s.ID(), giveUp); err == nil {
		defer leave()
		s.logFailure("delete the work tree of the checks", deleteChecksTree(ctx, client))
	}
}

func deleteChecksTree(ctx context.Context, client *guest.Client) error {
	if _, err := client.Stat(ctx, checkout.ChecksDir); protocol.IsKind(err, protocol.KindNotFound) {
		return nil
	}
	// The record of an install goes first, since it must not outlast the packages. Some tools make their directories read-only.
	const script = `rm -f "$2"; rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1"; rm -rf "$1"; }`
	_, err := review.RunTool(ctx, client, "sh", "-c", script, "sh", checkout.ChecksDir, installedFile)
	return err
}
