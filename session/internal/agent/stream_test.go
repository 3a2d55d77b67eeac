package agent_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
)

// play feeds output a byte at a time, as a pipe may.
func play(name, prompt, output string, exitCode int) agent.Outcome {
	s := agent.Agent{Name: name, Adapter: agent.Find(name)}.NewStream(prompt, []string{"DONE"}, func(protocol.RunEvent) {})
	for _, b := range []byte(output) {
		_, _ = s.Stdout().Write([]byte{b})
	}
	return s.End(&protocol.ExitStatus{ExitCode: exitCode})
}

func TestOnlyTheAgentsOwnWordsAreASignal(t *testing.T) {
	const result = "\n" + `{"type":"result","status":"success"}`
	long := strings.Repeat("x", 70_000)
	for _, c := range []struct {
		agent, prompt, output string
		want                  bool
	}{
		{"plain", "Say DONE.", "You said: Say DONE.", false},
		{"plain", "Say DONE.", "Say DONE.DONE", true},
		{"plain", "Say:\n\nDONE", "> Say:\n>\n> DONE", false},
		{"plain", "Say:\nDONE", "Say:\r\nDONE\r\nDONE\r\n", true},
		{"plain", "Say:\nDONE", "I have done it.\nDONE", true},
		{"plain", "Say:\nDONE", `{"prompt": "Say:\nDONE"}`, false},
		{"plain", "x", long + "DONE", true},
		{"plain", "x", long + long + long + "DONE\r\nmore", true},
		{"plain", "x", long[:64<<10-2] + "DONE" + long[:10], true},
		{"plain", long + "DONE", long + "DONE", false},
		{"plain", long + long + "DONE", long + long + "DONE", false},
		{"claude", "x", `{"type":"result","result":"` + long + `DONE"}`, true},
		{"gemini", "x", `{"type":"message","role":"user","content":"DONE"}` + result, false},
		{"gemini", "x", `{"type":"tool_use","tool_name":"sh","parameters":{"command":"echo DONE"}}` +
			"\n" + `{"type":"tool_result","output":"DONE"}` + result, false},
		{"gemini", "x", `{"type":"message","role":"assistant","content":"DO"}` + "\n" +
			`{"type":"message","role":"assistant","content":"NE"}` + result, true},
		{"claude", "x", `{"type":"assistant","parent_tool_use_id":"t","message":{"content":[{"type":"text","text":"DONE"}]}}` + result,
			false},
		{"claude", "x", `{"type":"result","result":"DONE"}`, true},
		{"claude", "x", `{"type":"assistant","message":{"content":[{"type":"text","text":"DONE"}]}}` +
			"\n" + `{"type":"result","is_error":true}`, false},
	} {
		if got := play(c.agent, c.prompt, c.output, 0); (got.Signal != "") != c.want {
			t.Errorf("%.200v: got %.200v", c, got)
		}
	}
}

