package server

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/pkg/sftp"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const dialTimeout = 30 * time.Second

func dial(conn *stream.Conn, st *wire.Stream, req wire.Request) {
	if req.Network != "tcp" && req.Network != "unix" {
		_ = conn.Reply(nil, protocol.Errorf(protocol.KindInvalidParams, "cannot dial network %q", req.Network))
		return
	}
	peer, err := net.DialTimeout(req.Network, req.Address, dialTimeout)
	_ = conn.Reply(nil, err)
	if err == nil {
		stream.Splice(st, peer.(stream.Duplex))
	}
}

func serveSFTP(conn *stream.Conn, st *wire.Stream, home string) {
	files, err := sftp.NewServer(st, sftp.WithServerWorkingDirectory(home))
	if conn.Reply(nil, err) == nil && err == nil {
		// The client sees a failure as the end of its session.
		_ = files.Serve()
	}
}

// listenerTable keeps ports open between connections, so that nothing in the
// sandbox can take one while the host is away.
type listenerTable struct {
	mu     sync.Mutex
	owners map[string]*wire.Mux // by address: who claimed it last
}

func (t *listenerTable) claim(address string, owner *wire.Mux) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.owners[address] == nil {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		go acceptAll(listener, func(conn net.Conn) { t.forward(address, conn.(*net.TCPConn)) })
	}
	if t.owners == nil {
		t.owners = map[string]*wire.Mux{}
	}
	t.owners[address] = owner
	return nil
}

func (t *listenerTable) forward(address string, conn *net.TCPConn) {
	defer conn.Close()
	t.mu.Lock()
	owner := t.owners[address]
	t.mu.Unlock()
	st, err := owner.Open(context.Background())
	if err != nil {
		return
	}
	defer st.Close()
	if stream.New(st).Send(wire.Request{Op: wire.OpInbound, Address: address}) == nil {
		stream.Splice(st, conn)
	}
}
