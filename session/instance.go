package session

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/guard/keeper"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/monitor"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/store"
)

// connection is that to a running sandbox's guest. Everything that serves the sandbox lasts as long as life does.
type connection struct {
	client *guest.Client
	life   context.Context
	end    context.CancelFunc
	// tree is the directory on the host that the instance has mounted, if any.
	tree   os.FileInfo
	keeper *keeper.Keeper
	tools  shownTools
	// mustStop says that the keeper has ended the connection, and left the sandbox paused.
	mustStop atomic.Bool
}

// guest is nil unless the sandbox is running.
func (s *Sandbox) guest() *guest.Client {
	if conn := s.conn.Load(); conn != nil && !async.IsClosed(conn.client.Done()) {
		return conn.client
	}
	return nil
}

// Start brings the sandbox up to date, and starts it if it is stopped.
func (s *Sandbox) Start(ctx context.Context, caller Caller) error {
	s.Freshen(ctx, caller)
	l := s.Acquire(ctx, caller, "a request to start it")
	defer l.Release()
	_, err := l.Guest(ctx)
	return err
}

// Stop cancels the sandbox's agents, ends its processes and keeps its files.
func (s *Sandbox) Stop(ctx context.Context, caller Caller) error {
	l, err := s.lockAlone(ctx, caller, "the sandbox was stopped")
	if err != nil {
		return err
	}
	defer l.unlock(ctx)
	// A temporary sandbox may have gone with its agent.
	if record := l.Record(); record.Temporary && (record.Phase == store.Removed || l.record.Deleted()) {
		return nil
	}
	if err := l.checkLive(); err != nil {
		return err
	}
	return l.stop(ctx)
}

// stop first brings the commits to the host and the index of changes up to date, since neither can be done afterwards.
func (l *locked) stop(ctx context.Context) error {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	l.leases.SetBlocked(true)
	l.monitor.CatchUp(ctx)
	l.monitor.Reindex(ctx, monitor.ListTimeout)
	l.saveTemporaryFiles(ctx)
	if err := l.halt(ctx); err != nil {
		return err
	}
	l.health.set(nil)
	return l.record.Update(func(r *store.Record) { r.LastUsedAt = l.leases.LastUse() })
}

// saveTemporaryFiles is for an instance whose mounts depend on the user's files. If one of those goes while it is stopped,
// it cannot start again, and the next gets its /tmp from a checkpoint.
func (l *locked) saveTemporaryFiles(ctx context.Context) {
	record, client := l.Record(), l.guest()
	if client == nil || !record.SharesUserTree() && len(record.Layout.Hide)+len(record.Layout.Private)+len(record.Layout.Mounts) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, silenceTimeout)
	defer cancel()
	l.logFailure("save the temporary files", l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) (err error) {
		if history := l.checkpoints(l.caller, c.With(client)); history.HasTemporaryFiles(ctx) {
			_, err = history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointIdle, OnlyIfChanged: true})
		}
		return err
	}))
}

// halt stops the instance before it closes the connection, so that attached commands end as the others do.
func (l *locked) halt(ctx context.Context) error {
	l.logFailure("keep the logins", l.Logins.Sync(ctx, false))
	if err := l.Backend.Stop(ctx, l.Record().Spec); err != nil {
		return err
	}
	l.disconnect()
	return nil
}

func (l *locked) disconnect() {
	l.Ports.Disconnect()
	if conn := l.conn.Swap(nil); conn != nil {
		conn.end()
		_ = conn.client.Close()
	}
}

// ensureRunning is start for a request. A lasting reason for a failure shows in the sandbox's description.
func (l *locked) ensureRunning(ctx context.Context) (*guest.Client, error) {
	if client := l.guest(); client != nil {
		return client, l.lostFiles()
	}
	if err := l.start(ctx); err != nil {
		l.noteFailedStart(ctx, err)
		return nil, fmt.Errorf("start %s: %w", l.Record().Name, err)
	}
	l.monitor.CatchUp(ctx)
	return l.conn.Load().client, nil
}

// start starts the recorded instance with the present guest, or a new instance if the host now calls for other mounts.
// Its start hooks run at unlock.
func (l *locked) start(ctx context.Context) error {
	if err := l.lostFiles(); err != nil {
		return err
	}
	return l.startOr(ctx, func(secrets store.Secrets) error {
		record := l.Record()
		caller := hostguard.Unattended(record).Reporting(l.caller.Reporter)
		next, _, err := layOut(ctx, l.checkout(caller), record.Instance)
		if err != nil {
			return err
		}
		if slices.Equal(next.Spec.Mounts, record.Spec.Mounts) && slices.Equal(next.Spec.Volumes, record.Spec.Volumes) {
			if !slices.Equal(next.GuardRules, record.GuardRules) {
				l.record.Remember(func(r *store.Record) { r.GuardRules = next.GuardRules })
			}
			return l.bootRecorded(ctx, secrets)
		}
		if record.Rooted {
			l.warn(caller, "%s needs other mounts than it had, and so loses what root commands have installed or changed", record.Name)
		}
		return l.renew(ctx, caller, secrets, nil)
	})
}

