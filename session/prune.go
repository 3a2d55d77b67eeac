package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

const (
	defaultKeepRemoved, defaultKeepRuns = 14 * 24 * time.Hour, 30 * 24 * time.Hour
	// lookInterval is the least time between two starts of a sandbox by automatic prunes.
	lookInterval = time.Hour
)

// pruner is one pass.
type pruner struct {
	protocol.PruneParams
	protocol.PruneResult
	registry *Registry
	caller   Caller
	// automatic passes over the projects whose config does not ask for it.
	automatic bool
	rules     map[string]*config.Prune // by tree; nil for one to pass over
}

// Pin keeps a sandbox from prune and from expiry, or no longer.
func (s *Sandbox) Pin(pinned bool) error {
	defer s.announce(true)
	return s.amend(func(r *store.Record) { r.Pinned = pinned })
}

// Prune removes the sandboxes that are due as Remove does, and deletes what has expired or is left over.
func (r *Registry) Prune(ctx context.Context, caller Caller, params protocol.PruneParams) (protocol.PruneResult, error) {
	if min(params.IdleMs, params.MaxAgeMs) < 0 || max(params.IdleMs, params.MaxAgeMs) > maxTimeoutMs {
		return protocol.PruneResult{}, protocol.Errorf(protocol.KindInvalidParams, "an idle time or an age must be between zero and ten years")
	}
	if _, _, err := r.loadConfig(caller, "prune"); err != nil {
		return protocol.PruneResult{}, err
	}
	p := &pruner{PruneParams: params, registry: r, caller: caller}
	err := p.run(ctx)
	return p.PruneResult, err
}

func (p *pruner) run(ctx context.Context) error {
	r := p.registry
	select {
	case r.pruning <- struct{}{}:
		defer func() { <-r.pruning }()
	case <-ctx.Done():
		return ctx.Err()
	}
	p.PruneResult, p.rules = protocol.PruneResult{Pruned: []protocol.Pruned{}, Kept: []protocol.Pruned{}, Failed: []protocol.Pruned{}}, map[string]*config.Prune{}
	for _, s := range r.all() {
		if rules := p.rulesFor(s.snapshot()); rules != nil && ctx.Err() == nil {
			s.Describe(ctx)
			p.consider(ctx, s, *rules)
		}
	}
	if p.expireRuns(); !p.automatic {
		p.sweep(ctx)
	}
	return ctx.Err()
}

// rulesFor returns nil for a sandbox that this pass leaves alone.
func (p *pruner) rulesFor(record store.Record) *config.Prune {
	if !p.All && record.Project != p.caller.Project() || record.Tree == "" {
		return nil
	}
	if rules, known := p.rules[record.Tree]; known {
		return rules
	}
	caller := p.caller.from(record)
	if p.automatic {
		caller.configFile = cmp.Or(record.ConfigFile, caller.configFile)
	}
	file, _, err := p.registry.loadConfig(caller, "prune")
	rules := &file.Prune
	if p.IdleMs > 0 || p.MaxAgeMs > 0 || p.Merged {
		rules.Idle.Duration, rules.MaxAge.Duration, rules.Merged = time.Duration(p.IdleMs)*time.Millisecond, time.Duration(p.MaxAgeMs)*time.Millisecond, &p.Merged
	}
	hasRule := rules.Idle.Duration > 0 || rules.MaxAge.Duration > 0 || protocol.On(rules.Merged)
	if err != nil || p.automatic && !protocol.On(cmp.Or(rules.Automatic, &hasRule)) {
		rules = nil
	}
	if err != nil && !p.automatic {
		p.caller.warn(fmt.Sprintf("%s is passed over: %v", record.Tree, err))
	}
	p.rules[record.Tree] = rules
	return rules
}

// due is something that a rule has chosen.
type due struct {
	protocol.Pruned
	// keptFor says why it stays all the same.
	keptFor string
	remove  func() error
}

func (p *pruner) settle(d *due) {
	if d.keptFor != "" {
		d.Reason += ", but " + d.keptFor
		p.Kept = append(p.Kept, d.Pruned)
		return
	}
	if !p.DryRun {
		p.registry.onHost(p.caller).Progress("removing "+d.Name, 0)
		if err := d.remove(); err != nil {
			d.Reason = err.Error()
			p.Failed = append(p.Failed, d.Pruned)
			return
		}
	}
	p.Pruned = append(p.Pruned, d.Pruned)
}

func since(t time.Time) string { return strings.ToLower(units.HumanDuration(time.Since(t))) }

