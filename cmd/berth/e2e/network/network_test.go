//go:build linux

package network_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestARefusalIsToldAndOneCallAllowsIt(t *testing.T) {
	rig.Tool(t, "curl")
	e2e.OnEachBackend(t, func(w *e2e.World) {
		address, other := e2e.ServeBehindProxy(w, e2e.Greet), e2e.ServeBehindProxy(w, e2e.Greet)
		w.Create("box", "shared")
		e := w.Editor()
		e2e.WantIn(w, w.Sh("box", "curl -sS http://"+address+"/private-path"), "an address of the host itself",
			"berth net allow box "+address)
		refusal := e2e.Notified(e, protocol.NetDidRefuse)
		e2e.Equal(w, "the refusal", refusal.Sandbox+" "+refusal.Rule, "box "+address)

		e2e.Equal(w, "the rules", e.Call("net/allow", e2e.Obj{"sandbox": "box", "rule": refusal.Rule}),
			`{"listed":false,"allow":["`+address+`"],"deny":[]}`)
		e2e.Equal(w, "the reply", w.Sh("box", "curl -sS http://"+address), "hello")
		e2e.WantIn(w, w.OK("net", "allow", "box"), address, "every public host")
		e2e.Equal(w, "the log", w.NetLog("box"), "refused 1, allowed 1")
		e2e.WantIn(w, w.Sh("box", "curl -sS http://"+other), "an address of the host itself")
		e2e.Equal(w, "the log of one rule", w.NetLog("box", other), "refused 1")
		if log := w.OK("net", "log", "box"); !strings.Contains(log, address) || strings.Contains(log, "private-path") {
			w.Errorf("the log:\n%s", log)
		}

		w.OK("net", "deny", "box", other)
		w.Sh("box", "curl -sS http://"+other)
		e2e.Equal(w, "two refusals of one destination",
			e2e.Notified(e, protocol.NetDidRefuse).Rule+","+e2e.Notified(e, protocol.NetDidRefuse).Rule, other+",")

		w.OK("recreate", "box")
		w.OK("host", "stop")
		e2e.Equal(w, "the reply later", w.Sh("box", "curl -sS http://"+address), "hello")
		e2e.Equal(w, "the log later", w.NetLog("box", address), "refused 1, allowed 2")
	})
}

func TestDenyEndsOpenConnections(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ParallelWorld(t, "native")
	address := e2e.ServeBehindProxy(w, e2e.Greet)
	w.Create("box", "shared", "--allow", "127.0.0.0/8")
	var ends []func() error
	for _, way := range []string{"", "--proxytunnel", "-x socks5://127.0.0.1:13128"} {
		line, end := w.FirstLine("box", "curl -sN "+way+" http://"+address+"/endless")
		e2e.Equal(t, "the first line", line, "hello\n")
		ends = append(ends, end)
	}
	w.OK("net", "deny", "box", address)
	for _, end := range ends {
		e2e.Equal(t, "how curl ended", fmt.Sprint(end()), "exit status 18")
	}
	e2e.WantIn(t, w.Sh("box", "curl -sS http://"+address), "denied by the rule")
	w.OK("net", "allow", "box", address)
	e2e.Equal(t, "the reply", w.Sh("box", "curl -sS http://"+address), "hello")
}

func TestARuleForOneAddressLeavesAnotherAlone(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ParallelWorld(t, "native")
	address := e2e.ServeBehindProxy(w, e2e.Greet)
	w.Create("box", "shared", "--deny", "127.0.0.9")
	e2e.WantIn(t, w.Sh("box", "curl -sS http://"+address), "an address of the host itself")
	e2e.Equal(t, "the log of another address", w.NetLog("box", "127.0.0.9"), "")
	e2e.WantIn(t, w.Run("net", "allow", "box", "*").Stderr, "berth net allow box "+address)
	w.OK("net", "allow", "box", address)
	e2e.Equal(t, "the reply", w.Sh("box", "curl -sS http://"+address), "hello")
	e2e.Equal(t, "the warning once it is open", w.Run("net", "allow", "box", "*").Stderr, "")
	w.OK("net", "deny", "box", "localhost")
	w.Fails(1, []string{"net", "allow", "box", address}, "denied by the rule localhost")
}

