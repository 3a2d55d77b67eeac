package session

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// maxRelayed bounds the connections to a sandbox's ports, which leaves its guest room for commands.
	maxRelayed = 800
	// maxListeningNews bounds the new ports that are told of at once.
	maxListeningNews = 20
)

// ports is the live side of a running sandbox's ports. The Sandbox's mu guards it.
type ports struct {
	// closers has what closes each open port, by its number inside, and problems why another is not open.
	closers   map[uint16]func()
	problems  map[uint16]string
	listening []uint16
	relayed   atomic.Int32
}

// openPorts is for the holder of the turn, as the sandbox starts. It also follows what listens inside, until life ends.
func (s *Sandbox) openPorts(life context.Context, client *guest.Client) {
	s.closePorts()
	record := s.snapshot()
	for _, p := range record.Published {
		if err := s.publish(p); err != nil {
			s.mu.Lock()
			s.ports.problems[p.Port] = protocol.AsError(err).Message
			s.mu.Unlock()
			s.registry.observers.publish(record.Project, Event{Warning: fmt.Sprintf("the port %d of %s is not published: %v", p.Port, record.Name, err)})
		}
	}
	s.registry.workers.Go(func() {
		listening, next, err := client.Ports(life)
		for ; err == nil; listening, err = next() {
			s.noteListening(client, listening)
			time.Sleep(10 * time.Millisecond) // this bounds the work that a guest can cause
		}
	})
}

func (s *Sandbox) noteListening(client *guest.Client, listening []uint16) {
	s.mu.Lock()
	old, record, current := s.ports.listening, s.record, s.link == client
	if current {
		s.ports.listening = listening
	}
	s.mu.Unlock()
	if !current || slices.Equal(old, listening) {
		return
	}
	news := slices.DeleteFunc(slices.Clone(listening), func(port uint16) bool { return slices.Contains(old, port) })
	for _, port := range news[:min(len(news), maxListeningNews)] {
		s.registry.observers.publish(record.Project, Event{Listening: &protocol.Listening{Sandbox: record.Name, Port: port, URL: s.published(port).URL}})
	}
	s.announce(true)
}

// servePort takes over listener, in place of any that the port had.
func (s *Sandbox) servePort(port uint16, listener net.Listener) {
	s.closePort(port)
	ctx, cancel := context.WithCancel(s.registry.ctx)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	s.mu.Lock()
	s.ports.closers[port] = func() {
		// Only the first to close it waits until the port is free, and the next start wants that.
		_ = listener.Close()
		cancel()
	}
	s.mu.Unlock()
	s.registry.workers.Go(func() {
		for ctx.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				s.registry.workers.Go(func() { s.relay(ctx, conn.(*net.TCPConn), port) })
			} else if ctx.Err() == nil {
				time.Sleep(50 * time.Millisecond) // descriptors have run out
			}
		}
	})
}

// relay has only the close to say that it failed.
func (s *Sandbox) relay(ctx context.Context, outside *net.TCPConn, port uint16) {
	defer outside.Close()
	defer s.ports.relayed.Add(-1)
	client := s.connected()
	if s.ports.relayed.Add(1) > maxRelayed || client == nil {
		return
	}
	ctx, done := context.WithCancel(ctx)
	defer done()
	s.hold(ctx)
	inside, err := client.DialPort(ctx, port)
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _, _ = outside.Close(), inside.Close() })()
	stream.Splice(outside, inside)
}

func (s *Sandbox) isOpen(port uint16) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ports.closers[port] != nil
}

func (s *Sandbox) closePort(port uint16) {
	s.mu.Lock()
	closer := s.ports.closers[port]
	delete(s.ports.closers, port)
	delete(s.ports.problems, port)
	s.mu.Unlock()
	if closer != nil {
		closer()
	}
}

func (s *Sandbox) closePorts() {
	s.mu.Lock()
	closers := slices.Collect(maps.Values(s.ports.closers))
	s.ports.closers, s.ports.problems, s.ports.listening = map[uint16]func(){}, map[uint16]string{}, nil
	s.mu.Unlock()
	for _, closer := range closers {
		closer()
	}
}