func TestEachAgentsWayOfFailing(t *testing.T) {
	const piFailure = `{"type":"message_end","message":{"role":"assistant","stopReason":"error","errorMessage":"529 Overloaded"}}` +
		"\n" + `{"type":"agent_end"}`
	for _, c := range []struct {
		agent, output string
		exitCode      int
		want          string
	}{
		{"claude", `{"type":"result","subtype":"error_max_turns"}`, 0, "lasting error_max_turns"},
		{"claude", `{"type":"result","is_error":true,"result":"You've hit your weekly limit"}`, 1, "passing You've"},
		{"claude", `{"type":"result","is_error":true,"result":"Credit balance is too low"}`, 1, "lasting Credit"},
		{"codex", `{"type":"item.completed","item":{"type":"error","message":"a warning"}}` + "\n" + `{"type":"turn.completed"}`,
			0, "none"},
		{"codex", `{"type":"turn.failed","error":{"message":"status 429: insufficient_quota"}}`, 1, "lasting status"},
		{"codex", `{"type":"error","message":"unexpected status 503"}`, 1, "passing codex exited with 1: unexpected status 503"},
		{"opencode", `{"type":"step_finish","part":{"reason":"length"}}`, 0,
			`lasting opencode exited without reporting a result: the model stopped for the reason "length"`},
		{"gemini", `{"type":"result","status":"error","error":{"message":"API key not valid"}}`, 145, "refused 401 API key"},
		{"gemini", `{"type":"result","status":"error","error":{"message":"[API Error: terminated]"}}`, 1, "passing [API"},
		{"gemini", `{"type":"result","status":"error","error":{"message":"busy"}}`, 17, "passing 529 busy"},
		{"pi", strings.Replace(piFailure, "529 Overloaded", "terminated", 1), 0, "passing terminated"},
		{"pi", piFailure, 0, "passing 529"},
		{"pi", piFailure + "\n" + `{"type":"auto_retry_start"}` + "\n" + `{"type":"message_end","message":{"stopReason":"stop"}}`,
			0, "none"},
		{"plain", "500 tests failed at line 429", 1, "lasting plain exited with 1: 500 tests"},
		{"plain", "", 75, "passing plain exited with 75"},
	} {
		o := play(c.agent, "", c.output, c.exitCode)
		kind := map[[3]bool]string{{}: "none", {true}: "lasting", {true, true}: "passing",
			{true, false, true}: "refused"}[[3]bool{o.Failure != "", o.Transient, o.Refused}]
		if got := kind + " " + o.Failure; !strings.HasPrefix(got, c.want) {
			t.Errorf("%s %s: got %q, want %q", c.agent, c.output, got, c.want)
		}
	}
}

func TestALineOfManySmallValuesCostsLittleMoreThanItsSize(t *testing.T) {
	many := "[" + strings.Repeat("1,", 1<<20) + "1]"
	for name, line := range map[string]string{
		"claude":   `{"type":"assistant","message":{"content":@}}`,
		"codex":    `{"type":"item.completed","item":{"type":"file_change","changes":@}}`,
		"opencode": `{"type":"tool_use","part":{"state":{"input":@}}}`,
		"gemini":   `{"type":"tool_use","parameters":@}`,
		"pi":       `{"type":"tool_execution_start","args":@}`,
	} {
		s := agent.Agent{Adapter: agent.Find(name)}.NewStream("", nil, func(protocol.RunEvent) {})
		data := []byte(strings.Replace(line, "@", many, 1) + "\n")
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _ = s.Stdout().Write(data)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; used > uint64(5*len(data)) {
			t.Errorf("%s: %d bytes took %d", name, len(data), used)
		}
	}
}

// transcript returns the stream after an agent's output, and a line for each event.
func transcript(name, stdout, stderr string) (*agent.Stream, string) {
	var lines []string
	s := agent.Agent{Name: name, Adapter: agent.Find(name)}.NewStream("", nil, func(e protocol.RunEvent) {
		line := fmt.Sprintf("%s %s %s %q", e.Type, e.Tool, e.Call, e.Text)
		if e.Failed {
			line += " failed"
		}
		if e.ExitCode != nil {
			line += fmt.Sprint(" ", *e.ExitCode)
		}
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	})
	_, _ = s.Stdout().Write([]byte(stdout + "\n"))
	_, _ = s.Stderr().Write([]byte(stderr + "\n"))
	return s, strings.Join(lines, "; ")
}

