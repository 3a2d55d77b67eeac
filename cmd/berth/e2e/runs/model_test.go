//go:build linux

package runs_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
)

// scriptedModel speaks the APIs that the agents use, on loopback. It has a
// shell tool called once and then answers, unless the test has given it a script.
func scriptedModel(t testing.TB) *modelServer {
	m := &modelServer{}
	m.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		m.mu.Lock()
		m.requests = append(m.requests, r.URL.Path+" "+string(body))
		m.mu.Unlock()
		r.Body = io.NopCloser(bytes.NewReader(body))
		switch next := m.nextStep(string(body)); {
		case next != nil:
			next(w, r, string(body))
		case strings.HasPrefix(r.URL.Path, "/open/"):
			answer(w, r, string(body))
		default:
			serveModel(w, r)
		}
	}))
	t.Cleanup(m.Close)
	return m
}

// modelServer asks for the dummy key, except below /open.
type modelServer struct {
	*httptest.Server
	mu       sync.Mutex
	requests []string
	scripts  []script
}

// heard returns the paths and the bodies of the requests since the last call.
func (m *modelServer) heard() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := strings.Join(m.requests, "\n")
	m.requests = nil
	return all
}

var (
	shellTool  = regexp.MustCompile(`"name":\s*"(Bash|bash|exec_command|run_shell_command)"`)
	toolResult = regexp.MustCompile(`"type":\s*"(tool_result|function_call_output)"|"functionResponse"|"role":\s*"tool"`)
)

func serveModel(w http.ResponseWriter, r *http.Request) {
	raw, _ := io.ReadAll(r.Body)
	body := string(raw)
	if !strings.Contains(r.Header.Get("X-Api-Key")+r.Header.Get("Authorization")+r.Header.Get("X-Goog-Api-Key"), e2e.DummyKey) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		_ = json.NewEncoder(w).Encode(e2e.Obj{"type": "error", "error": e2e.Obj{
			"type": "authentication_error", "code": 401, "status": "UNAUTHENTICATED", "message": "the scripted model refuses this key",
		}})
		return
	}
	answer(w, r, body)
}

// answer is the script for a request that is authorised.
func answer(w http.ResponseWriter, r *http.Request, body string) {
	tool, text := "", "All done. <promise>COMPLETE</promise>"
	switch found := shellTool.FindStringSubmatch(body); {
	case strings.Contains(body, "SECOND-TASK"):
		text = fmt.Sprintf("I remember the first task: %v. Model: %v. Effort: %v.", strings.Contains(body, "FIRST-TASK"),
			regexp.MustCompile(`(claude-sonnet-4-6|scripted-model)`).FindString(r.URL.Path+body),
			regexp.MustCompile(`"effort":\s*"low"`).MatchString(body))
	case found != nil && !toolResult.MatchString(body):
		tool = found[1]
	}
	reply(w, r, strings.NewReplacer(), tool, text)
}

// reply calls a tool, or else says text, in the API that was asked. edit changes each line of that.
func reply(w http.ResponseWriter, r *http.Request, edit *strings.Replacer, tool, text string) {
	input := e2e.Obj{"command": e2e.ModelsWork, "description": "Commit"}
	if tool == "exec_command" {
		input = e2e.Obj{"cmd": e2e.ModelsWork}
	}
	move{id: "1", tool: tool, input: input, text: text}.send(w, r, edit)
}

// move is one reply of the model: a call of a tool, or else a text of at least 20 bytes. id tells it from others in a conversation.
type move struct {
	id, tool, text string
	input          e2e.Obj
}

func (m move) arguments() string {
	input, _ := json.Marshal(m.input)
	return string(input)
}

func (m move) send(w http.ResponseWriter, r *http.Request, edit *strings.Replacer) {
	w.Header().Set("Content-Type", "text/event-stream")
	send := func(kind string, data e2e.Obj) {
		if kind != "" {
			data["type"] = kind
			fmt.Fprintf(w, "event: %s\n", kind)
		}
		line, _ := json.Marshal(data)
		fmt.Fprintf(w, "data: %s\n\n", edit.Replace(string(line)))
	}
	switch {
	case strings.HasSuffix(r.URL.Path, "/invoke"):
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(e2e.Obj{
			"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6", "stop_reason": "end_turn",
			"content": []e2e.Obj{{"type": "text", "text": m.text}}, "usage": e2e.Obj{"input_tokens": 100, "output_tokens": 10},
		})
	case strings.HasSuffix(r.URL.Path, "/messages") || strings.HasSuffix(r.URL.Path, ":streamRawPredict"):
		m.sendMessage(send)
	case strings.HasSuffix(r.URL.Path, "/responses"):
		m.sendResponse(send)
	case strings.HasSuffix(r.URL.Path, "/chat/completions"):
		m.sendCompletion(send)
	case strings.HasSuffix(r.URL.Path, "/v1internal:streamGenerateContent"):
		m.sendContent(func(kind string, data e2e.Obj) { send(kind, e2e.Obj{"response": data}) })
	case strings.HasSuffix(r.URL.Path, ":streamGenerateContent"):
		m.sendContent(send)
	default:
		http.NotFound(w, r)
	}
}

