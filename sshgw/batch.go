package sshgw

import (
	"net"
	"sync"
	"time"
)

// batchSize is how much is gathered for a client at once.
const batchSize = 256 << 10

// batched spares the SSH library a system call for each packet, which has at most 32 KiB.
// What is written while a write is under way goes out together, so nothing waits for more.
type batched struct {
	net.Conn

	mu      sync.Mutex
	changed sync.Cond
	pending []byte
	// flushing says that a goroutine is writing pending out.
	flushing bool
	spare    []byte
	err      error
}

func newBatched(conn net.Conn) *batched {
	b := &batched{Conn: conn}
	b.changed.L = &b.mu
	if socket, ok := conn.(*net.UnixConn); ok {
		_ = socket.SetWriteBuffer(4 * batchSize) // it works with less
	}
	return b
}

func (b *batched) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.pending) >= batchSize && b.err == nil {
		b.changed.Wait()
	}
	if b.err != nil {
		return 0, b.err
	}
	b.pending = append(b.pending, p...)
	if !b.flushing {
		b.flushing = true
		go b.flush()
	}
	return len(p), nil
}

func (b *batched) flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.pending) > 0 && b.err == nil {
		b.pending, b.spare = b.spare[:0], b.pending
		b.changed.Broadcast()
		b.mu.Unlock()
		_, err := b.Conn.Write(b.spare)
		b.mu.Lock()
		b.err = err
	}
	b.flushing = false
	b.changed.Broadcast()
}

// Close gives the last packets, which may say why, a moment to go out.
func (b *batched) Close() error {
	_ = b.SetWriteDeadline(time.Now().Add(time.Second)) // it may be closed already
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.flushing {
		b.changed.Wait()
	}
	return b.Conn.Close()
}
