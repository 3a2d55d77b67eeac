//go:build linux

package runs_test

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestARealAgentWorksWithAKeyThatIsNowhereInside(t *testing.T) {
	t.Parallel()
	for _, which := range []string{"claude native", "claude docker", "codex native", "opencode native", "gemini native", "pi native"} {
		t.Run(which, func(t *testing.T) {
			name, backend, _ := strings.Cut(which, " ")
			w := e2e.ParallelWorld(t, backend)
			useAgent(w, name)
			id := w.Create("box", "clone").ID
			run := w.AgentRun("box", "--prompt", e2e.FirstTask)
			run.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the commit", run.Subjects(), "Do the work")
			e2e.WantIn(t, w.Sh("box", "cat /tmp/seen"), "=berth-placeholder-")

			// Its last 20 characters are what claude would store.
			part := e2e.DummyKey[len(e2e.DummyKey)-20:]
			e2e.Equal(t, "files inside with the key",
				w.Run("exec", "box", "--", "grep", "-rlsF", "-e", part, "/home/agent", "/tmp", "/etc", ".").Stdout, "")
			e2e.Equal(t, "files of berth's with the key",
				w.Finish(w.Program("grep", "-rlsF", "--exclude-dir=guests", "-e", part, w.BerthHome)).Stdout, "")
			if w.UsesDocker() {
				described := w.Must(w.Program("docker", "inspect", "berth-"+id+"-1"))
				e2e.Equal(t, "docker inspect has the key", strings.Contains(described, part), false)
			}
		})
	}
}

func TestAStoredKeyServesAnAgent(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a := useAgent(w, "claude")
	w.AddEnv(a.key + "=")
	w.StoreKey("anthropic", e2e.DummyKey+"\r\n")
	w.AgentRun("--prompt", e2e.FirstTask).Want(protocol.RunSucceeded)
}

// describe answers with what it was asked, and with the key backwards, which no mask hides.
func describe(w http.ResponseWriter, r *http.Request) {
	key := []byte(r.Header.Get("X-Token"))
	slices.Reverse(key)
	fmt.Fprintf(w, "%s %s", r.RequestURI, key)
}

func TestAConfiguredService(t *testing.T) {
	rig.Tool(t, "curl")
	e2e.OnEachBackend(t, func(w *e2e.World) {
		elsewhere := e2e.ServeBehindProxy(w, describe)
		upstream := e2e.ServeBehindProxy(w, func(out http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/api/moved":
				http.Redirect(out, r, "http://"+elsewhere+"/there", http.StatusTemporaryRedirect)
			case "/api/quote":
				out.Header().Set("X-Seen", r.Header.Get("X-Token"))
				fmt.Fprint(out, "bad key ", r.Header.Get("X-Token"))
			case "/api/stream":
				r.URL.Path = "/endless"
				e2e.Greet(out, r)
			default:
				describe(out, r)
			}
		})
		w.AddConfig("[services.my-tracker]\nurl = 'http://" + upstream + "/api'\nheader = 'X-Token: {key}'\n")
		w.Create("box", "shared", "--allow", elsewhere)
		get := func(path string, flags ...string) string {
			return w.Sh("box", "curl -sS "+strings.Join(flags, " ")+` -H "X-Token: $MY_TRACKER_API_KEY" "$MY_TRACKER_BASE_URL`+path+`"`)
		}
		e2e.WantIn(w, get("/a"), "berth secret set my-tracker")

		w.StoreKey("my-tracker", "dummy-key-1\n")
		e2e.Equal(w, "the request", get("/a%2Fb?x=1"), "/api/a%2Fb?x=1 1-yek-ymmud")
		e2e.WantIn(w, get("/moved", "-L"), "/there ", "-redlohecalp-htreb")
		e2e.WantIn(w, get("/quote", "-i"), "X-Seen: ***********", "bad key ***********")
		e2e.WantIn(w, get("/../admin", "--path-as-is"), "takes no")
		e2e.WantIn(w, get("/%2e%2e/admin", "--path-as-is"), "takes no")
		e2e.Equal(w, "with another Host", get("/a", "-H", "'Host: "+elsewhere+"'"), "/api/a 1-yek-ymmud")
		e2e.WantIn(w, w.Sh("box", "curl -sS http://"+upstream+"/api"), "an address of the host itself")

		line, end := w.FirstLine("box", `curl -sN "$MY_TRACKER_BASE_URL/stream"`)
		e2e.Equal(w, "the beginning of a reply that has not ended", line, "hello\n")
		w.OK("net", "deny", "box", upstream)
		e2e.Equal(w, "how curl ended", fmt.Sprint(end()), "exit status 18")
		e2e.WantIn(w, get("/a"), "denied by the rule")
		w.OK("net", "allow", "box", upstream)

		program := filepath.Join(w.Home, "print key")
		rig.WriteFile(w, program, "#!/bin/sh\necho ran >>\"$0.log\"; echo dummy-key-$1\n")
		w.OK("secret", "set", "my-tracker", "--", program, "2")
		e2e.Equal(w, "two requests", get("/a")+get("/b"), "/api/a 2-yek-ymmud/api/b 2-yek-ymmud")
		e2e.Equal(w, "how often the command ran", rig.ReadFile(w, program+".log"), "ran\n")
		e2e.WantIn(w, w.OK("secret", "ls"), "my-tracker", "print key")

		w.OK("secret", "rm", "my-tracker")
		e2e.WantIn(w, get("/a"), "berth secret set my-tracker")
	})
}

