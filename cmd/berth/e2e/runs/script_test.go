//go:build linux

package runs_test

import (
	"crypto/rand"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// step answers one request to the scripted model.
type step func(w http.ResponseWriter, r *http.Request, body string)

// script has the steps that are left for the requests that contain a word.
type script struct {
	word  string
	steps []step
}

// on adds a script, which goes before the earlier ones. Its last step is repeated.
func (m *modelServer) on(word string, steps ...step) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.scripts = append(m.scripts, script{word, steps})
}

// nextStep returns nil if no script fits. None fits a request without tools, such as that for a title.
func (m *modelServer) nextStep(body string) step {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, s := range slices.Backward(m.scripts) {
		if strings.Contains(body, s.word) && shellTool.MatchString(body) {
			m.scripts[i].steps = s.steps[min(1, len(s.steps)-1):]
			return s.steps[0]
		}
	}
	return nil
}

func says(text string) step {
	return func(w http.ResponseWriter, r *http.Request, _ string) {
		move{id: rand.Text(), text: text}.send(w, r, strings.NewReplacer())
	}
}

func calls(tool string, input e2e.Obj) step {
	return func(w http.ResponseWriter, r *http.Request, _ string) {
		move{id: rand.Text(), tool: tool, input: input}.send(w, r, strings.NewReplacer())
	}
}

func runsCommand(command string) step {
	return func(w http.ResponseWriter, r *http.Request, body string) {
		tool, input := shellTool.FindStringSubmatch(body)[1], e2e.Obj{"command": command, "description": "Work"}
		if tool == "exec_command" {
			input = e2e.Obj{"cmd": command, "yield_time_ms": 30_000}
		}
		calls(tool, input)(w, r, body)
	}
}

func failsWith(status int, message string) step {
	return func(w http.ResponseWriter, _ *http.Request, _ string) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(e2e.Obj{"type": "error", "error": e2e.Obj{"type": "api_error", "code": status, "message": message}})
	}
}

// heldRequest is a request that the model leaves unanswered until its client goes away.
type heldRequest chan struct{}

func holdRequest() heldRequest { return make(heldRequest, 1) }

func (h heldRequest) step(_ http.ResponseWriter, r *http.Request, _ string) {
	select {
	case h <- struct{}{}:
	default:
	}
	<-r.Context().Done()
}

func (h heldRequest) await(t testing.TB) {
	t.Helper()
	select {
	case <-h:
	case <-time.After(rig.Timeout):
		t.Fatal("the model did not get the request")
	}
}

// recalls says which of some words the request lacks, and then text.
func recalls(text string, words ...string) step {
	return func(w http.ResponseWriter, r *http.Request, body string) {
		lacking := slices.DeleteFunc(slices.Clone(words), func(word string) bool { return strings.Contains(body, word) })
		says("I have not been told ["+strings.Join(lacking, " ")+"]. "+text)(w, r, body)
	}
}

// recalledAll is how the text of recalls begins if nothing was lacking.
const recalledAll = "I have not been told []."
