//go:build linux

package network_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func sshKey(e *e2e.Editor, sandbox string) gossh.AuthMethod {
	target := e2e.Decode[protocol.SSHTargetResult](e, e.Call("ssh/target", e2e.Obj{"sandbox": sandbox}))
	key, err := gossh.ParsePrivateKey([]byte(rig.ReadFile(e, target.IdentityFile)))
	rig.Must(e, err)
	return gossh.PublicKeys(key)
}

func sshLogin(w *e2e.World, conn net.Conn, user string, auth ...gossh.AuthMethod) (*gossh.Client, error) {
	w.Cleanup(func() { _ = conn.Close() })
	hostKey, err := gossh.ParsePrivateKey([]byte(rig.ReadFile(w, w.State("ssh/host_key"))))
	rig.Must(w, err)
	c, channels, requests, err := gossh.NewClientConn(conn, "berth", &gossh.ClientConfig{
		User: user, Auth: auth, HostKeyCallback: gossh.FixedHostKey(hostKey.PublicKey()),
	})
	if err != nil {
		return nil, err
	}
	return gossh.NewClient(c, channels, requests), nil
}

func viaProxy(w *e2e.World, host string) net.Conn {
	conn, err := client.SSH(w.Context(), client.Options{Env: w.Env, NoStart: true}, host)
	rig.Must(w, err)
	return conn
}

func newSession(t testing.TB, c *gossh.Client) *gossh.Session {
	session, err := c.NewSession()
	rig.Must(t, err)
	return session
}

func TestAKeyOpensOnlyItsOwnSandbox(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	host := w.Create("fix", "mountless").SSHHost
	w.Create("other", "mountless")
	e := w.Editor()
	earlier := sshKey(e, "fix")
	w.OK("rm", "--force", "fix")
	e2e.Equal(t, "the key of a deleted sandbox is left", rig.Exists(w.State("ssh/keys/"+host)), false)
	w.Create("fix", "mountless")
	w.OK("stop", "fix")
	port := fmt.Sprint(e2e.Decode[protocol.SSHListenResult](t, e.Call("ssh/listen", nil)).Port)
	viaPort := func(string) net.Conn {
		conn, err := net.Dial("tcp", "127.0.0.1:"+port)
		rig.Must(t, err)
		return conn
	}
	stranger, err := gossh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	rig.Must(t, err)
	for i, via := range []func(string) net.Conn{viaPort, func(host string) net.Conn { return viaProxy(w, host) }} {
		for _, auth := range [][]gossh.AuthMethod{
			nil, {gossh.Password("")}, {gossh.PublicKeys(stranger)}, {sshKey(e, "other")}, {earlier},
		} {
			if _, err := sshLogin(w, via(host), host, auth...); err == nil || !strings.Contains(err.Error(), "unable to authenticate") {
				t.Errorf("logging in without its key: %v", err)
			}
		}
		e2e.Equal(t, "it was started without a login", i == 0 && w.Inspect("fix").State != protocol.StateStopped, false)
		c, err := sshLogin(w, via(host), host, sshKey(e, "fix"))
		rig.Must(t, err)
		name, err := newSession(t, c).Output("hostname")
		e2e.Equal(t, "where its key leads", fmt.Sprint(string(name), err), "fix\n<nil>")
	}
	if _, err := sshLogin(w, viaPort(""), "nobody.berth", sshKey(e, "fix")); err == nil {
		t.Error("an unknown sandbox let a key in")
	}
	w.Fails(1, e2e.Argv("ssh-listen fix --port "+port), "in use")
	e.Quit()
	rig.Eventually(t, "the port is closed", func() bool { return !rig.Listens(port) })
}

