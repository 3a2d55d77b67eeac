package client

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// StopHost ends the host, if one is running, and returns when it has let go of
// the state directory. Sandboxes go on running.
func StopHost(ctx context.Context, options Options) error {
	options.NoStart, options.Dir = true, "/"
	stateDir, _, err := options.Paths()
	if err != nil {
		return err
	}
	c, err := Dial(ctx, options)
	if errors.Is(err, ErrNoHost) {
		return nil
	}
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err := Call(ctx, c, protocol.HostStop, protocol.Empty{}); err != nil {
		return err
	}
	// The host removes its socket before it closes its connections.
	select {
	case <-c.Done():
	case <-ctx.Done():
	}
	lock := flock.New(filepath.Join(stateDir, wire.LockFile))
	defer lock.Close()
	for ctx.Err() == nil {
		if free, err := lock.TryRLock(); free || err != nil {
			return err
		}
		// An editor may have started the next host already.
		if _, err := os.Lstat(filepath.Join(stateDir, wire.SocketFile)); err == nil {
			return nil
		}
		time.Sleep(retryPause)
	}
	return ctx.Err()
}
