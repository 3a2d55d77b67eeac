//go:build linux

package main

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func (w *world) serve(sandbox, listen string) string {
	w.Helper()
	return w.ok("exec", sandbox, "--detach", "--", "sh", "-c", "exec "+shouter(listen))
}

func (w *world) wantAnswer(when, url string) {
	w.Helper()
	equal(w, "the answer "+when, ask(w, dialer("tcp", strings.TrimPrefix(url, "http://"))), "HELLO")
}

func portOf(url string) string { return url[strings.LastIndex(url, ":")+1:] }

func TestAPublishedPortReachesAServerHoweverItIsBound(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("fix", "mountless")
		e := w.editor()
		binds := []string{"TCP-LISTEN:3000", "TCP-LISTEN:3001,bind=127.0.0.1", "TCP-LISTEN:3002,bind=127.0.0.5"}
		if w.sh("fix", "cat /proc/net/if_inet6; true") != "" {
			binds = append(binds, "TCP6-LISTEN:3003,bind=[::1]", "TCP6-LISTEN:3004,ipv6only")
		}
		for i, bind := range binds {
			w.serve("fix", bind)
			equal(w, "the notification", notified(e, protocol.PortDidListen), protocol.Listening{Sandbox: "fix", Port: uint16(3000 + i)})
			w.wantAnswer("from "+bind, w.ok("port", "publish", "fix", fmt.Sprint(3000+i)))
		}
		url := w.ok("port", "publish", "fix", "3000")
		equal(w, "it listens beyond the loopback", strings.HasPrefix(url, "http://127.0.0.1:"), true)
		wantIn(w, strings.Join(strings.Fields(w.ok("port", "ls", "fix")), " "), "3000 yes "+url)

		w.killHost()
		w.ok("ls")
		w.wantAnswer("with a new host", url)
		w.ok("stop", "fix")
		equal(w, "open while stopped", rig.Listens(portOf(url)), false)
		w.ok("recreate", "fix")
		w.serve("fix", binds[0])
		w.wantAnswer("after a recreate", url)
		w.ok("port", "unpublish", "fix", "3000")
		equal(w, "open when unpublished", rig.Listens(portOf(url)), false)
		w.fails(1, argv("port unpublish fix 3000"), "has not published")
	})
}

func TestAHostPortThatIsInUse(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	w.create("other", "mountless")
	taken := portOf(shoutOnHost(t, "tcp", "127.0.0.1:0"))
	w.fails(1, argv("port publish fix "+taken+":3000"), taken, "in use by another program")
	w.fails(1, argv("create third --checkout mountless --port "+taken+":3000"), "in use")
	both := rig.FreePort(t)
	w.fails(2, argv("create third --checkout mountless --host-port "+both+" --port "+both+":"+both), "leads out of the sandbox")
	w.fails(2, argv("port publish fix 13129"), "leads out of the sandbox")
	equal(t, "sandboxes", len(w.list()), 2)
	for _, bad := range argv("0 65536 web 1:2:3 :80 -1") {
		w.fails(2, []string{"port", "publish", "fix", "--", bad}, "not a port")
	}

	fixed := rig.FreePort(t)
	equal(t, "the URL", w.ok("port", "publish", "fix", fixed+":3000"), "http://127.0.0.1:"+fixed)
	free := portOf(w.ok("port", "publish", "fix", "4000"))
	w.ok("stop", "fix")
	w.fails(1, argv("port publish other "+fixed+":80"), "in use by the port 3000 of fix")
	var squatters []net.Listener
	for _, port := range []string{fixed, free} {
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		rig.Must(t, err)
		squatters = append(squatters, listener)
	}
	w.serve("fix", "TCP-LISTEN:4000")
	ports := w.inspect("fix").Ports
	wantIn(t, ports[0].Problem, fixed, "in use")
	equal(t, "the free one has stayed", portOf(ports[1].URL) == free, false)
	w.wantAnswer("at its new place", ports[1].URL)
	for _, listener := range squatters {
		rig.Must(t, listener.Close())
	}
	equal(t, "once it is free", w.ok("port", "publish", "fix", "3000")+w.inspect("fix").Ports[0].Problem, "http://127.0.0.1:"+fixed)
}

func TestPortsFromTheConfigAreStableForEachSandbox(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("ports = [3000]")
	a, b := w.create("a", "mountless").Ports[0], w.create("b", "mountless", "--network", "none").Ports[0]
	equal(t, "two share a port", a.HostPort == b.HostPort, false)
	wantIn(t, w.ok("ls"), "PORTS", a.URL, b.URL)
	w.serve("b", "TCP-LISTEN:3000")
	w.wantAnswer("without a network", b.URL)
	w.ok("rm", "--force", "a")
	equal(t, "for a new one of that name", w.create("a", "mountless").Ports[0], a)

	w.ok("port", "publish", "b", "5000")
	w.configure("ports = ['4000']")
	w.ok("recreate", "b")
	ports := w.inspect("b").Ports
	equal(t, "after a change of the config", fmt.Sprint(len(ports), ports[0].Port, ports[1].Port), "2 4000 5000")
}

