package agent

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// Terminal is the command line of its own interface, in a new conversation if that is "".
func (a Agent) Terminal(conversation string) []string {
	switch {
	case a.Adapter != nil:
		if a.Adapter.effortUnattended {
			a.Effort = ""
		}
		var resume []string
		if conversation != "" {
			resume = []string{a.Adapter.resumeFlag, conversation}
		}
		return slices.Concat(a.Command, resume, a.Adapter.interactive, a.choices(conversation), a.Args)
	case len(a.Interactive) > 0:
		return slices.Concat(a.Interactive, a.Args)
	}
	return slices.Concat(a.Command, a.Args)
}

// Additions are what berth adds to an agent in a place, besides arguments: the hooks with which its interface reports what it does,
// and whatever else those arguments rely on. They take the place of nothing of the user's.
type Additions struct {
	Env protocol.Env
	// Files have their contents by their absolute paths.
	Files map[string]string
}

// Additions returns those for a place.
func (a Agent) Additions(at Place) Additions {
	if a.Adapter == nil || a.Adapter.additions == nil {
		return Additions{}
	}
	return a.Adapter.additions(at)
}

// hook reports a state at one of an agent's events. matcher chooses among tools, and text has the paths for guest.RoleReport.
type hook struct {
	event, matcher string
	state          guest.State
	text           string
}

// The paths of a text in the input of a hook. A permission is for a tool and what it acts on.
const (
	questionText   = "tool_input"
	permissionText = "[tool_name,tool_input]"
)

func (h hook) command() string {
	words := []string{guest.Path, guest.Verb, guest.RoleReport, string(h.state)}
	for path := range strings.FieldsSeq(h.text) {
		words = append(words, quote(path))
	}
	return strings.Join(words, " ")
}

// hooksFile is a hooks.json, as claude and gemini read it.
func hooksFile(hooks []hook) string {
	events := map[string][]any{}
	for _, h := range hooks {
		group := map[string]any{"hooks": []any{map[string]any{"type": "command", "command": h.command()}}}
		if h.matcher != "" {
			group["matcher"] = h.matcher
		}
		events[h.event] = append(events[h.event], group)
	}
	text, _ := json.Marshal(map[string]any{"hooks": events}) // strings cannot fail
	return string(text) + "\n"
}

// reportFunction begins a plugin in JavaScript. It waits for each report, so that they arrive in order.
const reportFunction = `import { spawnSync } from 'node:child_process';
const report = (state, text) => {
  const options = { input: JSON.stringify({ text }), env: process.env, timeout: 5000 };
  spawnSync('` + guest.Path + `', ['` + guest.Verb + `', '` + guest.RoleReport + `', state, 'text'], options);
};
`

// Activity says what the status of an agent's interface means for the user, with the question or the failure.
func Activity(state guest.State, text string) (protocol.Activity, string) {
	switch state {
	case guest.StateWorking:
		return protocol.ActivityWorking, ""
	case guest.StateAsking:
		return protocol.ActivityNeedsInput, describeRequest(text)
	case guest.StateFailed:
		return protocol.ActivityFailed, clip(strings.TrimSpace(text), maxQuestion)
	case guest.StateEnded:
		if question, offer := findQuestion(text); question != "" && !offer {
			return protocol.ActivityNeedsInput, question
		}
	}
	return protocol.ActivityIdle, ""
}

// describeRequest words a questionText or a permissionText, which may have been cut short. Any other text stands.
func describeRequest(text string) string {
	request := gjson.Parse(text)
	switch {
	case strings.HasPrefix(text, `{"`):
		text = cmp.Or(toolQuestion(request), text)
	case strings.HasPrefix(text, `["`) && slices.Contains(askTools, request.Get("0").Str):
		text = toolQuestion(request.Get("1"))
	case strings.HasPrefix(text, `["`):
		text = "Allow " + strings.TrimSuffix(request.Get("0").Str+": "+summarize(request.Get("1")), ": ") + "?"
	}
	return clip(strings.TrimSpace(text), maxQuestion)
}
