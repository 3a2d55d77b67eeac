package session

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// considerDeps deletes the dependencies of a stopped sandbox that has not been used for long.
func (p *PrunePass) considerDeps(ctx context.Context, s *Sandbox, caller Caller, rules *config.Prune, memo *pruneMemo) {
	since := time.Now().Add(-cmp.Or(rules.KeepDeps.Duration, settings.DefaultKeepDeps))
	isDue := func() bool {
		record := s.Record()
		return record.Phase == store.Live && canDropDeps(record) && s.guest() == nil && s.leases.LastUse().Before(since)
	}
	if !isDue() || p.automatic && time.Since(memo.startedAt) < startInterval {
		return
	}
	memo.startedAt = time.Now()
	// The user may work in a worktree without berth.
	record := s.Record()
	if record.HasWorktree() && !findEdit(record.HostPath, since, since).IsZero() {
		return
	}
	item := protocol.Pruned{
		Kind: protocol.PrunedDeps, Name: "the dependencies of " + record.Name, ID: record.ID, Project: record.Project,
		Reason: "not used for " + Ago(s.leases.LastUse()) + "; its next use brings them back",
	}
	_, _ = s.whenIdle(ctx, caller, nil, func(l *locked) error { // it fails only with ctx
		if isDue() {
			p.Remove(&item, func() error { return l.dropStoppedDeps(ctx) })
		}
		return nil
	})
}

func (l *locked) dropStoppedDeps(ctx context.Context) error {
	if err := l.start(ctx); err != nil {
		return err
	}
	defer func() {
		ctx, cancel := uncancelled(ctx)
		defer cancel()
		l.logFailure("stop after deleting its dependencies", l.halt(ctx))
	}()
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return l.dropDeps(ctx)
}

// removePrepared deletes the prepared dependencies that no present sandbox has started from.
func (p *PrunePass) removePrepared() {
	r := p.registry
	for _, prepared := range r.Prepared(p.caller, protocol.ListParams{All: p.All, Size: true}) {
		isInUse := slices.ContainsFunc(r.records(), func(record store.Record) bool {
			isBeingMade := record.Phase == store.Creating && record.Project == prepared.Project
			return isBeingMade || record.HoldsName() && slices.Contains(record.Installed.Results, prepared.ID)
		})
		if isInUse {
			continue
		}
		size := units.BytesSize(float64(prepared.Size) * float64(1+prepared.Spares))
		item := protocol.Pruned{
			Kind: protocol.PrunedDeps, Name: "the prepared dependencies (" + prepared.What + ", " + size + ")",
			ID: prepared.ID, Project: prepared.Project, Reason: "no sandbox uses them",
		}
		p.Remove(&item, func() error {
			r.deps.Delete(prepared.ID)
			return nil
		})
	}
}
