package session

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const (
	// maintenanceInterval is the least time between two automatic prunes, and how long a temporary sandbox runs on after its last use.
	maintenanceInterval = time.Minute
	// startInterval is the least time between two starts of a sandbox by automatic prunes.
	startInterval = time.Hour
)

// Pruner removes the sandboxes that are due, and deletes what has expired.
type Pruner struct {
	registry *Registry
	// due asks for an automatic pass.
	due async.Signal
	// running is held during a pass, and guards the rest.
	running async.Lock
	// steps are what other packages have added to each pass.
	steps []func(*PrunePass)
	// memos are those of the sandboxes that the last pass saw, by id.
	memos map[string]*pruneMemo
}

// pruneMemo spares an automatic pass the costly checks whose outcome is known.
type pruneMemo struct {
	// editedAt is the time of an edit that was found in the worktree, and startedAt when a pass last started the sandbox.
	editedAt, startedAt time.Time
	// unmergedStamp is that of the refs when the work was last found unmerged, at unmergedAt.
	unmergedStamp string
	unmergedAt    time.Time
	// keptAt is when a removed sandbox was last found to need keeping.
	keptAt time.Time
}

// PrunePass is one pass.
type PrunePass struct {
	protocol.PruneParams
	result   protocol.PruneResult
	registry *Registry
	caller   Caller
	// automatic leaves alone the projects whose config turns it off.
	automatic bool
	rules     map[string]*config.Prune // by tree
}

// Pin keeps a sandbox from prune and from expiry, or no longer.
func (s *Sandbox) Pin(pinned bool) error {
	defer s.announce()
	return s.record.Update(func(r *store.Record) { r.Pinned = pinned })
}

// AddStep has each pass call step after it has dealt with the sandboxes.
func (p *Pruner) AddStep(step func(*PrunePass)) {
	_ = p.running.Lock(context.Background()) // that never ends
	defer p.running.Unlock()
	p.steps = append(p.steps, step)
}

// Prune removes the sandboxes that are due as Remove does, and deletes what has expired or is left over.
func (p *Pruner) Prune(ctx context.Context, caller Caller, params protocol.PruneParams) (protocol.PruneResult, error) {
	if min(params.IdleMs, params.MaxAgeMs) < 0 || max(params.IdleMs, params.MaxAgeMs) > settings.MaxTimeoutMs {
		return protocol.PruneResult{}, protocol.Errorf(protocol.KindInvalidParams, "an idle time or an age must be between zero and ten years")
	}
	if _, _, err := p.registry.Settings.Load(caller, "prune"); err != nil {
		return protocol.PruneResult{}, err
	}
	return p.run(ctx, &PrunePass{PruneParams: params, caller: caller})
}

// maintain does the host's periodic work, at intervals and when a sandbox is made, until the host ends.
func (p *Pruner) maintain() {
	r, ctx := p.registry, p.registry.Workers.Ctx
	for async.Wait(ctx, maintenanceInterval, p.due); ctx.Err() == nil; async.Sleep(ctx, maintenanceInterval) {
		r.deps.DeleteUnused()
		var caller Caller
		for _, s := range r.All() {
			s.saveLastUse()
			if unattended := hostguard.Unattended(s.Record()); unattended.ConfigFile != "" {
				caller = unattended
			}
			if s.guest() != nil && !s.opLock.Held() && time.Since(s.leases.LastUse()) >= maintenanceInterval {
				// These may wait long for a sandbox that hangs.
				r.Workers.Go(func() {
					_, err := s.tidy(ctx, hostguard.Unattended(s.Record()), nil, Tidying{Restorable: true})
					s.logFailure("put away an idle sandbox", err)
					s.upgradeGuest(ctx, hostguard.Unattended(s.Record()))
				})
			}
		}
		if caller.ConfigFile == "" {
			continue
		}
		pass := &PrunePass{PruneParams: protocol.PruneParams{All: true}, caller: caller, automatic: true}
		result, _ := p.run(ctx, pass) // it fails only with ctx
		for _, gone := range result.Pruned {
			r.Log.Info("pruned", "kind", gone.Kind, "name", gone.Name, "reason", gone.Reason)
			if gone.Kind == protocol.PrunedSandbox {
				r.Events.Warn(gone.Project, "%s is pruned (%s); `berth restore %[1]s` brings it back", gone.Name, gone.Reason)
			}
		}
		for _, failed := range result.Failed {
			r.Log.Error("could not prune", "name", failed.Name, "error", failed.Reason)
		}
	}
}

func (p *Pruner) run(ctx context.Context, pass *PrunePass) (protocol.PruneResult, error) {
	if err := p.running.Lock(ctx); err != nil {
		return pass.result, err
	}
	defer p.running.Unlock()
	pass.registry, pass.rules = p.registry, map[string]*config.Prune{}
	pass.result = protocol.PruneResult{Pruned: []protocol.Pruned{}, Kept: []protocol.Pruned{}, Failed: []protocol.Pruned{}}
	memos := map[string]*pruneMemo{}
	for _, s := range p.registry.All() {
		memos[s.ID()] = cmp.Or(p.memos[s.ID()], &pruneMemo{})
		if ctx.Err() == nil {
			pass.consider(ctx, s, memos[s.ID()])
		}
	}
	p.memos = memos
	for _, step := range p.steps {
		step(pass)
	}
	if !pass.automatic {
		pass.removeLeftovers(ctx)
		pass.thinCheckpoints(ctx)
		pass.removePrepared()
	}
	return pass.result, ctx.Err()
}

