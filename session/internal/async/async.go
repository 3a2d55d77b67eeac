// Package async holds the small concurrency tools that the parts of session share.
package async

import (
	"context"
	"sync"
	"time"
)

// Lock is a mutex for long operations, so waiting for it can be cancelled.
type Lock chan struct{}

// NewLock returns a lock that is free.
func NewLock() Lock { return make(Lock, 1) }

// Lock waits for the lock, or for the end of ctx. A caller that has given up already does not get even a free lock.
func (l Lock) Lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case l <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Unlock may be called by another goroutine than the one that locked.
func (l Lock) Unlock() { <-l }

// Held reports whether anyone has the lock at this moment.
func (l Lock) Held() bool { return len(l) > 0 }

// Signal wakes a goroutine. Notifications that come while it is busy count as one.
type Signal chan struct{}

// NewSignal returns a signal with no notification pending.
func NewSignal() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Group runs background goroutines that are cancelled and awaited together.
type Group struct {
	// Ctx ends at Close.
	Ctx    context.Context
	cancel context.CancelFunc
	// mu keeps Go from adding to running once Close has begun to wait for it.
	mu      sync.RWMutex
	running sync.WaitGroup
}

// NewGroup returns a group that lasts until Close.
func NewGroup() *Group {
	ctx, cancel := context.WithCancel(context.Background())
	return &Group{Ctx: ctx, cancel: cancel}
}

// Go runs work. After Close it still does, so that work can release what it holds, but nobody waits for it.
func (g *Group) Go(work func()) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.Ctx.Err() != nil {
		go work()
		return
	}
	g.running.Go(work)
}

// Close ends Ctx and waits for the goroutines.
func (g *Group) Close() {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.running.Wait()
}

// Wait reports whether all the channels were closed before the timeout and the end of ctx.
func Wait(ctx context.Context, timeout time.Duration, all ...<-chan struct{}) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for _, done := range all {
		select {
		case <-done:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Sleep reports false if ctx ended first.
func Sleep(ctx context.Context, length time.Duration) bool {
	Wait(ctx, length, nil)
	return ctx.Err() == nil
}

// IsClosed reports whether a channel that only signals an end has done so.
func IsClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
