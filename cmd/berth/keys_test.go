//go:build linux

package main

import (
	"cmp"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/backends/backendtest/rig"
)

// keyEffects has each key of the config at work. A check gets the function that makes its config the project's, with values for %s.
var keyEffects = map[string]struct {
	backend, config string
	check           func(w *world, use func(values ...any))
}{
	"files": {config: `env = ["A=1", "PASSED"]
mounts = ["~/documents:/docs:ro"]
copy = [".env.test"]
dotfiles = ["~/.vimrc"]
share_config = true
setup = ["echo setup > ~/log"]
branch = "agent/{name}"
base = "older"
hooks.start = ["echo start >> ~/log"]
hooks.host_ready = ['echo ready > "$BERTH_HOST_PATH/hook"']`, check: func(w *world, use func(...any)) {
		w.documents()
		w.setenv("PASSED=2")
		w.git("branch", "older")
		w.commit("newer", "")
		for name, text := range map[string]string{".vimrc": "vimrc\n", ".claude/CLAUDE.md": "rules\n", "my project/.env.test": "copied\n"} {
			rig.WriteFile(w, w.home+"/"+name, text)
		}
		use()
		equal(w, "the branch", w.create("fix", "worktree").Branch, "agent/fix")
		equal(w, "inside", oneLine(w.sh("fix", "test ! -e newer && echo $A $PASSED; cat .env.test ~/.vimrc ~/.claude/CLAUDE.md ~/log hook /docs/diary")),
			"1 2 copied vimrc rules setup start ready private")
		w.create("inside", "mountless", "--no-hooks")
	}},
	"shared": {config: `checkout = "shared"
hide = [".env"]
private = ["build"]
git_guard = false
editor = "zed"
profile = "work"`, check: func(w *world, use func(...any)) {
		rig.WriteFile(w, w.file(".env"), "secret")
		use()
		w.ok("create", "fix")
		equal(w, "the hidden file", w.sh("fix", "touch made build/made && git config a.b c && cat .env"), "")
		equal(w, "on the host", fmt.Sprint(rig.Exists(w.file("made")), rig.Exists(w.file("build/made")), w.git("config", "a.b")), "true falsec")
		equal(w, "the profile", w.inspect("fix").Profile, "work")
		w.fails(1, argv("open fix"), "zed is not on the PATH")
	}},
	"sources": {config: "include_dirty = true\nrepos = ['../other']\nhooks.timeout = '100ms'", check: func(w *world, use func(...any)) {
		w.newRepo("other")
		rig.WriteFile(w, w.file("dirt"), "x")
		use()
		w.create("dirty", "clone")
		w.create("clean", "clone", "--include-dirty=false")
		w.create("inside", "mountless")
		equal(w, "what each has", fmt.Sprint(w.sees("dirty", "dirt"), w.sees("clean", "dirt"), w.sees("inside", "other/README.md")), "true false true")
		w.fails(1, []string{"create", "--setup", "sleep 1000"}, "timed out after 100ms")
	}},
	"network": {config: `ports = [3000]
ssh_agent = true
git_credentials = ["git.example"]
services.mine = { url = "%s", header = "X-Key: {key}", key_env = "KEY", url_env = "AT" }
[network]
mode = "proxy"
allow = ["*.open.example"]
deny = ["closed.open.example"]
host_ports = [%s]
ca_certs = ["~/ca.pem"]`, check: func(w *world, use func(...any)) {
		server := httptest.NewTLSServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprintln(out, r.Header.Get("X-Key") == dummyKey) }))
		defer server.Close()
		rig.WriteFile(w, w.home+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
		agent := w.program("ssh-agent", "-D", "-a", w.home+"/agent")
		rig.Must(w, agent.Start())
		defer func() { _, _ = agent.Process.Kill(), agent.Wait() }()
		w.setenv("KEY="+dummyKey, "SSH_AUTH_SOCK="+w.home+"/agent")
		w.git("config", "--global", "credential.helper", "!printf 'username=me\\npassword=lent\\n' #")
		w.configure("network.mode = 'none'")
		use(server.URL, server.URL[strings.LastIndex(server.URL, ":")+1:])
		equal(w, "the published port", w.create("fix", "mountless").Ports[0].Port, 3000)
		wantIn(w, w.sh("fix", `curl -sS `+server.URL+`; curl -sS -H "X-Key: $KEY" "$AT"; ssh-add -l; echo url=https://git.example | git credential fill
			curl -s http://closed.open.example; curl -s http://unlisted.example`), "false\ntrue\n", "no identities", "password=lent")
		wantIn(w, oneLine(w.ok("net", "log", "fix", "--json")), "denied by the rule closed.open.example", "unlisted.example:80 is not on")
		wantIn(w, w.ok("net", "allow", "fix"), "*.open.example")
	}},
	"runs": {config: `agent = "mine"
model = "big"
effort = "high"
prompt_file = ".berth/task.md"
args = ["WORD=hello", "SPARE=1"]
label = "ours"
workdir = "src"
merge = true
max_iterations = 3
completion_signals = ["ENOUGH"]
hooks.host_run_end = ["echo $BERTH_RUN_STATUS > ~/ended"]
agents.mine = { command = ["sh", "-e"], interactive = ["echo", "opened"], env = ["OWN=own"] }`, check: func(w *world, use func(...any)) {
		rig.WriteFile(w, w.file(".berth/task.md"), "test ! -e said || echo 'ENO''UGH'\necho {{WORD}} $BERTH_MODEL $BERTH_EFFORT $OWN >> said; git add said; git commit -qm Say\n")
		use()
		got := w.agentRun()
		equal(w, "the run", fmt.Sprint(got.Label, " ", got.Iterations, " ", got.CompletionSignal), "ours 2 ENOUGH")
		equal(w, "it warns of an argument", strings.Contains(got.stderr, "SPARE"), false)
		equal(w, "what is merged", w.read("src/said"), strings.Repeat("hello big high own\n", 2))
		equal(w, "the hook's note", rig.ReadFile(w, w.home+"/ended"), "succeeded\n")
		equal(w, "a flag turns merging off", w.agentRun("--merge=false").Merge, nil)
		w.openTerminal("agent").await("opened")
	}},
	"limits of runs": {config: `prompt = "sleep 1000"
idle_timeout = "300ms"
timeout = "1500ms"
max_wait = "1ms"
agents.sh.command = ["sh"]
agents.like = { adapter = "claude", command = ["sh", "-c", 'echo "$*" > args; exec sh', "sh"], model = "own", effort = "low" }`, check: func(w *world, use func(...any)) {
		use()
		wantIn(w, w.agentRun("fix", "--agent", "sh").Error, "300ms")
		wantIn(w, w.agentRun("fix", "--agent", "sh", "--idle-timeout", "1h").Error, "timed out after 1.5s")
		limited := w.agentRun("fix", "--agent", "like", "--timeout", "1h", "--idle-timeout", "1h", "-p",
			`echo '{"type":"result","is_error":true,"api_error_status":529,"result":"API Error: 529 overloaded"}'; exit 1`)
		wantIn(w, limited.Hint, "within 1ms")
		wantIn(w, w.sh("fix", "cat args"), "--model own", "low")
	}},
	"image": {backend: "docker", config: "backend = 'docker'\nimage = '" + rig.BusyboxImage + "'\ncpus = 0.5\nmemory = '256MiB'\npids = 99\ncache = true", check: func(w *world, use func(...any)) {
		w.configure("")
		use()
		made := w.create("one", "mountless")
		w.create("two", "mountless")
		w.sh("one", "test -x /bin/busybox && mkdir $GOMODCACHE && echo shared > $GOMODCACHE/file")
		equal(w, "the cache", w.sh("two", "cat $GOMODCACHE/file"), "shared")
		container, err := rig.Docker(w).ContainerInspect(w.Context(), "berth-"+made.ID+"-1")
		rig.Must(w, err)
		equal(w, "the limits", fmt.Sprint(container.HostConfig.NanoCPUs, container.HostConfig.Memory, *container.HostConfig.PidsLimit), "500000000 268435456 99")
	}},
	"dockerfile": {backend: "docker", config: "dockerfile = 'Dockerfile'\nbuild = { context = 'src', target = 'dev', args = ['WORD=hello'] }", check: func(w *world, use func(...any)) {
		rig.WriteFile(w, w.file("Dockerfile"), "FROM "+rig.BusyboxImage+" AS dev\nARG WORD\nCOPY main.go /$WORD\nFROM dev\nRUN false\n")
		use()
		w.create("fix", "mountless")
		equal(w, "what was copied", w.sh("fix", "cat /hello"), "package main")
	}},
	"built-in image": {backend: "docker", config: "devcontainer = false\nbuild.agents = ['pi', 'opencode']", check: func(w *world, use func(...any)) {
		w.configure("backend = 'docker'\nbuild.args = ['BASE=" + w.baseImage() + "']")
		rig.WriteFile(w, w.file(".devcontainer.json"), "not even JSON")
		w.fails(1, argv("create"), ".devcontainer.json:1:", "devcontainer = false")
		use()
		w.create("fix", "mountless")
		wantIn(w, w.sh("fix", "cat /installed"), "--global opencode-ai @earendil-works/pi-coding-agent\n")
	}},
	"automatic prune": {config: "prune.idle = '1ms'", check: func(w *world, use func(...any)) {
		other := w.in(w.newRepo("other"))
		other.create("unasked", "mountless")
		w.create("old", "mountless")
		use()
		w.ok("host", "stop")
		other.create("next", "mountless")
		rig.Eventually(w, "it is pruned", func() bool { return len(w.list("--removed")) == 1 })
		equal(w, "those of a project that has no rule", len(other.list()), 2)
	}},
	"runtime": {backend: "docker", config: "runtime = 'runsc'", check: func(w *world, use func(...any)) {
		rig.Installed(w, "trixie")
		use()
		w.create("fix", "worktree")
		equal(w, "the kernel's name", w.sh("fix", "echo a > a && git add a && git commit -qm A && uname -r"), "4.4.0")
		w.ok("merge", "fix")
		w.create("other", "shared", "--backend", "native")
		w.fails(1, argv("create --runtime none-such"), "none-such")
		w.fails(1, argv("create --backend native --runtime runsc"), "choice of runtime")
	}},
	"microvm": {config: "backend = 'microvm'\n[microvm]\nkernel = '%s'\nmodules = '%s'\naccel = 'tcg'\nboot_timeout = '1ms'", check: func(w *world, use func(...any)) {
		kernel := rig.MicroVM(w).Kernel
		use(kernel, "~/none")
		w.fails(1, argv("create fix"), w.home+"/none: no such file")
		use(kernel, rig.TempDir(w))
		wantIn(w, w.run("doctor").stdout, filepath.Base(kernel)+" under tcg")
		w.fails(1, argv("create fix"), "did not boot within 1ms")
	}},
	"prune": {config: "[prune]\nautomatic = false\nmerged = true\nmax_age = '%s'\nkeep_removed = '1ms'\nkeep_runs = '1ms'", check: func(w *world, use func(...any)) {
		w.configure(scriptedAgents)
		run := w.agentRun("done", "--merge", "-p", commits("work"))
		use("7d")
		w.ok("host", "stop")
		w.create("fresh", "mountless")
		w.wantPruned("", "done "+run.ID, "")
		use("1ms")
		w.wantPruned("", "done fresh", "")
	}},
}