// Rules returns those for a sandbox, or nil if this pass leaves its project alone.
func (p *PrunePass) Rules(record store.Record) *config.Prune {
	if !p.All && record.Project != p.caller.Project() || record.Tree == "" {
		return nil
	}
	if rules, known := p.rules[record.Tree]; known {
		return rules
	}
	caller := p.caller.InTreeOf(record)
	if p.automatic {
		caller.ConfigFile = cmp.Or(record.ConfigFile, caller.ConfigFile)
	}
	file, _, err := p.registry.Settings.Load(caller, "prune")
	rules := &file.Prune
	if p.IdleMs > 0 || p.MaxAgeMs > 0 || p.Merged {
		rules.Idle.Duration, rules.MaxAge.Duration = time.Duration(p.IdleMs)*time.Millisecond, time.Duration(p.MaxAgeMs)*time.Millisecond
		rules.Merged = &p.Merged
	}
	if err != nil || p.automatic && rules.Automatic != nil && !*rules.Automatic {
		rules = nil
	}
	if err != nil && !p.automatic {
		p.caller.Warn(fmt.Sprintf("the sandboxes of %s are not pruned: %v", record.Tree, err))
	}
	p.rules[record.Tree] = rules
	return rules
}

// DeletesLogs reports whether this pass deletes old runs. An automatic one does only if the config asks for pruning in some way.
func (p *PrunePass) DeletesLogs(rules *config.Prune) bool {
	return !p.automatic || protocol.On(rules.Automatic) || rules.Idle.Duration > 0 || rules.MaxAge.Duration > 0 || protocol.On(rules.Merged)
}

// Remove calls remove unless this is a dry run, and reports the item as pruned or as failed. remove may add to the item.
func (p *PrunePass) Remove(item *protocol.Pruned, remove func() error) {
	if !p.DryRun {
		p.caller.Progress("removing " + item.Name)
		if err := remove(); err != nil {
			item.Reason = err.Error()
			p.result.Failed = append(p.result.Failed, *item)
			return
		}
	}
	p.result.Pruned = append(p.result.Pruned, *item)
}

// keep reports an item that a rule has chosen, and why it stays all the same.
func (p *PrunePass) keep(item protocol.Pruned, why string) {
	item.Reason += ", but " + why
	p.result.Kept = append(p.result.Kept, item)
}

// Ago words the time since t for a reason.
func Ago(t time.Time) string { return strings.ToLower(units.HumanDuration(time.Since(t))) }

// consider applies the rules to one sandbox. The cheap checks come first, since this runs every minute.
func (p *PrunePass) consider(ctx context.Context, s *Sandbox, memo *pruneMemo) {
	record, caller := s.Record(), p.caller
	rules := p.Rules(record)
	if rules == nil && p.automatic && record.Temporary && record.Phase == store.Live {
		rules = &config.Prune{} // it goes once it is merged, whatever the config says
	}
	if p.automatic {
		caller = hostguard.Unattended(record)
	}
	if rules == nil || p.automatic && record.Pinned {
		return
	}
	info := s.Describe(ctx)
	item := protocol.Pruned{Kind: protocol.PrunedSandbox, Name: info.Name, ID: info.ID, Project: info.Project}
	idle := func() bool {
		since := time.Now().Add(-rules.Idle.Duration)
		if rules.Idle.Duration == 0 || info.LastUsedAt.After(since) || p.automatic && memo.editedAt.After(since) {
			return false
		}
		// The user may work in a worktree without berth.
		if !record.HasWorktree() || record.Pinned {
			return true
		}
		memo.editedAt = findEdit(record.HostPath, since, since)
		return memo.editedAt.IsZero()
	}
	byMerge := false
	switch {
	case s.opLock.Held():
		return
	case info.State == protocol.StateRemoved:
		if time.Since(info.RemovedAt) >= cmp.Or(rules.KeepRemoved.Duration, settings.DefaultKeepRemoved) {
			p.considerExpiry(ctx, s, caller, memo, item)
		}
		return
	case rules.MaxAge.Duration > 0 && time.Since(info.CreatedAt) >= rules.MaxAge.Duration:
		item.Reason = "created " + Ago(info.CreatedAt) + " ago"
	case idle():
		item.Reason = "not used for " + Ago(info.LastUsedAt)
	case (protocol.On(rules.Merged) || record.Temporary) && p.mayBeMerged(ctx, s, caller, memo):
		item.Reason, byMerge = "its work is merged", true
	default:
		p.considerDeps(ctx, s, caller, rules, memo)
		return
	}
	user, _ := s.whenIdle(ctx, caller, nil, func(l *locked) error { // it fails only with ctx
		now := l.Record()
		if record.Phase != store.Live || now.Phase != store.Live {
			return nil
		}
		if byMerge && !l.isMerged(ctx, p.automatic, memo) {
			return nil
		}
		if why := l.reasonToKeep(info); why != "" {
			p.keep(item, why)
			return nil
		}
		p.Remove(&item, func() (err error) {
			var result protocol.RemoveResult
			if byMerge && now.Temporary {
				result, err = l.putAway(ctx, Tidying{Merged: true})
			} else {
				result, err = l.remove(ctx, false)
			}
			item.KeptBranch, item.Lacks = result.KeptBranch, result.Lacks
			return err
		})
		return nil
	})
	if user != "" {
		if p.automatic {
			memo.editedAt = time.Now() // or each pass would walk the worktree of a sandbox whose processes run on
		}
		if !byMerge || s.checkout(caller).SeemsMerged(ctx) {
			p.keep(item, "it is in use by "+user)
		}
	}
}

