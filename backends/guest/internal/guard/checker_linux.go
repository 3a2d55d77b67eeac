// Package guard keeps a sandbox paused while it lacks a mount that hides or protects a host file.
// The host says which those are, and puts them back. The package also keeps the sandbox from the host's sockets.
package guard

import (
	"context"
	"os"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// pollInterval is how often the mounts are checked while no host follows. A mount that moves with its file raises no event.
const pollInterval = 50 * time.Millisecond

// Checker is safe for concurrent use. The zero value has no guards.
type Checker struct {
	watching sync.Once

	mu     sync.Mutex
	guards wire.Guards
	// resumed is nil unless the sandbox is paused, and is closed when that ends.
	resumed chan struct{}
	pause   process.Pause
	// followers has a channel for each host that wants to hear of a pause.
	followers       map[chan struct{}]bool
	socketsConfined bool
}

// Set replaces the guards and checks them. It is the only way to end a pause.
func (c *Checker) Set(guards wire.Guards) (wire.GuardReport, error) {
	if len(guards.Mounts) > 0 {
		c.watching.Do(func() { go c.watchMounts() })
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.guards = guards
	if guards.Pause {
		c.pauseLocked()
	}
	missing, err := findMissing(guards.Mounts)
	switch {
	case err != nil || len(missing) > 0:
		c.pauseLocked()
	case !guards.Pause && c.resumed != nil:
		c.pause.Resume()
		close(c.resumed)
		c.resumed = nil
	}
	return wire.GuardReport{Missing: missing, Unpaused: c.pause.Incomplete}, err
}

func (c *Checker) pauseLocked() {
	if c.resumed == nil {
		c.resumed = make(chan struct{})
		c.pause.StopAll()
		go c.enforcePause(c.resumed)
	}
}

// enforcePause looks less often as the pause goes on, which may be for hours if no host runs.
func (c *Checker) enforcePause(resumed <-chan struct{}) {
	const first, last = 5 * time.Millisecond, 250 * time.Millisecond
	for wait := first; ; wait = min(2*wait, last) {
		select {
		case <-resumed:
			return
		case <-time.After(wait):
		}
		c.mu.Lock()
		if c.resumed == resumed {
			c.pause.Enforce()
		}
		c.mu.Unlock()
	}
}

// check pauses a running sandbox that should not be, and tells the hosts.
func (c *Checker) check() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.resumed != nil {
		return
	}
	missing, err := findMissing(c.guards.Mounts)
	if err == nil && len(missing) == 0 && (!c.guards.NeedsHost || len(c.followers) > 0) {
		return
	}
	c.pauseLocked()
	for follower := range c.followers {
		select {
		case follower <- struct{}{}:
		default:
		}
	}
}

// watchMounts checks at every change of the mounts, which makes their table readable anew.
func (c *Checker) watchMounts() {
	if table, err := os.Open(mountTable); err == nil {
		if raw, err := table.SyscallConn(); err == nil {
			// This returns only on a kernel that cannot poll the table.
			_ = raw.Read(func(uintptr) bool {
				c.check()
				return false
			})
		}
	}
	for range time.Tick(pollInterval) {
		c.check()
	}
}

// Follow tells a host of each pause that it has not asked for, until ctx ends.
func (c *Checker) Follow(ctx context.Context, conn *stream.Conn) {
	paused := make(chan struct{}, 1)
	c.mu.Lock()
	if c.followers == nil {
		c.followers = map[chan struct{}]bool{}
	}
	c.followers[paused] = true
	c.mu.Unlock()
	for err := conn.Reply(nil, nil); err == nil; {
		select {
		case <-paused:
			err = conn.Send(struct{}{})
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	c.mu.Lock()
	delete(c.followers, paused)
	c.mu.Unlock()
	go c.pollWhileAlone()
}

func (c *Checker) pollWhileAlone() {
	isAlone := func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return len(c.followers) == 0 && c.resumed == nil
	}
	for ; isAlone(); time.Sleep(pollInterval) {
		c.check()
	}
}

// Paused reports whether the sandbox is.
func (c *Checker) Paused() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.resumed != nil
}

// UnlessPaused calls act, during which no pause begins, and reports true. It does neither while the sandbox is paused.
func (c *Checker) UnlessPaused(act func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.resumed == nil {
		act()
	}
	return c.resumed == nil
}

// AwaitResume returns true once the sandbox is not paused, or false if giveUp is closed first.
func (c *Checker) AwaitResume(giveUp <-chan struct{}) bool {
	c.mu.Lock()
	resumed := c.resumed
	c.mu.Unlock()
	if resumed == nil {
		return true
	}
	select {
	case <-resumed:
		return true
	case <-giveUp:
		return false
	}
}

// PauseNewProcesses adds to a pause, if there is one, the processes that have started since it began.
func (c *Checker) PauseNewProcesses() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.resumed != nil {
		c.pause.StopAll()
	}
}
