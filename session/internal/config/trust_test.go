package config_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/session/internal/config"
)

const cautiousUser = `backend = "docker"
checkout = "clone"
cpus = 2
memory = "1g"
pids = 100
max_iterations = 3
max_fixes = 1
max_tokens = 100
max_runs = 2
timeout = "1h"
network.mode = "none"
services.mine = { url = "https://a.example", url_env = "MINE_AT" }`

func TestWhatNeedsTrust(t *testing.T) {
	for _, c := range []struct {
		user  string
		needs bool
		lines string
	}{
		{"", false, `env = ["CI=1", "API_BASE_URL=http://localhost"]; setup = ["npm ci"]
			hooks.start = [{ run = "x", timeout = "1h" }]; cpus = 64; memory = "9g"; pids = 999
			hide = [".env"]; private = ["x"]; network.deny = ["a.example"]; network.allow = []; network.mode = "none"
			network.mode = "proxy"; checkout = "clone"
			checkout = "worktree"; git_guard = true; profile = "none"; ssh_agent = false; merge = false; cache = true
			deps.install = ["npm ci"]; deps.build = ["make"]; deps.inputs = ["*.lock"]; deps.reuse = true; deps.reuse = false
			check = ["npm test"]; agent = "claude"; max_iterations = 9; max_fixes = 9; max_tokens = 9; max_runs = 9; mounts = []`},
		{"", true, `env = ["NPM_TOKEN"]; env = ["ANTHROPIC_BASE_URL=https://a.example"]; env = ["https_proxy=x"]
			env = ["LD_PRELOAD=x"]; mounts = ["../x:ro"]
			setup = [{ run = "x", root = true }]; hooks.start = [{ run = "x", root = true }]; hooks.host_ready = ["x"]
			hooks.host_run_end = ["x"]; hooks.host_attention = ["x"]; copy = [".env"]
			git_guard = false; checkout = "shared"; network.mode = "direct"; network.allow = ["10.0.0.1"]; network.host_ports = [22]
			network.ca_certs = ["x"]
			backend = "docker"; image = "x"; dockerfile = "x"; build.args = ["A"]; ports = [80]; ssh_agent = true; profile = "work"
			share_config = true; deps.max_size = "1g"
			dotfiles = [".x"]; git_credentials = ["a.example"]; editor = "x"; agents.claude.command = ["x"]
			services.openai.url = "https://a.example"; [services.openai]
			branch = "main"; include_dirty = true; repos = ["~/x"]; merge = true; prompt_file = "x"; prune.idle = "1s"; prune.automatic = false`},
		{"deps.reuse = false", true, "deps.reuse = true"},
		{cautiousUser, false, `cpus = 1; memory = "512m"; pids = 50; max_iterations = 2; timeout = "1m"; checkout = "mountless"
			backend = "docker"; max_fixes = 0; max_tokens = 50; max_runs = 1`},
		{cautiousUser, true, `cpus = 3; cpus = 0; memory = "2g"; memory = 0; pids = 101; max_iterations = 4; timeout = "0"
			checkout = "worktree"; backend = "native"; max_fixes = 2; max_tokens = 0; max_runs = 3
			backend = ""; checkout = ""; network.mode = "proxy"; network.mode = ""; env = ["MINE_AT=x"]`},
	} {
		user := config.Merge(parse(t, "user", c.user))
		for _, line := range strings.FieldsFunc(c.lines, func(r rune) bool { return r == ';' || r == '\n' }) {
			layer := parse(t, "project", line)
			if len(layer) == 0 || slices.ContainsFunc(layer, func(s config.Setting) bool { return (s.Asks(user) != "") != c.needs }) {
				t.Errorf("%s: needing trust is not %v", strings.TrimSpace(line), c.needs)
			}
		}
	}
}

func TestAGuardHoldsOnlyWhileItIsAsStrong(t *testing.T) {
	for _, c := range []struct{ guard, still, lost string }{
		{`hide = [".env"]`, `hide = ["key", ".env"]`, `hide = ["key"]`},
		{`check = ["npm test"]`, `check = ["make", { run = "npm test", timeout = "1h" }]`, `check = ["npm test || true"]`},
		{`private = ["target"]`, `private = ["target"]`, ``},
		{`network.deny = ["a.example"]`, `network.deny = ["a.example"]`, `network.deny = []`},
		{`network.allow = ["a.example"]`, `network.allow = []`, ``},
		{`network.allow = []`, `network.mode = "none"`, ``},
		{`network.mode = "none"`, `network.mode = "none"`, ``},
		{`checkout = "clone"`, `checkout = "mountless"`, `checkout = "worktree"`},
		{`mounts = [".github:ro"]`, `mounts = ["data", ".github:ro"]`, `mounts = [".github"]`},
		{`backend = "docker"`, `backend = "docker"`, ``},
		{`profile = "none"`, `profile = "none"`, ``},
		{`git_guard = true`, ``, `git_guard = false`},
		{`ssh_agent = false`, ``, `ssh_agent = true`},
	} {
		guards := parse(t, "", c.guard).Guards()
		dropped := func(text string) int { return len(config.Dropped(guards, config.Merge(parse(t, "", text)))) }
		if len(guards) != 1 || dropped(c.still) != 0 || dropped(c.lost) != 1 {
			t.Errorf("%+v: %v", c, guards)
		}
	}
	const text = "memory = '1g'\nhide = []\nssh_agent = true\ncheckout = 'shared'\nbackend = 'native'\nprofile = 'work'\n" +
		"mounts = ['data', '../x:ro', '~/x:ro']"
	if guards := parse(t, "", text).Guards(); len(guards) > 0 {
		t.Errorf("these are no guards: %v", guards)
	}
}

func TestACommandIsShownAsItIsWritten(t *testing.T) {
	for _, s := range parse(t, "", `setup = ["a && b > c", { run = "a && b > c", root = true }]`) {
		if shown := config.Show(s.Value()); !strings.Contains(shown, `"a && b > c"`) {
			t.Errorf("shown as %s", shown)
		}
	}
}