func TestEachKeyHasItsEffect(t *testing.T) {
	t.Parallel()
	for name, effect := range keyEffects {
		t.Run(name, func(t *testing.T) {
			w := parallelWorld(t, cmp.Or(effect.backend, "native"))
			effect.check(w, func(values ...any) {
				rig.Must(t, fitsSchema(t, fmt.Sprintf(effect.config, values...)))
				w.trustProject(fmt.Sprintf(effect.config, values...))
			})
		})
	}
}

func TestNoKeyIsWithoutATestOfItsEffect(t *testing.T) {
	tested := map[string]bool{}
	var note func(prefix string, table map[string]any)
	note = func(prefix string, table map[string]any) {
		for key, value := range table {
			if prefix == "agents." || prefix == "services." {
				key = "NAME"
			}
			inner, _ := value.(map[string]any)
			tested[prefix+key] = true
			note(prefix+key+".", inner)
		}
	}
	for _, effect := range keyEffects {
		var file map[string]any
		rig.Must(t, toml.Unmarshal([]byte(strings.ReplaceAll(effect.config, "%s", "1")), &file))
		note("", file)
	}
	type schema struct {
		Properties           map[string]schema
		AdditionalProperties any
	}
	var check func(prefix string, s schema)
	check = func(prefix string, s schema) {
		if named, ok := s.AdditionalProperties.(map[string]any); ok {
			for key := range named["properties"].(map[string]any) {
				equal(t, prefix+"NAME."+key+" is tested", tested[prefix+"NAME."+key], true)
			}
		}
		for key, inner := range s.Properties {
			equal(t, prefix+key+" is tested", tested[prefix+key], true)
			check(prefix+key+".", inner)
		}
	}
	check("", decode[schema](t, rig.ReadFile(t, "../../docs/config.schema.json")))
}
