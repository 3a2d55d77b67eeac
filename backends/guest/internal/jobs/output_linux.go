package jobs

import (
	"bytes"
	"cmp"
	"io"
	"slices"
	"sync"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// A command waits once maxUnsent bytes have not been sent to any host, so none are ever dropped unread.
	maxUnsent = 4 << 20
	// keptSent bytes stay after they have been sent. That is more than a host holds in memory unlogged,
	// together with the longest line that it must read again from its start.
	keptSent = 8 << 20
	// pieceOverhead is about what a piece takes besides its bytes.
	pieceOverhead = 64
)

// piece is one read of a command's output. Every follower gets the same pieces, so it can tell which it has dealt with.
type piece struct {
	// offset counts the bytes before it, of both streams together.
	offset  int64
	data    []byte
	isError bool
}

func (p piece) size() int { return len(p.data) + pieceOverhead }

// output is that of one job. It is safe for concurrent use.
type output struct {
	// ended is closed once status is set and no more pieces come.
	ended  chan struct{}
	status protocol.ExitStatus

	mu     sync.Mutex
	pieces []piece
	length int64
	// The first sent pieces have been sent. The two sizes are of those and of the others.
	sent, sentSize, unsentSize int
	discarded                  bool
	// grown is closed and replaced at each new piece, and room is signalled when there are fewer unsent ones.
	grown chan struct{}
	room  sync.Cond
}

func newOutput() *output {
	o := &output{ended: make(chan struct{}), grown: make(chan struct{})}
	o.room.L = &o.mu
	return o
}

func (o *output) writer(isError bool) io.Writer { return pieceWriter{o, isError} }

type pieceWriter struct {
	*output
	isError bool
}

func (w pieceWriter) Write(data []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.unsentSize >= maxUnsent && !w.discarded {
		w.room.Wait()
	}
	if !w.discarded {
		p := piece{offset: w.length, data: bytes.Clone(data), isError: w.isError}
		w.pieces, w.length, w.unsentSize = append(w.pieces, p), w.length+int64(len(data)), w.unsentSize+p.size()
		close(w.grown)
		w.grown = make(chan struct{})
	}
	return len(data), nil
}

func (o *output) end(status protocol.ExitStatus) {
	o.status = status
	close(o.ended)
}

// discard drops all output, now and later.
func (o *output) discard() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.pieces, o.sent, o.discarded = nil, 0, true
	o.room.Broadcast()
}

// indexFrom finds the first piece at or after an offset. It is called with mu held.
func (o *output) indexFrom(offset int64) int {
	i, _ := slices.BinarySearchFunc(o.pieces, offset, func(p piece, offset int64) int { return cmp.Compare(p.offset, offset) })
	return i
}

// earliestFrom returns the first offset, from that one on, at which the output can still be read.
func (o *output) earliestFrom(offset int64) int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	if i := o.indexFrom(offset); i < len(o.pieces) {
		return o.pieces[i].offset
	}
	return o.length
}

// take returns the piece at an offset, and counts it as sent. If there is none yet, grown is closed when there may be.
func (o *output) take(offset int64) (_ piece, grown <-chan struct{}) {
	o.mu.Lock()
	defer o.mu.Unlock()
	i := o.indexFrom(offset)
	if i == len(o.pieces) {
		return piece{}, o.grown
	}
	taken := o.pieces[i]
	for ; o.sent <= i; o.sent++ {
		o.sentSize += o.pieces[o.sent].size()
		o.unsentSize -= o.pieces[o.sent].size()
	}
	// A follower that is catching up must not lose what lies ahead of it.
	for o.sentSize > keptSent && o.pieces[0].offset < offset {
		o.sentSize -= o.pieces[0].size()
		o.pieces[0] = piece{}
		o.pieces, o.sent = o.pieces[1:], o.sent-1
	}
	o.room.Broadcast()
	return taken, nil
}

// send passes on the pieces from an offset, until the command has ended or the follower has gone.
func (o *output) send(conn *stream.Conn, offset int64, gone <-chan struct{}) (_ protocol.ExitStatus, ended bool) {
	for {
		p, grown := o.take(offset)
		switch {
		case grown == nil:
			to := conn.Stdout()
			if p.isError {
				to = conn.Stderr()
			}
			if _, err := to.Write(p.data); err != nil {
				return protocol.ExitStatus{}, false
			}
			offset = p.offset + int64(len(p.data))
		case ended:
			return o.status, true
		default:
			select {
			case <-grown:
			case <-o.ended:
				ended = true // a last piece may have come since the look
			case <-gone:
				return protocol.ExitStatus{}, false
			}
		}
	}
}
