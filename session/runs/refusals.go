package runs

import (
	"cmp"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

// maxRefused bounds the destinations that a run's record names.
const maxRefused = 20

// noteRefusals records what the sandbox was kept from. It reads the sandbox's own log, since the
// announcements that go into the run's are thinned out, and miss those of the set-up.
func (w *worker) noteRefusals() {
	sandbox, since := w.lease.Sandbox.Record(), cmp.Or(w.progress().RequestedAt, w.snapshot().StartedAt)
	entries := w.lease.Sandbox.Network.RefusedSince(since)
	if len(entries) == 0 {
		return
	}
	refused := &protocol.RunRefusals{Entries: slices.Clone(entries[:min(len(entries), maxRefused)]), More: max(0, len(entries)-maxRefused)}
	for i, entry := range refused.Entries {
		// The sandbox chooses the name, and may have put a secret in it.
		if host := w.redact(entry.Host); host != entry.Host {
			refused.Entries[i].Host, refused.Entries[i].Reason, refused.Entries[i].Rule = host, w.redact(entry.Reason), ""
		}
	}
	allowed := sandbox.Flags.Allow
	if !sandbox.Listed {
		allowed = []string{"*"} // a list of the refused rules alone would close every public host
	}
	w.update(func(r *store.RunRecord) { r.Refused, r.Allowed = refused, allowed })
}

// describeRefusals adds the commands that work now. s is the run's sandbox, or nil if that has been deleted.
func describeRefusals(record store.RunRecord, s *session.Sandbox) *protocol.RunRefusals {
	if record.Refused == nil {
		return nil
	}
	refused := *record.Refused
	var rules []string
	for _, entry := range refused.Entries {
		if entry.Rule != "" {
			rules = config.Union(rules, []string{entry.Rule})
		}
	}
	// A removed sandbox comes back, with its rules, when the run is resumed.
	if s != nil && (s.Record().HoldsName() || record.Resumable) {
		for _, rule := range rules {
			refused.Commands = append(refused.Commands, []string{"net", "allow", record.ID, rule})
		}
	} else if len(rules) > 0 {
		command := []string{"run", "--agent", record.Agent}
		for _, rule := range config.Union(record.Allowed, rules) {
			command = append(command, "--allow", rule)
		}
		refused.Commands = [][]string{command}
	}
	return &refused
}
