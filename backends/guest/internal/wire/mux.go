package wire

import (
	"context"
	"io"
	"net"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"github.com/berth/berth/backends/guest/stream"
)

const (
	// maxStreams bounds the streams that the peer may have open at once, and
	// streamWindow the bytes that each may have buffered.
	maxStreams   = 1024
	streamWindow = 1 << 20
)

// Mux multiplexes one connection. Either side may open streams. The libp2p
// edition of yamux is used because it can reset a stream: without that, a peer
// that keeps sending cannot be told to stop.
type Mux struct{ session *yamux.Session }

// NewMux takes over conn. Exactly one of the two sides is the host.
func NewMux(conn io.ReadWriteCloser, host bool) (*Mux, error) {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	// A paused container or a suspended laptop is not a lost connection.
	config.EnableKeepAlive = false
	config.MeasureRTTInterval = 24 * time.Hour
	config.MaxIncomingStreams = maxStreams
	config.InitialStreamWindowSize, config.MaxStreamWindowSize = streamWindow, streamWindow
	config.MaxMessageSize = streamWindow / 4
	if socket, ok := conn.(*net.UnixConn); ok {
		_ = socket.SetWriteBuffer(streamWindow) // it works with less
	}
	start := yamux.Server
	if host {
		start = yamux.Client
	}
	session, err := start(stream.NoDeadlines{ReadWriteCloser: conn}, config, nil)
	if err != nil {
		return nil, err
	}
	return &Mux{session}, nil
}

// Open opens a stream.
func (m *Mux) Open(ctx context.Context) (*Stream, error) {
	s, err := m.session.OpenStream(ctx)
	if err != nil {
		return nil, err
	}
	return &Stream{s}, nil
}

// Accept waits for the peer to open a stream. It fails once the connection has ended.
func (m *Mux) Accept() (*Stream, error) {
	s, err := m.session.AcceptStream()
	if err != nil {
		return nil, err
	}
	return &Stream{s}, nil
}

// Done is closed when the connection has ended.
func (m *Mux) Done() <-chan struct{} { return m.session.CloseChan() }

// IsClosed reports whether the connection has ended.
func (m *Mux) IsClosed() bool { return m.session.IsClosed() }

// Close ends the connection and all its streams.
func (m *Mux) Close() error { return m.session.Close() }

// Stream is one stream of a Mux.
type Stream struct{ *yamux.Stream }

// Close acts as on a socket: the peer reads what was sent and then EOF, and its
// writes fail. It returns at once even if the connection is clogged.
func (s *Stream) Close() error {
	err := s.SetDeadline(time.Unix(1, 0))
	// This ends when the two messages are queued, or with the connection.
	go func() {
		_ = s.CloseWrite()
		_ = s.Reset()
	}()
	return err
}
