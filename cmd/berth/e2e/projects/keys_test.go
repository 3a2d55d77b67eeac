//go:build linux

package projects_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// keyEffects has each key of the config at work. A check gets the function that makes its config the project's, with values for %s.
var keyEffects = map[string]struct {
	backend, config string
	check           func(w *e2e.World, use func(values ...any))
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
hooks.host_ready = ['echo ready > "$BERTH_HOST_PATH/hook"']`, check: func(w *e2e.World, use func(...any)) {
		documents(w)
		w.AddEnv("PASSED=2")
		w.Git("branch", "older")
		w.Commit("newer", "")
		for name, text := range map[string]string{".vimrc": "vimrc\n", ".claude/CLAUDE.md": "rules\n", "my project/.env.test": "copied\n"} {
			rig.WriteFile(w, w.Home+"/"+name, text)
		}
		use()
		e2e.Equal(w, "the branch", w.Create("fix", "worktree").Branch, "agent/fix")
		e2e.Equal(w, "inside", e2e.OneLine(w.Sh("fix",
			"test ! -e newer && echo $A $PASSED; cat .env.test ~/.vimrc ~/.claude/CLAUDE.md ~/log hook /docs/diary")),
			"1 2 copied vimrc rules setup start ready private")
		w.Create("inside", "mountless", "--no-hooks")
	}},
	"shared": {config: `checkout = "shared"
hide = [".env"]
private = ["build"]
git_guard = false
editor = "zed"
profile = "work"`, check: func(w *e2e.World, use func(...any)) {
		rig.WriteFile(w, w.File(".env"), "secret")
		use()
		w.OK("create", "fix")
		e2e.Equal(w, "the hidden file", w.Sh("fix", "touch made build/made && git config a.b c && cat .env"), "")
		e2e.Equal(w, "on the host", fmt.Sprint(rig.Exists(w.File("made")), rig.Exists(w.File("build/made")), w.Git("config", "a.b")),
			"true falsec")
		e2e.Equal(w, "the profile", w.Inspect("fix").Profile, "work")
		w.Fails(1, e2e.Argv("open fix"), "zed is not on the PATH")
	}},
	"places": {config: "worktrees = '~/trees'", check: func(w *e2e.World, use func(...any)) {
		use()
		e2e.WantIn(w, w.Create("fix", "worktree").Workspace, w.Home+"/trees/")
	}},
	"registries": {config: "registry_credentials = ['npm.example.com']", check: func(w *e2e.World, use func(...any)) {
		rig.WriteFile(w, w.Home+"/.npmrc", "registry=https://npm.example.com/\n//npm.example.com/:_authToken=dummy\n")
		use()
		w.Create("fix", "worktree")
		e2e.WantIn(w, w.OK("doctor", "fix"), "npm.example.com with your credential")
	}},
	"sources": {config: "include_dirty = true\nrepos = ['../other']\nhooks.timeout = '100ms'", check: func(w *e2e.World, use func(...any)) {
		w.NewRepo("other")
		rig.WriteFile(w, w.File("dirt"), "x")
		use()
		w.Create("dirty", "clone")
		w.Create("clean", "clone", "--include-dirty=false")
		w.Create("inside", "mountless")
		e2e.Equal(w, "what each has", fmt.Sprint(sees(w, "dirty", "dirt"), sees(w, "clean", "dirt"), sees(w, "inside", "other/README.md")),
			"true false true")
		w.Fails(1, []string{"create", "--setup", "sleep 1000"}, "timed out after 100ms")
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
ca_certs = ["~/ca.pem"]`, check: func(w *e2e.World, use func(...any)) {
		server := httptest.NewTLSServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(out, r.Header.Get("X-Key") == e2e.DummyKey)
		}))
		defer server.Close()
		rig.WriteFile(w, w.Home+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
		agent := w.Program("ssh-agent", "-D", "-a", w.Home+"/agent")
		rig.Must(w, agent.Start())
		defer func() { _, _ = agent.Process.Kill(), agent.Wait() }()
		w.AddEnv("KEY="+e2e.DummyKey, "SSH_AUTH_SOCK="+w.Home+"/agent")
		w.Git("config", "--global", "credential.helper", "!printf 'username=me\\npassword=lent\\n' #")
		w.Configure("network.mode = 'none'")
		use(server.URL, server.URL[strings.LastIndex(server.URL, ":")+1:])
		e2e.Equal(w, "the published port", w.Create("fix", "mountless").Ports[0].Port, 3000)
		rig.Tool(w, "curl")
		e2e.WantIn(w, w.Sh("fix",
			`curl -sS `+server.URL+`; curl -sS -H "X-Key: $KEY" "$AT"; ssh-add -l; echo url=https://git.example | git credential fill
			curl -s http://closed.open.example; curl -s http://unlisted.example`), "false\ntrue\n", "no identities", "password=lent")
		e2e.WantIn(w, e2e.OneLine(w.OK("net", "log", "fix", "--json")), "denied by the rule closed.open.example",
			"unlisted.example:80 is not on")
		e2e.WantIn(w, w.OK("net", "allow", "fix"), "*.open.example")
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
agents.mine = { command = ["sh", "-e"], interactive = ["echo", "opened"], env = ["OWN=own"] }`,
		check: func(w *e2e.World, use func(...any)) {
			rig.WriteFile(w, w.File(".berth/task.md"), "test ! -e said || echo 'ENO''UGH'\n"+
				"echo {{WORD}} $BERTH_MODEL $BERTH_EFFORT $OWN >> said; git add said; git commit -qm Say\n")
			use()
			got := w.AgentRun()
			e2e.Equal(w, "the run", fmt.Sprint(got.Label, " ", got.Iterations, " ", got.CompletionSignal), "ours 2 ENOUGH")
			e2e.Equal(w, "it warns of an argument", strings.Contains(got.Stderr, "SPARE"), false)
			e2e.Equal(w, "what is merged", w.Read("src/said"), strings.Repeat("hello big high own\n", 2))
			e2e.Equal(w, "the hook's note", rig.ReadFile(w, w.Home+"/ended"), "succeeded\n")
			e2e.Equal(w, "a flag turns merging off", w.AgentRun("--merge=false").Merge, nil)
			w.OpenTerminal("agent").Await("opened")
		}},
	"limits of runs": {config: `prompt = "sleep 1000"
idle_timeout = "300ms"
timeout = "1500ms"
max_wait = "1ms"
agents.sh.command = ["sh"]
agents.like = { adapter = "claude", command = ["sh", "-c", 'echo "$*" > args; exec sh', "sh"], model = "own", effort = "low" }`,
		check: func(w *e2e.World, use func(...any)) {
			use()
			e2e.WantIn(w, w.AgentRun("fix", "--agent", "sh").Error, "300ms")
			e2e.WantIn(w, w.AgentRun("fix", "--agent", "sh", "--idle-timeout", "1h").Error, "timed out after 1.5s")
			limited := w.AgentRun("fix", "--agent", "like", "--timeout", "1h", "--idle-timeout", "1h", "-p",
				`echo '{"type":"result","is_error":true,"api_error_status":529,"result":"API Error: 529 overloaded"}'; exit 1`)
			e2e.WantIn(w, limited.Hint, "within 1ms")
			e2e.WantIn(w, w.Sh("fix", "cat args"), "--model own", "low")
		}},
	"several agents": {config: `max_runs = 1
max_fixes = 1
max_tokens = 50
hooks.host_attention = ["echo $BERTH_ACTIVITY > ~/called"]
agents.like = { adapter = "claude", command = ["sh", "-c", "exec sh"] }
agents.quiet.command = ["true"]`,
		check: func(w *e2e.World, use func(...any)) {
			use()
			e2e.Equal(w, "the fixes", w.AgentRun("fix", "--agent", "quiet", "--check", "false", "do nothing").Fixes, 1)
			rig.Eventually(w, "the hook has run", func() bool { return rig.Exists(w.Home+"/called") && rig.ReadFile(w, w.Home+"/called") == "failed\n" })
			costly := w.AgentRun("--agent", "like", `echo '{"type":"result","result":"x","usage":{"input_tokens":51}}'`)
			e2e.WantIn(w, costly.Error, "50 tokens")
			w.Detach("fix", "--agent", "like", "echo ready; sleep 1000")
			queued := e2e.Decode[protocol.Run](w, w.OK("run", "-d", "--json", "--agent", "quiet", "wait in line"))
			e2e.Equal(w, "the second run", queued.Status, protocol.RunQueued)
		}},
	"image": {backend: "docker", config: "backend = 'docker'\nimage = '" + rig.BusyboxImage +
		"'\ncpus = 0.5\nmemory = '256MiB'\npids = 99\ncache = true", check: func(w *e2e.World, use func(...any)) {
		w.Configure("")
		use()
		made := w.Create("one", "mountless")
		e2e.Equal(w, "the cache", w.Sh("one", "test -x /bin/busybox && mkdir $GOMODCACHE && ls /var/cache/berth"), "go-mod")
		container, err := rig.Docker(w).ContainerInspect(w.Context(), "berth-"+made.ID+"-1")
		rig.Must(w, err)
		e2e.Equal(w, "the limits", fmt.Sprint(container.HostConfig.NanoCPUs, container.HostConfig.Memory, *container.HostConfig.PidsLimit),
			"500000000 268435456 99")
	}},
	"dockerfile": {backend: "docker", config: "dockerfile = 'Dockerfile'\n" +
		"build = { context = 'src', target = 'dev', args = ['WORD=hello'] }", check: func(w *e2e.World, use func(...any)) {
		rig.WriteFile(w, w.File("Dockerfile"), "FROM "+rig.BusyboxImage+" AS dev\nARG WORD\nCOPY main.go /$WORD\nFROM dev\nRUN false\n")
		use()
		w.Create("fix", "mountless")
		e2e.Equal(w, "what was copied", w.Sh("fix", "cat /hello"), "package main")
	}},
	"built-in image": {backend: "docker", config: "devcontainer = false\nbuild.agents = ['pi', 'opencode']",
		check: func(w *e2e.World, use func(...any)) {
			w.Configure("backend = 'docker'\nbuild.args = ['BASE=" + baseImage(w) + "']")
			rig.WriteFile(w, w.File(".devcontainer.json"), "not even JSON")
			w.Fails(1, e2e.Argv("create"), ".devcontainer.json:1:", "devcontainer = false")
			use()
			w.Create("fix", "mountless")
			e2e.WantIn(w, w.Sh("fix", "cat /installed"), "--global opencode-ai @earendil-works/pi-coding-agent\n")
		}},
	"automatic prune": {config: "prune.idle = '1ms'", check: func(w *e2e.World, use func(...any)) {
		other := w.In(w.NewRepo("other"))
		other.Create("unasked", "mountless")
		w.Create("old", "mountless")
		use()
		w.OK("host", "stop")
		other.Create("next", "mountless")
		rig.Eventually(w, "it is pruned", func() bool { return len(w.List("--removed")) == 1 })
		e2e.Equal(w, "those of a project that has no rule", len(other.List()), 2)
	}},
	"deps": {config: `prune = { keep_deps = "%s", automatic = false }
[deps]
install = ["mkdir node_modules; echo $BERTH_HOOK in $BERTH_SANDBOX > node_modules/log"]
build = ["echo $BERTH_HOOK >> node_modules/log"]
inputs = ["README.md"]
reuse = false
max_size = "%s"`, check: func(w *e2e.World, use func(...any)) {
		use("1h", "1m")
		w.Create("one", "worktree")
		w.Commit("other", "")
		w.Create("two", "worktree")
		e2e.Equal(w, "what has run", w.Sh("two", "cat node_modules/log"), "install in one\nbuild")
		w.OK("stop", "two")
		use("1ms", "1")
		w.WantPruned("", "the dependencies of two", "")
		w.Commit("README.md", "")
		e2e.WantIn(w, w.Run("create", "three").Stderr, "deps.max_size")
	}},
	"checks": {config: "check = ['test -e wanted']", check: func(w *e2e.World, use func(...any)) {
		use()
		w.Create("fix", "clone")
		w.Sh("fix", e2e.Commits("other"))
		w.Fails(1, e2e.Argv("merge fix"), "test -e wanted")
		w.Sh("fix", e2e.Commits("wanted"))
		w.OK("merge", "fix")
	}},
	"checkpoints": {config: "checkpoints.max_size = '1m'", check: func(w *e2e.World, use func(...any)) {
		use()
		w.Create("fix", "mountless")
		w.Sh("fix", "head -c 2000000 /dev/zero > large")
		e2e.WantIn(w, w.Run("checkpoint", "fix").Stderr, "too large", "large")
	}},
	"runtime": {backend: "docker", config: "runtime = 'runsc'", check: func(w *e2e.World, use func(...any)) {
		rig.Installed(w, "trixie")
		use()
		w.Create("fix", "worktree")
		e2e.Equal(w, "the kernel's name", w.Sh("fix", "echo a > a && git add a && git commit -qm A && uname -r"), "4.4.0")
		w.OK("merge", "fix")
		w.Create("other", "shared", "--backend", "native")
		w.Fails(1, e2e.Argv("create --runtime none-such"), "none-such")
		w.Fails(1, e2e.Argv("create --backend native --runtime runsc"), "choice of runtime")
	}},
	"microvm": {config: "backend = 'microvm'\n[microvm]\nkernel = '%s'\nmodules = '%s'\naccel = 'tcg'\nboot_timeout = '1ms'",
		check: func(w *e2e.World, use func(...any)) {
			kernel := rig.MicroVM(w).Kernel
			use(kernel, "~/none")
			w.Fails(1, e2e.Argv("create fix"), w.Home+"/none: no such file")
			use(kernel, rig.TempDir(w))
			e2e.WantIn(w, w.Run("doctor").Stdout, filepath.Base(kernel)+" under tcg")
			w.Fails(1, e2e.Argv("create fix"), "did not boot within 1ms")
		}},
	"prune": {config: "[prune]\nautomatic = false\nmerged = true\nmax_age = '%s'\nkeep_removed = '1ms'\nkeep_runs = '1ms'",
		check: func(w *e2e.World, use func(...any)) {
			w.Configure(e2e.ScriptedAgents)
			run := w.AgentRun("done", "--merge", "-p", e2e.Commits("work"))
			use("7d")
			w.OK("host", "stop")
			w.Create("fresh", "mountless")
			w.WantPruned("", "done "+run.ID, "")
			use("1ms")
			w.WantPruned("", "done fresh", "")
		}},
}

func TestEachKeyHasItsEffect(t *testing.T) {
	t.Parallel()
	for name, effect := range keyEffects {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, cmp.Or(effect.backend, "native"))
			effect.check(w, func(values ...any) {
				rig.Must(t, fitsSchema(t, fmt.Sprintf(effect.config, values...)))
				w.TrustProject(fmt.Sprintf(effect.config, values...))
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
				e2e.Equal(t, prefix+"NAME."+key+" is tested", tested[prefix+"NAME."+key], true)
			}
		}
		for key, inner := range s.Properties {
			e2e.Equal(t, prefix+key+" is tested", tested[prefix+key], true)
			check(prefix+key+".", inner)
		}
	}
	check("", e2e.Decode[schema](t, rig.ReadFile(t, rig.Source("docs/config.schema.json"))))
}
