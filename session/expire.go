package session

import (
	"context"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/store"
)

// obstacleToExpiry says why a removed sandbox must keep its volumes and files, or is "".
func (l *locked) obstacleToExpiry(ctx context.Context) string {
	record := l.Record()
	check, c := record.RemovalCheck, l.checkout(l.caller)
	switch {
	case record.Expired:
		return ""
	case check == nil || check.Checkpoint == "":
		return "no checkpoint was taken when it was removed; restore it and remove it again"
	case len(check.NotHeld) > 0:
		return "no checkpoint holds " + fileset.Summary(check.NotHeld)
	// The removal itself changes directories.
	case !findEdit(c.RemovedFiles(), check.At, record.RemovedAt).IsZero():
		return "files in " + c.RemovedFiles() + " have been changed since"
	}
	if _, err := l.History.Verify(ctx, c, check.Checkpoint); err != nil {
		return "its last checkpoint cannot be read: " + err.Error()
	}
	return ""
}

// unlanded describes the work in a removed sandbox's last checkpoint that is still not on the user's own branches.
func (l *locked) unlanded(ctx context.Context) []string {
	if work := l.Record().RemovalCheck.Unsaved; len(work) > 0 {
		return work
	}
	if commits := l.checkout(l.caller).NotLanded(ctx); commits != "" {
		return []string{commits}
	}
	return nil
}

// expire frees all that a removed sandbox takes. For work that has not landed, its last checkpoint stays, so that it can be restored.
func (l *locked) expire(ctx context.Context, work []string) error {
	if len(work) == 0 {
		_, err := l.remove(ctx, true)
		return err
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	if err := l.record.Update(func(r *store.Record) { r.Phase, r.Expired = store.Expiring, true }); err != nil {
		return err
	}
	defer l.announce()
	return l.free(ctx)
}

// free deletes all of an expired sandbox but its record, its pools and its last checkpoint. It can be repeated.
func (l *locked) free(ctx context.Context) error {
	record := l.Record()
	if err := l.Backend.Purge(ctx, record.Spec); err != nil {
		return err
	}
	if err := l.checkout(l.caller).Expire(); err != nil {
		return err
	}
	if err := l.History.KeepOnly(l.registry.Guard.Host(l.caller), record.RemovalCheck.Checkpoint); err != nil {
		return err
	}
	return l.record.Update(func(r *store.Record) { r.Phase = store.Removed })
}
