//go:build linux

package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// serveBehindProxy listens on an address of the loopback that no_proxy does not name.
func serveBehindProxy(t testing.TB, handler http.HandlerFunc) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	rig.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	server.Start()
	t.Cleanup(server.Close)
	return listener.Addr().String()
}

// greet sends a line at once, and at /endless keeps the reply open.
func greet(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintln(w, "hello")
	if _ = http.NewResponseController(w).Flush(); r.URL.Path == "/endless" {
		<-r.Context().Done()
	}
}

// firstLine starts a script and waits for a line. end waits for its exit.
func (w *world) firstLine(sandbox, script string) (line string, end func() error) {
	w.Helper()
	cmd := w.command("exec", sandbox, "--timeout", "1m", "--", "sh", "-c", script)
	out, err := cmd.StdoutPipe()
	rig.Must(w, err)
	rig.Must(w, cmd.Start())
	line, _ = bufio.NewReader(out).ReadString('\n')
	return line, func() error {
		_, _ = io.Copy(io.Discard, out)
		return cmd.Wait()
	}
}

func (w *world) netLog(args ...string) string {
	w.Helper()
	var all []string
	for _, e := range decode[protocol.NetEntries](w, w.ok(append([]string{"net", "log", "--json"}, args...)...)).Entries {
		all = append(all, fmt.Sprint(e.Verdict, " ", e.Count))
	}
	return strings.Join(all, ", ")
}

func TestARefusalIsToldAndOneCallAllowsIt(t *testing.T) {
	onEachBackend(t, func(w *world) {
		address, other := serveBehindProxy(w, greet), serveBehindProxy(w, greet)
		w.create("box", "shared")
		e := w.editor()
		wantIn(w, w.sh("box", "curl -sS http://"+address+"/private-path"), "an address of the host itself", "berth net allow box "+address)
		refusal := notified(e, protocol.NetDidRefuse)
		equal(w, "the refusal", refusal.Sandbox+" "+refusal.Rule, "box "+address)

		equal(w, "the rules", e.call("net/allow", obj{"sandbox": "box", "rule": refusal.Rule}), `{"listed":false,"allow":["`+address+`"],"deny":[]}`)
		equal(w, "the reply", w.sh("box", "curl -sS http://"+address), "hello")
		wantIn(w, w.ok("net", "allow", "box"), address, "every public host")
		equal(w, "the log", w.netLog("box"), "refused 1, allowed 1")
		wantIn(w, w.sh("box", "curl -sS http://"+other), "an address of the host itself")
		equal(w, "the log of one rule", w.netLog("box", other), "refused 1")
		if log := w.ok("net", "log", "box"); !strings.Contains(log, address) || strings.Contains(log, "private-path") {
			w.Errorf("the log:\n%s", log)
		}

		w.ok("net", "deny", "box", other)
		w.sh("box", "curl -sS http://"+other)
		equal(w, "two refusals of one destination", notified(e, protocol.NetDidRefuse).Rule+","+notified(e, protocol.NetDidRefuse).Rule, other+",")

		w.ok("recreate", "box")
		w.ok("host", "stop")
		equal(w, "the reply later", w.sh("box", "curl -sS http://"+address), "hello")
		equal(w, "the log later", w.netLog("box", address), "refused 1, allowed 2")
	})
}

func TestDenyEndsOpenConnections(t *testing.T) {
	w := parallelWorld(t, "native")
	address := serveBehindProxy(w, greet)
	w.create("box", "shared", "--allow", "127.0.0.0/8")
	var ends []func() error
	for _, way := range []string{"", "--proxytunnel", "-x socks5://127.0.0.1:13128"} {
		line, end := w.firstLine("box", "curl -sN "+way+" http://"+address+"/endless")
		equal(t, "the first line", line, "hello\n")
		ends = append(ends, end)
	}
	w.ok("net", "deny", "box", address)
	for _, end := range ends {
		equal(t, "how curl ended", fmt.Sprint(end()), "exit status 18")
	}
	wantIn(t, w.sh("box", "curl -sS http://"+address), "denied by the rule")
	w.ok("net", "allow", "box", address)
	equal(t, "the reply", w.sh("box", "curl -sS http://"+address), "hello")
}