func TestAClientThatMisbehavesAffectsOnlyItself(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	host := w.Create("fix", "mountless").SSHHost
	c, err := sshLogin(w, viaProxy(w, host), "agent", sshKey(w.Editor(), "fix"))
	rig.Must(t, err)
	session, garbage := newSession(t, c), []byte{0xff, 0xff, 0xff, 0xff, 1}
	for _, request := range e2e.Argv("pty-req exec env window-change signal subsystem auth-agent-req@openssh.com") {
		if ok, err := session.SendRequest(request, true, garbage); ok || err != nil {
			t.Errorf("a malformed %s: %v, %v", request, ok, err)
		}
	}
	for _, request := range e2e.Argv("tcpip-forward cancel-tcpip-forward streamlocal-forward@openssh.com unknown") {
		if ok, _, err := c.SendRequest(request, true, garbage); ok || err != nil {
			t.Errorf("a malformed %s: %v, %v", request, ok, err)
		}
	}
	for _, kind := range e2e.Argv("direct-tcpip direct-streamlocal@openssh.com x11") {
		if _, _, err := c.OpenChannel(kind, garbage); err == nil {
			t.Errorf("a malformed %s was accepted", kind)
		}
	}
	// Nothing reads this one's output.
	flood := newSession(t, c)
	_, err = flood.StdoutPipe()
	rig.Must(t, errors.Join(err, flood.Start("yes")))
	_, _ = viaProxy(w, host).Write([]byte("SSH-2.0-broken\r\n\xff\xff\xff\xff"))
	e2e.Equal(t, "another client", w.OK("ssh", "fix", "--", "pwd"), "/workspace")

	out, err := session.StdoutPipe()
	rig.Must(t, errors.Join(err, session.Start("echo ready; sleep 1000")))
	_, _ = bufio.NewReader(out).ReadString('\n')
	rig.Must(t, session.Signal(gossh.SIGUSR1))
	exit, _ := errors.AsType[*gossh.ExitError](session.Wait())
	e2e.Equal(t, "the signal that ended it", exit.Signal(), "USR1")
}

func TestTheSandboxsOwnEnvironmentHoldsInALoginShell(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		r := sandboxRemote(w, "--env", "FROM_CONFIG=yes")
		const script = "echo $PATH $FROM_CONFIG $https_proxy"
		e2e.Equal(w, "the variables", r.With(script, r.OpenSSH("ssh", "-T", r.Host)).Stdout, w.Sh("fix", script)+"\n")
	})
}

// sshAgent starts one with a dummy key, and returns that key's fingerprint.
func sshAgent(w *e2e.World) string {
	w.StartSSHAgent()
	key := rig.TempDir(w) + "/key"
	w.Must(w.Program("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key))
	w.Must(w.Program("ssh-add", key))
	return w.Must(w.Program("ssh-add", "-l"))
}

func TestTheSSHAgentIsThereOnlyForASandboxThatOptedIn(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Fails(1, e2e.Argv("create --ssh-agent"), "SSH_AUTH_SOCK")
		key := sshAgent(w)
		plain := sandboxRemote(w)
		e2e.Equal(w, "without the option", plain.Must(plain.SSH("-A", "echo socket=$SSH_AUTH_SOCK")), "socket=")

		host := w.Create("lent", "mountless", "--ssh-agent").SSHHost
		e2e.Equal(w, "for a command",
			w.Sh("lent", "ssh-add -L > key.pub && ssh-add -T key.pub && ! ssh-add -D 2>/dev/null && ssh-add -l"), key)
		w.OK("stop", "lent")
		e2e.Equal(w, "after a restart", w.Sh("lent", "ssh-add -l"), key)

		another := sshAgent(w)
		r := w.RemoteOf(host, w.OK("ssh-config"))
		e2e.Equal(w, "forwarded by ssh -A", r.Must(r.SSH("-A", "ssh-add -l")), another)
	})
}

