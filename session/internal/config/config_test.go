package config_test

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
)

func load(t *testing.T, text string) (config.File, error) {
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return config.Load(path, config.Choices{
		Backends: []string{"docker"}, Checkouts: []protocol.Checkout{"shared"}, Networks: []protocol.Network{"none"},
	})
}

const everyKey = `backend = "docker"
checkout = "shared"
image = "node:22"
env = ["CI=1"]
mounts = ["../reference:ro"]
copy = [".env.test"]
hide = [".env"]
private = ["**/node_modules"]
git_guard = false
cpus = 2
memory = "4g"
pids = 512
ports = [3000, "8080:80"]
ssh_agent = true
profile = "work"
share_config = true
dotfiles = ["~/.vimrc"]
idle_timeout = "36h"
git_credentials = ["github.com"]
[network]
mode = "none"
host_ports = [5432, "db:3306"]
allow = ["*.example.com:443"]
deny = ["10.0.0.0/8"]
`

func TestEveryOptionHasAKeyAndAFlagBeatsIt(t *testing.T) {
	file, err := load(t, everyKey)
	if err != nil {
		t.Fatal(err)
	}
	options := file.Under(protocol.Options{})
	for _, field := range reflect.VisibleFields(reflect.TypeOf(options)) {
		if reflect.ValueOf(options).FieldByIndex(field.Index).IsZero() {
			t.Errorf("no key sets %s", field.Name)
		}
	}
	if got := (config.File{Backend: "other", Image: "other", Pids: 99, Env: []string{"CI=0"}}).Under(options); !reflect.DeepEqual(got, options) {
		t.Errorf("got %+v, want %+v", got, options)
	}
}

func TestEveryKeyIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/configuration.md")
	for key := range config.Keys() {
		if !strings.Contains(string(manual), "`"+key+"`") && !strings.Contains(string(manual), "["+key+"]") {
			t.Errorf("%s is not in the manual (%v)", key, err)
		}
	}
}

func TestAFileAsPeopleSaveItReadsTheSame(t *testing.T) {
	want, _ := load(t, everyKey)
	for _, text := range []string{
		"\ufeff" + strings.ReplaceAll(everyKey, "\n", "\r\n"),
		strings.Replace(everyKey, `"4g"`, `"4 GiB"`, 1),
		strings.Replace(everyKey, `"4g"`, `4294967296`, 1),
		strings.NewReplacer("[network]\n", "network.", "host_ports", "network.host_ports", "allow", "network.allow", "deny", "network.deny").Replace(everyKey),
		strings.NewReplacer("36h", "1.5d", "5432", `"5432"`).Replace(everyKey),
	} {
		if got, err := load(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q: %+v, %v", text, got, err)
		}
	}
}

func TestAMistakeGivesFileLineAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"\nimgae = 'x'":                          `config.toml:2: unknown key "imgae"; the nearest known key is "image"`,
		"[network]\n\nimage = 'x'":               `config.toml:3: unknown key "network.image"; the nearest known key is "image"`,
		"mode = 'none'":                          `the nearest known key is "network.mode"`,
		"[netwk]\nmode = 'none'":                 `config.toml:1: unknown key "netwk"; the nearest known key is "network"`,
		"\nenv = 'A=1'":                          "config.toml:2: env must be a list",
		"\nnetwork = 'none'":                     "config.toml:2: network must be a [table]",
		"\n\ncpus = 'two'":                       "config.toml:3: cpus must be a number",
		"\nmemory = 'lots'":                      `config.toml:2: "lots" is not a size`,
		"# mode = 'x'\n[network]\nmode = 'None'": `config.toml:3: mode cannot be "None"; choose one of ["none"]`,
		"\ntimeout = 600":                        `config.toml:2: "600" is not a duration`,
		"\nagent = 'nobody'":                     `config.toml:2: agent cannot be "nobody"`,
		"\n[agents.mine]\nmodel = 'x'":           "config.toml:2: the agent mine has no command",
		"[agents.mine]\ncommand = 'x'":           "config.toml:2: agents.mine.command must be a list",
		"[agents.mine]\ncomand = ['x']":          `the nearest known key is "agents.NAME.command"`,
		"[network]\nallow = ['a.example',\n'https://b.example']":       `config.toml:3: "https://b.example" is not a network rule; write the host alone`,
		"\n[services.mine]\nkey_env = 'K'":                             "config.toml:2: the url of mine must be like",
		"[services.mine]\nurl = 'https://me:pw@a.example'":             "no password",
		"[services.mine]\nurl = 'https://a.example'\nheader = 'X-Key'": "must have a name, a colon and {key}",
		"[services.mine]\nulr = 'x'":                                   `the nearest known key is "services.NAME.url"`,
		"\nimage = node":                                               "config.toml:2:",
		"pids = 50\npids = 60":                                         "config.toml:2:",
		"\xff\xfei\x00":                                                "UTF-16",
	} {
		_, err := load(t, text)
		if !protocol.IsKind(err, protocol.KindInvalidConfig) || !strings.Contains(err.Error()+"; "+protocol.AsError(err).Hint, want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
