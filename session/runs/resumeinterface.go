package runs

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// prepareResume is PrepareAgent for the conversation of a run.
func (m *Manager) prepareResume(
	ctx context.Context, caller session.Caller, params protocol.PrepareAgentParams,
) (result protocol.PrepareAgentResult, err error) {
	if params.Login {
		return result, errResumedLogin
	}
	earlier, err := m.conversationOf(ctx, caller, params.Sandbox, params.Agent)
	if err != nil {
		return result, err
	}
	// The run's arguments are checked later, since the user may give others.
	a, err := m.agentOf(caller, earlier)
	if err != nil {
		return result, err
	}
	l, err := m.joinEarlier(ctx, caller, earlier, protocol.CreateParams{Source: params.Source, Options: params.Options}, "the agent "+a.Name)
	if err != nil {
		return result, err
	}
	defer l.Release()
	if err := checkOpenOn(ctx, l, earlier); err != nil {
		return result, err
	}
	result, err = m.checkInterface(ctx, l, a, l.Sandbox.Path(m.relativeDir(earlier)))
	result.Run = earlier.ID
	return result, err
}

var errResumedLogin = protocol.Errorf(protocol.KindInvalidParams, "a login cannot resume a conversation")

// conversationOf returns the last run in the conversation of the run or sandbox that ref names, or else of the project's latest run.
// That run must have finished. agent is the one that the user expects, or "".
func (m *Manager) conversationOf(ctx context.Context, caller session.Caller, ref, agent string) (store.RunRecord, error) {
	if ref == "" {
		runs := slices.DeleteFunc(m.all(), func(run *Run) bool { return run.snapshot().Project != caller.Project() })
		if len(runs) == 0 {
			return store.RunRecord{}, protocol.Errorf(protocol.KindNotFound, "this project has had no run, so there is nothing to resume").
				WithHint("`berth agent` starts a new conversation")
		}
		ref = runs[len(runs)-1].id
	}
	run, err := m.Find(caller, ref)
	if err != nil {
		return store.RunRecord{}, err
	}
	return m.resumable(ctx, caller, m.lastOfConversation(run).id, agent)
}

// agentOf returns a run's agent with its model and effort, and without its arguments.
func (m *Manager) agentOf(caller session.Caller, run store.RunRecord) (settings.Agent, error) {
	file, _, err := m.sandboxes.Settings.Load(caller, "agents")
	if err != nil {
		return settings.Agent{}, err
	}
	return m.sandboxes.Settings.ChooseAgent(caller, file, protocol.AgentChoice{Agent: run.Agent, Model: run.Model, Effort: run.Effort})
}

// interfaceAgent returns the named agent with the user's arguments. If earlier is not zero, it is as that run had it.
func (m *Manager) interfaceAgent(caller session.Caller, name string, earlier store.RunRecord, args []string) (a settings.Agent, err error) {
	if earlier.ID == "" {
		a, err = m.sandboxes.Settings.NamedAgent(caller, name)
		a.Args = args
		return a, err
	}
	if len(args) == 0 {
		args = earlier.AgentArgs
		if recorded := strings.Join(args, " "); strings.Contains(recorded, redact.Mark) {
			return a, protocol.Errorf(protocol.KindInvalidParams, "the agent's arguments in %s had a secret, which was not kept", earlier.ID).
				WithHint("give them again: %s", recorded)
		}
	}
	a, err = m.agentOf(caller, earlier)
	a.Args = args
	return a, err
}

// execResumed is Exec for an interface that opens the conversation of a run.
func (m *Manager) execResumed(ctx context.Context, caller session.Caller, params protocol.StartParams) (*session.Process, error) {
	if params.Login {
		return nil, errResumedLogin
	}
	earlier, err := m.conversationOf(ctx, caller, params.Resume, params.Agent)
	if err != nil {
		return nil, err
	}
	l, err := m.joinEarlier(ctx, caller, earlier, protocol.CreateParams{Name: params.Sandbox}, "the agent "+earlier.Agent)
	if err != nil {
		return nil, err
	}
	defer l.Release()
	params.Agent, params.Cwd = earlier.Agent, cmp.Or(params.Cwd, m.relativeDir(earlier))
	return m.execIn(ctx, caller, l.Sandbox, params, earlier)
}

// checkOpenOn refuses if a run's agent is open on its interface with another conversation. A zero run passes.
func checkOpenOn(ctx context.Context, l *session.Lease, run store.RunRecord) error {
	if run.ID == "" {
		return nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	client, err := l.Guest(ctx)
	if err != nil {
		return err
	}
	open, _, err := client.WatchTerminals(ctx)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(open, func(t guest.TerminalStatus) bool { return t.Name == run.Agent && t.Label != run.ID }) {
		name := l.Sandbox.Record().Name
		return protocol.Errorf(protocol.KindBusy, "%s is open in %s already, with another conversation", run.Agent, name).
			WithHint("quit it there first; `berth agent %s --agent %s` brings it back", name, run.Agent)
	}
	return nil
}
