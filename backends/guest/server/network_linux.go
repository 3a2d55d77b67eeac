package server

import (
	"net"
	"time"

	"github.com/pkg/sftp"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const dialTimeout = 30 * time.Second

func dial(conn *stream.Conn, st *wire.Stream, req wire.Request) {
	var peer net.Conn
	var err error
	switch req.Network {
	case "tcp", "unix":
		peer, err = net.DialTimeout(req.Network, req.Address, dialTimeout)
	case "port":
		peer, err = dialPort(req.Address)
	default:
		err = protocol.Errorf(protocol.KindInvalidParams, "cannot dial network %q", req.Network)
	}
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