func TestARestoredSandboxWhoseHostPortHasGoneToAnother(t *testing.T) {
	w := parallelWorld(t, "native")
	fixed := rig.FreePort(t)
	w.create("fix", "mountless", "--port", fixed+":3000")
	w.ok("rm", "fix")
	url := w.create("other", "mountless", "--port", fixed+":3000").Ports[0].URL
	w.ok("restore", "fix")
	w.fails(1, argv("port publish fix 3000"), "in use by the port 3000 of other", "unpublish")
	for _, name := range argv("other fix") {
		w.ok("stop", "fix")
		w.ok("stop", "other")
		w.serve(name, "TCP-LISTEN:3000")
		equal(t, "the problem of "+name+" when it runs alone", w.inspect(name).Ports[0].Problem, "")
		w.wantAnswer("from "+name, url)
	}
}

func TestARecreateFollowsTheConfigsHostPorts(t *testing.T) {
	w := parallelWorld(t, "native")
	a, b, taken := rig.FreePort(t), rig.FreePort(t), portOf(shoutOnHost(t, "tcp", "127.0.0.1:0"))
	w.configure(fmt.Sprintf("ports = ['%s:1000', '%s:2000']", a, b))
	w.create("fix", "mountless")
	byHand := w.ok("port", "publish", "fix", "3000")
	w.configure(fmt.Sprintf("ports = ['%s:1000', '%s:2000', 3000]", b, a))
	w.ok("recreate", "fix")
	ports := w.inspect("fix").Ports
	equal(t, "after a swap", fmt.Sprint(ports[0].HostPort, ports[1].HostPort), b+" "+a)

	w.configure(fmt.Sprintf("ports = ['%s:1000', 4000]", taken))
	w.fails(1, argv("recreate fix"), taken, "in use")
	wantIn(t, w.ok("port", "ls", "fix"), byHand, "\n4000 ")
}

func TestADetachedCommandKeepsItsOutput(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("fix", "mountless")
		w.fails(1, argv("logs fix"), "no detached command")
		id := w.ok("exec", "fix", "-d", "--", "sh", "-c", "echo out; echo err >&2; until [ -e go ]; do sleep 0.02; done; echo later; exit 3")
		w.killHost()
		rig.Eventually(w, "the output is there", func() bool { return w.ok("logs", id) == "out\nerr" })
		w.ok("exec", "fix", "-d", "--", "sh", "-c", "sleep 0.3; touch go")
		equal(w, "followed to its end", w.ok("logs", "-f", id), "out\nerr\nlater\nberth: sh exited with 3")
		wantIn(w, w.ok("logs", "fix"), "later")

		flood := w.ok("exec", "fix", "-d", "--", "sh", "-c", "yes | head -c 50000000; echo last; setsid sleep 1001 & touch flooded; sleep 1001")
		w.sh("fix", "until [ -e flooded ]; do sleep 0.02; done")
		got := w.run("logs", flood)
		equal(w, "only the end is kept", len(got.stdout) <= 5<<20 && strings.HasSuffix(got.stdout, "y\nlast\n"), true)
		wantIn(w, got.stderr, "no longer kept")
		w.sh("fix", "[ $(stat -c %b /tmp/.berth-"+flood+".log) -lt 20000 ]")
		w.ok("cancel", flood)
		equal(w, "survivors", w.sleepers("fix", "1001"), 0)
		w.fails(1, argv("cancel exec-0"), "no detached command")

		if w.usesDocker() {
			root := w.ok("exec", "fix", "-d", "--root", "--", "sh", "-c", "id -u; sleep 1002")
			rig.Eventually(w, "root's output is there", func() bool { return w.ok("logs", root) == "0" })
			w.ok("cancel", root)
			equal(w, "root's survivors", w.sleepers("fix", "1002"), 0)
		}
	})
}

func TestWhichDetachedCommandsAreKept(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	server := w.ok("exec", "fix", "-d", "--", "sleep", "1003")
	failed := w.ok("exec", "fix", "-d", "--", "sh", "-c", "printf half; exit 2")
	equal(t, "after half a line", w.ok("logs", "-f", failed), "half\nberth: sh exited with 2")
	w.sh("fix", "rm /tmp/.berth-"+failed+".log")
	wantIn(t, w.run("logs", "fix").stderr, failed+" has been deleted")

	e := w.editor()
	for range 99 {
		e.call("exec/run", obj{"sandbox": "fix", "command": argv("sleep 1004"), "detach": true})
	}
	w.fails(1, argv("logs "+failed), "no detached command")
	w.fails(125, argv("exec fix -d -- true"), "100 detached commands running", "berth cancel")
	w.ok("cancel", server)
	equal(t, "survivors of the oldest", w.sleepers("fix", "1003"), 0)
	w.ok("exec", "fix", "-d", "--", "true")
	equal(t, "how many are kept", len(w.inspect("fix").Detached), 100)

	w.ok("recreate", "fix")
	w.fails(1, argv("logs fix"), "no detached command")
}
