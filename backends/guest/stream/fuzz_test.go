package stream

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/berth/berth/rpc/protocol"
)

// peer says what its reader holds, and takes whatever is written.
type peer struct {
	io.Reader
	io.Writer
}

func (peer) Close() error { return nil }

func frame(k kind, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{byte(k)}, uint32(len(payload)))) + payload
}

// fuzzLimit is small, so that inputs reach it.
const fuzzLimit = 64

// gather is a second reading of the format: the payloads by kind, up to the first frame that is not one of kinds.
func gather(input string, kinds ...kind) (payloads map[kind]string, replied bool, rest string) {
	payloads = map[kind]string{}
	for len(input) >= headerSize {
		k, size := kind(input[0]), int64(binary.BigEndian.Uint32([]byte(input[1:headerSize])))
		if size > fuzzLimit || size > int64(len(input)-headerSize) || k == kindCredit && size != 4 {
			break
		}
		payload := input[headerSize : headerSize+size]
		input = input[headerSize+size:]
		if !slices.Contains(kinds, k) {
			return payloads, k == kindReply && json.Valid([]byte(payload)), input
		}
		payloads[k] += payload
	}
	return payloads, false, input
}

func FuzzWhatAPeerSends(f *testing.F) {
	for _, seed := range []string{
		frame(kindData, "a") + frame(kindData, "") + frame(kindData, "b") + frame(kindReply, "{}") + "raw",
		frame(kindStdout, "out") + frame(kindCredit, "\xff\xff\xff\xff") + frame(kindStderr, "err") +
			frame(kindReply, `{"result":{"exitCode":3}}`),
		frame(kindData, "half"), frame(kindReply, `{"error":{"message":"no"}}`), frame(kindReply, "{"),
		frame(kindCredit, "x"), "\x03\xff\xff\xff\xff",
		frame(kindData, strings.Repeat("x", fuzzLimit+1)) + frame(kindReply, "{}"),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		for _, pace := range []func(io.Reader) io.Reader{func(r io.Reader) io.Reader { return r }, iotest.OneByteReader} {
			unread := strings.NewReader(input)
			conn := NewLimited(peer{pace(unread), io.Discard}, fuzzLimit)
			body, err := io.ReadAll(conn.BodyReader(nil))
			want, replied, rest := gather(input, kindData)
			if string(body) != want[kindData] || err == nil && (!replied || unread.Len() != len(rest)) || cap(conn.in) > fuzzLimit {
				t.Errorf("the body is %q, %v, with %d bytes unread and a buffer of %d", body, err, unread.Len(), cap(conn.in))
			}

			var stdout, stderr strings.Builder
			process := NewProcess(NewLimited(peer{pace(strings.NewReader(input)), io.Discard}, fuzzLimit))
			_, err = process.Wait(&stdout, &stderr)
			want, replied, _ = gather(input, kindStdout, kindStderr, kindCredit)
			if stdout.String() != want[kindStdout] || stderr.String() != want[kindStderr] ||
				err == nil && !replied || process.input.free > inputWindow {
				t.Errorf("the process printed %q and %q, ended with %v and has a window of %d", &stdout, &stderr, err, process.input.free)
			}
		}
	})
}

func FuzzABodyArrivesWholeOrFails(f *testing.F) {
	f.Add([]byte("body"), uint16(1), uint16(0), "")
	f.Add(bytes.Repeat([]byte("x"), 1000), uint16(chunkSize/1000+1), uint16(7), "")
	f.Add([]byte{}, uint16(0), uint16(0), "it broke")
	f.Fuzz(func(t *testing.T, piece []byte, times, cut uint16, failure string) {
		body := bytes.Repeat(piece, min(int(times), 3*chunkSize/(len(piece)+1)))
		var wire bytes.Buffer
		var outcome error
		if failure = strings.ToValidUTF8(failure, ""); failure != "" {
			outcome = protocol.Errorf(protocol.KindRefused, "%s", failure)
		}
		sender := New(peer{nil, &wire})
		if _, err := sender.BodyWriter().Write(body); errors.Join(err, sender.Reply(Strings{string(piece)}, outcome)) != nil {
			t.Fatal("it could not be sent")
		}
		wire.Truncate(max(0, wire.Len()-int(cut)))
		var result Strings
		got, err := io.ReadAll(New(peer{&wire, nil}).BodyReader(&result))
		switch {
		case cut > 0:
			if !errors.Is(err, io.ErrUnexpectedEOF) || !bytes.HasPrefix(body, got) {
				t.Errorf("cut short, it gave %d bytes and %v", len(got), err)
			}
		case outcome != nil:
			if !protocol.IsKind(err, protocol.KindRefused) || protocol.AsError(err).Message != failure {
				t.Errorf("the failure came as %v", err)
			}
		case err != nil || !bytes.Equal(got, body) || !slices.Equal(result, Strings{string(piece)}):
			t.Errorf("got %d of %d bytes, %q, %v", len(got), len(body), result, err)
		}
	})
}
