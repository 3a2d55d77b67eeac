package backends

import (
	"bytes"
	"slices"
	"strings"
	"sync"

	"github.com/charmbracelet/x/ansi"

	"github.com/berth/berth/rpc/protocol"
)

// A Transcript keeps this many lines, and this much of each.
const keptLines, keptOfLine = 20, 1000

// Transcript takes a long step's output, reports each line as progress, and keeps the end for when it fails.
type Transcript struct {
	Caller Caller
	// Step comes before each line of progress.
	Step string

	mu    sync.Mutex // stdout and stderr may be written at once
	open  []byte
	lines []string
}

func (t *Transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for rest := p; len(rest) > 0; {
		end := bytes.IndexAny(rest, "\r\n")
		if end < 0 {
			end = len(rest)
		}
		t.open = append(t.open, rest[:min(end, keptOfLine-len(t.open))]...)
		if end < len(rest) {
			t.endLine()
		}
		rest = rest[min(end+1, len(rest)):]
	}
	return len(p), nil
}

func (t *Transcript) endLine() {
	line := strings.TrimRight(strings.ReplaceAll(ansi.Strip(strings.ToValidUTF8(string(t.open), "?")), "\t", "  "), " ")
	t.open = t.open[:0]
	if line != "" {
		t.lines = append(t.lines[max(0, len(t.lines)+1-keptLines):], line)
		t.Caller.Progress(t.Step+": "+line, 0)
	}
}

// Failure is an error that has the end of the output, and its last line in the message too.
func (t *Transcript) Failure(kind protocol.Kind, format string, args ...any) *protocol.Error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := protocol.Errorf(kind, format, args...)
	t.endLine()
	if len(t.lines) > 0 {
		err.Message += ", after printing: " + strings.TrimSpace(t.lines[len(t.lines)-1])
	}
	if len(t.lines) > 1 {
		err.Details = slices.Clone(t.lines)
	}
	return err
}
