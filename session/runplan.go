package session

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

// planTask checks all that can be checked without a sandbox, and gives params the config's values.
func (r *Registry) planTask(caller Caller, params *protocol.StartRunParams) (t task, err error) {
	file, home, err := r.loadConfig(caller, runKeys...)
	if err != nil {
		return t, err
	}
	if params.Resume == "" {
		params.Label, params.Cwd = cmp.Or(params.Label, file.Label), cmp.Or(params.Cwd, file.Workdir)
	}
	if params.Prompt+params.Template+params.PromptFile == "" {
		if params.Prompt = file.Prompt; file.PromptFile != "" {
			params.PromptFile = home.absolute(file.PromptFile, home.dir)
		}
	}
	if t, err = planLoop(file, *params); err != nil {
		return t, err
	}
	if !params.SkipHooks {
		t.atEnd = planHostHooks("host_run_end", file, file.Hooks.HostRunEnd, home)
	}
	choice := params.AgentChoice
	if params.Resume != "" {
		if t.earlier, err = r.resumable(params.Resume, choice.Agent); err != nil {
			return t, err
		}
		choice = protocol.AgentChoice{Agent: t.earlier.Agent, Model: cmp.Or(choice.Model, t.earlier.Model), Effort: cmp.Or(choice.Effort, t.earlier.Effort)}
	}
	if t.template, err = r.readPrompt(caller, *params, file.Args); err != nil {
		return t, err
	}
	if t.agent, err = r.chooseAgent(caller, file, choice); err != nil {
		return t, err
	}
	// Create says which variables are not set.
	t.env, err = caller.Reporting(nil).resolveEnv(params.Env, nil)
	t.caller, t.agent.env = caller, t.agent.env.With(t.env...)
	return t, err
}

func planLoop(file config.File, params protocol.StartRunParams) (task, error) {
	t := task{iterations: cmp.Or(params.MaxIterations, file.MaxIterations, 1), signals: []string{defaultSignal}, mergeAfter: protocol.On(cmp.Or(params.Merge, file.Merge))}
	for _, signals := range [][]string{file.CompletionSignals, params.CompletionSignals} {
		if len(signals) > 0 {
			t.signals = signals
		}
	}
	t.idle = cmp.Or(time.Duration(params.IdleTimeoutMs)*time.Millisecond, file.IdleTimeout.Duration, defaultIdle)
	t.timeout = cmp.Or(time.Duration(params.TimeoutMs)*time.Millisecond, file.Timeout.Duration)
	times := []int64{params.IdleTimeoutMs, params.TimeoutMs}
	switch {
	case params.MaxWaitMs != nil:
		t.maxWait, times = time.Duration(*params.MaxWaitMs)*time.Millisecond, append(times, *params.MaxWaitMs)
	case file.MaxWait != nil:
		t.maxWait = file.MaxWait.Duration
	case t.iterations > 1:
		t.maxWait = loopMaxWait
	default:
		t.maxWait = singleMaxWait
	}
	invalid := func(message string) error { return protocol.Errorf(protocol.KindInvalidParams, "%s", message) }
	switch {
	case t.iterations < 1:
		return t, invalid("a run needs at least one iteration")
	case slices.Min(times) < 0 || slices.Max(times) > maxTimeoutMs:
		return t, invalid("a timeout or a wait must be between zero and ten years")
	case slices.ContainsFunc(t.signals, func(signal string) bool {
		return strings.TrimSpace(signal) == "" || strings.ContainsAny(signal, "\r\n")
	}):
		return t, invalid("a completion signal must be one line of text")
	case len(params.Label) > maxLabel:
		return t, invalid(fmt.Sprintf("a label has at most %d bytes", maxLabel))
	}
	return t, nil
}

func (r *Registry) resumable(id, agent string) (store.RunRecord, error) {
	run, err := r.FindRun(id)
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
			WithHint("start a new run in the sandbox %s", record.Sandbox)
	default:
		return record, nil
	}
}

func (r *Registry) readPrompt(caller Caller, params protocol.StartRunParams, configured protocol.Env) (t *prompt.Template, err error) {
	given := slices.DeleteFunc([]string{params.Prompt, params.Template, params.PromptFile}, func(text string) bool { return text == "" })
	text := params.Prompt + params.Template
	if len(given) == 1 && params.PromptFile != "" {
		text, err = r.readPromptFile(caller.absolute(params.PromptFile, caller.dir))
	} else if params.Template != "" {
		text, err = prompt.Decode("the template", []byte(text))
	}
	switch {
	case err != nil:
		return nil, err
	case len(given) > 1:
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a run takes a prompt or a prompt file, not both")
	case strings.TrimSpace(text) == "":
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt is empty").WithHint("give --prompt TEXT or --prompt-file FILE, or set prompt_file in the config")
	case len(text) > prompt.MaxSize:
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt is larger than %d MiB", prompt.MaxSize>>20)
	case params.Prompt != "":
		if len(params.Args) > 0 {
			r.onHost(caller).Warn("an inline prompt is sent as it is, so its arguments are unused")
		}
		return prompt.Literal(text), nil
	}
	if t, err = prompt.Parse(text, configured.With(params.Args...)); err != nil {
		return nil, err
	}
	// The config's are for all prompts.
	if unused := slices.DeleteFunc(t.Unused, func(key string) bool { _, given := params.Args.Lookup(key); return !given }); len(unused) > 0 {
		caller.warn("unused arguments, for which the prompt has no key: " + strings.Join(unused, ", "))
	}
	return t, nil
}

func (r *Registry) readPromptFile(name string) (string, error) {
	file, err := r.openHostFile(name)
	if err != nil {
		return "", fmt.Errorf("read the prompt file %s: %w", name, cmp.Or(errors.Unwrap(err), err))
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", protocol.Errorf(protocol.KindInvalidParams, "the prompt file %s is not a regular file", name)
	}
	data, err := io.ReadAll(io.LimitReader(file, 2*prompt.MaxSize+4))
	if err != nil {
		return "", err
	}
	return prompt.Decode(name, data)
}
