package runs

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// task is a request for a run, checked as far as that can be done without a sandbox.
type task struct {
	id      string
	plan    store.RunPlan
	request request
	agent   settings.Agent
	files   []attachment
	// prompt is what it asks for in the user's own words, and title names that.
	prompt, title string
	// branch is that of the git worktree that it is to have to itself, if any.
	branch string
	// notice is for the start of its log.
	notice string
	// earlier is the run that this one goes on from, or zero.
	earlier store.RunRecord
	// requestedAt comes before the set-up of a sandbox that is made for the run.
	requestedAt time.Time
}

// holder names the run in its sandbox's lease.
func (t task) holder() string { return holderOf(t.agent.Name, t.id) }

// maxPrompt is how much of its prompt a run's record keeps, in bytes.
const maxPrompt = 8 << 10

// record is that of the run before it has been placed in its sandbox.
func (t task) record(sandbox store.Record, label, logPath string) store.RunRecord {
	return store.RunRecord{
		Run: protocol.Run{
			ID: t.id, Sandbox: sandbox.Name, SandboxID: sandbox.ID, Project: sandbox.Project, Agent: t.agent.Name, Model: t.agent.Model,
			Label: label, Title: t.title, Follows: t.earlier.ID, Status: protocol.RunRunning, MaxIterations: t.plan.Iterations,
			Commits: []protocol.Commit{}, LogPath: logPath, StartedAt: now(),
		},
		Plan: t.plan, Progress: store.RunProgress{Step: store.StepQueue, RequestedAt: t.requestedAt},
		Task: t.branch, Workspace: sandbox.Workspace, Effort: t.agent.Effort, Conversation: t.earlier.Conversation, Tally: t.earlier.Tally,
	}
}

// runKeys are the config keys of a run that may need trust. Those of a sandbox are checked when one is made.
var runKeys = []string{
	"agents", "prompt_file", "merge", "max_iterations", "timeout", "max_fixes", "max_tokens", "max_runs",
	"hooks.host_run_end", "hooks.host_attention",
}

// planTask checks all that can be checked without a sandbox, and gives params the config's values.
func (m *Manager) planTask(caller session.Caller, params *protocol.StartRunParams, earlier store.RunRecord) (t task, err error) {
	t = task{id: idPrefix + session.NewID()[:8], requestedAt: now(), earlier: earlier}
	file, home, err := m.sandboxes.Settings.Load(caller, runKeys...)
	if err != nil {
		return t, err
	}
	if earlier.ID == "" {
		params.Label, params.Cwd = cmp.Or(params.Label, file.Label), cmp.Or(params.Cwd, file.Workdir)
	}
	if t.plan, err = settings.ResolvePlan(file, *params); err != nil {
		return t, err
	}
	if !params.SkipHooks {
		t.request.EndHooks = settings.RunEndHooks(file, home)
	}
	if err := t.setPrompt(m, caller, *params, file, home); err != nil {
		return t, err
	}
	if err := t.setAgent(m, caller, *params, file); err != nil {
		return t, err
	}
	t.plan.AwaitsSignal = earlier.Plan.AwaitsSignal && earlier.CompletionSignal == ""
	secrets := slices.Concat(redact.InEnv(slices.Concat(caller.Env, file.Env, t.agent.OwnEnv)), m.sandboxes.Logins.Secrets())
	if err := validateChecks(params.Checks, secrets); err != nil {
		return t, err
	}
	for _, entry := range params.Env {
		if name, _, hasValue := strings.Cut(entry, "="); hasValue && redact.Text(entry, secrets) != entry {
			t.plan.Withheld = append(t.plan.Withheld, name)
		} else {
			t.plan.Passed = append(t.plan.Passed, entry)
		}
	}
	// The title names a sandbox and a branch, so it must not have a key that the user has pasted.
	t.prompt, params.Label = redact.Text(t.prompt, secrets), redact.Text(params.Label, secrets)
	t.title = cmp.Or(earlier.Title, checkout.TitleOf(t.prompt))
	t.files, err = m.readAttachments(caller, params.Attach)
	return t, err
}