func (p *pruner) consider(ctx context.Context, s *Sandbox, rules config.Prune) {
	info := s.describe()
	d := &due{Pruned: protocol.Pruned{Kind: protocol.PrunedSandbox, Name: info.Name, ID: info.ID, Project: info.Project}}
	switch {
	case info.State == protocol.StateRemoved:
		if time.Since(info.RemovedAt) < cmp.Or(rules.KeepRemoved.Duration, defaultKeepRemoved) {
			return
		}
		d.Kind, d.Reason = protocol.PrunedExpired, "removed "+since(info.RemovedAt)+" ago"
	case rules.MaxAge.Duration > 0 && time.Since(info.CreatedAt) >= rules.MaxAge.Duration:
		d.Reason = "created " + since(info.CreatedAt) + " ago"
	case rules.Idle.Duration > 0 && time.Since(info.LastUsedAt) >= rules.Idle.Duration && !editedSince(info, time.Now().Add(-rules.Idle.Duration)):
		d.Reason = "not used for " + since(info.LastUsedAt)
	case !protocol.On(rules.Merged) || info.Checkout == protocol.CheckoutShared:
		return
	}
	select {
	case s.turn <- struct{}{}:
		defer s.release()
	default:
		return // something is being done with it
	}
	caller := p.caller
	if p.automatic {
		caller = s.unattended()
	}
	switch record := s.snapshot(); {
	case d.Kind == protocol.PrunedExpired && record.Phase == store.Removed && record.RemovedAt.Equal(info.RemovedAt):
		d.keptFor = s.keptFromExpiry(ctx, caller)
	case record.Phase != store.Live || d.Kind == protocol.PrunedExpired:
		return
	default:
		if d.Reason == "" && !s.isMerged(ctx, caller, p.automatic) {
			return
		}
		d.Reason, d.keptFor = cmp.Or(d.Reason, "its work is merged"), s.keptFromPrune(ctx, info)
	}
	d.remove = func() error {
		result, err := s.removeNow(ctx, caller, removal{force: d.Kind == protocol.PrunedExpired, byID: true})
		d.KeptBranch, d.Lacks = result.KeptBranch, result.Lacks
		return err
	}
	p.settle(d)
}

// editedSince looks at a worktree, in which the user may work without berth.
func editedSince(info protocol.Sandbox, t time.Time) bool {
	if info.Checkout != protocol.CheckoutWorktree {
		return false
	}
	edited := errors.New("edited")
	return errors.Is(fs.WalkDir(os.DirFS(info.HostPath), ".", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			// A file may have any time, and one in the future would keep the sandbox for ever.
			if stat, err := entry.Info(); err == nil && stat.ModTime().After(t) && stat.ModTime().Before(time.Now()) {
				return edited
			}
		}
		return nil
	}), edited)
}

// The three methods below are for the holder of the turn.

func (s *Sandbox) keptFromPrune(ctx context.Context, seen protocol.Sandbox) string {
	occupation := s.occupation(ctx)
	switch info := s.describe(); {
	case info.Pinned:
		return "it is pinned"
	case occupation != "":
		return "it is in use, with " + occupation
	case info.LastUsedAt.After(seen.LastUsedAt):
		return "it has just been used"
	}
	return ""
}

func (s *Sandbox) keptFromExpiry(ctx context.Context, caller Caller) string {
	switch record := s.snapshot(); {
	case record.Pinned:
		return "it is pinned"
	case record.Departure == nil:
		return "its work was not checked when it was removed"
	case len(record.Departure.Lacks) > 0:
		return "the host lacks " + strings.Join(record.Departure.Lacks, "; ")
	default:
		if lost := s.checkout(caller).NoLongerHas(ctx); lost != "" {
			return "the host lacks " + lost
		}
	}
	return ""
}

// isMerged starts a stopped sandbox for a look, and stops it again. With sparing, it goes by the host's refs before that.
func (s *Sandbox) isMerged(ctx context.Context, caller Caller, sparing bool) (merged bool) {
	ctx, cancel := context.WithTimeout(ctx, departPatience)
	defer cancel()
	if c := s.checkout(caller); (sparing || c.Checkout == protocol.CheckoutWorktree) && !c.SeemsMerged(ctx) {
		return false
	}
	if s.connected() == nil {
		if sparing && time.Since(s.lookedAt) < lookInterval {
			return false
		}
		s.lookedAt = time.Now()
		if s.seal(); s.resume(ctx) != nil {
			return false
		}
		defer func() {
			ctx, cancel := uncancelled(ctx)
			defer cancel()
			s.logFailure("stop after a look", s.halt(ctx, s.snapshot().Spec))
		}()
	}
	return s.withGit(ctx, caller, s.link, func(c *checkout.Live) error {
		merged = c.IsMerged(ctx)
		return nil
	}) == nil && merged
}
