//go:build linux

package projects_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// fitsSchema checks a config as an editor would.
func fitsSchema(t testing.TB, text string) error {
	var schema jsonschema.Schema
	var file map[string]any
	rig.Must(t, json.Unmarshal([]byte(rig.ReadFile(t, rig.Source("docs/config.schema.json"))), &schema))
	resolved, err := schema.Resolve(nil)
	rig.Must(t, err)
	rig.Must(t, toml.Unmarshal([]byte(text), &file))
	return resolved.Validate(file)
}

func TestTheSchemaInTheDocsIsTheProgramsOwn(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	if w.OK("config", "schema")+"\n" != rig.ReadFile(t, rig.Source("docs/config.schema.json")) {
		t.Error("run: berth config schema > docs/config.schema.json")
	}
	for _, text := range []string{
		"imgae = 'x'", "checkout = 'Clone'", "timeout = 'soon'", "setup = [{ root = true }]", "agents.a.comand = []",
	} {
		e2e.Equal(t, text+" fits", fitsSchema(t, text) == nil, false)
	}
}

func TestInitFillsInThePackageManagerAndNeverOverwrites(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, w.Home+"/bin/uv", "#!/bin/sh\n")
	w.AddEnv("PATH=" + w.Home + "/bin:" + w.Env.Get("PATH"))
	for files, want := range map[string]string{
		"package.json pnpm-lock.yaml":    "\n[deps]\ninstall = [\"CI=1 pnpm install --frozen-lockfile\"]",
		"package.json package-lock.json": `"package-lock.json"`, "Cargo.toml": `build = ["cargo test --no-run"]`,
		"pyproject.toml uv.lock go.mod": `install = ["uv sync --frozen", "go mod download"]`,
		"pom.xml":                       `build = ["mvn `, "build.gradle gradlew": `build = ["./gradlew `, "Makefile": "# [deps]",
	} {
		project := w.In(filepath.Join(w.Home, files))
		for _, name := range e2e.Argv(files) {
			rig.WriteFile(t, project.File(name), "")
		}
		e2e.Equal(t, "the files", project.OK("init"), ".berth/config.toml\n.berth/prompt.md")
		e2e.WantIn(t, project.Read(".berth/config.toml"), want)
		rig.Must(t, fitsSchema(t, project.Read(".berth/config.toml")))
		e2e.Equal(t, "what needs trust", len(e2e.Decode[protocol.Trust](t, project.OK("trust", "--json")).Asks), 0)
	}
	w.Fails(2, e2e.Argv("init --template lop"), "blank, loop, implement-and-review")
	w.Fails(2, e2e.Argv("init --agent clod"), "claude")

	w.In(w.File("src")).OK("init", "--backend", "docker", "--agent", "gemini,pi", "--cache")
	e2e.WantIn(t, w.Read(".berth/Dockerfile"), "ARG BASE=", "--global @google/gemini-cli @earendil-works/pi-coding-agent")
	e2e.Equal(t, "what the user has just asked for is trusted", e2e.Decode[protocol.Trust](t, w.OK("trust", "--json")).Trusted, true)

	const theirs = "ssh_agent = true"
	w.ConfigureProject(theirs)
	rig.Must(t, os.Remove(w.File(".berth/prompt.md")))
	e2e.Equal(t, "what a second init writes", w.OK("init"), ".berth/prompt.md")
	e2e.Equal(t, "the config", w.Read(".berth/config.toml"), theirs)
	e2e.Equal(t, "the status of trust", w.Run("trust").Code, 1)
}

func TestInitSaysThatTheUserLacksTheProjectsManager(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.OK("ls") // the host needs a PATH with git on it
	for _, name := range e2e.Argv("package.json pnpm-lock.yaml pyproject.toml uv.lock") {
		rig.WriteFile(t, w.Home+"/both/"+name, "")
	}
	project := w.In(w.Home + "/both")
	project.AddEnv("PATH=" + w.Home + "/bin")
	e2e.WantIn(t, project.Run("init").Stderr, "the install needs pnpm, which is not on your PATH", "uses uv, which is not on your PATH")
	e2e.WantIn(t, project.Read(".berth/config.toml"), "pnpm install", ".venv/bin/pip install -e .")
}

func TestEachTemplateRuns(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure(`[agents.worker]
command = ["sh", "-c", """
prompt=$(cat); echo "$prompt" >> prompts; git add prompts; git commit -qm Work
case $prompt in *"second round"*) echo 'Done. <promise>COMPLETE</promise>' ;; *) echo second round > ~/notes.md ;; esac"""]
[agents.critic]
command = ["sh", "-c", "if grep -q '^+too short'; then echo 'Good. <approved/>'; else echo too short > ~/review.md; fi"]`)
	for template, iterations := range map[string]int{"blank": 1, "loop": 2} {
		project := w.In(w.NewRepo(template))
		project.OK("init", "--template", template, "--agent", "worker")
		got := project.AgentRun("--arg", "TASK=the task")
		e2e.Equal(t, "iterations of "+template, len(got.Commits), iterations)
		e2e.WantIn(t, project.Git("show", got.Branch+":prompts"), "the task")
	}
	w.OK("init", "--template", "implement-and-review", "--agent", "worker", "--agent", "critic")
	rig.Must(t, os.Symlink(w.Berth, w.Home+"/berth"))
	w.AddEnv("PATH=" + w.Home + ":/usr/bin:/bin")
	e2e.WantIn(t, w.Must(w.Program(w.File(".berth/implement-and-review.sh"), "fix", "the task")), "Approved")
	e2e.Equal(t, "runs", strings.Count(w.OK("runs"), "succeeded"), 4)
}

