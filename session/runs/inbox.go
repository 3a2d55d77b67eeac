package runs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/store"
)

// keepOrphans is how long the inbox has the failure of a run whose sandbox went with it, since nothing was written there.
const keepOrphans = 24 * time.Hour

// maxMessage bounds the question or the failure of an item, in bytes.
const maxMessage = 1 << 10

// Inbox lists what needs the user, oldest first. It starts no sandbox.
func (m *Manager) Inbox(ctx context.Context, caller session.Caller, params protocol.InboxParams) protocol.Inbox {
	ctx, cancel := context.WithTimeout(ctx, session.AdoptionTimeout)
	defer cancel()
	for _, run := range m.unfinished() {
		run.awaitAdoption(ctx)
	}
	sandboxes := slices.DeleteFunc(m.sandboxes.All(), func(s *session.Sandbox) bool {
		record := s.Record()
		return !record.HoldsName() || !params.All && record.Project != caller.Project()
	})
	var refreshing sync.WaitGroup
	for _, s := range sandboxes {
		if activity, _ := m.Activity(s); activity == protocol.ActivityReview || activity == protocol.ActivityIdle {
			refreshing.Go(func() { s.RefreshWork(ctx) })
		}
	}
	refreshing.Wait()
	items := []protocol.InboxItem{}
	for _, s := range sandboxes {
		for _, line := range m.linesOf(s) {
			items = append(items, line.InboxItem)
		}
	}
	for _, run := range m.all() {
		if record := run.snapshot(); (params.All || record.Project == caller.Project()) && m.isOrphan(record) {
			items = append(items, itemOf(record, record.ID))
		}
	}
	items = slices.DeleteFunc(items, func(item protocol.InboxItem) bool { return !item.Activity.NeedsUser() })
	slices.SortStableFunc(items, func(a, b protocol.InboxItem) int { return a.Since.Compare(b.Since) })
	return protocol.Inbox{Items: items}
}

// needsUser reports whether a run has ended in a failure or a question that still stands.
func needsUser(record store.RunRecord) bool {
	status := record.Status
	return !record.Dismissed && (status == protocol.RunFailed || status == protocol.RunInterrupted || status == protocol.RunNeedsInput)
}

// isOrphan reports whether a run needs the user, and no sandbox is there to show that.
func (m *Manager) isOrphan(record store.RunRecord) bool {
	if !record.Removed || !needsUser(record) || time.Since(record.EndedAt) > keepOrphans {
		return false
	}
	s := m.sandboxes.ByID(record.SandboxID)
	return s == nil || !s.Record().HoldsName()
}

// itemOf describes a run that needs the user. ref names it in a command.
func itemOf(record store.RunRecord, ref string) protocol.InboxItem {
	item := protocol.InboxItem{
		Sandbox: record.Sandbox, SandboxID: record.SandboxID, Project: record.Project, Run: record.ID,
		Activity: protocol.ActivityFailed, Title: record.Title, Message: cut(record.Error, maxMessage), Since: record.EndedAt,
	}
	switch {
	case record.Status == protocol.RunNeedsInput:
		item.Activity, item.Message, item.Next = protocol.ActivityNeedsInput, record.Question, []string{"send", ref, "ANSWER"}
	case record.Removed && !record.Resumable:
		item.Next = []string{"logs", record.ID}
	case record.Unmerged:
		item.Next = []string{"merge", ref}
	case record.Status == protocol.RunInterrupted:
		item.Next = []string{"send", ref, "continue"}
	default:
		item.Next = []string{"send", ref, "TEXT"}
	}
	return item
}

// reviewMessage says how much work a run has left.
func reviewMessage(record store.RunRecord) string {
	work := record.Work
	if work == nil || work.Files == 0 {
		return ""
	}
	files := fmt.Sprint(work.Files, " files")
	if work.Files == 1 {
		files = cmp.Or(work.Paths[0], "1 file")
	}
	return fmt.Sprintf("%s, +%d -%d", files, work.Added, work.Removed)
}
