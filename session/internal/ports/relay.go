package ports

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/events"
)

const (
	// maxRelayed bounds the connections to a sandbox's ports, which leaves its guest room for commands.
	maxRelayed = 800
	// maxListeningEvents bounds the new ports that are announced at once.
	maxListeningEvents = 20
)

// Connect opens the published ports of a sandbox that has started, and follows what listens inside until ctx ends.
func (t *Table) Connect(ctx context.Context, client *guest.Client) {
	t.Disconnect()
	t.Host.publishMu.Lock()
	defer t.Host.publishMu.Unlock()
	t.mu.Lock()
	t.client, t.closers, t.problems = client, map[uint16]func(){}, map[uint16]string{}
	t.mu.Unlock()
	record := t.Record.Get()
	for _, p := range record.Published {
		if err := t.publish(p); err != nil {
			t.mu.Lock()
			t.problems[p.Port] = err.Error()
			t.mu.Unlock()
			t.Host.Events.Warn(record.Project, "the port %d of %s is not published: %v", p.Port, record.Name, err)
		}
	}
	t.Host.Workers.Go(func() {
		listening, next, err := client.Ports(ctx)
		for ; err == nil; listening, err = next() {
			t.setListening(client, listening)
			time.Sleep(10 * time.Millisecond) // this bounds the work that a guest can cause
		}
	})
}

// Disconnect closes every port and its connections. The ports are free when it returns.
func (t *Table) Disconnect() {
	t.Host.publishMu.Lock()
	defer t.Host.publishMu.Unlock()
	t.mu.Lock()
	closers := t.closers
	t.client, t.closers, t.problems, t.listening = nil, nil, nil, nil
	t.mu.Unlock()
	for _, closer := range closers {
		closer()
	}
}

func (t *Table) setListening(client *guest.Client, listening []uint16) {
	t.mu.Lock()
	old, current := t.listening, t.client == client
	if current {
		t.listening = listening
	}
	t.mu.Unlock()
	if !current || slices.Equal(old, listening) {
		return
	}
	record := t.Record.Get()
	added := slices.DeleteFunc(slices.Clone(listening), func(port uint16) bool { return slices.Contains(old, port) })
	for _, port := range added[:min(len(added), maxListeningEvents)] {
		news := protocol.Listening{Sandbox: record.Name, Port: port, URL: t.find(port).URL}
		t.Host.Events.Publish(record.Project, events.Event{Listening: &news})
	}
	t.Changed()
}

// serve takes over listener, in place of any that the port had. If the sandbox is stopped, it only closes it.
func (t *Table) serve(port uint16, listener net.Listener) error {
	t.close(port)
	t.mu.Lock()
	defer t.mu.Unlock()
	client, workers := t.client, t.Host.Workers
	if client == nil {
		return listener.Close()
	}
	ctx, cancel := context.WithCancel(workers.Ctx)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	t.closers[port] = func() {
		// Only the first Close waits until the port is free, and the next start needs it to be.
		_ = listener.Close()
		cancel()
	}
	workers.Go(func() {
		for ctx.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				workers.Go(func() { t.relay(ctx, client, conn.(*net.TCPConn), port) })
			} else {
				async.Sleep(ctx, 50*time.Millisecond) // descriptors may have run out
			}
		}
	})
	return nil
}

// relay joins a connection to the port inside. It can report a failure only by closing the connection.
func (t *Table) relay(ctx context.Context, client *guest.Client, outside *net.TCPConn, port uint16) {
	defer outside.Close()
	defer t.relayed.Add(-1)
	if t.relayed.Add(1) > maxRelayed {
		return
	}
	release := t.Lease(fmt.Sprint("a connection to its port ", port))
	defer release()
	inside, err := client.DialPort(ctx, port)
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _, _ = outside.Close(), inside.Close() })()
	stream.Splice(outside, inside)
}

func (t *Table) isOpen(port uint16) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.closers[port] != nil
}

func (t *Table) close(port uint16) {
	t.mu.Lock()
	closer := t.closers[port]
	delete(t.closers, port)
	delete(t.problems, port)
	t.mu.Unlock()
	if closer != nil {
		closer()
	}
}