func TestAfterInitRealNpmInstallsOnce(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddEnv("PATH=" + rig.Installed(t, "node") + "/bin:/usr/bin:/bin")
	rig.WriteFile(t, w.Home+"/package/package.json", `{"name": "dep", "version": "1.0.0"}`)
	w.Must(w.Program("tar", "czf", w.Home+"/dep.tgz", "-C", w.Home, "package"))
	registry := httptest.NewServer(http.FileServer(http.Dir(w.Home)))
	w.Commit("package.json", `{"dependencies": {"dep": "`+registry.URL+`/dep.tgz"}}`)
	w.Configure("network.mode = 'none'\nenv = ['npm_config_audit=false', 'npm_config_update_notifier=false']")
	w.OK("create", "lock", "--checkout", "shared", "--host-port", strings.TrimPrefix(registry.URL, "http://"), "--setup",
		"npm install --package-lock-only")
	w.OK("rm", "--force", "lock")
	w.Commit("package-lock.json", w.Read("package-lock.json"))

	w.OK("init", "--cache")
	cold := w.Create("cold", "worktree", "--host-port", strings.TrimPrefix(registry.URL, "http://"))
	e2e.Equal(t, "the package is on the host", rig.Exists(cold.HostPath+"/node_modules/dep"), true)
	w.OK("rm", "--force", "cold")
	registry.Close()
	w.Create("warm", "worktree")
	e2e.WantIn(t, w.Sh("warm", "cat node_modules/dep/package.json"), "1.0.0")
	e2e.Equal(t, "changes", w.Status("warm"), "")
	w.Commit("package.json", `{"private": true, "dependencies": {"dep": "`+registry.URL+`/dep.tgz"}}`)
	w.Create("from-the-cache", "worktree")
	e2e.WantIn(t, w.Sh("from-the-cache", "cat node_modules/dep/package.json"), "1.0.0")

	other := w.In(w.NewRepo("other"))
	other.Create("apart", "mountless", "--cache")
	e2e.Equal(t, "another project's cache", other.Sh("apart", "ls /var/cache/berth"), "")
}

func TestANameIsInferredInAWorktreeAndPickedOnATerminal(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Fails(2, e2e.Argv("status"), "needs the name of a sandbox")
	one := w.Create("one", "worktree")
	w.Create("two", "worktree")
	w.Fails(2, e2e.Argv("exec -- true"), "needs the name of a sandbox")

	inside := w.In(one.HostPath + "/src")
	e2e.Equal(t, "where a command runs", inside.OK("exec", "--", "sh", "-c", "echo x > new; pwd"), one.Workspace+"/src")
	e2e.WantIn(t, inside.OK("diff"), "src/new")
	e2e.WantIn(t, inside.OK("port", "publish", "3000"), "http://")
	e2e.Equal(t, "with -C", w.OK("-C", one.HostPath, "path"), one.HostPath)
	e2e.Equal(t, "with a name", inside.OK("stop", "two"), "two")

	for _, step := range [][3]string{{"rm", "nobody\ntw\n", "two"}, {"restore", "1\n", "two"}} {
		terminal := w.OpenTerminal(step[0])
		e2e.WantIn(t, terminal.Await("Which sandbox?"), step[2])
		terminal.Send(step[1])
		e2e.Equal(t, "the status of "+step[0], terminal.Exit(), 0)
	}
	terminal := w.OpenTerminal("rm")
	terminal.Await("Which sandbox?")
	terminal.Send("\n")
	e2e.Equal(t, "the status with no answer", terminal.Exit(), 1)
	e2e.Equal(t, "sandboxes", len(w.List()), 2)
}

func TestDoctorGivesARemedyForEachFailure(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	findings := func() string {
		got := w.Run("doctor", "--json")
		var all []string
		for _, check := range e2e.Decode[protocol.DoctorResult](t, got.Stdout).Checks {
			e2e.Equal(t, check.Name+" has a remedy", check.Hint != "", check.Status != protocol.CheckOK)
			all = append(all, check.Name+":"+string(check.Status)+" "+check.Detail+" "+check.Hint)
		}
		e2e.Equal(t, "it fails", got.Code != 0, strings.Contains(strings.Join(all, ""), ":failed"))
		return strings.Join(all, "\n")
	}
	writeScript(w, "bin/git", "echo git version 2.30.2")
	writeScript(w, "bin/claude", "")
	w.AddEnv("PATH=" + w.File("bin"))
	e2e.WantIn(t, findings(), "native:ok", "docker:warning", "git:warning", "2.38", "ssh:warning", "claude:warning",
		"berth login add claude", "watch:")
	w.AddEnv("ANTHROPIC_API_KEY=" + e2e.DummyKey)
	w.ConfigureProject("agent = 'codex'\nssh_agent = true")
	e2e.WantIn(t, findings(), "config:failed", "berth trust", "claude:ok", "codex:failed", "npm install -g @openai/codex")
	w.ConfigureProject("")
	w.AddEnv("PATH=/nowhere")
	e2e.WantIn(t, findings(), "git:failed", "agents:warning")
}
