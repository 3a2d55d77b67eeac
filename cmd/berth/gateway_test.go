//go:build linux

package main

import (
	"bufio"
	"crypto/ed25519"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (e *editor) sshKey(sandbox string) gossh.AuthMethod {
	target := decode[protocol.SSHTargetResult](e, e.call("ssh/target", obj{"sandbox": sandbox}))
	key, err := gossh.ParsePrivateKey([]byte(rig.ReadFile(e, target.IdentityFile)))
	rig.Must(e, err)
	return gossh.PublicKeys(key)
}

func (w *world) sshLogin(conn net.Conn, user string, auth ...gossh.AuthMethod) (*gossh.Client, error) {
	w.Cleanup(func() { _ = conn.Close() })
	hostKey, err := gossh.ParsePrivateKey([]byte(rig.ReadFile(w, w.state("ssh/host_key"))))
	rig.Must(w, err)
	c, channels, requests, err := gossh.NewClientConn(conn, "berth", &gossh.ClientConfig{User: user, Auth: auth, HostKeyCallback: gossh.FixedHostKey(hostKey.PublicKey())})
	if err != nil {
		return nil, err
	}
	return gossh.NewClient(c, channels, requests), nil
}

func (w *world) viaProxy(host string) net.Conn {
	conn, err := client.SSH(w.Context(), client.Options{Env: w.env, NoStart: true}, host)
	rig.Must(w, err)
	return conn
}

func newSession(t testing.TB, c *gossh.Client) *gossh.Session {
	session, err := c.NewSession()
	rig.Must(t, err)
	return session
}

func TestAKeyOpensOnlyItsOwnSandbox(t *testing.T) {
	w := parallelWorld(t, "native")
	host := w.create("fix", "mountless").SSHHost
	w.create("other", "mountless")
	e := w.editor()
	earlier := e.sshKey("fix")
	w.ok("rm", "--force", "fix")
	equal(t, "the key of a deleted sandbox is left", rig.Exists(w.state("ssh/keys/"+host)), false)
	w.create("fix", "mountless")
	w.ok("stop", "fix")
	port := fmt.Sprint(decode[protocol.SSHListenResult](t, e.call("ssh/listen", nil)).Port)
	viaPort := func(string) net.Conn {
		conn, err := net.Dial("tcp", "127.0.0.1:"+port)
		rig.Must(t, err)
		return conn
	}
	stranger, err := gossh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	rig.Must(t, err)
	for i, via := range []func(string) net.Conn{viaPort, w.viaProxy} {
		for _, auth := range [][]gossh.AuthMethod{nil, {gossh.Password("")}, {gossh.PublicKeys(stranger)}, {e.sshKey("other")}, {earlier}} {
			if _, err := w.sshLogin(via(host), host, auth...); err == nil || !strings.Contains(err.Error(), "unable to authenticate") {
				t.Errorf("logging in without its key: %v", err)
			}
		}
		equal(t, "it was started without a login", i == 0 && w.inspect("fix").State != protocol.StateStopped, false)
		c, err := w.sshLogin(via(host), host, e.sshKey("fix"))
		rig.Must(t, err)
		name, err := newSession(t, c).Output("hostname")
		equal(t, "where its key leads", fmt.Sprint(string(name), err), "fix\n<nil>")
	}
	if _, err := w.sshLogin(viaPort(""), "nobody.berth", e.sshKey("fix")); err == nil {
		t.Error("an unknown sandbox let a key in")
	}
	w.fails(1, argv("ssh-listen fix --port "+port), "in use")
	e.quit()
	rig.Eventually(t, "the port is closed", func() bool { return !rig.Listens(port) })
}

func TestAClientThatMisbehavesAffectsOnlyItself(t *testing.T) {
	w := parallelWorld(t, "native")
	host := w.create("fix", "mountless").SSHHost
	c, err := w.sshLogin(w.viaProxy(host), "agent", w.editor().sshKey("fix"))
	rig.Must(t, err)
	session, garbage := newSession(t, c), []byte{0xff, 0xff, 0xff, 0xff, 1}
	for _, request := range argv("pty-req exec env window-change signal subsystem auth-agent-req@openssh.com") {
		if ok, err := session.SendRequest(request, true, garbage); ok || err != nil {
			t.Errorf("a malformed %s: %v, %v", request, ok, err)
		}
	}
	for _, request := range argv("tcpip-forward cancel-tcpip-forward streamlocal-forward@openssh.com unknown") {
		if ok, _, err := c.SendRequest(request, true, garbage); ok || err != nil {
			t.Errorf("a malformed %s: %v, %v", request, ok, err)
		}
	}
	for _, kind := range argv("direct-tcpip direct-streamlocal@openssh.com x11") {
		if _, _, err := c.OpenChannel(kind, garbage); err == nil {
			t.Errorf("a malformed %s was accepted", kind)
		}
	}
	// Nothing reads this one's output.
	flood := newSession(t, c)
	_, err = flood.StdoutPipe()
	rig.Must(t, errors.Join(err, flood.Start("yes")))
	_, _ = w.viaProxy(host).Write([]byte("SSH-2.0-broken\r\n\xff\xff\xff\xff"))
	equal(t, "another client", w.ok("ssh", "fix", "--", "pwd"), "/workspace")

	out, err := session.StdoutPipe()
	rig.Must(t, errors.Join(err, session.Start("echo ready; sleep 1000")))
	_, _ = bufio.NewReader(out).ReadString('\n')
	rig.Must(t, session.Signal(gossh.SIGUSR1))
	exit, _ := errors.AsType[*gossh.ExitError](session.Wait())
	equal(t, "the signal that ended it", exit.Signal(), "USR1")
}

func TestTheSandboxsOwnEnvironmentHoldsInALoginShell(t *testing.T) {
	onEachBackend(t, func(w *world) {
		r := w.sandboxRemote("--env", "FROM_CONFIG=yes")
		const script = "echo $PATH $FROM_CONFIG $https_proxy"
		equal(w, "the variables", r.with(script, r.openssh("ssh", "-T", r.host)).stdout, w.sh("fix", script)+"\n")
	})
}

// sshAgent starts one with a dummy key, and returns that key's fingerprint.
func (w *world) sshAgent() string {
	socket, key := rig.TempDir(w)+"/agent", rig.TempDir(w)+"/key"
	agent := w.program("ssh-agent", "-D", "-a", socket)
	rig.Must(w, agent.Start())
	w.Cleanup(func() { _, _ = agent.Process.Kill(), agent.Wait() })
	rig.Eventually(w, "the agent listens", func() bool { return rig.Exists(socket) })
	w.setenv("SSH_AUTH_SOCK=" + socket)
	w.must(w.program("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key))
	w.must(w.program("ssh-add", key))
	return w.must(w.program("ssh-add", "-l"))
}

func TestTheSSHAgentIsThereOnlyForASandboxThatOptedIn(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.fails(1, argv("create --ssh-agent"), "SSH_AUTH_SOCK")
		key := w.sshAgent()
		plain := w.sandboxRemote()
		equal(w, "without the option", plain.must(plain.ssh("-A", "echo socket=$SSH_AUTH_SOCK")), "socket=")

		host := w.create("lent", "mountless", "--ssh-agent").SSHHost
		equal(w, "for a command", w.sh("lent", "ssh-add -L > key.pub && ssh-add -T key.pub && ! ssh-add -D 2>/dev/null && ssh-add -l"), key)
		w.ok("stop", "lent")
		equal(w, "after a restart", w.sh("lent", "ssh-add -l"), key)

		another := w.sshAgent()
		r := w.remoteOf(host, w.ok("ssh-config"))
		equal(w, "forwarded by ssh -A", r.must(r.ssh("-A", "ssh-add -l")), another)
	})
}

func TestInstallingTheSSHConfig(t *testing.T) {
	w := parallelWorld(t, "native")
	host, file := w.create("fix", "mountless").SSHHost, w.home+"/.ssh/config"
	rig.WriteFile(t, w.home+"/more", "Host other\n Port 2200\n")
	for _, text := range []string{
		"", "Host *\n User me\n ProxyJump elsewhere\n ForwardAgent yes\n StrictHostKeyChecking no", "Match user me\r\n Port 23\r\n", "Include " + w.home + "/more\nCompression yes\n",
		"Host *\n ProxyUseFdpass yes\n HostKeyAlgorithms rsa-sha2-512\n PubkeyAcceptedAlgorithms rsa-sha2-512\n",
	} {
		rig.WriteFile(t, file, text)
		before := w.must(w.program("ssh", "-F", file, "-G", "other"))
		w.ok("ssh-config", "--install")
		equal(t, "a second install changed it", decode[protocol.SSHInstallResult](t, w.ok("ssh-config", "--install", "--json")).Changed, false)
		equal(t, "lines added", strings.Count(rig.ReadFile(t, file), "\n")-strings.Count(text, "\n"), 1)
		equal(t, "another host's settings", w.must(w.program("ssh", "-F", file, "-G", "other")), before)
		wantIn(t, w.must(w.program("ssh", "-F", file, "-G", host)), "forwardagent no", "stricthostkeychecking true", "user agent")
		equal(t, "the sandbox", w.must(w.program("ssh", "-F", file, host, "hostname")), "fix")
		w.ok("ssh-config", "--uninstall")
		equal(t, "after uninstalling", rig.ReadFile(t, file), text)
	}

	rig.Must(t, errors.Join(os.Rename(file, w.home+"/dotfile"), os.Symlink("../dotfile", file), os.Chmod(file, 0o440)))
	w.fails(1, argv("ssh-config --install"), "read-only", "Include \"")
	rig.Must(t, os.Chmod(file, 0o640))
	w.ok("ssh-config", "--install")
	equal(t, "the link and its file", w.must(w.program("sh", "-c", "cd; readlink .ssh/config; stat -c %a dotfile; grep -c ssh/config dotfile")), "../dotfile\n640\n1")

	rig.Must(t, os.Link(w.home+"/dotfile", w.home+"/hard"))
	w.fails(1, argv("ssh-config --uninstall"), "hard links", "Include \"")

	rig.Must(t, os.RemoveAll(w.home+"/.ssh"))
	w.ok("ssh-config", "--uninstall")
	w.ok("ssh-config", "--install")
	equal(t, "a new config", w.must(w.program("stat", "-c", "%a", w.home+"/.ssh", file)), "700\n600")
}

func TestAnIncludeThatTheUserWroteCounts(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	e, file := w.editor(), w.home+"/.ssh/config"
	target := func() protocol.SSHTargetResult {
		return decode[protocol.SSHTargetResult](t, e.call("ssh/target", obj{"sandbox": "fix"}))
	}
	rig.Must(t, os.Symlink(filepath.Dir(target().ConfigFile), w.home+"/berth ssh"))
	rig.WriteFile(t, w.home+"/.ssh/conf.d/a", "Include config\nHost a\n Port 23\n")
	rig.WriteFile(t, w.home+"/.ssh/conf.d/b", "Include '~/berth ssh/config'\n")
	for text, want := range map[string]bool{
		`include = "~/berth ssh/config" # sandboxes`: true,
		`Include missing ../berth\ ssh/config`:       true,
		"Include conf.d/*\r\nHost *\r\n":             true,
		"Include conf.d/a # conf.d/b":                false,
		"# Include conf.d/b":                         false,
		"Host a\n Include conf.d/b":                  false,
	} {
		rig.WriteFile(t, file, text)
		equal(t, "installed by "+text, target().Installed, want)
		equal(t, "an install changes "+text, decode[protocol.SSHInstallResult](t, w.ok("ssh-config", "--install", "--json")).Changed, !want)
	}
	rig.WriteFile(t, file, "Include \"~/berth ssh/config\"\nInclude ~/*/config\n")
	w.ok("ssh-config", "--uninstall")
	equal(t, "after uninstalling", rig.ReadFile(t, file), "Include ~/*/config\n")
}

func TestAnInstalledSSHConfigFollowsTheProgram(t *testing.T) {
	w := parallelWorld(t, "native")
	host, old := w.create("fix", "mountless").SSHHost, w.home+"/old berth"
	w.must(w.program("cp", w.berth, old))
	w.ok("host", "stop")
	w.must(w.program(old, "ssh-config", "--install"))
	hostname := func() string { return w.must(w.program("ssh", "-F", w.home+"/.ssh/config", host, "hostname")) }
	equal(t, "with a space in its path", hostname(), "fix")
	w.must(w.program(old, "host", "stop"))
	rig.Must(t, os.Remove(old))
	w.ok("ls")
	equal(t, "after it has moved", hostname(), "fix")
}

func TestOpenStartsTheEditorOnTheWorkspace(t *testing.T) {
	w := parallelWorld(t, "native")
	host := w.create("fix", "shared").SSHHost
	// A sandbox could have put this one there.
	rig.WriteFile(t, w.file("bin/code"), "#!/bin/sh\necho wrong")
	w.setenv("PATH=" + w.file("bin") + ":" + w.home + "/bin:/usr/bin:/bin")
	w.fails(1, argv("open fix"), "VS Code", "--editor")
	for _, name := range argv("cursor zed vim") {
		rig.WriteFile(t, w.home+"/bin/"+name, "#!/bin/sh\necho ${0##*/} \"$@\"")
	}
	w.fails(1, argv("open fix"), "ssh-config --install")
	term := w.terminalOf(w.command("open", "fix"))
	term.await("Add it?")
	term.send("y\n")
	term.await("cursor --folder-uri")

	path := strings.TrimPrefix(w.rootURI(), "file://")
	equal(t, "by default", w.ok("open", "fix"), "cursor --folder-uri vscode-remote://ssh-remote+"+host+path)
	w.configure("editor = 'zed'")
	equal(t, "by the config", w.ok("open", "fix"), "zed ssh://"+host+path)
	wantIn(t, w.ok("open", "fix", "--editor", "jetbrains"), "Gateway", host, w.project)
	w.fails(2, argv("open fix --editor vim"), "remote editor")
	w.fails(2, argv("open fix --editor vscode"), "remote editor", "code")
	rig.WriteFile(t, w.home+"/apps/cursor", "#!/bin/sh\necho the other")
	for _, path := range []string{w.home + "/apps/cursor", "../apps/cursor", "~/apps/cursor"} {
		equal(t, "the editor at "+path, w.ok("open", "fix", "--editor", path), "the other")
	}
	w.fails(1, argv("open fix --editor bin/code"), w.file("bin/code"), "a sandbox can write")
	w.sh("fix", "touch .exrc")
	equal(t, "locally", w.run("open", "fix", "--local", "--editor", "vim"), outcome{0, "vim " + w.project + "\n", "berth: warning: .exrc: an editor may run what this names\n"})
	w.create("inside", "clone")
	w.fails(1, argv("open inside --local"), "no files on the host")
}

func TestARealCodeServerInsideIsReachedThroughTheGateway(t *testing.T) {
	w := parallelWorld(t, "native")
	tools, err := filepath.EvalSymlinks(rig.Installed(t, "code-server"))
	rig.Must(t, err)
	r := w.sandboxRemote("--mount", tools+":ro", "--env", "PATH="+tools+"/bin:/usr/bin:/bin", "--network", "none")
	r.must(r.ssh(inBackground("code-server --bind-addr 127.0.0.1:8080 --auth none --disable-telemetry --disable-update-check /workspace")))
	shared, end := r.master()
	defer end()
	shared.control("forward", "-L", r.file("http")+":localhost:8080")
	var page string
	rig.Eventually(t, "the workbench is served", func() bool {
		page = w.finish(w.program("curl", "-sL", "-w", "%{url_effective}", "--unix-socket", r.file("http"), "http://localhost/")).stdout
		return strings.Contains(page, "<html>")
	})
	wantIn(t, page, "vscode-workbench-web-configuration", "?folder=/workspace")
}