// validateChecks refuses a key in a check, since the sandbox's record keeps the command until the work has landed.
func validateChecks(checks, secrets []string) error {
	for _, check := range checks {
		if strings.TrimSpace(check) == "" || strings.ContainsRune(check, 0) {
			return protocol.Errorf(protocol.KindInvalidParams, "a check needs a command")
		}
		if slices.ContainsFunc(secrets, func(secret string) bool { return len(secret) >= minSealed && strings.Contains(check, secret) }) {
			return protocol.Errorf(protocol.KindInvalidParams, "the check `%s` has a secret in it", redact.Text(check, secrets)).
				WithHint("write $NAME in single quotes, and give the sandbox that variable with --env NAME")
		}
	}
	return nil
}

// setAgent chooses the agent. That of an earlier run goes on as it was, and else the last one of a named sandbox comes before others.
func (t *task) setAgent(m *Manager, caller session.Caller, params protocol.StartRunParams, file config.File) (err error) {
	choice := params.AgentChoice
	if t.earlier.ID != "" {
		choice.Agent = t.earlier.Agent
		choice.Model, choice.Effort = cmp.Or(choice.Model, t.earlier.Model), cmp.Or(choice.Effort, t.earlier.Effort)
		if len(params.AgentArgs) == 0 {
			params.AgentArgs = t.earlier.AgentArgs
			if strings.Contains(strings.Join(params.AgentArgs, " "), redact.Mark) {
				return protocol.Errorf(protocol.KindInvalidParams, "the agent's arguments in %s had a secret, which was not kept", t.earlier.ID).
					WithHint("give them again, after `berth run --resume %s --`: %s", t.earlier.ID, strings.Join(params.AgentArgs, " "))
			}
		}
	}
	choice.Agent = cmp.Or(choice.Agent, m.lastAgentIn(caller, params.Sandbox, file))
	if t.agent, err = m.sandboxes.Settings.ChooseAgent(caller, file, choice); err != nil {
		return err
	}
	t.agent.Args = params.AgentArgs
	if strings.ContainsRune(strings.Join(t.agent.Args, ""), 0) {
		return protocol.Errorf(protocol.KindInvalidParams, "an argument cannot hold a NUL byte")
	}
	// This does not warn of variables that are not set, because creating the sandbox does.
	t.request.Env, err = caller.Reporting(nil).ResolveEnv(params.Env, nil)
	t.agent.OwnEnv = t.agent.OwnEnv.With(t.request.Env...)
	t.request.Agent = storeAgent(t.agent)
	return err
}

// lastAgentIn is the agent that was last started in a sandbox, unless the config names one. It is "" if there is none.
func (m *Manager) lastAgentIn(caller session.Caller, ref string, file config.File) string {
	s, err := m.Sandbox(session.Passively(context.Background(), true), caller, ref)
	if err != nil || file.Agent != "" || !slices.Contains(settings.AgentNames(file), s.Record().LastAgent) {
		return ""
	}
	return s.Record().LastAgent
}

// resumable returns a finished run that has a conversation.
func (m *Manager) resumable(ctx context.Context, caller session.Caller, ref, agent string) (store.RunRecord, error) {
	run, err := m.Find(caller, ref)
	if err != nil {
		return store.RunRecord{}, err
	}
	run.awaitAdoption(ctx)
	switch record := run.snapshot(); {
	case record.EndedAt.IsZero():
		return record, protocol.Errorf(protocol.KindBusy, "%s has not finished", run.id).
			WithHint("`berth send %s TEXT` queues a message for it, and `berth wait %[1]s` waits for it", run.id)
	case agent != "" && agent != record.Agent:
		return record, protocol.Errorf(protocol.KindInvalidParams, "%s is a conversation with %s, not with %s", run.id, record.Agent, agent)
	case record.Conversation == "":
		return record, protocol.Errorf(protocol.KindUnsupported, "%s named no conversation in %s, so there is none to resume",
			record.Agent, run.id).WithHint("`berth send %s TEXT` starts it again in the same sandbox, if that is still there", run.id)
	default:
		return record, nil
	}
}
