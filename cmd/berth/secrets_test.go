//go:build linux

package main

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func (w *world) storeKey(service, key string) {
	w.Helper()
	cmd := w.command("secret", "set", service)
	cmd.Stdin = strings.NewReader(key)
	w.must(cmd)
}

func TestARealAgentWorksWithAKeyThatIsNowhereInside(t *testing.T) {
	t.Parallel()
	for _, which := range []string{"claude native", "claude docker", "codex native", "opencode native", "gemini native", "pi native"} {
		t.Run(which, func(t *testing.T) {
			name, backend, _ := strings.Cut(which, " ")
			w := parallelWorld(t, backend)
			w.useAgent(name)
			id := w.create("box", "clone").ID
			run := w.agentRun("box", "--prompt", firstTask)
			run.want(protocol.RunSucceeded)
			equal(t, "the commit", run.subjects(), "Do the work")
			wantIn(t, w.sh("box", "cat /tmp/seen"), "=berth-placeholder-")

			// Its last 20 characters are what claude would store.
			part := dummyKey[len(dummyKey)-20:]
			equal(t, "files inside with the key", w.run("exec", "box", "--", "grep", "-rlsF", "-e", part, "/home/agent", "/tmp", "/etc", ".").stdout, "")
			equal(t, "files of berth's with the key", w.finish(w.program("grep", "-rlsF", "--exclude-dir=guests", "-e", part, w.berthHome)).stdout, "")
			if w.usesDocker() {
				described := w.must(w.program("docker", "inspect", "berth-"+id+"-1"))
				equal(t, "docker inspect has the key", strings.Contains(described, part), false)
			}
		})
	}
}

func TestAStoredKeyServesAnAgent(t *testing.T) {
	w := parallelWorld(t, "native")
	a := w.useAgent("claude")
	w.setenv(a.key + "=")
	w.storeKey("anthropic", dummyKey+"\r\n")
	w.agentRun("--prompt", firstTask).want(protocol.RunSucceeded)
}

// describe answers with what it was asked, and with the key backwards, which no mask hides.
func describe(w http.ResponseWriter, r *http.Request) {
	key := []byte(r.Header.Get("X-Token"))
	slices.Reverse(key)
	fmt.Fprintf(w, "%s %s", r.RequestURI, key)
}

func TestAConfiguredService(t *testing.T) {
	onEachBackend(t, func(w *world) {
		elsewhere := serveBehindProxy(w, describe)
		upstream := serveBehindProxy(w, func(out http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/api/moved":
				http.Redirect(out, r, "http://"+elsewhere+"/there", http.StatusTemporaryRedirect)
			case "/api/quote":
				out.Header().Set("X-Seen", r.Header.Get("X-Token"))
				fmt.Fprint(out, "bad key ", r.Header.Get("X-Token"))
			case "/api/stream":
				r.URL.Path = "/endless"
				greet(out, r)
			default:
				describe(out, r)
			}
		})
		w.addConfig("[services.my-tracker]\nurl = 'http://" + upstream + "/api'\nheader = 'X-Token: {key}'\n")
		w.create("box", "shared", "--allow", elsewhere)
		get := func(path string, flags ...string) string {
			return w.sh("box", "curl -sS "+strings.Join(flags, " ")+` -H "X-Token: $MY_TRACKER_API_KEY" "$MY_TRACKER_BASE_URL`+path+`"`)
		}
		wantIn(w, get("/a"), "berth secret set my-tracker")

		w.storeKey("my-tracker", "dummy-key-1\n")
		equal(w, "the request", get("/a%2Fb?x=1"), "/api/a%2Fb?x=1 1-yek-ymmud")
		wantIn(w, get("/moved", "-L"), "/there ", "-redlohecalp-htreb")
		wantIn(w, get("/quote", "-i"), "X-Seen: ***********", "bad key ***********")
		wantIn(w, get("/../admin", "--path-as-is"), "takes no")
		wantIn(w, get("/%2e%2e/admin", "--path-as-is"), "takes no")
		equal(w, "with another Host", get("/a", "-H", "'Host: "+elsewhere+"'"), "/api/a 1-yek-ymmud")
		wantIn(w, w.sh("box", "curl -sS http://"+upstream+"/api"), "an address of the host itself")

		line, end := w.firstLine("box", `curl -sN "$MY_TRACKER_BASE_URL/stream"`)
		equal(w, "the beginning of a reply that has not ended", line, "hello\n")
		w.ok("net", "deny", "box", upstream)
		equal(w, "how curl ended", fmt.Sprint(end()), "exit status 18")
		wantIn(w, get("/a"), "denied by the rule")
		w.ok("net", "allow", "box", upstream)

		program := filepath.Join(w.home, "print key")
		rig.WriteFile(w, program, "#!/bin/sh\necho ran >>\"$0.log\"; echo dummy-key-$1\n")
		w.ok("secret", "set", "my-tracker", "--", program, "2")
		equal(w, "two requests", get("/a")+get("/b"), "/api/a 2-yek-ymmud/api/b 2-yek-ymmud")
		equal(w, "how often the command ran", rig.ReadFile(w, program+".log"), "ran\n")
		wantIn(w, w.ok("secret", "ls"), "my-tracker", "print key")

		w.ok("secret", "rm", "my-tracker")
		wantIn(w, get("/a"), "berth secret set my-tracker")
	})
}

