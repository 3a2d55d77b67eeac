package runs

import "github.com/berth/berth/session"

// TaskOf returns the branch of the git worktree that a run has to itself, if ref is the id of such a run, and else "".
func (m *Manager) TaskOf(caller session.Caller, ref string) string {
	if run := m.meantBy(caller, ref); run != nil {
		return run.snapshot().Task
	}
	return ""
}
