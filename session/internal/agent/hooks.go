package agent

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// claudePlugin has claude's hooks. A plugin adds to all settings, whereas only the last --settings counts.
const claudePlugin = guest.OwnDir + "/claude-plugin"

var claudeHooks = []hook{
	{event: "UserPromptSubmit", state: guest.StatePrompted, text: "prompt"},
	{event: "PreToolUse", matcher: "AskUserQuestion", state: guest.StateAsking, text: questionText},
	{event: "PermissionRequest", state: guest.StateAsking, text: permissionText},
	{event: "Elicitation", state: guest.StateAsking, text: "message"},
	{event: "PostToolUse", state: guest.StateWorking},
	{event: "PostToolUseFailure", state: guest.StateWorking},
	{event: "Stop", state: guest.StateEnded, text: "last_assistant_message"},
	{event: "StopFailure", state: guest.StateFailed, text: "last_assistant_message error_details error"},
}

func claudeAdditions(at Place) Additions {
	if !at.Interface {
		return Additions{}
	}
	return Additions{Files: map[string]string{
		claudePlugin + "/.claude-plugin/plugin.json": `{"name": "berth", "description": "Tells berth when claude needs you"}` + "\n",
		claudePlugin + "/hooks/hooks.json":           hooksFile(claudeHooks),
	}}
}

// codexHooks has at most one for each event.
var codexHooks = []hook{
	{event: "UserPromptSubmit", state: guest.StatePrompted, text: "prompt"},
	{event: "PreToolUse", matcher: "request_user_input", state: guest.StateAsking, text: questionText},
	{event: "PermissionRequest", state: guest.StateAsking, text: permissionText},
	{event: "PostToolUse", state: guest.StateWorking},
	{event: "Stop", state: guest.StateEnded, text: "last_assistant_message"},
	{event: "Interrupt", state: guest.StateIdle},
}

var wordStart = lazy.Regexp(`\B[A-Z]`)

// codexHookSettings are for -c, which is a layer of settings whose hooks run beside those of the others. codex runs a hook only if
// it is trusted, by its place and a hash of its canonical JSON. These settings trust berth's hooks and no other.
func codexHookSettings() (settings []string) {
	// codex allows no more for Interrupt, and hashes the timeout that it uses.
	const timeout = 3
	var trusted []string
	for _, h := range codexHooks {
		event := strings.ToLower(wordStart().ReplaceAllString(h.event, "_$0"))
		group := fmt.Sprintf(`hooks=[{type="command",command=%s,timeout=%d}]`, tomlString(h.command()), timeout)
		identity := map[string]any{
			"event_name": event,
			"hooks":      []any{map[string]any{"type": "command", "command": h.command(), "timeout": timeout, "async": false}},
		}
		if h.matcher != "" {
			group += ",matcher=" + tomlString(h.matcher)
			identity["matcher"] = h.matcher
		}
		canonical, _ := json.Marshal(identity) // plain values cannot fail
		settings = append(settings, "hooks."+h.event+"=[{"+group+"}]")
		trusted = append(trusted,
			fmt.Sprintf(`"/<session-flags>/config.toml:%s:0:0"={trusted_hash="sha256:%x"}`, event, sha256.Sum256(canonical)))
	}
	return append(settings, "hooks.state={"+strings.Join(trusted, ",")+"}")
}

var geminiHooks = []hook{
	{event: "BeforeAgent", state: guest.StatePrompted, text: "prompt"},
	{event: "BeforeTool", matcher: "^ask_user$", state: guest.StateAsking, text: questionText},
	{event: "Notification", state: guest.StateAsking, text: "message"},
	{event: "AfterTool", state: guest.StateWorking},
	{event: "AfterAgent", state: guest.StateEnded, text: "prompt_response"},
}

// geminiImages is a command of gemini's that shows the model imagesDir. An @PATH in a prompt loads no image in version 0.72.
const geminiImages = "with-images"

