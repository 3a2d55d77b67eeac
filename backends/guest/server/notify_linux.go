package server

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

const (
	// notifyPause bounds the work that a busy directory causes.
	notifyPause = 25 * time.Millisecond
	notifyPoll  = time.Second
	// dnotifyEvents is DN_MODIFY, DN_CREATE, DN_DELETE and DN_RENAME, for one signal.
	dnotifyEvents = 0x2 | 0x4 | 0x8 | 0x10
)

// notify sends a message whenever one of a few files may have changed, until the
// host closes the stream. It uses dnotify, since every sandbox does this and a
// user has only 128 inotify instances, and polls where the kernel lacks that.
func notify(conn *stream.Conn, st *wire.Stream, paths []string) {
	stirred, closed := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(stirred, unix.SIGIO)
	defer signal.Stop(stirred)
	go func() {
		defer close(closed)
		_, _ = io.Copy(io.Discard, st)
	}()
	dirs := map[string]int{}
	defer func() {
		for _, fd := range dirs {
			_ = unix.Close(fd)
		}
	}()
	armed, last := arm(dirs, paths), stampFiles(paths)
	for err := conn.Reply(nil, nil); err == nil; {
		var poll <-chan time.Time
		if !armed {
			poll = time.After(notifyPoll)
		}
		select {
		case <-stirred:
		case <-poll:
		case <-closed:
			return
		}
		armed = arm(dirs, paths)
		if now := stampFiles(paths); now != last {
			last, err = now, conn.Send(struct{}{})
		}
		time.Sleep(notifyPause)
	}
}

// arm asks for a signal from each directory between the home and a path, as far as they exist.
func arm(dirs map[string]int, paths []string) (ok bool) {
	for dir, fd := range dirs {
		_ = unix.Close(fd)
		delete(dirs, dir)
	}
	ok = true
	for _, path := range paths {
		// From the top down, so that a directory made meanwhile is not missed.
		parts := strings.Split(filepath.Dir(path), "/")
		for end := min(3, len(parts)); end <= len(parts); end++ {
			dir := strings.Join(parts[:end], "/")
			if _, done := dirs[dir]; done {
				continue
			}
			fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
			if err != nil {
				break
			}
			dirs[dir] = fd
			_, err = unix.FcntlInt(uintptr(fd), unix.F_NOTIFY, dnotifyEvents)
			ok = ok && err == nil
		}
	}
	return ok && len(dirs) > 0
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
