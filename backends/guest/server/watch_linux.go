package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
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
	close(replied)
	if err == nil {
		<-ctx.Done()
		_ = watcher.Close()
	}
}

func watchRisks(ctx context.Context, conn *stream.Conn, spec watch.Spec) {
	n := newNotifier()
	defer n.close()
	watcher, first := watch.NewRiskWatcher(spec, n)
	_ = conn.Reply(first, nil)
	watcher.Run(ctx, func(sighting watch.RiskReport) { _ = conn.Send(sighting) })
}

// notifyPause bounds the work that a busy directory causes.
const notifyPause = 25 * time.Millisecond

// notify sends a message whenever one of a few files in the home may have changed. It polls where the kernel cannot tell.
func notify(ctx context.Context, conn *stream.Conn, paths []string) {
	n := newNotifier()
	defer n.close()
	watched, last := listenAbove(n, paths), stampFiles(paths)
	_ = conn.Reply(nil, nil)
	for ; ; time.Sleep(notifyPause) {
		var poll <-chan time.Time
		if !watched {
			poll = time.After(time.Second)
		}
		select {
		case <-n.Changed():
		case <-poll:
		case <-ctx.Done():
			return
		}
		watched = listenAbove(n, paths)
		if now := stampFiles(paths); now != last {
			last = now
			_ = conn.Send(struct{}{})
		}
	}
}

// listenAbove goes from the home down, so that a directory made meanwhile is not missed.
func listenAbove(n *notifier, paths []string) bool {
	defer n.DropUnused()
	watched := true
	for _, path := range paths {
		parts := strings.Split(filepath.Dir(path), "/")
		for end := min(3, len(parts)); end <= len(parts); end++ {
			watched = n.Listen(strings.Join(parts[:end], "/")) && watched
		}
	}
	return watched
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

// dnotifyEvents is DN_MODIFY, DN_CREATE, DN_DELETE, DN_RENAME and DN_ATTRIB, for one signal.
const dnotifyEvents = 0x2 | 0x4 | 0x8 | 0x10 | 0x20

// notifier is a watch.Notifier on dnotify. Every sandbox has some, and a user has only 128
// inotify instances. The signal does not say which directory it is for, so every notifier reports a change.
type notifier struct {
	changed chan struct{}
	// old and named hold a descriptor for each directory, from before the last DropUnused and since.
	old, named map[string]int
}

// notifiers is the set of those that are open.
var notifiers sync.Map

var catchNotifications = sync.OnceFunc(func() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGIO)
	// This lasts as long as the process.
	go func() {
		for range signals {
			for n := range notifiers.Range {
				select {
				case n.(*notifier).changed <- struct{}{}:
				default:
				}
			}
		}
	}()
})

func newNotifier() *notifier {
	catchNotifications()
	n := &notifier{changed: make(chan struct{}, 1), named: map[string]int{}}
	notifiers.Store(n, nil)
	return n
}

func (n *notifier) Listen(dir string) bool {
	if _, done := n.named[dir]; done {
		return true
	}
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	n.named[dir] = fd
	_, err = unix.FcntlInt(uintptr(fd), unix.F_NOTIFY, dnotifyEvents)
	return err == nil
}

func (n *notifier) DropUnused() {
	for _, fd := range n.old {
		_ = unix.Close(fd)
	}
	n.old, n.named = n.named, map[string]int{}
}

func (n *notifier) Changed() <-chan struct{} { return n.changed }

func (n *notifier) close() {
	notifiers.Delete(n)
	n.DropUnused()
	n.DropUnused()
}
