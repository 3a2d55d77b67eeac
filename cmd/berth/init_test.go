//go:build linux

package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// fitsSchema checks a config as an editor would.
func fitsSchema(t testing.TB, text string) error {
	var schema jsonschema.Schema
	var file map[string]any
	rig.Must(t, json.Unmarshal([]byte(rig.ReadFile(t, "../../docs/config.schema.json")), &schema))
	resolved, err := schema.Resolve(nil)
	rig.Must(t, err)
	rig.Must(t, toml.Unmarshal([]byte(text), &file))
	return resolved.Validate(file)
}

func TestTheSchemaInTheDocsIsTheProgramsOwn(t *testing.T) {
	w := parallelWorld(t, "native")
	if w.ok("config", "schema")+"\n" != rig.ReadFile(t, "../../docs/config.schema.json") {
		t.Error("run: berth config schema > docs/config.schema.json")
	}
	for _, text := range []string{"imgae = 'x'", "checkout = 'Clone'", "timeout = 'soon'", "setup = [{ root = true }]", "agents.a.comand = []"} {
		equal(t, text+" fits", fitsSchema(t, text) == nil, false)
	}
}

func TestInitFillsInThePackageManagerAndNeverOverwrites(t *testing.T) {
	w := parallelWorld(t, "native")
	for files, want := range map[string]string{
		"package.json pnpm-lock.yaml": "setup = [\"CI=1 pnpm install --frozen-lockfile\"]", "package.json package-lock.json": "\nprivate = [\"**/node_modules\"]",
		"pyproject.toml uv.lock go.mod": `setup = ["uv sync --frozen", "go mod download"]`, "Cargo.toml": "\nprivate = [\"target\"]", "Makefile": "# setup =",
	} {
		project := w.in(filepath.Join(w.home, files))
		for _, name := range argv(files) {
			rig.WriteFile(t, project.file(name), "")
		}
		equal(t, "the files", project.ok("init"), ".berth/config.toml\n.berth/prompt.md")
		wantIn(t, project.read(".berth/config.toml"), want)
		rig.Must(t, fitsSchema(t, project.read(".berth/config.toml")))
		equal(t, "what needs trust", len(decode[protocol.Trust](t, project.ok("trust", "--json")).Asks), 0)
	}
	w.fails(2, argv("init --template lop"), "blank, loop, implement-and-review")
	w.fails(2, argv("init --agent clod"), "claude")
	for _, backend := range []string{"microvm", "sbx"} {
		w.fails(1, argv("init --cache --backend "+backend), "package cache")
	}

	w.in(w.file("src")).ok("init", "--backend", "docker", "--agent", "gemini,pi", "--cache")
	wantIn(t, w.read(".berth/Dockerfile"), "ARG BASE=", "--global @google/gemini-cli @earendil-works/pi-coding-agent")
	equal(t, "what the user has just asked for is trusted", decode[protocol.Trust](t, w.ok("trust", "--json")).Trusted, true)

	const theirs = "ssh_agent = true"
	w.configureProject(theirs)
	rig.Must(t, os.Remove(w.file(".berth/prompt.md")))
	equal(t, "what a second init writes", w.ok("init"), ".berth/prompt.md")
	equal(t, "the config", w.read(".berth/config.toml"), theirs)
	equal(t, "the status of trust", w.run("trust").code, 1)
}

func TestEachTemplateRuns(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure(`[agents.worker]
command = ["sh", "-c", """
prompt=$(cat); echo "$prompt" >> prompts; git add prompts; git commit -qm Work
case $prompt in *"second round"*) echo 'Done. <promise>COMPLETE</promise>' ;; *) echo second round > ~/notes.md ;; esac"""]
[agents.critic]
command = ["sh", "-c", "if grep -q '^+too short'; then echo 'Good. <approved/>'; else echo too short > ~/review.md; fi"]`)
	for template, iterations := range map[string]int{"blank": 1, "loop": 2} {
		project := w.in(w.newRepo(template))
		project.ok("init", "--template", template, "--agent", "worker")
		got := project.agentRun("--arg", "TASK=the task")
		equal(t, "iterations of "+template, len(got.Commits), iterations)
		wantIn(t, project.git("show", got.Branch+":prompts"), "the task")
	}
	w.ok("init", "--template", "implement-and-review", "--agent", "worker", "--agent", "critic")
	rig.Must(t, os.Symlink(w.berth, w.home+"/berth"))
	w.setenv("PATH=" + w.home + ":/usr/bin:/bin")
	wantIn(t, w.must(w.program(w.file(".berth/implement-and-review.sh"), "fix", "the task")), "Approved")
	equal(t, "runs", strings.Count(w.ok("runs"), "succeeded"), 4)
}

