package runs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// task is what a run is to do. It lives only in memory.
type task struct {
	settings.Loop
	id       string
	agent    settings.Agent
	template *prompt.Template
	// env is the run's own, for the agent and the prompt's commands.
	env      protocol.Env
	endHooks hostguard.Hooks
	// earlier is the run that this one resumes, or zero.
	earlier store.RunRecord
	// requestedAt comes before the set-up of a sandbox that is made for the run.
	requestedAt time.Time
}

// holder names the run in its sandbox's lease.
func (t task) holder() string { return "the agent " + t.agent.Name + " of " + t.id }

// runKeys are the config keys of a run that may need trust. Those of a sandbox are checked when one is made.
var runKeys = []string{"agents", "prompt_file", "merge", "max_iterations", "timeout", "hooks.host_run_end"}

// planTask checks all that can be checked without a sandbox, and gives params the config's values.
func (m *Manager) planTask(caller session.Caller, params *protocol.StartRunParams) (t task, err error) {
	t.requestedAt = now()
	file, home, err := m.sandboxes.Settings.Load(caller, runKeys...)
	if err != nil {
		return t, err
	}
	if params.Resume == "" {
		params.Label, params.Cwd = cmp.Or(params.Label, file.Label), cmp.Or(params.Cwd, file.Workdir)
	}
	if params.Prompt+params.Template+params.PromptFile == "" {
		params.Prompt = file.Prompt
		if file.PromptFile != "" {
			params.PromptFile = home.Absolute(file.PromptFile)
		}
	}
	if t.Loop, err = settings.ResolveLoop(file, *params); err != nil {
		return t, err
	}
	if !params.SkipHooks {
		t.endHooks = settings.RunEndHooks(file, home)
	}
	choice := params.AgentChoice
	if params.Resume != "" {
		if t.earlier, err = m.resumable(params.Resume, choice.Agent); err != nil {
			return t, err
		}
		choice.Agent = t.earlier.Agent
		choice.Model, choice.Effort = cmp.Or(choice.Model, t.earlier.Model), cmp.Or(choice.Effort, t.earlier.Effort)
		if len(params.AgentArgs) == 0 {
			params.AgentArgs = t.earlier.AgentArgs
			if strings.Contains(strings.Join(params.AgentArgs, " "), redact.Mark) {
				return t, protocol.Errorf(protocol.KindInvalidParams, "the agent's arguments in %s had a secret, which was not kept", t.earlier.ID).
					WithHint("give them again: %s", strings.Join(params.AgentArgs, " "))
			}
		}
	}
	if t.template, err = m.readPrompt(caller, *params, file.Args); err != nil {
		return t, err
	}
	if t.agent, err = m.sandboxes.Settings.ChooseAgent(caller, file, choice); err != nil {
		return t, err
	}
	t.agent.Args = params.AgentArgs
	if strings.ContainsRune(strings.Join(t.agent.Args, ""), 0) {
		return t, protocol.Errorf(protocol.KindInvalidParams, "an argument cannot hold a NUL byte")
	}
	// This does not warn of variables that are not set, because creating the sandbox does.
	t.env, err = caller.Reporting(nil).ResolveEnv(params.Env, nil)
	t.id, t.agent.OwnEnv = idPrefix+session.NewID()[:8], t.agent.OwnEnv.With(t.env...)
	return t, err
}

func (m *Manager) resumable(id, agent string) (store.RunRecord, error) {
	run, err := m.Find(id)
	if err != nil {
		return store.RunRecord{}, err
	}
	switch record := run.snapshot(); {
	case !run.isDone() && !run.adopted:
		return record, protocol.Errorf(protocol.KindBusy, "%s has not finished", id).WithHint("`berth wait %s` waits for it", id)
	case agent != "" && agent != record.Agent:
		return record, protocol.Errorf(protocol.KindInvalidParams, "%s is a conversation with %s, not with %s", id, record.Agent, agent)
	case record.Conversation == "":
		return record, protocol.Errorf(protocol.KindUnsupported, "%s named no conversation in %s, so there is none to resume", record.Agent, id).
			WithHint("start a new run; `berth run %s` does so in the same sandbox, if that is still there", id)
	default:
		return record, nil
	}
}

var errPromptTooLarge error = protocol.Errorf(protocol.KindInvalidParams, "the prompt is larger than %d MiB", prompt.MaxSize>>20)

func (m *Manager) readPrompt(caller session.Caller, params protocol.StartRunParams, args protocol.Env) (t *prompt.Template, err error) {
	given := slices.DeleteFunc([]string{params.Prompt, params.Template, params.PromptFile}, func(text string) bool { return text == "" })
	text := params.Prompt + params.Template
	if len(given) == 1 && params.PromptFile != "" {
		text, err = m.readPromptFile(caller.Absolute(params.PromptFile))
	} else if params.Template != "" {
		text, err = prompt.Decode("the template", []byte(text))
	}
	switch {
	case err != nil:
		return nil, err
	case len(given) > 1:
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a run takes a prompt or a prompt file, not both")
	case strings.TrimSpace(text) == "":
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt is empty").
			WithHint("give --prompt TEXT or --prompt-file FILE, or set prompt_file in the config")
	case len(text) > prompt.MaxSize:
		return nil, errPromptTooLarge
	case params.Prompt != "":
		if len(params.Args) > 0 {
			caller.Warn("an inline prompt is sent as it is, so its arguments are unused")
		}
		return prompt.Literal(text), nil
	}
	if t, err = prompt.Parse(text, args.With(params.Args...)); err != nil {
		return nil, err
	}
	// The config's arguments are for all prompts, so only the request's are reported.
	unused := slices.DeleteFunc(t.Unused, func(key string) bool {
		_, given := params.Args.Lookup(key)
		return !given
	})
	if len(unused) > 0 {
		caller.Warn("unused arguments, for which the prompt has no key: " + strings.Join(unused, ", "))
	}
	return t, nil
}

func (m *Manager) readPromptFile(name string) (string, error) {
	file, err := m.sandboxes.Guard.OpenFile(name)
	if err != nil {
		return "", fmt.Errorf("read the prompt file %s: %w", name, cmp.Or(errors.Unwrap(err), err))
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", protocol.Errorf(protocol.KindInvalidParams, "the prompt file %s is not a regular file", name)
	}
	const limit = 2*prompt.MaxSize + 4 // for UTF-16
	data, err := io.ReadAll(io.LimitReader(file, limit))
	if err != nil {
		return "", err
	}
	if len(data) == limit {
		return "", errPromptTooLarge
	}
	return prompt.Decode(name, data)
}
