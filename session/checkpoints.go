package session

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// maxLabel bounds the user's label for a checkpoint, in characters.
const maxLabel = 200

// checkpoints returns the sandbox's history for one operation on its checkout, in the recorded instance.
func (s *Sandbox) checkpoints(caller Caller, c *checkout.Live) checkpoint.Live {
	record := s.Record()
	return checkpoint.Live{
		History: s.History, Checkout: c.Whole(), Instance: record.Instance, MaxSize: s.registry.maxCheckpointSize(caller, record),
		OwnSystem: !settings.ShowsHostTools(s.Backend, record.Image),
	}
}

// maxCheckpointSize is zero while the config cannot be used, since the default might thin a history that the user wants.
func (r *Registry) maxCheckpointSize(caller Caller, record store.Record) int64 {
	file, _, err := r.Settings.Load(configReader(caller, record), "checkpoints")
	if err != nil {
		return 0
	}
	return cmp.Or(int64(file.Checkpoints.MaxSize), checkpoint.DefaultMaxSize)
}

// WithHistory runs one operation on the checkpoints of the running sandbox.
func (l *Lease) WithHistory(ctx context.Context, operate func(checkpoint.Live) error) error {
	return l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error { return operate(l.Sandbox.checkpoints(l.Caller, c)) })
}

// TakeCheckpoint adds one to the sandbox's history.
func (l *Lease) TakeCheckpoint(ctx context.Context, about checkpoint.About) (entry checkpoint.Entry, err error) {
	err = l.WithHistory(ctx, func(history checkpoint.Live) error {
		taken, err := history.Take(ctx, about)
		entry = taken.Entry
		return err
	})
	return entry, err
}

// Checkpoint takes one that the user has asked for, which thinning never drops.
func (l *Lease) Checkpoint(ctx context.Context, params protocol.CheckpointParams) (protocol.Checkpoint, error) {
	if utf8.RuneCountInString(params.Label) > maxLabel {
		return protocol.Checkpoint{}, protocol.Errorf(protocol.KindInvalidParams, "a label has at most %d characters", maxLabel)
	}
	entry, err := l.TakeCheckpoint(ctx, checkpoint.About{Reason: protocol.CheckpointManual, Label: params.Label})
	return entry.Checkpoint, err
}

// beforeOverwrite takes a checkpoint before berth does what. Only on a machine that can keep none may that go ahead without.
// replaced are the absolute paths of what would go, or none if git decides that. It returns the checkpoint's id.
func beforeOverwrite(ctx context.Context, history checkpoint.Live, what string, replaced ...string) (string, error) {
	taken, err := history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointBeforeOverwrite, Label: what})
	if errors.Is(err, checkpoint.ErrNoGit) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	if lost := taken.TooLarge(replaced); len(lost) > 0 {
		return "", protocol.Errorf(protocol.KindRefused, "this could not be undone, since no checkpoint can hold %s", fileset.Summary(lost)).
			WithHint("first move or delete that with a command in the sandbox")
	}
	return taken.ID, nil
}

// BeforeOverwrite takes a checkpoint if there is anything at an absolute path. verb says what is about to be done to it.
func (l *Lease) BeforeOverwrite(ctx context.Context, client *guest.Client, verb, file string) error {
	if _, err := client.Stat(ctx, file); protocol.IsKind(err, protocol.KindNotFound) {
		return nil
	}
	what := verb + " " + strings.TrimPrefix(path.Clean(file), l.Sandbox.Path("")+"/")
	return l.WithHistory(ctx, func(history checkpoint.Live) error {
		_, err := beforeOverwrite(ctx, history, what, path.Clean(file))
		return err
	})
}

func (l *Lease) absolute(names []string) (paths []string) {
	for _, name := range names {
		paths = append(paths, path.Clean(l.Path(name)))
	}
	return paths
}

// Rewind puts the sandbox, or some paths in it, back as it was at a checkpoint. A removed sandbox is restored for that.
// Given a task, which params names by a run's id, it takes back only the worktree and the branch of that.
func (s *Sandbox) Rewind(
	ctx context.Context, caller Caller, task string, params protocol.RewindParams,
) (result protocol.RewindResult, err error) {
	if slices.Contains(params.Paths, "") {
		return result, protocol.Errorf(protocol.KindInvalidParams, "a path is empty").WithHint(`"." is the whole workspace`)
	}
	to, err := s.rewindPoint(params)
	if err != nil {
		return result, err
	}
	paths := (&Lease{Sandbox: s, Task: task}).absolute(params.Paths)
	if params.DryRun && s.Record().IsRemoved() {
		if task != "" && len(paths) == 0 {
			paths = []string{s.Record().TaskOn(task).Dir}
		}
		return s.previewRemoved(ctx, caller, to, paths)
	}
	if err := s.Reopen(ctx, caller, false); err != nil {
		return result, err
	}
	s.upgradeGuest(ctx, caller)
	l := s.Acquire(ctx, caller, "a rewind")
	defer l.Release()
	if task != "" {
		l.Task, l.RunID = task, params.Sandbox
	}
	if params.DryRun {
		return onCheckout(ctx, l, func(c *checkout.Live) (protocol.RewindResult, error) {
			paths, err := l.rewoundPaths(ctx, c, paths)
			if err != nil {
				return result, err
			}
			return s.checkpoints(caller, c).Preview(ctx, to, paths)
		})
	}
	defer l.Edited()
	return changeCheckout(ctx, l, "a rewind", func(c *checkout.Live) (protocol.RewindResult, error) {
		paths, err := l.rewoundPaths(ctx, c, paths)
		if err != nil {
			return result, err
		}
		return changingFiles(ctx, s, c, func() (protocol.RewindResult, error) { return s.checkpoints(caller, c).Rewind(ctx, to, paths) })
	})
}

