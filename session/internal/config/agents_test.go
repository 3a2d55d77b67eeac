package config_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestSlipsInAnAgentsTableAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"[agents.a]\ncommand =\u00a0['x']":                ":2: U+00A0",
		"[agents.a]\ncommand = [“x”]":                     ":2: U+201C",
		"[[agents.a]]\ncommand = ['x']":                   "single brackets",
		"[agents.a]\ncommand = ['x']\nprofile = 'work'":   "above the first [table]",
		"[agents.a]\ncommand = ['x']\ninteractive = ['']": "names no program",
	} {
		_, err := load(t, text)
		if err == nil || !strings.Contains(err.Error()+protocol.AsError(err).Hint, want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