// startAsRecorded starts an instance that is about to be replaced, with the mounts that it has, for its last checkpoint.
func (l *locked) startAsRecorded(ctx context.Context) error {
	return l.startOr(ctx, func(secrets store.Secrets) error {
		if err := checkMounts(l.record.Checkout(), l.Record().Instance); err != nil {
			return err
		}
		return l.bootRecorded(ctx, secrets)
	})
}

// startOr connects to the recorded instance if that is running, and otherwise calls boot.
func (l *locked) startOr(ctx context.Context, boot func(store.Secrets) error) error {
	l.leases.SetBlocked(true)
	record := l.Record()
	secrets, err := l.Secrets()
	if err != nil {
		return err
	}
	if err := l.stopIfUnguarded(ctx); err != nil {
		return err
	}
	switch status, err := l.Backend.Status(ctx, record.Spec); {
	case err != nil:
		return err
	case status == backends.Missing:
		return backends.ErrMissing
	case status == backends.Running:
		return l.connect(ctx, record.Instance, secrets, false)
	}
	return boot(secrets)
}

func (l *locked) bootRecorded(ctx context.Context, secrets store.Secrets) error {
	record := l.Record()
	present, err := l.registry.Guests.Present(record.Spec.Guest)
	if err != nil {
		return err
	}
	if present != record.Spec.Guest || len(record.Start) > 0 {
		// A user with a full disk must be able to start a sandbox and make room.
		l.record.Remember(func(r *store.Record) { r.Spec.Guest, r.StartHooksDue = present, len(r.Start) > 0 })
	}
	return l.boot(ctx, l.Record().Instance, secrets)
}

// boot starts a stopped instance and connects to it. On failure it is stopped again.
func (l *locked) boot(ctx context.Context, instance store.Instance, secrets store.Secrets) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	step, cancel := uncancelled(ctx)
	defer cancel()
	l.resetGuards()
	if err := l.Backend.Start(step, instance.Spec); err != nil {
		return err
	}
	if err := l.connect(ctx, instance, secrets, true); err != nil {
		l.logFailure("stop an instance that failed to start", l.Backend.Stop(step, instance.Spec))
		return err
	}
	return nil
}

// connectTimeout bounds the wait for an engine or a guest that does not answer.
const connectTimeout = 30 * time.Second

// connect reaches a running instance, checks its mounts, and connects the sandbox's parts. booted says that it has only just started.
func (l *locked) connect(ctx context.Context, instance store.Instance, secrets store.Secrets, booted bool) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	client, err := l.Backend.Connect(ctx, instance.Spec, l.commandEnv(instance, secrets))
	if err != nil {
		return err
	}
	s, workers, conn := l.Sandbox, l.registry.Workers, &connection{client: client}
	conn.tree, _ = os.Stat(l.Record().HostPath) // most checkouts have none
	conn.life, conn.end = context.WithCancel(workers.Ctx)
	err = l.keepGuards(ctx, conn, instance, booted)
	if err == nil && booted && !l.Backend.Properties().OwnMounts {
		err = hostguard.CheckVisible(ctx, client, instance.Spec.Mounts)
	}
	if err == nil && booted {
		err = client.ClearStale(ctx, hostDirsOf(instance))
	}
	if err == nil {
		err = l.Network.Connect(ctx, conn.life, client, instance, secrets)
	}
	isRecorded := l.Record().Phase == store.Live && instance.Spec.Instance == l.Record().Spec.Instance
	if err == nil && isRecorded {
		err = l.finishRewind(client)
	}
	if err != nil {
		conn.end()
		_ = client.Close()
		return err
	}
	conn.tools.shown = l.checkTools(instance)
	l.monitor.Connect(client)
	l.conn.Store(conn)
	l.health.connected()
	l.Ports.Connect(conn.life, client)
	// A new instance's files are watched once they are there.
	if isRecorded {
		l.monitor.WatchFiles(conn.life, client)
	}
	workers.Go(func() {
		select {
		case <-client.Done():
		case <-conn.life.Done():
		}
		conn.end()
		_ = client.Close()
		s.Network.SaveLog()
		s.reconnect(conn)
	})
	return nil
}

// commandEnv is what every command of the sandbox's user gets.
func (s *Sandbox) commandEnv(instance store.Instance, secrets store.Secrets) protocol.Env {
	return cacheEnv(instance).With(gitEnv(s.Record())...).With(network.Env(instance, secrets, false)...)
}

// connectRoot starts a second guest that runs as root, and ends with the connection.
func (s *Sandbox) connectRoot(ctx context.Context, instance store.Instance, secrets store.Secrets) (*guest.Client, error) {
	client, err := s.Backend.ConnectRoot(ctx, instance.Spec, network.Env(instance, secrets, true))
	if err != nil {
		return nil, err
	}
	if err := network.InstallCertificates(ctx, client, secrets, true); err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return client, nil
}

// hostDirsOf lists the places inside at which an instance has directories of the host.
func hostDirsOf(instance store.Instance) (targets []string) {
	for _, mount := range instance.Spec.Mounts {
		targets = append(targets, mount.Target)
	}
	return targets
}