// geminiAdditions is an extension, since gemini reads further settings only from files that root owns.
func geminiAdditions(at Place) Additions {
	dir := path.Join(cmp.Or(at.Env.Get(geminiHome), guest.Home), ".gemini/extensions/berth")
	files := map[string]string{
		dir + "/gemini-extension.json":              `{"name": "berth", "version": "1.0.0"}` + "\n",
		dir + "/commands/" + geminiImages + ".toml": "description = 'Used by berth for attachments'\nprompt = '@{" + imagesDir + "}'\n",
	}
	if at.Interface {
		files[dir+"/hooks/hooks.json"] = hooksFile(geminiHooks)
	}
	return Additions{Files: files}
}

const opencodePlugin = guest.OwnDir + "/opencode-activity.js"

// A subagent has a session of its own, whose turns are not the user's. Its questions are.
const opencodePluginText = reportFunction + `export const Berth = async () => {
  const children = new Set();
  let busy = false, said = '', failure;
  return {
    'chat.message': async ({ sessionID }, { parts }) => {
      if (children.has(sessionID)) return;
      [busy, said, failure] = [true, '', undefined];
      report('prompted', parts.find((part) => part.type === 'text' && !part.synthetic)?.text);
    },
    'experimental.text.complete': async ({ sessionID }, { text }) => {
      if (!children.has(sessionID)) said = text;
    },
    event: async ({ event: { type, properties: about } }) => {
      if (type === 'session.created' && about.info.parentID) children.add(about.info.id);
      else if (type === 'question.asked') report('asking', { questions: about.questions });
      else if (type === 'permission.asked') report('asking', [about.permission, { pattern: about.patterns?.join(' ') }]);
      else if (/^(question|permission)\.(replied|rejected)$/.test(type)) busy && report('working');
      else if (!busy || children.has(about?.sessionID)) return;
      else if (type === 'session.error') failure = about.error;
      else if (type === 'session.idle') {
        busy = false;
        if (failure?.name === 'MessageAbortedError') report('idle');
        else if (failure) report('failed', failure.data?.message ?? failure.name);
        else report('ended', said);
      }
    },
  };
};
`

// opencodeAdditions relies on opencode joining the lists of plugins in all its settings.
func opencodeAdditions(at Place) Additions {
	var settings map[string]any
	content, err := hujson.Standardize([]byte(cmp.Or(at.Env.Get(opencodeContent), "{}")))
	if !at.Interface || err != nil || json.Unmarshal(content, &settings) != nil || settings == nil {
		return Additions{} // it reports broken settings itself
	}
	plugins, _ := settings["plugin"].([]any)
	settings["plugin"] = append(plugins, "file://"+opencodePlugin)
	content, _ = json.Marshal(settings) // it came from JSON
	return Additions{Env: protocol.Env{opencodeContent + "=" + string(content)}, Files: map[string]string{opencodePlugin: opencodePluginText}}
}

const piActivity = guest.OwnDir + "/pi-activity.js"

const piActivityText = reportFunction + `export default (pi) => {
  let busy = false, last;
  pi.on('before_agent_start', ({ prompt }) => {
    [busy, last] = [true, undefined];
    report('prompted', prompt);
  });
  pi.on('message_end', ({ message }) => {
    if (message.role === 'assistant') last = message;
  });
  pi.on('ui_prompt_start', ({ title }) => void (busy && report('asking', title)));
  pi.on('ui_prompt_end', () => void (busy && report('working')));
  pi.on('agent_settled', ({ aborted }) => {
    busy = false;
    if (aborted || last?.stopReason === 'aborted') report('idle');
    else if (last?.stopReason === 'error') report('failed', last.errorMessage);
    else report('ended', last?.content.map((block) => block.text ?? '').join('\n'));
  });
};
`

func piAdditions(at Place) Additions {
	if !at.Interface {
		return Additions{}
	}
	return Additions{Files: map[string]string{piActivity: piActivityText}}
}