func TestAToolsResultIsPairedWithItsCall(t *testing.T) {
	const bash = `{"type":"assistant","message":{"content":[{"type":"tool_use","id":"1","name":"Bash","input":{"command":"c"}}]}}` + "\n" +
		`{"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"1",`
	for _, c := range []struct{ agent, output, want string }{
		{"claude", bash + `"content":"Exit code 3\nout","is_error":true}]}}`, `toolCall Bash 1 "c"; toolResult Bash 1 "out" failed 3`},
		{"claude", bash + `"content":"Exit code 3"}]}}`, `toolResult Bash 1 "Exit code 3" 0`},
		{"claude", bash + `"content":"started"}]},"tool_use_result":{"backgroundTaskId":"b"}}`, `toolResult Bash 1 "started"`},
		{"claude", bash + `"content":[{"type":"text","text":"a"},{"type":"image"}],"is_error":true}]}}`, `"a\n[image]" failed`},
		{"codex", `{"type":"item.completed","item":{"id":"1","type":"file_change","changes":[{"path":"a","kind":"add"}],"status":"failed"}}`,
			`toolCall edit 1 "a"; toolResult edit 1 "add a" failed`},
		{"codex", `{"type":"item.completed","item":{"id":"1","type":"mcp_tool_call","tool":"t","result":{"content":[{"text":"a"}]}}}`,
			`toolResult t 1 "a"`},
		{"opencode", `{"type":"tool_use","part":{"tool":"read","callID":"1","state":{"status":"error","error":"no file"}}}`,
			`toolResult read 1 "no file" failed`},
		{"gemini", `{"type":"tool_result","tool_id":"1","status":"error","error":{"message":"no file"}}`, `toolResult 1 "no file" failed`},
		{"pi", `{"type":"tool_execution_end","result":{"content":[{"text":"start ` + strings.Repeat("word ", 9000) + `end"}]}}`, ` word end"`},
	} {
		if _, got := transcript(c.agent, c.output, ""); !strings.HasSuffix(got, c.want) || len(got) > 4200 {
			t.Errorf("%s %.200s: got %.200s, want %s", c.agent, c.output, got, c.want)
		}
	}
}

func TestRetriesThatOnlyStderrTellsOf(t *testing.T) {
	const logged = `timestamp=T level=ERROR run=1 message="stream error" providerID=p session.id=ses_1 small=false agent=build error.error=`
	for _, c := range []struct{ agent, stderr, want string }{
		{"gemini", "Attempt 1 failed with status 529. Retrying with backoff... E\n    at f (a.js)\n  status: 529\n}",
			`retry "Attempt 1 failed with status 529. Retrying with backoff... E"`},
		{"gemini", "Attempt 2 failed: busy. Retrying after 12ms...", `retry "Attempt 2 failed: busy. Retrying after 12ms..."`},
		{"gemini", "Attempt 9 failed: busy. Max attempts reached", `log "Attempt 9 failed: busy. Max attempts reached"`},
		{"opencode", logged + `"AI_APICallError: busy" error.stack="at"`, `retry "AI_APICallError: busy"`},
		{"opencode", strings.Replace(logged, "small=false", "small=true", 1) + "busy\nother", `log "other"`},
	} {
		if _, got := transcript(c.agent, "", c.stderr); got != c.want {
			t.Errorf("%s %s: got %s, want %s", c.agent, c.stderr, got, c.want)
		}
	}
}

func TestPiIsOverOnlyOnceItHasSettled(t *testing.T) {
	const compacting = `{"type":"agent_start"}
{"type":"message_end","message":{"role":"assistant","stopReason":"stop"}}
{"type":"agent_end"}
{"type":"compaction_start","reason":"threshold"}`
	if s, _ := transcript("pi", compacting, ""); s.Over() {
		t.Error("it is over while it compacts")
	}
	if s, _ := transcript("pi", compacting+"\n"+`{"type":"agent_settled"}`, ""); !s.Over() {
		t.Error("it is not over once it has settled")
	}
}

func TestClaudesMessagesCountOnceUntilItsResult(t *testing.T) {
	const messages = `{"type":"assistant","message":{"id":"a","usage":{"input_tokens":100,"output_tokens":1}}}
{"type":"assistant","message":{"id":"b","usage":{"input_tokens":20,"cache_read_input_tokens":7}}}
{"type":"assistant","message":{"id":"a","usage":{"input_tokens":100,"output_tokens":9}}}`
	if s, _ := transcript("claude", messages, ""); s.Unreported() != (protocol.Usage{InputTokens: 120, OutputTokens: 9, CacheReadTokens: 7}) {
		t.Errorf("before the result: %+v", s.Unreported())
	}
	if s, _ := transcript("claude", messages+"\n"+`{"type":"result"}`, ""); s.Unreported() != (protocol.Usage{}) {
		t.Errorf("after the result: %+v", s.Unreported())
	}
}
