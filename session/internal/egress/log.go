package egress

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// maxLogged bounds a log's entries of each verdict, so that a flood of one kind pushes out none of another.
const maxLogged = 500

// Log counts a sandbox's attempts by destination and verdict. It holds no path, header or body.
type Log struct {
	mu      sync.Mutex
	entries []protocol.NetEntry // the one that was seen last comes last
}

// Load puts entries from an earlier time before those that are there.
func (l *Log) Load(entries []protocol.NetEntry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(entries, l.entries...)
}

// Entries returns a copy of the log.
func (l *Log) Entries() []protocol.NetEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append([]protocol.NetEntry{}, l.entries...)
}

// Entry describes one attempt.
func Entry(t Target, err error) protocol.NetEntry {
	entry := protocol.NetEntry{Host: t.Host, Port: t.Port, Verdict: protocol.NetAllowed}
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		entry.Verdict, entry.Reason, entry.Rule = protocol.NetRefused, refusal.Reason, refusal.Rule
	} else if err != nil {
		entry.Verdict, entry.Reason = protocol.NetFailed, notPlain().ReplaceAllString(err.Error(), " ")
		entry.Reason = entry.Reason[:min(len(entry.Reason), 300)]
	}
	return entry
}

// Add counts an attempt.
func (l *Log) Add(entry protocol.NetEntry, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry.Count, entry.FirstAt, entry.LastAt = 1, at, at
	alike, dropped := 0, -1
	for i := len(l.entries) - 1; i >= 0 && dropped < 0; i-- {
		old := &l.entries[i]
		if old.Verdict != entry.Verdict {
			continue
		}
		alike++
		if old.Host == entry.Host && old.Port == entry.Port {
			entry.Count, entry.FirstAt, dropped = old.Count+1, old.FirstAt, i
		} else if alike == maxLogged {
			dropped = i
		}
	}
	if dropped >= 0 {
		l.entries = slices.Delete(l.entries, dropped, dropped+1)
	}
	l.entries = append(l.entries, entry)
}
