package server

import (
	"errors"
	"os"
	"os/signal"
	"sync"

	"golang.org/x/sys/unix"
)

// dnotifyEvents is DN_MODIFY, DN_CREATE, DN_DELETE, DN_RENAME and DN_ATTRIB, for one signal.
const dnotifyEvents = 0x2 | 0x4 | 0x8 | 0x10 | 0x20

// bell is a watch.Bell on dnotify. Every sandbox has some, and a user has only 128
// inotify instances. The signal does not say which directory it is for, so all bells ring.
type bell struct {
	rung chan struct{}
	// old and named hold a descriptor for each directory, from before the last sweep and since.
	old, named map[string]int
}

// bells holds each *bell that is open.
var bells sync.Map

var hearSignals = sync.OnceFunc(func() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGIO)
	// This lasts as long as the process.
	go func() {
		for range signals {
			for b := range bells.Range {
				select {
				case b.(*bell).rung <- struct{}{}:
				default:
				}
			}
		}
	}()
})

func newBell() *bell {
	hearSignals()
	b := &bell{rung: make(chan struct{}, 1), named: map[string]int{}}
	bells.Store(b, nil)
	return b
}

func (b *bell) Listen(dir string) bool {
	if _, done := b.named[dir]; done {
		return true
	}
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	b.named[dir] = fd
	_, err = unix.FcntlInt(uintptr(fd), unix.F_NOTIFY, dnotifyEvents)
	return err == nil
}

func (b *bell) Sweep() {
	for _, fd := range b.old {
		_ = unix.Close(fd)
	}
	b.old, b.named = b.named, map[string]int{}
}

func (b *bell) Rung() <-chan struct{} { return b.rung }

func (b *bell) close() {
	bells.Delete(b)
	b.Sweep()
	b.Sweep()
}
