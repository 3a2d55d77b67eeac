package session

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/lease"
)

// OpenTask returns the directory of the git worktree for a branch, and makes that if need be. A new branch starts at base, or else
// at the target as it is now. The worktree gets the dependencies and the files from set-up that it lacks. From then on the
// lease counts as that task's, but the caller still has to set Task.
func (l *Lease) OpenTask(ctx context.Context, branch, base string) (dir string, err error) {
	s := l.Sandbox
	leave, err := s.registry.turns.Wait(ctx, s.ID()+"\x00"+branch, func() {})
	if err != nil {
		return "", err
	}
	defer leave()
	if l.held != nil {
		l.held.WorkOn(branch)
	}
	whole := &Lease{Sandbox: s, Caller: l.Caller, held: l.held}
	tree, err := onCheckout(ctx, whole, func(c *checkout.Live) (*sideTree, error) {
		side, err := c.OpenTask(ctx, branch, base)
		if err != nil {
			return nil, err
		}
		return whole.newSideTree(ctx, c, side)
	})
	if err != nil {
		return "", err
	}
	task := s.Record().TaskOn(branch)
	// An install must not change the files under another agent.
	if own := (&Lease{Sandbox: s, Task: branch, held: l.held}); len(own.otherAgents()) > 0 && !task.Populated.IsZero() {
		return tree.Dir, nil
	}
	added, isStale, err := tree.prepareTask(ctx, task)
	if err != nil {
		return "", err
	}
	return tree.Dir, whole.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		if err := s.checkpoints(l.Caller, c).NoteCopies(ctx, added); err != nil {
			return err
		}
		return c.EditTask(branch, func(t *checkout.TaskTree) {
			t.StaleDeps = isStale
			if t.Populated.IsZero() {
				t.Populated = time.Now()
			}
		})
	})
}

// prepareTask returns the files that it has added. An install that fails only warns, since mending that may be the task.
func (t *sideTree) prepareTask(ctx context.Context, task checkout.TaskTree) (added []string, isStale bool, err error) {
	source, err := t.job.In(t.Source).Contents(ctx)
	if err != nil {
		return nil, false, err
	}
	own, err := t.job.In(t.Dir).Contents(ctx)
	if err != nil {
		return nil, false, err
	}
	isNew := task.Populated.IsZero()
	// A worktree that has come back from a checkpoint has no packages. In one that is new, a copy may have been cut short.
	isThere := func(dir string) bool { return !isNew && slices.Contains(own.Packages, dir) }
	packages := slices.DeleteFunc(own.Untracked(source.Packages), isThere)
	if added, err = t.mirror(ctx, source, packages); err != nil {
		return nil, false, err
	}
	needsInstall := task.StaleDeps
	if !needsInstall && (isNew || len(packages) > 0) {
		if needsInstall, _, err = t.needsInstall(ctx); err != nil {
			return nil, false, err
		}
	}
	// A lock file may be full of conflicts.
	if !needsInstall || task.Operation != nil {
		return added, needsInstall, nil
	}
	failed, err := t.install(ctx)
	if failed != nil {
		lastLine := failed.Output[strings.LastIndex(failed.Output, "\n")+1:]
		t.sandbox.warn(t.caller, "the dependencies for %s are out of date: %q exited with %d: %s",
			task.Branch, failed.Command, failed.ExitCode, lastLine)
	}
	return added, failed != nil, err
}

// TaskEnv returns the variables that a command in the lease's task needs in place of the sandbox's, which name the main work tree.
func (l *Lease) TaskEnv(ctx context.Context) (protocol.Env, error) {
	client, err := l.Guest(ctx)
	if err != nil {
		return nil, err
	}
	task := l.Sandbox.Record().TaskOn(l.Task)
	return l.Sandbox.movedEnv(ctx, client, relocate.Move{From: task.Main, To: task.Dir})
}

// TaskHasWork says, without starting the sandbox, whether a task had work that had not landed when it was last reviewed.
func (s *Sandbox) TaskHasWork(task string) bool { return s.Record().TaskOn(task).HasWork }

// notesOnTasks point to the work that the sandbox's name does not stand for.
func (s *Sandbox) notesOnTasks() (notes []string) {
	for _, task := range s.Record().OpenTasks() {
		if task.HasWork {
			notes = append(notes, "the task on "+task.Branch+" has work of its own, which goes by its run's id; `berth runs` lists those")
		}
	}
	return notes
}

// Path is Sandbox.Path, but a relative path starts in the worktree of the lease's task if it has one.
func (l *Lease) Path(name string) string {
	dir := l.Sandbox.Record().TaskOn(l.Task).Dir
	switch {
	case dir == "" || path.IsAbs(name) || name == "~" || strings.HasPrefix(name, "~/"):
		return l.Sandbox.Path(name)
	case name == "":
		return dir
	}
	return dir + "/" + name
}