func TestAfterInitRealNpmInstallsPrivatelyAndFromTheCache(t *testing.T) {
	w := parallelWorld(t, "native")
	w.setenv("PATH=" + rig.Installed(t, "node") + "/bin:/usr/bin:/bin")
	rig.WriteFile(t, w.home+"/package/package.json", `{"name": "dep", "version": "1.0.0"}`)
	w.must(w.program("tar", "czf", w.home+"/dep.tgz", "-C", w.home, "package"))
	registry := httptest.NewServer(http.FileServer(http.Dir(w.home)))
	w.commit("package.json", `{"dependencies": {"dep": "`+registry.URL+`/dep.tgz"}}`)
	w.configure("network.mode = 'none'\nenv = ['npm_config_audit=false', 'npm_config_update_notifier=false']")
	w.ok("create", "lock", "--checkout", "shared", "--host-port", strings.TrimPrefix(registry.URL, "http://"), "--setup", "npm install --package-lock-only")
	w.ok("rm", "--force", "lock")
	w.commit("package-lock.json", w.read("package-lock.json"))

	w.ok("init", "--cache")
	cold := w.create("cold", "worktree", "--host-port", strings.TrimPrefix(registry.URL, "http://"))
	equal(t, "the package is on the host", rig.Exists(cold.HostPath+"/node_modules/dep"), false)
	w.ok("rm", "--force", "cold")
	registry.Close()
	w.create("warm", "worktree")
	wantIn(t, w.sh("warm", "cat node_modules/dep/package.json"), "1.0.0")
	equal(t, "changes", w.status("warm"), "")

	other := w.in(w.newRepo("other"))
	other.create("apart", "mountless", "--cache")
	equal(t, "another project's cache", other.sh("apart", "ls /var/cache/berth"), "")
}

func TestANameIsInferredInAWorktreeAndPickedOnATerminal(t *testing.T) {
	w := parallelWorld(t, "native")
	w.fails(2, argv("status"), "needs the name of a sandbox")
	one := w.create("one", "worktree")
	w.create("two", "worktree")
	w.fails(2, argv("exec -- true"), "needs the name of a sandbox")

	inside := w.in(one.HostPath + "/src")
	equal(t, "where a command runs", inside.ok("exec", "--", "sh", "-c", "echo x > new; pwd"), one.Workspace+"/src")
	wantIn(t, inside.ok("diff"), "src/new")
	wantIn(t, inside.ok("port", "publish", "3000"), "http://")
	equal(t, "with -C", w.ok("-C", one.HostPath, "path"), one.HostPath)
	equal(t, "with a name", inside.ok("stop", "two"), "two")

	for _, step := range [][3]string{{"rm", "nobody\ntw\n", "two"}, {"restore", "1\n", "two"}} {
		terminal := w.openTerminal(step[0])
		wantIn(t, terminal.await("Which sandbox?"), step[2])
		terminal.send(step[1])
		equal(t, "the status of "+step[0], terminal.exit(), 0)
	}
	terminal := w.openTerminal("rm")
	terminal.await("Which sandbox?")
	terminal.send("\n")
	equal(t, "the status with no answer", terminal.exit(), 1)
	equal(t, "sandboxes", len(w.list()), 2)
}

func TestDoctorGivesARemedyForEachFailure(t *testing.T) {
	w := parallelWorld(t, "native")
	findings := func() string {
		got := w.run("doctor", "--json")
		var all []string
		for _, check := range decode[protocol.DoctorResult](t, got.stdout).Checks {
			equal(t, check.Name+" has a remedy", check.Hint != "", check.Status != protocol.CheckOK)
			all = append(all, check.Name+":"+string(check.Status)+" "+check.Detail+" "+check.Hint)
		}
		equal(t, "it fails", got.code != 0, strings.Contains(strings.Join(all, ""), ":failed"))
		return strings.Join(all, "\n")
	}
	w.writeScript("bin/git", "echo git version 2.30.2")
	w.writeScript("bin/claude", "")
	w.setenv("PATH=" + w.file("bin"))
	wantIn(t, findings(), "native:ok", "docker:warning", "git:warning", "2.38", "ssh:warning", "claude:warning", "berth login add claude", "watch:")
	w.setenv("ANTHROPIC_API_KEY=" + dummyKey)
	w.configureProject("agent = 'codex'\nssh_agent = true")
	wantIn(t, findings(), "config:failed", "berth trust", "claude:ok", "codex:failed", "npm install -g @openai/codex")
	w.configureProject("")
	w.setenv("PATH=/nowhere")
	wantIn(t, findings(), "git:failed", "agents:warning")
}