func TestAKeptKeyDoesNotFollowAServiceToAnotherHost(t *testing.T) {
	w := parallelWorld(t, "native")
	gateway, other := serveBehindProxy(w, describe), serveBehindProxy(w, describe)
	w.addConfig("[services.anthropic]\nheader = 'X-Token: {key}'\n")
	w.setenv("ANTHROPIC_BASE_URL=http://" + gateway)
	create := w.command("create", "box", "--checkout", "shared")
	create.Env = append(create.Env, "ANTHROPIC_API_KEY=dummy-key-1")
	w.must(create)
	const get = `curl -sS "$ANTHROPIC_BASE_URL/a"`
	w.ok("recreate", "box")
	equal(t, "at the same host", w.sh("box", get), "/a 1-yek-ymmud")

	w.setenv("ANTHROPIC_BASE_URL=http://" + other)
	wantIn(t, w.run("recreate", "box").stderr, "is dropped", "ANTHROPIC_API_KEY")
	wantIn(t, w.sh("box", get), "berth secret set anthropic")
}

func TestMistakesWithSecrets(t *testing.T) {
	w := parallelWorld(t, "native")
	w.fails(2, argv("secret set openai"), "the key is empty")
	w.fails(2, argv("secret set openai dummy-key"), "stdin")
	w.fails(2, argv("secret set ../x -- echo dummy-key"), "not the name of a service")
	w.fails(1, argv("secret set openai -- false"), "false", "exit status 1")
	w.fails(1, argv("secret rm openai"), "berth secret ls")
	w.create("box", "shared")
	rig.WriteFile(t, w.file("key.sh"), "#!/bin/sh\necho dummy-key\n")
	w.fails(1, argv("secret set openai -- ./key.sh"), "where a sandbox can write")
	equal(t, "what is stored", w.ok("secret", "ls", "--json"), `{"secrets":[]}`)
	wantIn(t, w.run(argv("secret set antropic -- echo dummy-key")...).stderr, "[services.antropic]")
}

func TestAnOpenAgentIsLentItsKeyAgainByANewHost(t *testing.T) {
	w := parallelWorld(t, "native")
	w.useAgent("pi")
	first := w.openTerminal("agent")
	first.await("claude-sonnet-4-6")
	w.killHost()
	first.exit()

	second := w.openTerminal("agent")
	second.await("claude-sonnet-4-6")
	second.send(firstTask)
	second.await("FIRST-TASK")
	second.send("\r")
	second.await("All done.")
}

func TestAgentsOfManyProvidersUseEachLentKey(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"opencode", "pi"} {
		for model, variables := range map[string]string{
			"openai/gpt-5": "OPENAI_API_KEY OPENAI_BASE_URL=@/v1", "google/gemini-2.5-pro": "GEMINI_API_KEY GOOGLE_GEMINI_BASE_URL=@",
		} {
			t.Run(name+" "+model, func(t *testing.T) {
				w := parallelWorld(t, "native")
				w.useAgent(name)
				key, address, _ := strings.Cut(variables, " ")
				w.setenv(key+"="+dummyKey, strings.Replace(address, "@", w.env.Get("ANTHROPIC_BASE_URL"), 1))
				run := w.agentRun("box", "--model", model, "--prompt", firstTask, "--timeout", "1m")
				run.want(protocol.RunSucceeded)
				equal(t, "the commit", run.subjects(), "Do the work")
				equal(t, "a process has the key", strings.Contains(w.sh("box", "cat /tmp/seen"), dummyKey), false)
			})
		}
	}
}