func TestInstallingTheSSHConfig(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	host, file := w.Create("fix", "mountless").SSHHost, w.Home+"/.ssh/config"
	rig.WriteFile(t, w.Home+"/more", "Host other\n Port 2200\n")
	for _, text := range []string{
		"", "Host *\n User me\n ProxyJump elsewhere\n ForwardAgent yes\n StrictHostKeyChecking no", "Match user me\r\n Port 23\r\n",
		"Include " + w.Home + "/more\nCompression yes\n",
		"Host *\n ProxyUseFdpass yes\n HostKeyAlgorithms rsa-sha2-512\n PubkeyAcceptedAlgorithms rsa-sha2-512\n",
	} {
		rig.WriteFile(t, file, text)
		before := w.Must(w.Program("ssh", "-F", file, "-G", "other"))
		w.OK("ssh-config", "--install")
		e2e.Equal(t, "a second install changed it",
			e2e.Decode[protocol.SSHInstallResult](t, w.OK("ssh-config", "--install", "--json")).Changed, false)
		e2e.Equal(t, "lines added", strings.Count(rig.ReadFile(t, file), "\n")-strings.Count(text, "\n"), 1)
		e2e.Equal(t, "another host's settings", w.Must(w.Program("ssh", "-F", file, "-G", "other")), before)
		e2e.WantIn(t, w.Must(w.Program("ssh", "-F", file, "-G", host)), "forwardagent no", "stricthostkeychecking true", "user agent")
		e2e.Equal(t, "the sandbox", w.Must(w.Program("ssh", "-F", file, host, "hostname")), "fix")
		w.OK("ssh-config", "--uninstall")
		e2e.Equal(t, "after uninstalling", rig.ReadFile(t, file), text)
	}

	rig.Must(t, errors.Join(os.Rename(file, w.Home+"/dotfile"), os.Symlink("../dotfile", file), os.Chmod(file, 0o440)))
	w.Fails(1, e2e.Argv("ssh-config --install"), "read-only", "Include \"")
	rig.Must(t, os.Chmod(file, 0o640))
	w.OK("ssh-config", "--install")
	e2e.Equal(t, "the link and its file",
		w.Must(w.Program("sh", "-c", "cd; readlink .ssh/config; stat -c %a dotfile; grep -c ssh/config dotfile")), "../dotfile\n640\n1")

	rig.Must(t, os.Link(w.Home+"/dotfile", w.Home+"/hard"))
	w.Fails(1, e2e.Argv("ssh-config --uninstall"), "hard links", "Include \"")

	rig.Must(t, os.RemoveAll(w.Home+"/.ssh"))
	w.OK("ssh-config", "--uninstall")
	w.OK("ssh-config", "--install")
	e2e.Equal(t, "a new config", w.Must(w.Program("stat", "-c", "%a", w.Home+"/.ssh", file)), "700\n600")
}

func TestAnIncludeThatTheUserWroteCounts(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "mountless")
	e, file := w.Editor(), w.Home+"/.ssh/config"
	target := func() protocol.SSHTargetResult {
		return e2e.Decode[protocol.SSHTargetResult](t, e.Call("ssh/target", e2e.Obj{"sandbox": "fix"}))
	}
	rig.Must(t, os.Symlink(filepath.Dir(target().ConfigFile), w.Home+"/berth ssh"))
	rig.WriteFile(t, w.Home+"/.ssh/conf.d/a", "Include config\nHost a\n Port 23\n")
	rig.WriteFile(t, w.Home+"/.ssh/conf.d/b", "Include '~/berth ssh/config'\n")
	for text, want := range map[string]bool{
		`include = "~/berth ssh/config" # sandboxes`: true,
		`Include missing ../berth\ ssh/config`:       true,
		"Include conf.d/*\r\nHost *\r\n":             true,
		"Include conf.d/a # conf.d/b":                false,
		"# Include conf.d/b":                         false,
		"Host a\n Include conf.d/b":                  false,
	} {
		rig.WriteFile(t, file, text)
		e2e.Equal(t, "installed by "+text, target().Installed, want)
		e2e.Equal(t, "an install changes "+text,
			e2e.Decode[protocol.SSHInstallResult](t, w.OK("ssh-config", "--install", "--json")).Changed, !want)
	}
	rig.WriteFile(t, file, "Include \"~/berth ssh/config\"\nInclude ~/*/config\n")
	w.OK("ssh-config", "--uninstall")
	e2e.Equal(t, "after uninstalling", rig.ReadFile(t, file), "Include ~/*/config\n")
}

