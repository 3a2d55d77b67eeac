package wire

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

func framed(body string) string { return fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body) }

func readFrames(in io.Reader) (bodies []string, refusals int) {
	r := frameReader{bufio.NewReaderSize(in, maxHeaderLine), func(*protocol.Error) { refusals++ }}
	for body := new(bytes.Buffer); r.next(body) == nil; body.Reset() {
		bodies = append(bodies, body.String())
	}
	return bodies, refusals
}

func FuzzFrames(f *testing.F) {
	for _, seed := range []string{
		framed("{}") + framed(""), "content-length:2\nContent-Type: x\n\n{}", "Content-Length: -1\r\n\r\n", "Content-Length: 67108865\r\n\r\n{}",
		"Content-Length: 99999999999999999999\r\n\r\n", "Content-Length: 9\r\n\r\n{}", `{"id":1}`, strings.Repeat("x", maxHeaderLine-5),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		bodies, refusals := readFrames(strings.NewReader(input))
		slowly, slowRefusals := readFrames(iotest.OneByteReader(strings.NewReader(input)))
		if !slices.Equal(bodies, slowly) || refusals != slowRefusals {
			t.Errorf("at once: %q and %d refusals; byte by byte: %q and %d", bodies, refusals, slowly, slowRefusals)
		}
		if len(bodies)+refusals == 0 && strings.Trim(input, " \t\r\n") != "" && !headerLine.MatchString(strings.TrimLeft(input, " \t\r\n")) {
			t.Error("it was passed over in silence")
		}
		got, refused := readFrames(strings.NewReader(framed(input) + framed("next")))
		if !slices.Equal(got, []string{input, "next"}) || refused > 0 {
			t.Errorf("as a body it gave %q and %d refusals", got, refused)
		}
		// What announces no length cannot swallow the frame that follows.
		if !strings.Contains(strings.ToLower(input), "length") {
			if got, _ := readFrames(strings.NewReader(input + framed("next"))); !slices.Equal(got, []string{"next"}) {
				t.Errorf("as noise before a frame it gave %q", got)
			}
		}
	})
}

// exactly decodes JSON without rounding its numbers.
func exactly(t *testing.T, text []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

// Every message is either passed on or refused, once, and the answer to a request has the id that the client gave.
func FuzzMessages(f *testing.F) {
	for _, id := range []string{`1`, `"a"`, `-1`, `1.50`, `1e999`, `18446744073709551616`, `"\u0000x"`, `""`, `null`, `[1]`, `"<\ud800"`} {
		f.Add(`{"jsonrpc":"2.0","id":` + id + `,"method":"m","params":{}}`)
	}
	for _, seed := range []string{`[]`, `{`, `null`, `{"jsonrpc":"2.0","method":"m"}`, `{"jsonrpc":"1.0","id":1,"method":"m"}`,
		`{"jsonrpc":"2.0","id":1,"method":2}`, `{"jsonrpc":"2.0","id":1,"result":1}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, body string) {
		var out bytes.Buffer
		objects := NewObjects(strings.NewReader(""), &out, nil)
		request, problem := ParseMessage([]byte(body))
		passed := problem == nil
		if !passed {
			objects.Refuse(request.ID, problem)
		}
		refusals, _ := readFrames(&out)
		if passed == (len(refusals) > 0) || len(refusals) > 1 {
			t.Fatalf("passed on: %v; refusals: %q", passed, refusals)
		}
		if !passed {
			if refusal := exactly(t, []byte(refusals[0])).(map[string]any); refusal["error"] == nil {
				t.Errorf("the refusal is %v", refusal)
			}
			return
		}
		sent := exactly(t, []byte(body)).(map[string]any)
		if request.IsResponse {
			return
		}
		if request.Method != sent["method"] || (request.ID == nil) != (sent["id"] == nil) {
			t.Fatalf("it was read as %+v", request)
		}
		if request.ID == nil {
			return
		}
		objects.Refuse(request.ID, protocol.Errorf(protocol.KindFailed, "no"))
		replies, _ := readFrames(&out)
		if got := exactly(t, []byte(replies[0])).(map[string]any)["id"]; got != sent["id"] {
			t.Errorf("the id %#v came back as %#v", sent["id"], got)
		}
	})
}

type buffer struct{ bytes.Buffer }

func (*buffer) Close() error { return nil }

// Variables and arguments need not be UTF-8, and the bytes after a hello belong to what it opens.
func FuzzHello(f *testing.F) {
	f.Add("A=caf\xe9", "\x00\xff", "v1.2.3", "v1.10.0+dirty", int64(1))
	f.Add("", "", "v1.0.0", "v1.0.0-rc.1", int64(-1))
	f.Fuzz(func(t *testing.T, variable, arg, version, hostVersion string, age int64) {
		build := Build{Version: strings.ToValidUTF8(version, ""), Time: age}
		sent := Hello{Kind: KindExec, Build: &build, Env: stream.Strings{variable}, Exec: &Exec{Args: stream.Strings{arg, variable}}}
		var socket buffer
		var got Hello
		if err := stream.New(&socket).Send(sent); err != nil {
			t.Fatal(err)
		}
		socket.WriteString(arg)
		if err := stream.New(&socket).Receive(&got); err != nil || !reflect.DeepEqual(got, sent) || socket.String() != arg {
			t.Errorf("got %+v, %v, and %q is left", got, err, socket.String())
		}
		// Two builds that each took the other for older would replace each other's host for ever.
		if host := (Build{Version: hostVersion}); build.Newer(build) || build.Newer(host) && host.Newer(build) {
			t.Errorf("%+v and %+v have no order", build, host)
		}
	})
}
