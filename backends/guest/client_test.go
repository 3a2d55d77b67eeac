package guest_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// connect reaches a scripted guest that greets with version and leaves all else to answer.
func connect(t *testing.T, version int, answer func(*stream.Conn, io.ReadWriter)) (*guest.Client, error) {
	ours, theirs := net.Pipe()
	mux, err := wire.NewMux(theirs, false)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = mux.Close() })
	go func() {
		for s, err := mux.Accept(); err == nil; s, err = mux.Accept() {
			conn := stream.New(s)
			if req := (wire.Request{}); conn.Receive(&req) == nil && req.Op == wire.OpHello {
				_ = conn.Reply(wire.Info{Version: version}, nil)
			} else {
				answer(conn, s)
			}
			_ = s.Close()
		}
	}()
	return guest.Connect(t.Context(), ours, nil)
}

func mustConnect(t *testing.T, answer func(*stream.Conn, io.ReadWriter)) *guest.Client {
	client, err := connect(t, wire.Version, answer)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestAGuestOfAnotherVersionIsRefused(t *testing.T) {
	_, err := connect(t, wire.Version+1, nil)
	wantError(t, err, "speaks protocol")
}

func TestAHugeLengthIsRefused(t *testing.T) {
	_, err := mustConnect(t, func(_ *stream.Conn, raw io.ReadWriter) {
		_, _ = raw.Write([]byte{2,
			0xff, 0xff, 0xff, 0xff})
	}).Stat(t.Context(), "/")
	wantError(t, err, "over the limit")
}

func TestAnEndlessFileIsCutOff(t *testing.T) {
	_, err := mustConnect(t, func(conn *stream.Conn, _ io.ReadWriter) {
		for err := error(nil); err == nil; {
			_, err = conn.BodyWriter().Write(make([]byte, 4096))
		}
	}).Read(t.Context(), "/file", 0, 1<<20)
	wantError(t, err, "more of the file than was asked for")
}

func TestABodyThatJustStopsIsNotAWholeFile(t *testing.T) {
	_, err := mustConnect(t, func(conn *stream.Conn, _ io.ReadWriter) { _, _ = conn.BodyWriter().Write([]byte("half")) }).Read(t.Context(),
		"/file", 0, 99)
	wantError(t, err, "unexpected EOF")
}

func TestAnImpossibleExitCodeIsNotASuccess(t *testing.T) {
	p, err := mustConnect(t, func(conn *stream.Conn, _ io.ReadWriter) {
		_ = errors.Join(conn.Reply(nil, nil), conn.Reply(protocol.ExitStatus{ExitCode: 256}, nil))
	}).Start(t.Context(), guest.Command{})
	if err == nil {
		_, err = p.Wait(io.Discard, io.Discard)
	}
	wantError(t, err, "exit code 256")
}

func TestSilenceEndsWithTheContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := mustConnect(t, func(_ *stream.Conn, raw io.ReadWriter) {
		cancel()
		_, _ = io.Copy(io.Discard, raw)
	}).Stat(ctx, "/")
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
