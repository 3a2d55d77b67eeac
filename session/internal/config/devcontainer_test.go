package config_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
)

const devcontainer = `// A comment.
{
	"name": "app", "features": {"x": {}}, "image": null,
	"build": {"dockerfile": "Dockerfile", "args": {"V": "1", "T": "${localEnv:T}"}, "cacheFrom": "x"},
	"containerEnv": {"A": "1", "TOKEN": "${localEnv:TOKEN}", "GONE": null},
	"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin", "WHO": "${localEnv:USER:nobody}"},
	"forwardPorts": [3000, "db:5432"], "appPort": "8080:80",
	"postCreateCommand": {"b": ["echo", "it's", "${containerWorkspaceFolder}"], "a": "npm ci"},
	"onCreateCommand": "first",
	"postStartCommand": "echo ${localEnv:SECRET}",
} // The end.`

func TestADevcontainerBecomesSettings(t *testing.T) {
	layer, ignored, err := config.ParseDevcontainer("d.json", ".devcontainer", []byte("\ufeff"+strings.ReplaceAll(devcontainer, "\n", "\r\n")))
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, s := range layer {
		got = append(got, fmt.Sprintf("%d %s %s %v", s.Line, s.Key(), config.Show(s.Value()), s.Asks(config.File{}) != ""))
	}
	want := []string{
		`4 dockerfile ".devcontainer/Dockerfile" true`, `4 build.context ".devcontainer" true`,
		`4 build.args "T" true`, `4 build.args "V=1" true`,
		`5 env "A=1" false`, `5 env "TOKEN" true`,
		`6 env "PATH=${containerEnv:PATH}:${containerWorkspaceFolder}/bin" true`, `6 env "WHO=${localEnv:USER:nobody}" true`,
		`7 ports "3000" true`, `7 ports "8080:80" true`,
		`9 setup "first" false`, `8 setup "npm ci" false`, `8 setup "'echo' 'it'\\''s' ''\"${BERTH_WORKSPACE}\"''" false`,
	}
	if !slices.Equal(got, want) {
		t.Errorf("got:\n%s", strings.Join(got, "\n"))
	}
	if want := []string{"build.cacheFrom", "features", "forwardPorts", "postStartCommand"}; !slices.Equal(ignored, want) {
		t.Errorf("ignored: %q", ignored)
	}
	around, derived := config.Surroundings{ImageEnv: protocol.Env{"PATH=/bin"}, Workspace: "/w"}, config.Merge(layer).Derived
	if got := around.Expand(derived[0]) + " " + around.Expand(derived[1]); got != "PATH=/bin:/w/bin WHO=nobody" {
		t.Errorf("expanded: %s", got)
	}
}

func TestAFaultInADevcontainerGivesItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"image\": }": "d.json:2: ", "[]": "one object", "": "d.json:", "{\n\n\"image\": 1}": "d.json:3: image has a value of the wrong type",
		`{"containerEnv": []}`: "containerEnv has", `{"postCreateCommand": 1}`: "postCreateCommand has",
		`{"containerEnv": {"A${localEnv:SECRET}": "${devcontainerId}"}}`: `d.json:1: "A${localEnv:SECRET}" is not the name of a variable`,
	} {
		_, _, err := config.ParseDevcontainer("d.json", ".", []byte(text))
		if !protocol.IsKind(err, protocol.KindInvalidConfig) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
