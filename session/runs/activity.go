package runs

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/store"
)

// line is one line of work in a sandbox, with its activity: that of its main work tree, or of a task with a worktree of its own.
type line struct {
	protocol.InboxItem
	// task is the branch of that worktree, or "".
	task string
}

// urgency orders the activities. A sandbox, or a line with several agents, shows the first that it has.
var urgency = []protocol.Activity{
	protocol.ActivityNeedsInput, protocol.ActivityFailed, protocol.ActivityWorking, protocol.ActivityReview, protocol.ActivityIdle,
}

func byUrgency(a, b line) int {
	return slices.Index(urgency, a.Activity) - slices.Index(urgency, b.Activity)
}

// Activity implements session.Agents.
func (m *Manager) Activity(s *session.Sandbox) (protocol.Activity, string) {
	lines := m.linesOf(s)
	// Of those that are as urgent, the latest gives the title.
	slices.Reverse(lines)
	first := slices.MinFunc(lines, byUrgency)
	if !s.Record().HoldsName() {
		return protocol.ActivityIdle, first.Title
	}
	return first.Activity, first.Title
}

// linesOf returns the main line, and then the tasks. It reads only memory.
func (m *Manager) linesOf(s *session.Sandbox) []line {
	byTask, tasks := map[string][]*Run{"": nil}, []string{""}
	all := m.runsIn(s.ID())
	for _, run := range all {
		if _, known := byTask[run.task]; !known {
			tasks = append(tasks, run.task)
		}
		byTask[run.task] = append(byTask[run.task], run)
	}
	sandbox := s.Record()
	var lines []line
	for _, task := range tasks {
		ref := sandbox.Name
		if runs := byTask[task]; len(runs) > 0 && len(tasks) > 1 {
			ref = runs[len(runs)-1].id
		}
		found := lineOfRuns(s, byTask[task], ref)
		if task == "" {
			found = withInterfaces(found, m.interfaceStates(s.ID()), sandbox.Name)
		}
		found.task, found.Sandbox, found.SandboxID, found.Project = task, sandbox.Name, sandbox.ID, sandbox.Project
		lines = append(lines, found)
	}
	return lines
}

// lineOfRuns goes by the runs that are under way, or else by the last one and the work that has not landed. ref names them in a command.
func lineOfRuns(s *session.Sandbox, runs []*Run, ref string) line {
	var last store.RunRecord
	var working []line
	for i, run := range slices.Backward(runs) {
		if i < len(runs)-1 && run.isDone() {
			continue
		}
		record := run.snapshot()
		if record.EndedAt.IsZero() {
			working = append(working, run.workingLine(record))
		} else if i == len(runs)-1 {
			last = record
		}
	}
	if len(working) > 0 {
		return slices.MinFunc(working, byUrgency)
	}
	if needsUser(last) && !hasLanded(last, s) {
		return line{InboxItem: itemOf(last, ref)}
	}
	item := protocol.InboxItem{Run: last.ID, Activity: protocol.ActivityIdle, Title: last.Title, Next: []string{"diff", ref}}
	if since := unlandedSince(s, last); !since.IsZero() {
		item.Activity, item.Since = protocol.ActivityReview, latest(since, last.EndedAt)
		if !since.After(last.EndedAt) {
			item.Message = reviewMessage(last)
		}
	}
	return line{InboxItem: item}
}

func latest(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// unlandedSince is zero if the line of work has nothing to review.
func unlandedSince(s *session.Sandbox, last store.RunRecord) time.Time {
	switch sandbox := s.Record(); {
	case last.Task != "" && s.TaskHasWork(last.Task):
		return last.EndedAt
	case last.Task != "":
		return time.Time{}
	case sandbox.SharesUserTree() && (sandbox.LastAgent == "" || hasLanded(last, s)):
		return time.Time{} // the changes are the user's own
	}
	return s.UnlandedSince()
}

func (run *Run) workingLine(record store.RunRecord) line {
	item := protocol.InboxItem{Run: record.ID, Activity: protocol.ActivityWorking, Title: record.Title, Since: record.StartedAt}
	if in := run.inputs.Load(); in != nil && record.Status == protocol.RunWaiting {
		if missing, offered := in.missing(); offered && len(missing) > 0 && record.WaitingFor == keysReason(missing) {
			item.Activity, item.Since, item.Next = protocol.ActivityNeedsInput, run.manager.started, []string{"wait", record.ID}
			item.Message = keysRemedy(missing)
		}
	}
	return line{InboxItem: item}
}

// withInterfaces lays the agents that are open on their own interfaces over a line.
func withInterfaces(l line, states []interfaceState, sandbox string) line {
	for _, state := range states {
		own := line{InboxItem: protocol.InboxItem{
			Run: state.Run, Activity: state.Activity, Title: cmp.Or(state.Title, l.Title), Message: cut(state.Message, maxMessage),
			Since: state.Since, Next: []string{"agent", sandbox, "--agent", state.Agent},
		}}
		if byUrgency(own, l) < 0 {
			l = own
		} else if l.Activity == protocol.ActivityReview || l.Activity == protocol.ActivityIdle {
			l.Title, l.Since, l.Message = own.Title, latest(l.Since, own.Since), ""
		}
	}
	return l
}

// activityChanged is called when an agent on its own interface has changed its state.
func (m *Manager) activityChanged(s *session.Sandbox) {
	states := m.interfaces.states(s.ID())
	// The user has turned to the sandbox, so what an earlier run has left there is no news to them.
	for _, run := range m.runsIn(s.ID()) {
		if len(states) > 0 && run.task == "" && run.isDone() && run.snapshot().EndedAt.Before(states[0].Since) {
			run.dismiss()
		}
	}
	s.Announce()
	if !slices.ContainsFunc(states, func(state interfaceState) bool { return state.Activity == protocol.ActivityWorking }) {
		m.sandboxes.Workers.Go(func() { s.LookForWork(m.sandboxes.Workers.Ctx) })
	}
}

// announce publishes the activity of a run's sandbox.
func (m *Manager) announce(run *Run) {
	if s := m.sandboxes.ByID(run.sandboxID); s != nil {
		s.Announce()
	}
}

// Announced implements session.Agents.
func (m *Manager) Announced(s *session.Sandbox) {
	for _, run := range m.runsIn(s.ID()) {
		run.noteFate(s)
	}
	for _, item := range m.attention.compare(s.ID(), m.linesOf(s)) {
		if s.Record().HoldsName() || item.Activity == protocol.ActivityFailed {
			m.callUser(s, item)
		}
	}
	isGone := !s.Record().HoldsName() || m.sandboxes.ByID(s.ID()) == nil
	if isGone && !slices.ContainsFunc(m.runsIn(s.ID()), (*Run).hasNotEnded) {
		m.attention.forget(s.ID())
	}
}

func (run *Run) hasNotEnded() bool { return run.snapshot().EndedAt.IsZero() }