func TestAnInstalledSSHConfigFollowsTheProgram(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	host, old := w.Create("fix", "mountless").SSHHost, w.Home+"/old berth"
	w.Must(w.Program("cp", w.Berth, old))
	w.OK("host", "stop")
	w.Must(w.Program(old, "ssh-config", "--install"))
	hostname := func() string { return w.Must(w.Program("ssh", "-F", w.Home+"/.ssh/config", host, "hostname")) }
	e2e.Equal(t, "with a space in its path", hostname(), "fix")
	w.Must(w.Program(old, "host", "stop"))
	rig.Must(t, os.Remove(old))
	w.OK("ls")
	e2e.Equal(t, "after it has moved", hostname(), "fix")
}

func TestOpenStartsTheEditorOnTheWorkspace(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	host := w.Create("fix", "shared").SSHHost
	// A sandbox could have put this one there.
	rig.WriteFile(t, w.File("bin/code"), "#!/bin/sh\necho wrong")
	w.AddEnv("PATH=" + w.File("bin") + ":" + w.Home + "/bin:/usr/bin:/bin")
	w.Fails(1, e2e.Argv("open fix"), "VS Code", "--editor")
	for _, name := range e2e.Argv("cursor zed vim") {
		rig.WriteFile(t, w.Home+"/bin/"+name, "#!/bin/sh\necho ${0##*/} \"$@\"")
	}
	w.Fails(1, e2e.Argv("open fix"), "ssh-config --install")
	term := w.TerminalOf(w.Command("open", "fix"))
	term.Await("Add it?")
	term.Send("y\n")
	term.Await("cursor --folder-uri")

	path := strings.TrimPrefix(w.RootURI(), "file://")
	e2e.Equal(t, "by default", w.OK("open", "fix"), "cursor --folder-uri vscode-remote://ssh-remote+"+host+path)
	w.Configure("editor = 'zed'")
	e2e.Equal(t, "by the config", w.OK("open", "fix"), "zed ssh://"+host+path)
	e2e.WantIn(t, w.OK("open", "fix", "--editor", "jetbrains"), "Gateway", host, w.Project)
	w.Fails(2, e2e.Argv("open fix --editor vim"), "remote editor")
	w.Fails(2, e2e.Argv("open fix --editor vscode"), "remote editor", "code")
	rig.WriteFile(t, w.Home+"/apps/cursor", "#!/bin/sh\necho the other")
	for _, path := range []string{w.Home + "/apps/cursor", "../apps/cursor", "~/apps/cursor"} {
		e2e.Equal(t, "the editor at "+path, w.OK("open", "fix", "--editor", path), "the other")
	}
	w.Fails(1, e2e.Argv("open fix --editor bin/code"), w.File("bin/code"), "a sandbox can write")
	w.Sh("fix", "touch .exrc")
	e2e.Equal(t, "locally", w.Run("open", "fix", "--local", "--editor", "vim"), e2e.Outcome{
		Code: 0, Stdout: "vim " + w.Project + "\n", Stderr: "berth: warning: .exrc: an editor may run what this names\n",
	})
	w.Create("inside", "clone")
	w.Fails(1, e2e.Argv("open inside --local"), "no files on the host")
}

func TestARealCodeServerInsideIsReachedThroughTheGateway(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	tools, err := filepath.EvalSymlinks(rig.Installed(t, "code-server"))
	rig.Must(t, err)
	r := sandboxRemote(w, "--mount", tools+":ro", "--env", "PATH="+tools+"/bin:/usr/bin:/bin", "--network", "none")
	r.Must(r.SSH(inBackground("code-server --bind-addr 127.0.0.1:8080 --auth none --disable-telemetry --disable-update-check /workspace")))
	shared, end := r.Master()
	defer end()
	shared.Control("forward", "-L", r.File("http")+":localhost:8080")
	var page string
	rig.Eventually(t, "the workbench is served", func() bool {
		page = w.Finish(w.Program("curl", "-sL", "-w", "%{url_effective}", "--unix-socket", r.File("http"), "http://localhost/")).Stdout
		return strings.Contains(page, "<html>")
	})
	e2e.WantIn(t, page, "vscode-workbench-web-configuration", "?folder=/workspace")
}
