//go:build linux

package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
)

// sshConfig saves what `berth ssh-config` prints, and returns what runs an OpenSSH program with it.
func (w *world) sshConfig() func(program string, args ...string) *exec.Cmd {
	file := filepath.Join(w.home, "berth.conf")
	rig.WriteFile(w, file, w.ok("ssh-config"))
	return func(program string, args ...string) *exec.Cmd {
		return w.program(program, append([]string{"-F", file}, args...)...)
	}
}

func TestSSHSessions(t *testing.T) {
	onEachBackend(t, func(w *world) {
		openssh := w.sshConfig() // before the sandbox exists
		host := w.create("Fix", "mountless", "--env", "FROM_CONFIG=yes").SSHHost
		w.ok("stop", "Fix")

		cmd := openssh("ssh", host, `cat; echo "$PWD $FROM_CONFIG" >&2; exit 3`)
		cmd.Stdin = strings.NewReader("a\r\nb\x00")
		equal(w, "exec", w.finish(cmd), outcome{3, "a\r\nb\x00", "/home/agent yes\n"})
		cmd = openssh("ssh", "-T", host)
		cmd.Stdin = strings.NewReader("echo $0; sleep 1000 >/dev/null 2>&1 &\n")
		equal(w, "a login shell", w.must(cmd), "-bash")
		equal(w, "what it left running", w.sleepers("Fix", "1000"), 1)
		equal(w, "after a signal", w.finish(openssh("ssh", host, "kill -s TERM $$")).code, 255)

		cmd = openssh("sftp", "-b", "-", host)
		cmd.Stdin = strings.NewReader("mkdir up\nput README.md up/\nget up/README.md back\n")
		w.must(cmd)
		equal(w, "by sftp", rig.ReadFile(w, w.file("back"))+w.sh("Fix", "cat ~/up/README.md"), "# A project\n# A project")
		equal(w, "scp of a missing file", w.finish(openssh("scp", host+":missing", ".")).code, 1)

		wantIn(w, w.finish(openssh("ssh", "other.my-project.berth", "true")).stderr, "no sandbox has the SSH host")
	})
}

// The sandbox's own proxy is the server here: it listens inside and not on the host.
func TestLocalForwardingEndsInsideTheSandbox(t *testing.T) {
	onEachBackend(t, func(w *world) {
		openssh, host := w.sshConfig(), w.create("fix", "mountless").SSHHost
		var hits atomic.Int32
		onHost := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { hits.Add(1) }))
		defer onHost.Close()
		inside, outside := filepath.Join(w.home, "in"), filepath.Join(w.home, "out")
		tunnel := openssh("ssh", "-N", "-L", inside+":localhost:13128", "-L", outside+":"+onHost.Listener.Addr().String(), host)
		rig.Must(w, tunnel.Start())
		rig.Eventually(w, "ssh listens", func() bool { return rig.Exists(inside) && rig.Exists(outside) })
		get := func(socket, target string) string {
			conn, err := net.Dial("unix", socket)
			rig.Must(w, err)
			defer conn.Close()
			fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", target)
			reply, _ := io.ReadAll(conn)
			return string(reply)
		}
		wantIn(w, get(inside, "/"), "this is a proxy")
		wantIn(w, get(inside, onHost.URL), "403", "an address of the host itself")
		equal(w, "the reply from the host's port", get(outside, "/"), "")
		equal(w, "requests that reached the host", hits.Load(), 0)

		w.ok("stop", "fix")
		equal(w, "ssh ends with the sandbox", tunnel.Wait() != nil, true)
	})
}

func TestAnSSHSessionSeesACommitJustMadeOnTheHost(t *testing.T) {
	w := parallelWorld(t, "native")
	sandbox := w.create("fix", "worktree")
	shared, end := w.remoteOf(sandbox.SSHHost, w.ok("ssh-config")).master()
	defer end()
	for _, subject := range argv("one two three four five") {
		w.in(sandbox.HostPath).git("commit", "-q", "--allow-empty", "-m", subject)
		equal(t, "the last commit", shared.must(shared.ssh("git -C "+backends.ShellQuote(sandbox.Workspace)+" log -1 --format=%s")), subject)
	}
}
