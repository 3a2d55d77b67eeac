package stream

import (
	"io"
	"sync"
)

// Window counts the bytes that a sender may have under way.
type Window struct {
	mu      sync.Mutex
	changed sync.Cond
	size    int
	free    int
	closed  bool
}

// NewWindow returns a window with size bytes free.
func NewWindow(size int) *Window {
	w := &Window{size: size, free: size}
	w.changed.L = &w.mu
	return w
}

// Send passes p to send in pieces, each of which waits for room. It fails with
// io.ErrClosedPipe once the window is closed.
func (w *Window) Send(p []byte, send func([]byte) error) (int, error) {
	sent := 0
	for sent < len(p) {
		n := w.take(min(len(p)-sent, chunkSize))
		if n == 0 {
			return sent, io.ErrClosedPipe
		}
		if err := send(p[sent : sent+n]); err != nil {
			return sent, err
		}
		sent += n
	}
	return sent, nil
}

func (w *Window) take(most int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.free == 0 && !w.closed {
		w.changed.Wait()
	}
	if w.closed {
		return 0
	}
	n := min(most, w.free)
	w.free -= n
	return n
}

// Free gives n bytes back. The window never grows past its size.
func (w *Window) Free(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.free += max(0, min(n, w.size-w.free))
	w.changed.Broadcast()
}

// Close fails every sender, now and later.
func (w *Window) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.changed.Broadcast()
}
