package stream

import (
	"io"
	"net"
	"time"
)

// Duplex is a byte stream whose sending half can be closed alone.
type Duplex interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Splice copies between a and b, passing on half-closes, until both directions
// have ended, and then closes both. Each end learns of a failure from its own stream.
func Splice(a, b Duplex) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		copyHalf(b, a)
	}()
	copyHalf(a, b)
	<-done
	_ = a.Close()
	_ = b.Close()
}

func copyHalf(dst, src Duplex) {
	buf := make([]byte, 32<<10)
	for {
		n, err := src.Read(buf)
		if n > 0 {
			if _, err := dst.Write(buf[:n]); err != nil {
				// dst is gone, but what it sent first must still arrive: the
				// other direction ends when it has delivered that.
				return
			}
		}
		if err == io.EOF { //nolint:errorlint // the error of a lost connection may wrap io.EOF
			_ = dst.CloseWrite()
			return
		}
		if err != nil {
			_ = dst.Close()
			return
		}
	}
}

// Join copies between a and b until either direction ends, and then closes both. It returns the failure that ended it.
func Join(a, b io.ReadWriteCloser) error {
	defer a.Close()
	defer b.Close()
	ended := make(chan error, 2)
	forward := func(dst io.Writer, src io.Reader) {
		// The wrappers hide ReadFrom and WriteTo, which would use a smaller buffer.
		_, err := io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, 128<<10))
		ended <- err
	}
	go forward(a, b)
	go forward(b, a)
	return <-ended
}

// NoDeadlines presents any byte stream as a net.Conn without deadlines.
type NoDeadlines struct{ io.ReadWriteCloser }

// LocalAddr implements net.Conn.
func (NoDeadlines) LocalAddr() net.Addr { return &net.UnixAddr{Net: "guest"} }

// RemoteAddr implements net.Conn.
func (NoDeadlines) RemoteAddr() net.Addr { return &net.UnixAddr{Net: "guest"} }

// SetDeadline does nothing.
func (NoDeadlines) SetDeadline(time.Time) error { return nil }

// SetReadDeadline does nothing.
func (NoDeadlines) SetReadDeadline(time.Time) error { return nil }

// SetWriteDeadline does nothing.
func (NoDeadlines) SetWriteDeadline(time.Time) error { return nil }
