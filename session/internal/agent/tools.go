package agent

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
)

const (
	// maxSummary bounds the account of a tool's input, and maxResult that of its output.
	maxSummary, maxResult = 2 << 10, 4 << 10
	// maxID bounds the name of a tool, and the id of a call or a message.
	maxID = 200
	// maxOpenCalls bounds the calls that are remembered until their results come.
	maxOpenCalls = 1024
)

// askTools are the tools with which claude, codex, gemini and opencode ask the user.
var askTools = []string{"AskUserQuestion", "request_user_input", "ask_user", "question"}

// toolResult is how a call of a tool went.
type toolResult struct {
	text   string
	failed bool
	// exitCode counts only if it is a number.
	exitCode gjson.Result
}

// summarize returns what a tool acts on, or else its whole input.
func summarize(input gjson.Result) string {
	for _, field := range []string{"command", "cmd", "file_path", "filePath", "path", "pattern", "query", "url", "description"} {
		if text := input.Get(field).Str; text != "" {
			return text
		}
	}
	return input.Raw
}

func (s *Stream) call(id, tool string, input gjson.Result) {
	// A part of the line would keep all of it in memory.
	id, tool = strings.Clone(clip(id, maxID)), strings.Clone(clip(tool, maxID))
	if s.openCalls == nil || len(s.openCalls) >= maxOpenCalls {
		s.openCalls = map[string]string{}
	}
	s.openCalls[id] = tool
	if slices.Contains(askTools, tool) {
		s.asked = toolQuestion(input)
	}
	s.send(protocol.RunEvent{Type: protocol.EventToolCall, Tool: tool, Call: id, Text: clip(summarize(input), maxSummary)})
	s.ended, s.refusals, s.lastError, s.called = false, 0, "", true
}

// toolOf returns the tool of a call that has no result yet, or "".
func (s *Stream) toolOf(id string) string { return s.openCalls[clip(id, maxID)] }

func (s *Stream) result(id string, result toolResult) {
	event := protocol.RunEvent{Type: protocol.EventToolResult, Tool: s.toolOf(id), Call: clip(id, maxID), Failed: result.failed}
	delete(s.openCalls, event.Call)
	event.Text = clipMiddle(strings.TrimRight(result.text, "\r\n"), maxResult)
	if result.exitCode.Type == gjson.Number {
		code := int(int32(result.exitCode.Int()))
		event.ExitCode, event.Failed = &code, event.Failed || code != 0
	}
	if slices.Contains(askTools, event.Tool) && !event.Failed {
		s.asked = ""
	}
	s.send(event)
}

// contentText reads a text, or a list of blocks as the models' APIs and MCP have them.
func contentText(content gjson.Result) string {
	if !content.IsArray() {
		return content.Str
	}
	var text strings.Builder
	content.ForEach(func(_, block gjson.Result) bool {
		if words := block.Get("text"); words.Exists() {
			text.WriteString(words.Str + "\n")
		} else if kind := block.Get("type").Str; kind != "" {
			text.WriteString("[" + kind + "]\n")
		}
		return true
	})
	return text.String()
}

// clipMiddle keeps the start and the end of a text. It cuts between words where it can, since half of a secret would not be redacted.
func clipMiddle(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	start, end := text[:limit/2], text[len(text)-limit/2:]
	if i := strings.LastIndexAny(start, " \t\n"); i >= len(start)/2 {
		start = start[:i]
	}
	if i := strings.IndexAny(end, " \t\n"); i >= 0 && i < len(end)/2 {
		end = end[i+1:]
	}
	return strings.ToValidUTF8(start, "") + "\n…\n" + strings.ToValidUTF8(end, "")
}