func TestAKeptKeyDoesNotFollowAServiceToAnotherHost(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ParallelWorld(t, "native")
	gateway, other := e2e.ServeBehindProxy(w, describe), e2e.ServeBehindProxy(w, describe)
	w.AddConfig("[services.anthropic]\nheader = 'X-Token: {key}'\n")
	w.AddEnv("ANTHROPIC_BASE_URL=http://" + gateway)
	create := w.Command("create", "box", "--checkout", "shared")
	create.Env = append(create.Env, "ANTHROPIC_API_KEY=dummy-key-1")
	w.Must(create)
	const get = `curl -sS "$ANTHROPIC_BASE_URL/a"`
	w.OK("recreate", "box")
	e2e.Equal(t, "at the same host", w.Sh("box", get), "/a 1-yek-ymmud")

	w.AddEnv("ANTHROPIC_BASE_URL=http://" + other)
	e2e.WantIn(t, w.Run("recreate", "box").Stderr, "is dropped", "ANTHROPIC_API_KEY")
	e2e.WantIn(t, w.Sh("box", get), "berth secret set anthropic")
}

func TestMistakesWithSecrets(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Fails(2, e2e.Argv("secret set openai"), "the key is empty")
	w.Fails(2, e2e.Argv("secret set openai dummy-key"), "stdin")
	w.Fails(2, e2e.Argv("secret set ../x -- echo dummy-key"), "not the name of a service")
	w.Fails(1, e2e.Argv("secret set openai -- false"), "false", "exit status 1")
	w.Fails(1, e2e.Argv("secret rm openai"), "berth secret ls")
	w.Create("box", "shared")
	rig.WriteFile(t, w.File("key.sh"), "#!/bin/sh\necho dummy-key\n")
	w.Fails(1, e2e.Argv("secret set openai -- ./key.sh"), "where a sandbox can write")
	e2e.Equal(t, "what is stored", w.OK("secret", "ls", "--json"), `{"secrets":[]}`)
	e2e.WantIn(t, w.Run(e2e.Argv("secret set antropic -- echo dummy-key")...).Stderr, "[services.antropic]")
}

func TestAnOpenAgentIsLentItsKeyAgainByANewHost(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	useAgent(w, "pi")
	first := w.OpenTerminal("agent")
	first.Await("claude-sonnet-4-6")
	w.KillHost()
	first.Exit()

	second := w.OpenTerminal("agent")
	second.Await("claude-sonnet-4-6")
	second.Send(e2e.FirstTask)
	second.Await("FIRST-TASK")
	second.Send("\r")
	second.Await("All done.")
}

func TestAgentsOfManyProvidersUseEachLentKey(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"opencode", "pi"} {
		for model, variables := range map[string]string{
			"openai/gpt-5": "OPENAI_API_KEY OPENAI_BASE_URL=@/v1", "google/gemini-2.5-pro": "GEMINI_API_KEY GOOGLE_GEMINI_BASE_URL=@",
		} {
			t.Run(name+" "+model, func(t *testing.T) {
				w := e2e.ParallelWorld(t, "native")
				useAgent(w, name)
				key, address, _ := strings.Cut(variables, " ")
				w.AddEnv(key+"="+e2e.DummyKey, strings.Replace(address, "@", w.Env.Get("ANTHROPIC_BASE_URL"), 1))
				run := w.AgentRun("box", "--model", model, "--prompt", e2e.FirstTask, "--timeout", "1m")
				run.Want(protocol.RunSucceeded)
				e2e.Equal(t, "the commit", run.Subjects(), "Do the work")
				e2e.Equal(t, "a process has the key", strings.Contains(w.Sh("box", "cat /tmp/seen"), e2e.DummyKey), false)
			})
		}
	}
}
