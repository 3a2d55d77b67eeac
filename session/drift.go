package session

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const (
	// imageFreshness spares a burst of commands a question to the engine for each.
	imageFreshness = time.Second
	// noticeInterval is how often the user is reminded of the same drift.
	noticeInterval = 10 * time.Minute
)

// driftState is how a sandbox was last found to differ from its config, and what has been done about that.
type driftState struct {
	// origin caches the part of an instance's secrets that drift is measured by. Every command
	// needs it, and the file may hold hundreds of certificates.
	origin atomic.Pointer[store.Secrets]

	mu      sync.Mutex
	current settings.Drift
	// failedHash is the drift for which a recreate has failed, and failure why.
	failedHash, failure string
	notice              string
	noticedAt           time.Time
}

func (d *driftState) get() settings.Drift {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.current
}

func (d *driftState) set(drift settings.Drift) (changed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	changed = d.current.Hash != drift.Hash || !slices.Equal(d.current.Changes, drift.Changes)
	d.current = drift
	return changed
}

func (d *driftState) setFailure(hash, failure string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failedHash, d.failure = hash, failure
}

func (d *driftState) failureFor(hash string) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failedHash != hash {
		return ""
	}
	return d.failure
}

// isDue reports whether a notice is worth giving now, and counts it as given.
func (d *driftState) isDue(notice string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.notice == notice && time.Since(d.noticedAt) <= noticeInterval {
		return false
	}
	d.notice, d.noticedAt = notice, time.Now()
	return true
}

// origin returns the flags and facets that the recorded instance was made from.
func (s *Sandbox) origin() (store.Secrets, error) {
	// A sandbox's flags never change, so the hash of the facets tells whether these are still the right ones.
	if known := s.drift.origin.Load(); known != nil && settings.SpecHash(known.Facets) == s.Record().SpecHash {
		return *known, nil
	}
	all, err := s.Secrets()
	part := store.Secrets{FlagEnv: all.FlagEnv, Facets: all.Facets}
	if err == nil {
		s.drift.origin.Store(&part)
	}
	return part, err
}

// measureDrift compares the sandbox with files, or takes err as the reason why those could not be read. It reads files before it
// returns. The result asks the engine for the image's id, no older than since, so that many sandboxes can wait for that together.
func (s *Sandbox) measureDrift(files *settings.Files, err error, since time.Time) func(context.Context) settings.Drift {
	record := s.Record()
	var o settings.Settings
	var origin store.Secrets
	if err == nil {
		origin, err = s.origin()
	}
	if err == nil {
		o, err = files.Current(record, origin)
	}
	return func(ctx context.Context) (drift settings.Drift) {
		var imageID string
		if images, ok := s.Backend.(backends.ImageStore); ok && err == nil && o.Image != "" && record.ImageID != "" {
			imageID = s.registry.images.ID(ctx, images, record.Spec.Placement, o.Image, since)
		}
		if err != nil {
			drift = settings.BrokenConfig(err)
		} else {
			drift = o.DriftOf(record, origin.Facets, imageID)
		}
		if s.Record().Spec.Instance == record.Spec.Instance && s.drift.set(drift) {
			s.announce()
		}
		return drift
	}
}

// Freshen brings an idle sandbox up to date with the config, with berth itself, with the user's tools and with its
// lock files, before the caller takes a lease.
// If it has drifted and cannot be recreated without loss, the caller is told.
func (s *Sandbox) Freshen(ctx context.Context, caller Caller) {
	record := s.Record()
	if record.Phase != store.Live || record.ForLogin {
		return
	}
	defer s.mendDeps(ctx, caller)
	defer s.refreshTools(ctx, caller)
	defer s.upgradeGuest(ctx, caller)
	files, err := s.registry.Settings.Read(caller.InTreeOf(record))
	drift := s.measureDrift(files, err, time.Now().Add(-imageFreshness))(ctx)
	if drift.Hash == "" {
		// A guard whose loss was trusted may be back, with no recreate in between.
		s.logFailure("record the project's guards", files.KeepGuards())
		return
	}
	changes, obstacle := strings.Join(drift.Changes, "; "), s.obstacleToRecreate(drift)
	if obstacle == "" && drift.OnlyVariables {
		err := s.withLock(ctx, caller, func(l *locked) error { return l.applyVariables(ctx) })
		if err == nil {
			s.drift.set(settings.Drift{})
			s.announce()
		} else if ctx.Err() == nil {
			obstacle = "its variables could not be changed: " + err.Error()
		}
	} else if obstacle == "" {
		user, err := s.whenIdle(ctx, caller, nil, func(l *locked) error {
			// Another request may have dealt with it while this one waited.
			if now := l.Record(); now.Phase != store.Live || now.Spec.Instance != record.Spec.Instance {
				return nil
			}
			if obstacle = s.obstacleToRecreate(drift); obstacle != "" {
				return nil
			}
			caller.Progress("recreating " + record.Name + " (" + changes + ")")
			if err := l.recreate(ctx, recreation{unasked: true}); err != nil {
				return err
			}
			caller.Warn(fmt.Sprintf("%s was out of date, and has been recreated (%s)", record.Name, changes))
			return nil
		})
		if err != nil && ctx.Err() == nil {
			obstacle = "recreating it failed: " + err.Error()
			s.drift.setFailure(drift.Hash, obstacle)
		} else if user != "" && s.Record().Spec.Instance == record.Spec.Instance {
			obstacle = "it is in use by " + user
		}
	}
	notice := fmt.Sprintf("%s is out of date (%s), and is used as it is since %s; `berth recreate %[1]s` renews it",
		record.Name, changes, obstacle)
	if obstacle != "" && s.drift.isDue(notice) {
		caller.Warn(notice)
	}
}

// obstacleToRecreate says why even an idle sandbox must not be recreated unasked, or is "".
func (s *Sandbox) obstacleToRecreate(drift settings.Drift) string {
	record := s.Record()
	hasKeys := record.SSHAgent != "" || len(record.GitCredentials) > 0
	switch {
	case drift.Obstacle != "":
		return drift.Obstacle
	case s.lostFiles() != nil:
		return "its files are missing"
	case !record.ComesFromProject() && !drift.OnlyVariables:
		return "it is mountless"
	case record.Rooted && !drift.OnlyVariables:
		return "root commands have changed it"
	case hasKeys && !record.SharesUserTree() && !s.registry.Guard.Trusts(record.Tree):
		return "it has your keys, and another sandbox can write the project's config"
	}
	return s.drift.failureFor(drift.Hash)
}
