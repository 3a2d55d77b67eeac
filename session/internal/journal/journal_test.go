package journal_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/journal"
)

func open(t *testing.T, path string, texts ...string) *journal.Journal {
	t.Helper()
	j, err := journal.Open(path)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, j.End()) })
	for _, text := range texts {
		rig.Must(t, j.Add(protocol.RunEvent{Type: protocol.EventText, Text: text}))
	}
	return j
}

func decode(t *testing.T, line journal.Line) (event protocol.RunEvent) {
	if err := json.Unmarshal(line, &event); err != nil {
		t.Error(err)
	}
	return event
}

// wantEvents reads a journal that has ended. Each event is written as NUMBER:TEXT.
func wantEvents(t *testing.T, j *journal.Journal, since int64, want string) {
	t.Helper()
	var got []string
	rig.Must(t, j.Follow(t.Context(), since, func(line journal.Line) {
		event := decode(t, line)
		got = append(got, fmt.Sprint(event.Seq, ":", event.Text))
	}))
	if text := strings.Join(got, " "); text != want {
		t.Errorf("after %d: got %.100q, want %.100q", since, text, want)
	}
}

func TestEventsAreNumberedAndReplayedFromAnyPoint(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events")
	j := open(t, path, "a", "two\nlines", "c")
	rig.Must(t, j.End())
	for _, reader := range []*journal.Journal{j, journal.Ended(path, 3)} {
		wantEvents(t, reader, 0, "1:a 2:two\nlines 3:c")
		wantEvents(t, reader, 2, "3:c")
		wantEvents(t, reader, 9, "")
		if err := reader.Add(protocol.RunEvent{}); !errors.Is(err, os.ErrClosed) {
			t.Errorf("adding after the end: %v", err)
		}
	}
}

func TestALineThatACrashToreIsDropped(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events")
	long := strings.Repeat("x", 200<<10)
	rig.Must(t, open(t, path, "a", long).End())
	whole := rig.ReadFile(t, path)
	rig.WriteFile(t, path, whole+`{"seq":3,"text":"`+long)

	j := open(t, path)
	if seq, size := j.Extent(); seq != 2 || size != int64(len(whole)) {
		t.Errorf("it has %d events in %d bytes, want 2 in %d", seq, size, len(whole))
	}
	rig.Must(t, j.Add(protocol.RunEvent{Text: "c"}))
	rig.Must(t, j.End())
	wantEvents(t, journal.Ended(path, 3), 0, "1:a 2:"+long+" 3:c")
}

func TestAStalledReaderDelaysNoWriterAndMissesNothing(t *testing.T) {
	j := open(t, filepath.Join(t.TempDir(), "events"), "first")
	taken, ended := make(chan int64), make(chan error, 1)
	go func() {
		defer close(taken)
		ended <- j.Follow(t.Context(), 0, func(line journal.Line) { taken <- decode(t, line).Seq })
	}()
	last := <-taken
	for range 1000 {
		rig.Must(t, j.Add(protocol.RunEvent{Text: "more"}))
	}
	rig.Must(t, j.End())
	for seq := range taken {
		if seq != last+1 {
			t.Errorf("event %d came after %d", seq, last)
		}
		last = seq
	}
	rig.Must(t, <-ended)
	if last != 1001 {
		t.Errorf("the last event was %d", last)
	}
}

func TestAReaderOfAnOpenJournalCanBeCancelled(t *testing.T) {
	j := open(t, filepath.Join(t.TempDir(), "events"), "a")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err := j.Follow(ctx, 0, func(journal.Line) { cancel() }); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestADamagedLineIsNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events")
	rig.WriteFile(t, path, "{\"seq\":1}\nnot JSON\n")
	err := journal.Ended(path, 2).Follow(t.Context(), 0, func(journal.Line) {})
	if err == nil || !strings.Contains(err.Error(), "line 2 of "+path) {
		t.Errorf("got %v", err)
	}
}