// onTask adapts an operation to the monitor, which knows only the whole sandbox.
func (l *Lease) onTask(client *guest.Client, operate func(*checkout.Live) error) func(*checkout.Host) error {
	return func(c *checkout.Host) error {
		live, err := c.With(client).ForTask(l.Task, l.RunID)
		if err != nil {
			return err
		}
		hadWork := l.Sandbox.TaskHasWork(l.Task)
		err = operate(live)
		if l.Sandbox.TaskHasWork(l.Task) != hadWork {
			l.Sandbox.announce()
		}
		return err
	}
}

// otherAgents lists those that are at work in the lease's work tree.
func (l *Lease) otherAgents() []lease.Held {
	return slices.DeleteFunc(l.Sandbox.leases.Others(l.held, lease.Agent), func(held lease.Held) bool { return held.Task != l.Task })
}

// isClosedTask reports whether the lease is for a task whose work has all landed, and whose worktree has gone.
func (l *Lease) isClosedTask() bool {
	task := l.Sandbox.Record().TaskOn(l.Task)
	return task.Branch != "" && !task.IsOpen()
}

func (l *Lease) taskChanges(ctx context.Context, checks []string) (protocol.ChangesResult, error) {
	if l.isClosedTask() {
		return protocol.ChangesResult{Changes: []protocol.FileChange{}, Commits: []protocol.Commit{}}, nil
	}
	return onCheckout(ctx, l, func(c *checkout.Live) (result protocol.ChangesResult, err error) {
		review, err := c.Review(ctx, checkout.ReviewOptions{Alerts: true})
		if err != nil {
			return result, err
		}
		if result, err = review.Status(ctx); err != nil {
			return result, err
		}
		result.Alerts = l.Sandbox.monitor.WithGuardAlerts(result.Alerts)
		err = review.DescribeChecks(ctx, checks, &result)
		return result, err
	})
}

// closeTask puts the task's worktree away after a merge. Nothing can fail by then, so it only warns. asked says that the user expects it.
func (l *Lease) closeTask(ctx context.Context, asked bool) {
	kept, err := onCheckout(ctx, l, func(c *checkout.Live) ([]string, error) {
		if agents := l.otherAgents(); len(agents) > 0 {
			return []string{holders(agents) + " at work"}, nil
		}
		return c.CloseTask(ctx, false)
	})
	switch {
	case err != nil:
		l.Caller.Warn("the worktree for " + l.Task + " is kept: " + err.Error())
	case len(kept) > 0 && asked:
		l.Caller.Warn("the worktree for " + l.Task + " is kept, since it still has " + strings.Join(kept, "; "))
	}
}

// RemoveTask deletes the worktree of the lease's task, and leaves the rest of the sandbox. Work that has not landed goes only by force.
func (l *Lease) RemoveTask(ctx context.Context, params protocol.RemoveParams) (protocol.RemoveResult, error) {
	result := protocol.RemoveResult{Sandbox: new(l.Sandbox.Describe(ctx)), Task: l.Task, Purged: true}
	if l.isClosedTask() {
		return result, nil
	}
	return changeCheckout(ctx, l, "a removal", func(c *checkout.Live) (_ protocol.RemoveResult, err error) {
		if agents := l.otherAgents(); len(agents) > 0 {
			return result, l.Sandbox.errBusy(holders(agents))
		}
		if result.Lacks, err = c.CloseTask(ctx, params.Force); err != nil || params.Force || len(result.Lacks) == 0 {
			return result, err
		}
		return result, protocol.Errorf(protocol.KindRefused, "the worktree of %s still has %s", l.RunID, strings.Join(result.Lacks, "; ")).
			WithHint("`berth merge %s --commit` lands that, and `berth rm --force %[1]s` deletes it", l.RunID)
	})
}

// changingTaskFiles is changingFiles for a task, whose next OpenTask then installs.
func changingTaskFiles[R any](ctx context.Context, s *Sandbox, c *checkout.Live, change func() (R, error)) (R, error) {
	job := s.depsJob(c.Guest, c.Whole().State, s.Record().Instance).In(c.Workspace)
	before, _ := job.Watched(ctx) // files that cannot be read now differ from any that can be afterwards
	result, err := change()
	if after, _ := job.Watched(ctx); after != before && !job.Instance.NeverSetUp {
		s.logFailure("note that dependencies are stale", c.EditTask(c.Branch, func(t *checkout.TaskTree) { t.StaleDeps = true }))
	}
	return result, err
}
