//go:build linux

package e2e

import (
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// Remote is a machine that OpenSSH's programs reach: a sandbox, or a real sshd.
type Remote struct {
	*World
	Config, Host string
}

// RemoteOf reaches a host with the text of an SSH config.
func (w *World) RemoteOf(host, config string) Remote {
	r := Remote{w.In(rig.TempDir(w)), "", host}
	r.Config = r.File("config")
	rig.WriteFile(w, r.Config, config)
	r.Env = r.Env.With("RSYNC_RSH=ssh -F "+r.Config, "GIT_SSH_COMMAND=ssh -F "+r.Config)
	return r
}

// OpenSSH makes a command of ssh, scp or sftp that uses the remote's config.
func (r Remote) OpenSSH(program string, args ...string) *exec.Cmd {
	return r.Program(program, append([]string{"-F", r.Config}, args...)...)
}

// SSH takes options, and last the command.
func (r Remote) SSH(args ...string) *exec.Cmd {
	return r.OpenSSH("ssh", slices.Insert(args, len(args)-1, r.Host)...)
}

// With runs a command with an input.
func (r Remote) With(input string, cmd *exec.Cmd) Outcome {
	cmd.Stdin = strings.NewReader(input)
	return r.Finish(cmd)
}

// Master opens a connection that later commands share, and returns what ends it.
func (r Remote) Master() (Remote, func()) {
	shared := r.RemoteOf(r.Host, "ControlPath "+r.File("master")+"\n"+rig.ReadFile(r, r.Config))
	cmd := shared.OpenSSH("ssh", "-M", "-N", r.Host)
	rig.Must(r, cmd.Start())
	rig.Eventually(r, "the master listens", func() bool { return shared.Finish(shared.OpenSSH("ssh", "-O", "check", r.Host)).Code == 0 })
	return shared, func() {
		shared.Finish(shared.OpenSSH("ssh", "-O", "exit", r.Host))
		_ = cmd.Wait()
	}
}

// Control asks the connection of Master to add or cancel a forward.
func (r Remote) Control(verb, kind, spec string) Outcome {
	return r.Finish(r.OpenSSH("ssh", "-O", verb, kind, spec, r.Host))
}

// Ask sends a word, half-closes, and returns the whole answer. It tries until there is one.
func Ask(t testing.TB, dial func() (net.Conn, error)) (answer string) {
	t.Helper()
	rig.Eventually(t, "a server answers", func() bool {
		conn, err := dial()
		if err != nil {
			return false
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "hello\n")
		if half, ok := conn.(interface{ CloseWrite() error }); ok {
			_ = half.CloseWrite()
		}
		text, _ := io.ReadAll(conn)
		answer = strings.TrimSpace(string(text))
		return answer != ""
	})
	return answer
}

// Dialer is for Ask.
func Dialer(network, address string) func() (net.Conn, error) {
	return func() (net.Conn, error) { return net.Dial(network, address) }
}

// Shouter is a server that answers a line in upper case, given an address of socat's.
func Shouter(t testing.TB, listen string) string {
	t.Helper()
	rig.Tool(t, "socat")
	return "socat -t 30 " + listen + ",fork SYSTEM:'head -1 | tr a-z A-Z'"
}

// SSHConfig saves what `berth ssh-config` prints, and returns what runs an OpenSSH program with it.
func (w *World) SSHConfig() func(program string, args ...string) *exec.Cmd {
	file := filepath.Join(w.Home, "berth.conf")
	rig.WriteFile(w, file, w.OK("ssh-config"))
	return func(program string, args ...string) *exec.Cmd {
		return w.Program(program, append([]string{"-F", file}, args...)...)
	}
}

// StartSSHAgent gives the user an agent with no keys, until the test ends.
func (w *World) StartSSHAgent() {
	socket := rig.TempDir(w) + "/agent"
	agent := w.Program("ssh-agent", "-D", "-a", socket)
	rig.Must(w, agent.Start())
	w.Cleanup(func() { _, _ = agent.Process.Kill(), agent.Wait() })
	rig.Eventually(w, "the agent listens", func() bool { return rig.Exists(socket) })
	w.AddEnv("SSH_AUTH_SOCK=" + socket)
}