// considerExpiry deals with a sandbox that was removed long enough ago. One that has expired goes for good once its commits have landed.
func (p *PrunePass) considerExpiry(ctx context.Context, s *Sandbox, caller Caller, memo *pruneMemo, item protocol.Pruned) {
	seen := s.Record()
	if p.automatic && time.Since(memo.keptAt) < startInterval {
		return
	}
	item.Kind, item.Reason = protocol.PrunedExpired, "removed "+Ago(seen.RemovedAt)+" ago"
	_, _ = s.whenIdle(ctx, caller, nil, func(l *locked) error { // it fails only with ctx
		record := l.Record()
		if !record.IsRemoved() || !record.RemovedAt.Equal(seen.RemovedAt) || record.Pinned && record.Expired {
			return nil
		}
		memo.keptAt = time.Now()
		why := "it is pinned"
		if !record.Pinned {
			why = l.obstacleToExpiry(ctx)
		}
		if why != "" {
			p.keep(item, why)
			return nil
		}
		work := l.unlanded(ctx)
		if len(work) > 0 && record.Expired && record.Phase == store.Removed {
			return nil
		}
		item.Lacks = work
		p.Remove(&item, func() error { return l.expire(ctx, work) })
		return nil
	})
}

// findEdit returns the time of some edit below dir, or zero. It looks for files and for directories that are newer than these times.
func findEdit(dir string, filesSince, dirsSince time.Time) (at time.Time) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // the rest can still be read
		}
		since := filesSince
		if entry.IsDir() {
			since = dirsSince
		}
		// A file may have any time, and one in the future would keep the sandbox for ever.
		if stat, err := entry.Info(); err == nil && stat.ModTime().After(since) && stat.ModTime().Before(time.Now()) {
			at = stat.ModTime()
			return fs.SkipAll
		}
		return nil
	})
	return at
}

// mayBeMerged goes by the host's refs, which have all the commits of a worktree or of a released branch.
// For other sandboxes they may be behind, and only an automatic pass is content with them.
func (p *PrunePass) mayBeMerged(ctx context.Context, s *Sandbox, caller Caller, memo *pruneMemo) bool {
	c := s.checkout(caller)
	if c.SharesUserTree() {
		return s.Record().Temporary
	}
	if !p.automatic {
		return !c.HasWorktree() && !c.BranchReleased || c.SeemsMerged(ctx)
	}
	// The stamp does not cover every ref that can hold the work, so the answer is not kept for ever.
	stamp := c.TargetStamp()
	if stamp == memo.unmergedStamp && time.Since(memo.unmergedAt) < 10*maintenanceInterval {
		return false
	}
	if c.SeemsMerged(ctx) {
		return true
	}
	memo.unmergedStamp, memo.unmergedAt = stamp, time.Now()
	return false
}

// isMerged starts a stopped sandbox for a look, and stops it again.
func (l *locked) isMerged(ctx context.Context, automatic bool, memo *pruneMemo) (merged bool) {
	if l.guest() == nil {
		if automatic && time.Since(memo.startedAt) < startInterval {
			return false
		}
		memo.startedAt = time.Now()
		defer func() {
			ctx, cancel := uncancelled(ctx)
			defer cancel()
			l.logFailure("stop after a look", l.halt(ctx))
		}()
	}
	return l.checkWork(ctx, func(ctx context.Context, c *checkout.Live) (err error) {
		if l.Record().Temporary {
			merged, err = l.hasLanded(ctx, c)
		} else {
			merged = c.IsMerged(ctx)
		}
		return err
	}) == nil && merged
}

// reasonToKeep says why an idle sandbox stays although a rule has chosen it, or is "". seen is what the rule went by.
func (l *locked) reasonToKeep(seen protocol.Sandbox) string {
	switch {
	case l.Record().Pinned:
		return "it is pinned"
	case l.leases.LastUse().After(seen.LastUsedAt):
		return "it has just been used"
	}
	return ""
}
