//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends/backendtest/rig"
)

// ClaudeLogin is where Claude Code keeps its login, below the home.
const ClaudeLogin = ".claude/.credentials.json"

// Token is the content of that file for an access token.
func Token(value string) string { return `{"claudeAiOauth":{"accessToken":"` + value + `"}}` }

// Rotate replaces Claude Code's login in a sandbox, as signing in there does.
func (w *World) Rotate(sandbox, content string) {
	w.Helper()
	w.WriteInHome(sandbox, ClaudeLogin, content)
}

// WriteInHome replaces a file in a sandbox's home in one step.
func (w *World) WriteInHome(sandbox, file, content string) {
	w.Helper()
	w.OK("exec", sandbox, "--", "sh", "-ec", `cd; mkdir -p "$(dirname "$1")"; printf %s "$2" > next; mv next "$1"`, "sh", file, content)
}

// ImportLogin puts a login file in the user's home, and imports it.
func (w *World) ImportLogin(file, content string, flags ...string) {
	w.Helper()
	path := filepath.Join(w.Home, file)
	rig.WriteFile(w, path, content)
	w.OK(append([]string{"login", "import"}, flags...)...)
	rig.Must(w, os.Remove(path))
}

// LoginIn returns Claude Code's login in a sandbox, or "".
func (w *World) LoginIn(sandbox string) string {
	w.Helper()
	return strings.Join(strings.Fields(w.Sh(sandbox, "cat ~/"+ClaudeLogin+" 2>/dev/null || true")), "")
}

// StoreKey stores a service's key with `berth secret set`.
func (w *World) StoreKey(service, key string) {
	w.Helper()
	cmd := w.Command("secret", "set", service)
	cmd.Stdin = strings.NewReader(key)
	w.Must(cmd)
}

// These are what the scripted model expects and does.
const (
	DummyKey   = "dummy-key-for-the-scripted-model"
	FirstTask  = "Do the FIRST-TASK. When it is done, say <promise>COMPLETE</promise>."
	SecondTask = "Now the SECOND-TASK."
	// ModelsWork also keeps what the sandbox's processes show while the agent is at work.
	ModelsWork = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > /tmp/seen 2>&1; [ ! -e describe ] || sh describe agent; " +
		"echo work > work.txt && git add work.txt && git commit -qm 'Do the work'"
)
