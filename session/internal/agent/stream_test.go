package agent_test

import (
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
			t.Errorf("%+v: got %+v", c, got)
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
