package session

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
)

// NetLog lists the destinations that the sandbox has tried, or those that a rule matches.
func (s *Sandbox) NetLog(_ context.Context, _ Caller, text string) (protocol.NetEntries, error) {
	entries := s.traffic.load(s).Entries()
	if text == "" {
		return protocol.NetEntries{Entries: entries}, nil
	}
	rule, err := egress.ParseRule(text)
	return protocol.NetEntries{Entries: slices.DeleteFunc(entries, func(entry protocol.NetEntry) bool { return !rule.Covers(ruleFor(entry)) })}, err
}

func ruleFor(entry protocol.NetEntry) egress.Rule {
	rule, _ := egress.ParseRule(egress.Target{Host: entry.Host, Port: entry.Port}.String()) // every target is one
	return rule
}

// Within refusalPause a refusal is told of once, and no more than maxRefusalNews are.
const (
	refusalPause   = 30 * time.Second
	maxRefusalNews = 20
	// logSaveDelay is how far the saved log may lag behind.
	logSaveDelay = 2 * time.Second
)

// traffic is what a sandbox has tried to reach.
type traffic struct {
	loaded sync.Once
	log    egress.Log

	mu     sync.Mutex           // guards the rest
	told   map[string]time.Time // by port and reason
	saving *time.Timer
}

func (t *traffic) load(s *Sandbox) *egress.Log {
	t.loaded.Do(func() {
		entries, err := s.registry.store.NetLog(s.ID())
		s.logFailure("read the network log", err)
		t.log.Load(entries)
	})
	return &t.log
}

func (s *Sandbox) noteAttempt(entry protocol.NetEntry) {
	t, at := &s.traffic, now()
	t.load(s).Add(entry, at)
	t.mu.Lock()
	if t.saving == nil {
		t.saving = time.AfterFunc(logSaveDelay, s.saveNetLog)
	}
	isNews := entry.Verdict == protocol.NetRefused && t.isNews(fmt.Sprint(entry.Port, entry.Reason), at)
	t.mu.Unlock()
	if !isNews {
		return
	}
	record := s.snapshot()
	refusal := protocol.NetRefusal{Sandbox: record.Name, Host: entry.Host, Port: entry.Port, Reason: entry.Reason, Rule: entry.Rule}
	s.registry.observers.publish(record.Project, Event{Refusal: &refusal})
	for _, run := range s.workingRuns() {
		select {
		case run.refusals <- refusal:
		default: // it is in the log
		}
	}
}

func (t *traffic) isNews(refusal string, at time.Time) bool {
	for old, when := range t.told {
		if at.Sub(when) > refusalPause {
			delete(t.told, old)
		}
	}
	if _, recent := t.told[refusal]; recent || len(t.told) >= maxRefusalNews {
		return false
	}
	t.told[refusal] = at
	return true
}

// saveNetLog writes the log if it has changed.
func (s *Sandbox) saveNetLog() {
	s.saving.Lock()
	defer s.saving.Unlock()
	t := &s.traffic
	t.mu.Lock()
	pending := t.saving
	t.saving = nil
	t.mu.Unlock()
	if pending != nil && !s.isPurged() {
		pending.Stop()
		s.logFailure("save the network log", s.registry.store.SaveNetLog(s.ID(), t.log.Entries()))
	}
}