// rewoundPaths returns what a rewind of some paths, or of everything, may cover. It keeps one task's rewind from the others' files.
func (l *Lease) rewoundPaths(ctx context.Context, c *checkout.Live, paths []string) ([]string, error) {
	if err := l.refuseAgents(ctx, c.Guest, len(paths) == 0 && l.Task == ""); err != nil {
		return nil, err
	}
	if l.Task != "" && len(paths) == 0 {
		return c.TaskPaths(ctx)
	}
	if tasks := c.OpenTasks(); len(tasks) > 0 && len(paths) == 0 {
		return nil, protocol.Errorf(protocol.KindRefused, "a rewind of all of %s would also take back its tasks, such as the one on %s",
			c.Name, tasks[0].Branch).WithHint("`berth rewind %s [CHECKPOINT] -- .` rewinds the workspace alone, and a run's id its task", c.Name)
	}
	isBeyond := func(name string) bool { return !backends.Within(name, c.Workspace) }
	if agents := l.Sandbox.leases.Others(l.held, lease.Agent); len(agents) > 0 && slices.ContainsFunc(paths, isBeyond) {
		return nil, l.Sandbox.errBusy(holders(agents))
	}
	return paths, nil
}

// previewRemoved says what a rewind would change in a removed sandbox, which stays removed.
func (s *Sandbox) previewRemoved(
	ctx context.Context, caller Caller, to checkpoint.Entry, paths []string,
) (none protocol.RewindResult, err error) {
	record := s.Record()
	// The user's own tree has gone on changing, and without a checkpoint nothing says how the sandbox was left.
	if record.SharesUserTree() || record.RemovalCheck == nil || record.RemovalCheck.Checkpoint == "" {
		return none, protocol.Errorf(protocol.KindRefused, "%s is removed, so its files cannot be compared with a checkpoint", record.Name).
			WithHint("`berth restore %s` brings it back", record.Name)
	}
	last, err := s.History.Find(record.RemovalCheck.Checkpoint)
	if err != nil {
		return none, err
	}
	return s.checkpoints(caller, s.checkout(caller).With(nil)).PreviewRemoved(ctx, last, to, paths)
}

// rewindPoint is by default before the latest turn or, if a run's id has named the sandbox, before that run.
func (s *Sandbox) rewindPoint(params protocol.RewindParams) (checkpoint.Entry, error) {
	if params.Checkpoint != "" {
		return s.History.Find(params.Checkpoint)
	}
	if params.Sandbox == s.Record().Name || strings.HasPrefix(s.ID(), params.Sandbox) {
		return s.History.BeforeLatestTurn()
	}
	before, _, err := s.History.OfRun(params.Sandbox)
	return before, err
}

// refuseAgents fails during a run in the same work tree.
// With interfaces it also does while an agent's own is open, whose conversation is in its memory.
func (l *Lease) refuseAgents(ctx context.Context, client *guest.Client, interfaces bool) error {
	s := l.Sandbox
	if agents := l.otherAgents(); len(agents) > 0 {
		return s.errBusy(holders(agents))
	}
	if !interfaces {
		return nil
	}
	agents, err := client.Terminals(ctx)
	if len(agents) > 0 {
		return protocol.AsError(s.errBusy("the agent " + strings.Join(agents, " and "))).
			WithHint("quit it, so that its conversation can go back too, or rewind only some paths")
	}
	return err
}

// finishRewind comes before anyone can use a sandbox whose rewind was cut short.
func (l *locked) finishRewind(client *guest.Client) error {
	if l.Record().Rewinding == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(l.registry.Workers.Ctx, checkTimeout)
	defer cancel()
	return l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) error {
		outcome, err := l.checkpoints(l.caller, c.With(client)).FinishRewind(ctx)
		if outcome != "" {
			l.warn(l.caller, "%s", outcome)
		}
		return err
	})
}

// takeCheckpoint is for a running sandbox. instance says which mounts to leave out.
func (l *locked) takeCheckpoint(ctx context.Context, instance store.Instance, about checkpoint.About) (taken checkpoint.Taken, err error) {
	client := l.conn.Load().client
	err = l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) error {
		history := l.checkpoints(l.caller, c.With(client))
		history.Instance = instance
		taken, err = history.Take(ctx, about)
		return err
	})
	return taken, err
}

// silence stops the instance if anything in it could still write, so that a checkpoint after its next start is its last word.
func (l *locked) silence(ctx context.Context) error {
	record := l.Record()
	// What hooks and root have started is not among the user's processes.
	unlisted := len(record.Setup)+len(record.Start) > 0 || record.Deps.HasCommands() || record.Rooted
	present, _ := l.registry.Guests.Present(record.Spec.Guest) // a failure shows at the start
	if l.guest() != nil && !unlisted && present == record.Spec.Guest &&
		len(l.leases.Others(nil, lease.Use)) == 0 && l.processes(ctx, withoutHooks) == "" {
		return nil
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	return l.halt(ctx)
}