func TestTheSandboxsOwnAddressesSkipTheProxy(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ParallelWorld(t, "native")
	w.Create("box", "shared")
	// berth's port for services is a server that every sandbox has.
	for _, host := range []string{"localhost", "127.0.0.1", "0.0.0.0"} {
		e2e.WantIn(t, w.Sh("box", "curl -sS http://"+host+":13129/"), "the sandbox has no service")
	}
}

func TestMistakesInRules(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.Fails(2, e2e.Argv("create --allow https://example.com/x"), "not a network rule", "no scheme")
	w.Fails(2, e2e.Argv("create --deny a.*.com"), "not a network rule")
	for _, spec := range []string{"5433:5432", "*.example.com:5432", "me@example.com:5432"} {
		w.Fails(2, []string{"create", "--host-port", spec}, "[HOST:]PORT")
	}
	w.Fails(2, e2e.Argv("create --git-credential https://me:dummy@example.com"), "HOST[:PORT]")
	w.Fails(1, e2e.Argv("create --network direct --deny example.com"), "has no rules")
	w.WantNothingLeft()
	w.Create("box", "shared", "--deny", "*.example.com")
	w.Fails(1, e2e.Argv("net allow box a.example.com"), "deny beats allow")
	w.Fails(2, e2e.Argv("net deny box example.com:99999"), "not a network rule")
	w.Fails(2, []string{"net", "deny", "box", ""}, "empty")
	w.Fails(1, e2e.Argv("net log nobody"), "nobody")
	w.Create("closed", "shared", "--network", "none")
	w.Fails(1, e2e.Argv("net allow closed example.com"), "--network proxy")
	w.Create("later", "shared")
	w.OK("net", "deny", "later", "example.com")
	w.AddConfig("[network]\nmode = 'direct'\n")
	w.Fails(1, e2e.Argv("recreate later"), "denied example.com", "has no rules")
}

func TestARunTellsOfARefusal(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ScriptedWorld(t)
	address := e2e.ServeBehindProxy(w, e2e.Greet)
	w.AddConfig("[agents.getter]\ncommand = ['curl', '-sS', 'http://" + address + "']\n")
	e2e.WantIn(t, w.AgentRun("box", "--agent", "getter", "-p", "x").All(protocol.EventNotice), "berth net allow box "+address)
}

// startPostgreSQL returns the port of a server on loopback, and the directory of its programs.
func startPostgreSQL(w *e2e.World) (port, programs string) {
	rig.NeedRoot(w)
	// Its user must be able to run it, wherever the project lies.
	tools, dir := rig.Installed(w, "postgresql"), rig.TempDir(w)
	rig.Must(w, os.Chown(dir, 65534, 65534))
	port, programs = rig.FreePort(w), filepath.Join(tools, "bin")
	asNobody := func(args ...string) *exec.Cmd {
		cmd := w.In(dir).Program(filepath.Join(programs, args[0]), args[1:]...)
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Credential: &syscall.Credential{Uid: 65534, Gid: 65534}, AmbientCaps: []uintptr{unix.CAP_DAC_READ_SEARCH},
		}
		return cmd
	}
	w.Must(asNobody("initdb", "--no-sync", "--auth=trust", "--username=app", "data"))
	server := asNobody("postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "")
	rig.Must(w, server.Start())
	w.Cleanup(func() { _, _ = server.Process.Signal(syscall.SIGQUIT), server.Wait() })
	rig.Eventually(w, "PostgreSQL is ready", func() bool { return asNobody("pg_isready", "-h", "127.0.0.1", "-p", port).Run() == nil })
	return port, programs
}

func TestPsqlReachesTheHostsDatabase(t *testing.T) {
	rig.Tool(t, "curl")
	e2e.OnEachBackend(t, func(w *e2e.World) {
		port, programs := startPostgreSQL(w)
		query := programs + "/psql -At -h 127.0.0.1 -p " + port + " -U app postgres -c 'select 6 * 7' 2>&1 || true"
		tools := "--mount=" + filepath.Dir(programs) + ":ro"
		w.Create("plain", "shared", tools)
		e2e.WantIn(w, w.Sh("plain", query), "Connection refused")
		for name, flags := range map[string][]string{
			"short": {"--host-port", port}, "long": {"--host-port", "127.0.0.1:" + port, "--network", "none"},
		} {
			w.Create(name, "shared", append(flags, tools)...)
			e2e.Equal(w, "the answer", w.Sh(name, query), "42")
		}
		e2e.WantIn(w, w.Sh("short", "curl -sS --noproxy '' http://127.0.0.1:"+port), "an address of the host itself")
	})
}
