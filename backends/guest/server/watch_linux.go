package server

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/watch"
)

// untilClosed ends when the host closes a stream on which it sends nothing more. A
// failure to send on that stream means the same, and is dropped throughout this file.
func untilClosed(st *wire.Stream) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, st)
	}()
	return ctx
}

func watchTree(ctx context.Context, conn *stream.Conn, spec watch.Spec) {
	replied := make(chan struct{})
	watcher, err := watch.Start(spec, func(batch watch.Batch) {
		<-replied
		_ = conn.Send(batch)
	})
	_ = conn.Reply(nil, err)
	if close(replied); err == nil {
		<-ctx.Done()
		_ = watcher.Close()
	}
}

func guardTree(ctx context.Context, conn *stream.Conn, spec watch.Spec) {
	b := newBell()
	defer b.close()
	sentry, first := watch.NewSentry(spec, b)
	_ = conn.Reply(first, nil)
	sentry.Run(ctx, func(sighting watch.Sighting) { _ = conn.Send(sighting) })
}

// notifyPause bounds the work that a busy directory causes.
const notifyPause = 25 * time.Millisecond

// notify sends a message whenever one of a few files in the home may have changed. It polls where the kernel cannot tell.
func notify(ctx context.Context, conn *stream.Conn, paths []string) {
	b := newBell()
	defer b.close()
	heard, last := listenAbove(b, paths), stampFiles(paths)
	for _ = conn.Reply(nil, nil); ; time.Sleep(notifyPause) {
		var poll <-chan time.Time
		if !heard {
			poll = time.After(time.Second)
		}
		select {
		case <-b.Rung():
		case <-poll:
		case <-ctx.Done():
			return
		}
		heard = listenAbove(b, paths)
		if now := stampFiles(paths); now != last {
			last, _ = now, conn.Send(struct{}{})
		}
	}
}

// listenAbove goes from the home down, so that a directory made meanwhile is not missed.
func listenAbove(b *bell, paths []string) bool {
	defer b.Sweep()
	heard := true
	for _, path := range paths {
		parts := strings.Split(filepath.Dir(path), "/")
		for end := min(3, len(parts)); end <= len(parts); end++ {
			heard = b.Listen(strings.Join(parts[:end], "/")) && heard
		}
	}
	return heard
}

func stampFiles(paths []string) string {
	var stamp strings.Builder
	for _, path := range paths {
		var info unix.Stat_t
		_ = unix.Stat(path, &info) // zero if it is not there
		fmt.Fprint(&stamp, info.Ino, info.Size, info.Ctim, ";")
	}
	return stamp.String()
}