func TestARuleForOneAddressLeavesAnotherAlone(t *testing.T) {
	w := parallelWorld(t, "native")
	address := serveBehindProxy(w, greet)
	w.create("box", "shared", "--deny", "127.0.0.9")
	wantIn(t, w.sh("box", "curl -sS http://"+address), "an address of the host itself")
	equal(t, "the log of another address", w.netLog("box", "127.0.0.9"), "")
	wantIn(t, w.run("net", "allow", "box", "*").stderr, "berth net allow box "+address)
	w.ok("net", "allow", "box", address)
	equal(t, "the reply", w.sh("box", "curl -sS http://"+address), "hello")
	equal(t, "the warning once it is open", w.run("net", "allow", "box", "*").stderr, "")
	w.ok("net", "deny", "box", "localhost")
	w.fails(1, []string{"net", "allow", "box", address}, "denied by the rule localhost")
}

func TestTheSandboxsOwnAddressesSkipTheProxy(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("box", "shared")
	// berth's port for services is a server that every sandbox has.
	for _, host := range []string{"localhost", "127.0.0.1", "0.0.0.0"} {
		wantIn(t, w.sh("box", "curl -sS http://"+host+":13129/"), "the sandbox has no service")
	}
}

func TestMistakesInRules(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.fails(2, argv("create --allow https://example.com/x"), "not a network rule", "no scheme")
	w.fails(2, argv("create --deny a.*.com"), "not a network rule")
	for _, spec := range []string{"5433:5432", "*.example.com:5432", "me@example.com:5432"} {
		w.fails(2, []string{"create", "--host-port", spec}, "[HOST:]PORT")
	}
	w.fails(2, argv("create --git-credential https://me:dummy@example.com"), "HOST[:PORT]")
	w.fails(1, argv("create --network direct --deny example.com"), "has no rules")
	w.wantNothingLeft()
	w.create("box", "shared", "--deny", "*.example.com")
	w.fails(1, argv("net allow box a.example.com"), "deny beats allow")
	w.fails(2, argv("net deny box example.com:99999"), "not a network rule")
	w.fails(2, []string{"net", "deny", "box", ""}, "empty")
	w.fails(1, argv("net log nobody"), "nobody")
	w.create("closed", "shared", "--network", "none")
	w.fails(1, argv("net allow closed example.com"), "--network proxy")
	w.create("later", "shared")
	w.ok("net", "deny", "later", "example.com")
	w.addConfig("[network]\nmode = 'direct'\n")
	w.fails(1, argv("recreate later"), "denied example.com", "has no rules")
}

func TestARunTellsOfARefusal(t *testing.T) {
	w := scriptedWorld(t)
	address := serveBehindProxy(w, greet)
	w.addConfig("[agents.getter]\ncommand = ['curl', '-sS', 'http://" + address + "']\n")
	wantIn(t, w.agentRun("box", "--agent", "getter", "-p", "x").all(protocol.EventNotice), "berth net allow box "+address)
}

// startPostgreSQL returns the port of a server on loopback, and the directory of its programs.
func startPostgreSQL(w *world) (port, programs string) {
	rig.NeedRoot(w)
	// Its user must be able to run it, wherever the project lies.
	tools, dir := rig.Installed(w, "postgresql"), rig.TempDir(w)
	rig.Must(w, os.Chown(dir, 65534, 65534))
	port, programs = rig.FreePort(w), filepath.Join(tools, "bin")
	asNobody := func(args ...string) *exec.Cmd {
		cmd := w.in(dir).program(filepath.Join(programs, args[0]), args[1:]...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}, AmbientCaps: []uintptr{unix.CAP_DAC_READ_SEARCH}}
		return cmd
	}
	w.must(asNobody("initdb", "--no-sync", "--auth=trust", "--username=app", "data"))
	server := asNobody("postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "")
	rig.Must(w, server.Start())
	w.Cleanup(func() { _, _ = server.Process.Signal(syscall.SIGQUIT), server.Wait() })
	rig.Eventually(w, "PostgreSQL is ready", func() bool { return asNobody("pg_isready", "-h", "127.0.0.1", "-p", port).Run() == nil })
	return port, programs
}

func TestPsqlReachesTheHostsDatabase(t *testing.T) {
	onEachBackend(t, func(w *world) {
		port, programs := startPostgreSQL(w)
		query := programs + "/psql -At -h 127.0.0.1 -p " + port + " -U app postgres -c 'select 6 * 7' 2>&1 || true"
		tools := "--mount=" + filepath.Dir(programs) + ":ro"
		w.create("plain", "shared", tools)
		wantIn(w, w.sh("plain", query), "Connection refused")
		for name, flags := range map[string][]string{"short": {"--host-port", port}, "long": {"--host-port", "127.0.0.1:" + port, "--network", "none"}} {
			w.create(name, "shared", append(flags, tools)...)
			equal(w, "the answer", w.sh(name, query), "42")
		}
		wantIn(w, w.sh("short", "curl -sS --noproxy '' http://127.0.0.1:"+port), "an address of the host itself")
	})
}
