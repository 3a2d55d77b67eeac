package cli

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestTheDetachKeyInEveryEncoding(t *testing.T) {
	for keys, want := range map[string]bool{
		"\x1c": true, "\x1b[I\x1c": true, "\x1b[92;5u": true, "\x1b[92;5:1u": true, "\x1b[92;5:2u": true, "\x1b[92:124;5u": true,
		"\x1b[92;69u": true, "\x1b[92;133u": true, "\x1b[92;197:1;28u": true, "\x1b[1105::92;5u": true, "\x1b[55:92;6u": true,
		"\x1b[57442;5u\x1b[92;5u\x1b[92;5:3u": true, "\x1b[27;5;92~": true, "\x1b[27;6;92~": true, "\x1b[200~a\x1b[201~\x1b[92;5u": true,

		"\\": false, "\x1b": false, "\x1b[": false, "\x1b[A": false, "\x1b[92u": false, "\x1b[92;5:3u": false, "\x1b[92;7u": false,
		"\x1b[92:124;6u": false, "\x1b[192;5u": false, "\x1b[92;5~": false, "\x1b[27;3;92~": false, "\x1b[;u": false,
		"\x1b[200~\x1c\x1b[92;5u\x1b[201~": false,
	} {
		for _, from := range []io.Reader{strings.NewReader(keys), iotest.OneByteReader(strings.NewReader(keys))} {
			var passed strings.Builder
			got := forwardKeys(&passed, from)
			if got != want || !got && passed.String() != keys {
				t.Errorf("%q from a %T: detached is %v, and %q was passed on", keys, from, got, passed.String())
			}
		}
	}
	if forwardKeys(io.Discard, strings.NewReader("pasted\x1ctext")) {
		t.Error("a byte in a paste detaches")
	}
}

func TestEscapeByItselfIsPassedOn(t *testing.T) {
	typed, keyboard := io.Pipe()
	agent, passed := io.Pipe()
	defer keyboard.Close()
	go forwardKeys(passed, typed)
	_, _ = io.WriteString(keyboard, "\x1b")
	got := make([]byte, 8)
	if n, _ := agent.Read(got); string(got[:n]) != "\x1b" {
		t.Errorf("got %q", got[:n])
	}
}
