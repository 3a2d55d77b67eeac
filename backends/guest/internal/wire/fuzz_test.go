package wire_test

import (
	"bytes"
	"encoding/json"
	"slices"
	"testing"

	"github.com/berth/berth/backends/guest/internal/wire"
)

// A request that was read means the same when it is sent on, and a command's bytes are never changed.
func FuzzRequest(f *testing.F) {
	f.Add(`{"op":"exec","command":{"args":["/w=="],"env":{"A":"b"},"terminal":{"rows":1,"cols":2},"modes":"NQAAAAA="}}`, "caf\xe9")
	f.Add(`{"op":"watch","watch":{"root":"/a"},"paths":["a"],"offset":-1,"env":["A"]}`, "")
	f.Add(`{"op":"exec","command":{"args":[null,""]},"env":null}`, "\x00<&")
	f.Fuzz(func(t *testing.T, text, arg string) {
		var sent, got wire.Request
		if json.Unmarshal([]byte(text), &sent) != nil {
			return
		}
		if sent.Command == nil {
			sent.Command = &wire.Command{}
		}
		sent.Command.Args = append(sent.Command.Args, arg)
		first, err := json.Marshal(sent)
		if err == nil {
			err = json.Unmarshal(first, &got)
		}
		if err != nil {
			t.Fatal(err)
		}
		if !slices.Equal(got.Command.Args, sent.Command.Args) || !bytes.Equal(got.Command.Modes, sent.Command.Modes) ||
			!slices.Equal(got.Env, sent.Env) || !slices.Equal(got.Command.Env, sent.Command.Env) ||
			got.Op != sent.Op || got.Path != sent.Path || got.Offset != sent.Offset {
			t.Errorf("%s was read as %+v with %+v", first, got, got.Command)
		}
	})
}
