//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
)

const (
	dummyKey   = "dummy-key-for-the-scripted-model"
	firstTask  = "Do the FIRST-TASK. When it is done, say <promise>COMPLETE</promise>."
	secondTask = "Now the SECOND-TASK."
	// modelsWork also keeps what the sandbox's processes show while the agent is at work.
	modelsWork = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > /tmp/seen 2>&1; echo work > work.txt && git add work.txt && git commit -qm 'Do the work'"
)

// scriptedModel speaks the three APIs that the agents use, on loopback. It has a
// shell tool called once and then answers, and keeps no state.
func scriptedModel(t testing.TB) (address, port string) {
	server := httptest.NewServer(http.HandlerFunc(serveModel))
	t.Cleanup(server.Close)
	parsed, _ := url.Parse(server.URL)
	return server.URL, parsed.Port()
}

var (
	shellTool  = regexp.MustCompile(`"name":\s*"(Bash|bash|exec_command|run_shell_command)"`)
	toolResult = regexp.MustCompile(`"type":\s*"(tool_result|function_call_output)"|"functionResponse"`)
)

func serveModel(w http.ResponseWriter, r *http.Request) {
	raw, _ := io.ReadAll(r.Body)
	body := string(raw)
	if !strings.Contains(r.Header.Get("X-Api-Key")+r.Header.Get("Authorization")+r.Header.Get("X-Goog-Api-Key"), dummyKey) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		_ = json.NewEncoder(w).Encode(obj{"type": "error", "error": obj{
			"type": "authentication_error", "code": 401, "status": "UNAUTHENTICATED", "message": "the scripted model refuses this key",
		}})
		return
	}
	tool, text := "", "All done. <promise>COMPLETE</promise>"
	switch found := shellTool.FindStringSubmatch(body); {
	case strings.Contains(body, "SECOND-TASK"):
		text = fmt.Sprintf("I remember the first task: %v. Model: %v. Effort: %v.", strings.Contains(body, "FIRST-TASK"),
			regexp.MustCompile(`(claude-sonnet-4-6|scripted-model)`).FindString(r.URL.Path+body),
			regexp.MustCompile(`"effort":\s*"low"`).MatchString(body))
	case found != nil && !toolResult.MatchString(body):
		tool = found[1]
	}
	w.Header().Set("Content-Type", "text/event-stream")
	send := func(kind string, data obj) {
		if kind != "" {
			data["type"] = kind
			fmt.Fprintf(w, "event: %s\n", kind)
		}
		line, _ := json.Marshal(data)
		fmt.Fprintf(w, "data: %s\n\n", line)
	}
	switch {
	case strings.HasSuffix(r.URL.Path, "/messages"):
		sendMessage(send, tool, text)
	case strings.HasSuffix(r.URL.Path, "/responses"):
		sendResponse(send, tool, text)
	case strings.HasSuffix(r.URL.Path, ":streamGenerateContent"):
		sendContent(send, tool, text)
	default:
		http.NotFound(w, r)
	}
}

func shellInput(field string) string {
	input, _ := json.Marshal(obj{field: modelsWork, "description": "Commit"})
	return string(input)
}

func sendMessage(send func(string, obj), tool, text string) {
	send("message_start", obj{"message": obj{
		"id": "msg_" + tool, "type": "message", "role": "assistant", "model": "claude-sonnet-4-6", "content": []any{}, "usage": obj{"input_tokens": 100, "output_tokens": 1},
	}})
	stop := "end_turn"
	if tool != "" {
		stop = "tool_use"
		send("content_block_start", obj{"index": 0, "content_block": obj{"type": "tool_use", "id": "toolu_1", "name": tool, "input": obj{}}})
		send("content_block_delta", obj{"index": 0, "delta": obj{"type": "input_json_delta", "partial_json": shellInput("command")}})
	} else {
		send("content_block_start", obj{"index": 0, "content_block": obj{"type": "text", "text": ""}})
		// The signal is split between the pieces.
		for _, piece := range []string{text[:20], text[20:]} {
			send("content_block_delta", obj{"index": 0, "delta": obj{"type": "text_delta", "text": piece}})
		}
	}
	send("content_block_stop", obj{"index": 0})
	send("message_delta", obj{"delta": obj{"stop_reason": stop}, "usage": obj{"output_tokens": 10}})
	send("message_stop", obj{})
}

func sendResponse(send func(string, obj), tool, text string) {
	item := obj{"type": "message", "id": "msg_1", "role": "assistant", "content": []obj{{"type": "output_text", "text": text}}}
	if tool != "" {
		arguments, _ := json.Marshal(obj{"cmd": modelsWork})
		if tool != "exec_command" {
			arguments = []byte(shellInput("command"))
		}
		item = obj{"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": tool, "arguments": string(arguments)}
	}
	send("response.created", obj{"response": obj{"id": "resp_1"}})
	send("response.output_item.added", obj{"output_index": 0, "item": item})
	if item["status"] = "completed"; tool == "" {
		send("response.output_text.delta", obj{"output_index": 0, "item_id": item["id"], "delta": text})
	}
	send("response.output_item.done", obj{"output_index": 0, "item": item})
	send("response.completed", obj{"response": obj{"id": "resp_1", "usage": obj{"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}}})
}

func sendContent(send func(string, obj), tool, text string) {
	part := obj{"functionCall": obj{"name": tool, "args": json.RawMessage(shellInput("command"))}}
	if tool == "" {
		send("", obj{"candidates": []obj{{"content": obj{"role": "model", "parts": []obj{{"text": text[:20]}}}}}})
		part = obj{"text": text[20:]}
	}
	send("", obj{
		"candidates":    []obj{{"content": obj{"role": "model", "parts": []obj{part}}, "finishReason": "STOP"}},
		"usageMetadata": obj{"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110},
	})
}
