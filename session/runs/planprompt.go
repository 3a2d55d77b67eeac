package runs

import (
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/prompt"
)

var errPromptTooLarge error = protocol.Errorf(protocol.KindInvalidParams, "the prompt is larger than %d MiB", prompt.MaxSize>>20)

// setPrompt finds the request's prompt, or else the config's. home stands in the user's own tree.
func (t *task) setPrompt(m *Manager, caller session.Caller, params protocol.StartRunParams, file config.File, home session.Caller) error {
	given := slices.DeleteFunc([]string{params.Prompt, params.Template, params.PromptFile}, func(text string) bool { return text == "" })
	switch {
	case len(given) > 1:
		return protocol.Errorf(protocol.KindInvalidParams, "a run takes a prompt or a prompt file, not both")
	case params.Task != "" && params.Prompt != "":
		return protocol.Errorf(protocol.KindInvalidParams, "a run takes a task or a prompt, not both")
	case len(given) == 1:
	case t.earlier.ID != "" && len(params.Args) == 0:
		// The config's prompt would begin the task again.
		params.Prompt, params.Task = params.Task, ""
		if params.Prompt == "" {
			params.Prompt = continuePrompt
		}
	case file.PromptFile != "":
		params.PromptFile = home.Absolute(file.PromptFile)
	case params.Task == "":
		params.Prompt = file.Prompt
	}
	text, err := m.promptText(caller, params)
	if err != nil {
		return err
	}
	t.request.Prompt, t.request.Literal, t.request.Args = text, params.Prompt != "", protocol.Env(file.Args).With(params.Args...)
	switch {
	case params.Task == "":
	case prompt.HasKey(text, prompt.Task):
		t.request.Args = t.request.Args.With(prompt.Task + "=" + params.Task)
	case len(given) > 0:
		return protocol.Errorf(protocol.KindInvalidParams, "the prompt file has no {{%s}} to put the task in", prompt.Task).
			WithHint("give one of the two")
	default:
		t.request.Prompt, t.request.Literal = params.Task, true
	}
	return t.checkPrompt(caller, params)
}

func (t *task) checkPrompt(caller session.Caller, params protocol.StartRunParams) error {
	switch {
	case strings.TrimSpace(t.request.Prompt) == "" || params.Task != "" && strings.TrimSpace(params.Task) == "":
		return protocol.Errorf(protocol.KindInvalidParams, "the prompt is empty").
			WithHint("give the task in quotes, as in `berth run \"fix the failing test\"`, or set prompt_file in the config")
	case len(t.request.Prompt) > prompt.MaxSize:
		return errPromptTooLarge
	case t.request.Literal && len(params.Args) > 0:
		caller.Warn("an inline prompt is sent as it is, so its arguments are unused")
	}
	template, err := t.request.template()
	if _, hasTask := t.request.Args.Lookup(prompt.Task); err != nil && !hasTask && prompt.HasKey(t.request.Prompt, prompt.Task) {
		return protocol.AsError(err).
			WithHint("give the task in quotes, as in `berth run \"fix the failing test\"`; a single word names a sandbox")
	}
	if err != nil {
		return err
	}
	t.prompt = strings.TrimSpace(template.Task())
	// The config's arguments are for all prompts, so only the request's are reported.
	unused := slices.DeleteFunc(template.Unused, func(key string) bool {
		_, given := params.Args.Lookup(key)
		return !given
	})
	if len(unused) > 0 {
		caller.Warn("unused arguments, for which the prompt has no key: " + strings.Join(unused, ", "))
	}
	return nil
}

// promptText reads whichever of the three sources params has.
func (m *Manager) promptText(caller session.Caller, params protocol.StartRunParams) (string, error) {
	if params.Template != "" {
		return prompt.Decode("the template", []byte(params.Template))
	}
	if params.PromptFile == "" {
		return params.Prompt, nil
	}
	const limit = 2*prompt.MaxSize + 4 // for UTF-16
	name := caller.Absolute(params.PromptFile)
	data, err := m.readFile("the prompt file", name, limit)
	if err != nil {
		return "", err
	}
	if len(data) == limit {
		return "", errPromptTooLarge
	}
	return prompt.Decode(name, data)
}
