package guest_test

import (
	"io"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/watch"
)

// The kinds of frame, as package stream numbers them.
const messageFrame, replyFrame, dataFrame = 1, 2, 3

func frame(kind byte, payload string) string {
	n := len(payload)
	return string([]byte{kind, byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}) + payload
}

// Whatever a guest answers, the client fails or returns what its callers rely on.
func FuzzWhatAGuestAnswers(f *testing.F) {
	for _, seed := range []string{
		`{"changes":[{"path":"a/b","kind":"created"}],"risks":[{"path":".envrc"}]}`, `{"changes":[{"path":"../a","kind":"changed"}]}`,
		`{"risks":[{"path":"/a"}]}`, `{"linked":[{"path":"a/../.."}]}`, `{"changes":[{"path":"a","kind":"renamed"}]}`,
		`{"exitCode":256}`, `{"exitCode":-1}`,
		`["a","b","c","d","e","f","g","h","i","j","k"]`, `[80,70000]`, `null`, `{`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		ok, reply, message := frame(replyFrame, "{}"), frame(replyFrame, `{"result":`+value+`}`), frame(messageFrame, value)
		answers := make(chan string, 1)
		client := mustConnect(t, func(_ *stream.Conn, raw io.ReadWriter) { _, _ = io.WriteString(raw, <-answers) })
		defer client.Close()
		wantLocal := func(what, path string) {
			if !filepath.IsLocal(path) || filepath.Clean(path) != path || path == "." {
				t.Errorf("%s names %q", what, path)
			}
		}
		wantLocalRisks := func(what string, risks []watch.Risk) {
			for _, risk := range risks {
				wantLocal(what, risk.Path)
			}
		}

		answers <- ok + message
		next, err := client.Watch(t.Context(), watch.Spec{})
		if err != nil {
			t.Fatal(err)
		}
		if batch, err := next(); err == nil {
			wantLocalRisks("a batch", batch.Risks)
			for _, change := range batch.Changes {
				wantLocal("a change", change.Path)
			}
		}
		answers <- reply + message
		if first, next, err := client.WatchRisks(t.Context(), watch.Spec{}); err == nil {
			wantLocalRisks("the first sighting", first.Risks)
			if later, err := next(); err == nil {
				wantLocalRisks("a later sighting", later.Risks)
			}
		}
		answers <- reply
		if found, err := client.Scan(t.Context(), watch.Spec{}); err == nil {
			wantLocalRisks("a scan", slices.Concat(found.Risks, found.Linked))
		}
		answers <- reply
		if ports, _, err := client.Ports(t.Context()); err == nil && len(ports) > wire.MaxListening {
			t.Errorf("%d ports", len(ports))
		}
		answers <- reply
		if names, _ := client.Processes(t.Context(), false); len(names) > 10 ||
			slices.ContainsFunc(names, func(name string) bool { return len(name) > 64 }) {
			t.Errorf("the processes are %q", names)
		}
		const length = 20
		answers <- frame(dataFrame, value) + ok
		if file, err := client.Read(t.Context(), "/file", 0, length); (err == nil) != (len(value) <= length) ||
			err == nil && string(file.Data) != value {
			t.Errorf("the file is %q, %v", file.Data, err)
		}
		answers <- ok + reply
		process, err := client.Start(t.Context(), guest.Command{})
		if err != nil {
			t.Fatal(err)
		}
		if status, _ := process.Wait(io.Discard, io.Discard); status.ExitCode != int(uint8(status.ExitCode)) {
			t.Errorf("the exit code is %d", status.ExitCode)
		}
	})
}