func (m move) sendMessage(send func(string, e2e.Obj)) {
	send("message_start", e2e.Obj{"message": e2e.Obj{
		"id": "msg_" + m.tool + m.id, "type": "message", "role": "assistant", "model": "claude-sonnet-4-6", "content": []any{},
		"usage": e2e.Obj{"input_tokens": 100, "output_tokens": 1},
	}})
	stop := "end_turn"
	if m.tool != "" {
		stop = "tool_use"
		send("content_block_start", e2e.Obj{
			"index": 0, "content_block": e2e.Obj{"type": "tool_use", "id": "toolu_" + m.id, "name": m.tool, "input": e2e.Obj{}},
		})
		send("content_block_delta", e2e.Obj{
			"index": 0, "delta": e2e.Obj{"type": "input_json_delta", "partial_json": m.arguments()},
		})
	} else {
		send("content_block_start", e2e.Obj{"index": 0, "content_block": e2e.Obj{"type": "text", "text": ""}})
		// The signal is split between the pieces.
		for _, piece := range []string{m.text[:20], m.text[20:]} {
			send("content_block_delta", e2e.Obj{"index": 0, "delta": e2e.Obj{"type": "text_delta", "text": piece}})
		}
	}
	send("content_block_stop", e2e.Obj{"index": 0})
	send("message_delta", e2e.Obj{"delta": e2e.Obj{"stop_reason": stop}, "usage": e2e.Obj{"output_tokens": 10}})
	send("message_stop", e2e.Obj{})
}

func (m move) sendResponse(send func(string, e2e.Obj)) {
	item := e2e.Obj{"type": "message", "id": "msg_" + m.id, "role": "assistant", "status": "in_progress",
		"content": []e2e.Obj{{"type": "output_text", "text": m.text}}}
	if m.tool != "" {
		item = e2e.Obj{"type": "function_call", "id": "fc_" + m.id, "call_id": "call_" + m.id, "name": m.tool, "arguments": m.arguments()}
	}
	send("response.created", e2e.Obj{"response": e2e.Obj{"id": "resp_1", "object": "response", "output": []any{}}})
	send("response.output_item.added", e2e.Obj{"output_index": 0, "item": item})
	if item["status"] = "completed"; m.tool == "" {
		send("response.output_text.delta", e2e.Obj{"output_index": 0, "item_id": item["id"], "content_index": 0, "delta": m.text})
	}
	send("response.output_item.done", e2e.Obj{"output_index": 0, "item": item})
	send("response.completed", e2e.Obj{"response": e2e.Obj{
		"id": "resp_1", "object": "response", "output": []any{}, "status": "completed",
		"usage": e2e.Obj{"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
	}})
}

func (m move) sendCompletion(send func(string, e2e.Obj)) {
	delta, reason := e2e.Obj{"role": "assistant", "content": m.text}, "stop"
	if m.tool != "" {
		call := e2e.Obj{"index": 0, "id": "call00001", "type": "function", "function": e2e.Obj{"name": m.tool, "arguments": m.arguments()}}
		delta, reason = e2e.Obj{"role": "assistant", "tool_calls": []e2e.Obj{call}}, "tool_calls"
	}
	send("", e2e.Obj{
		"id": "chat_1", "model": "scripted-model", "choices": []e2e.Obj{{"index": 0, "delta": delta, "finish_reason": reason}},
		"usage": e2e.Obj{"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
	})
}

func (m move) sendContent(send func(string, e2e.Obj)) {
	part := e2e.Obj{"functionCall": e2e.Obj{"name": m.tool, "args": json.RawMessage(m.arguments())}}
	if m.tool == "" {
		send("", e2e.Obj{"candidates": []e2e.Obj{{"content": e2e.Obj{"role": "model", "parts": []e2e.Obj{{"text": m.text[:20]}}}}}})
		part = e2e.Obj{"text": m.text[20:]}
	}
	send("", e2e.Obj{
		"candidates":    []e2e.Obj{{"content": e2e.Obj{"role": "model", "parts": []e2e.Obj{part}}, "finishReason": "STOP"}},
		"usageMetadata": e2e.Obj{"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110},
	})
}
