package stream

import (
	"io"
	"net"
	"time"
)

// Timeless presents any byte stream as a net.Conn without deadlines.
type Timeless struct{ io.ReadWriteCloser }

// LocalAddr implements net.Conn.
func (Timeless) LocalAddr() net.Addr { return &net.UnixAddr{Net: "guest"} }

// RemoteAddr implements net.Conn.
func (Timeless) RemoteAddr() net.Addr { return &net.UnixAddr{Net: "guest"} }

// SetDeadline does nothing.
func (Timeless) SetDeadline(time.Time) error { return nil }

// SetReadDeadline does nothing.
func (Timeless) SetReadDeadline(time.Time) error { return nil }

// SetWriteDeadline does nothing.
func (Timeless) SetWriteDeadline(time.Time) error { return nil }
