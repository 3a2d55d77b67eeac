package agent

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

// found is all that a stream made of an agent's output.
type found struct {
	Outcome
	conversation string
	// events have one line each, since lines that arrive together share an event.
	events []protocol.RunEvent
}

func scan(t *testing.T, a Agent, output []byte, piece int) (h found) {
	s := a.NewStream("Say DONE.", []string{"DONE"}, func(event protocol.RunEvent) {
		if _, err := json.Marshal(event); err != nil || len(event.Text) > maxText+len("…") || len(event.Tool) > 200+len("…") {
			t.Errorf("an event of %d bytes for a tool of %d: %v", len(event.Text), len(event.Tool), err)
		}
		if u := event.Usage; u != nil && (min(u.InputTokens, u.OutputTokens, u.CacheReadTokens, u.CacheWriteTokens) < 0 || u.CostUSD < 0) {
			t.Errorf("a usage of %+v", u)
		}
		for line := range strings.SplitSeq(event.Text, "\n") {
			event.Text = line
			h.events = append(h.events, event)
		}
	})
	for part := range slices.Chunk(output, piece) {
		_, _ = s.Stdout().Write(part) // it never fails
	}
	h.Outcome, h.conversation = s.End(&protocol.ExitStatus{}), s.Conversation()
	return h
}

// In an input, @@ stands for a text that is long enough to reach the limits.
func FuzzStream(f *testing.F) {
	adapters := append([]*Adapter{nil}, BuiltIn...)
	for _, seed := range []string{
		"plain words\r\nSay DONE.\nDONE", "@@\n{",
		`{"type":"system","session_id":"--flag"}
{"type":"assistant","message":{"content":[{"type":"text","text":"@@DONE"},{"type":"tool_use","name":"@@","input":{"command":"@@"}}]}}
{"type":"result","result":"DONE","session_id":"a-1","total_cost_usd":1e999,"usage":{"input_tokens":-1,"output_tokens":1e30}}`,
		`{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":99999999999999}}
{"type":"result","is_error":true,"result":"@@"}`,
		`{"type":"thread.started","thread_id":"t"}
{"type":"item.completed","item":{"type":"agent_message","text":"DONE"}}
{"type":"error","message":"Reconnecting 401"}
{"type":"turn.completed","usage":{"input_tokens":1,"cached_input_tokens":5}}`,
		`{"type":"text","sessionID":"s","part":{"text":"a\nb"}}
{"type":"step_finish","part":{"reason":"stop","cost":-1,"tokens":{"input":2,"cache":{"read":9}}}}`,
		`{"type":"init","session_id":"g"}
{"type":"message","role":"assistant","content":"DO"}
{"type":"error","message":"@@"}
{"type":"result","status":"success","stats":{"input_tokens":1,"cached":7}}`,
		`{"type":"tool_use","tool_id":"@@","tool_name":"ask_user","parameters":{"questions":[{"question":"@@"}]}}
{"type":"tool_result","tool_id":"1","output":"@@"}
Attempt 1 failed. Retrying with backoff`,
		"@@@@@@ DONE", "Which?\n1. a\n  b\n```\n?",
		`{"type":"message_update","assistantMessageEvent":{"type":"text_delta","delta":"DONE"}}
{"type":"message_end","message":{"stopReason":"stop","usage":{"cost":{"total":"NaN"}}}}
{"type":"agent_end"}`,
	} {
		for which := range adapters {
			f.Add(seed, uint8(which), uint8(6))
		}
	}
	f.Fuzz(func(t *testing.T, input string, which, piece uint8) {
		a := Agent{Name: "agent", Adapter: adapters[int(which)%len(adapters)]}
		output := []byte(strings.Replace(input, "@@", strings.Repeat("é", maxText/2+1), 3))
		whole := scan(t, a, output, len(output)+1)
		if split := scan(t, a, output, int(piece)+1+len(output)/500); !reflect.DeepEqual(whole, split) {
			t.Errorf("whole: %.200v\nin pieces: %.200v", whole, split)
		}
		if len(whole.Text) > maxText || len(whole.Failure) > maxReason+len("…") || whole.Failure != "" && whole.Signal != "" {
			t.Errorf("the outcome is %.200v", whole.Outcome)
		}
		// The id becomes an argument.
		if strings.HasPrefix(whole.conversation, "-") || strings.ContainsAny(whole.conversation, "/ \n\x00") {
			t.Errorf("the conversation is %q", whole.conversation)
		}
	})
}
