//go:build linux

package lifecycle_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// resettingProfile does what the profiles of distributions do.
const resettingProfile = `printf '%s\n' 'export CHOSEN=profile LANG=POSIX' 'umask 077' > /etc/profile.d/distribution.sh`

func TestEveryWayInHasTheSameEnvironment(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("describe", e2e.DescribeEnvironment)
		config := "env = ['CHOSEN=two words']\nsetup = ['sh describe setup']\nhooks.start = ['sh describe start']\n"
		if w.UsesDocker() {
			config = strings.Replace(config, "setup = [", fmt.Sprintf("setup = [{run = %q, root = true}, ", resettingProfile), 1)
		}
		w.AddConfig(config + e2e.ScriptedAgents + "[agents.open]\ncommand = ['sh', 'describe']\n")
		box := w.Create("fix", "clone")
		w.Sh("fix", "mkdir -p ~/.config/berth/agents")
		w.OK("stop", "fix")
		describe := func(way string) string { return "sh '" + box.Workspace + "/describe' " + way }
		typed := func(terminal *e2e.Terminal, way string) {
			terminal.Send(describe(way) + "; exit\r")
			e2e.Equal(w, "the exit code of "+way, terminal.Exit(), 0)
		}
		w.OK("exec", "fix", "--", "sh", "describe", "exec")
		w.OK("exec", "fix", "--", "sh", "-lc", describe("sh-login"))
		w.OK("exec", "fix", "--", "bash", "-lc", describe("bash-login"))
		w.OK("exec", "fix", "--detach", "--", "sh", "describe", "detached")
		w.OpenTerminal("exec", "fix", "-t", "--", "sh", "describe", "terminal").Exit()
		typed(w.OpenTerminal("shell", "fix"), "shell")
		w.AgentRun("fix", "--prompt", describe("run")).Want(protocol.RunSucceeded)
		w.OpenTerminal("agent", "fix", "--agent", "open", "--", "interface").Exit()

		// The client has a locale that the sandbox lacks.
		ssh := w.RemoteOf(box.SSHHost, "SetEnv LANG=xx_YY.UTF-8 LC_ALL=xx_YY.UTF-8\n"+w.OK("ssh-config"))
		ssh.Must(ssh.SSH(describe("ssh")))
		ssh.With(describe("ssh-login"), ssh.OpenSSH("ssh", "-T", ssh.Host))
		ssh.TerminalOf(ssh.SSH("-t", describe("ssh-terminal"))).Exit()
		typed(ssh.TerminalOf(ssh.OpenSSH("ssh", ssh.Host)), "ssh-shell")

		rig.Eventually(w, "the detached command has run", func() bool { return w.Sh("fix", "ls ~/ways/detached || true") != "" })
		e2e.WantIn(w, w.Sh("fix", "cat ~/ways/exec"), "CHOSEN=two words", "USER=", "LOGNAME=", "SHELL=/", "HOME=/home/agent", "LANG=C.UTF-8",
			"XDG_RUNTIME_DIR=/", "runtime directory 700", "SigIgn:\t0000000000000000", "umask 0022")
		w.WantSameEnvironment("fix", e2e.Argv("start sh-login bash-login detached terminal shell run interface "+
			"ssh ssh-login ssh-terminal ssh-shell")...)
		// Set-up ran before berth had any script to put on the PATH.
		w.Sh("fix", "rmdir ~/.config/berth/agents")
		w.OK("exec", "fix", "--", "sh", "describe", "exec")
		w.WantSameEnvironment("fix", "setup")

		w.Sh("fix", "echo 'greeting=from-bashrc' > ~/.bashrc")
		for _, terminal := range []*e2e.Terminal{w.OpenTerminal("shell", "fix"), ssh.TerminalOf(ssh.OpenSSH("ssh", ssh.Host))} {
			terminal.Send("echo $greeting; exit\r")
			terminal.Await("from-bashrc")
		}
	})
}

// server takes its pid file for proof that it runs if any process has that pid, and cannot listen where a socket is left.
const server = `for file in "$1/server.pid" "$XDG_RUNTIME_DIR/$(dirname "$1" | tr -d /)"; do
	if [ -e "$file" ] && kill -0 "$(cat "$file")"; then echo already running; exit 1; fi
	echo 1 > "$file"
done
mkdir "$1/server.lock" && mkfifo "$1/control" && test ! -e "$1/server.sock" || exit
socat "UNIX-LISTEN:$1/server.sock,unlink-close=0" /dev/null > /dev/null 2>&1 &
until [ -S "$1/server.sock" ]; do sleep 0.01; done
echo started >> "$1/starts"`

func TestEachStartIsAsCleanAsABootAndLosesNothing(t *testing.T) {
	rig.Tool(t, "socat")
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("server", server)
		rig.WriteFile(w, w.Home+"/mounted/host.pid", "12345\n")
		hooks := "'mkdir -p /tmp/app && sh server /tmp/app'"
		if w.UsesDocker() {
			hooks += ", {run = 'mkdir -p /run/app && sh server /run/app', root = true}"
		}
		w.AddConfig("mounts = ['~/mounted:/tmp/mounted', '~/mounted:/var/tmp']\nhooks.start = [" + hooks + "]\n")
		w.Create("fix", "clone")
		w.Sh("fix", `cd /tmp; echo 42 > answer; printf '42\nmy notes\n' > notes.pid; echo '{}' > package.lock
			git init -q project; echo 7 > project/sample.pid; mkdir kept.lock; touch kept.lock/file`)
		for i, restart := range []string{"stop", "recreate", "stop"} {
			w.OK(restart, "fix")
			e2e.Equal(w, "the starts after "+restart, w.Sh("fix", "wc -l < /tmp/app/starts"), fmt.Sprint(i+2))
		}
		if w.UsesDocker() {
			e2e.Equal(w, "the starts of root's server in this instance", w.Sh("fix", "wc -l < /run/app/starts"), "2")
		}
		e2e.Equal(w, "what is kept", e2e.OneLine(w.Sh("fix", "cd /tmp; cat answer notes.pid package.lock */sample.pid */host.pid kept.lock/file")),
			"42 42 my notes {} 7 12345")
	})
}

func TestTerminalsWorkWhateverTheyAreCalled(t *testing.T) {
	tmux := rig.Tool(t, "tmux")
	e2e.OnEachBackend(t, func(w *e2e.World) {
		source := filepath.Join(w.Home, "source")
		for name, dir := range map[string]string{"xterm-own": "application/terminfo", "xterm-home": ".terminfo"} {
			rig.WriteFile(w, source, name+"|a new terminal,\n\tuse=xterm-256color,\n")
			rig.WriteFile(w, filepath.Join(w.Home, dir, "README"), "")
			w.Must(w.Program("tic", "-x", "-o", filepath.Join(w.Home, dir), source))
		}
		w.Commit("start-tmux", `tmux -L "$$" new 'echo "$(tmux display -p "#{client_termname} utf8=#{client_utf8}") $COLORTERM"; read line'`)
		w.AddConfig("agent = 'mine'\n[agents.mine]\ncommand = ['sh', 'start-tmux']\n")
		// The image has no description of any terminal.
		var flags []string
		if w.UsesDocker() {
			flags = append(flags, "--mount", tmux+":/usr/bin/tmux:ro")
			for line := range strings.Lines(w.Must(w.Program("ldd", tmux))) {
				if fields := strings.Fields(line); len(fields) > 2 && fields[1] == "=>" && fields[0] != "libc.so.6" {
					library, err := filepath.EvalSymlinks(fields[2])
					rig.Must(w, err)
					flags = append(flags, "--mount", library+":/opt/lib/"+fields[0]+":ro")
				}
			}
			flags = append(flags, "--env", "LD_LIBRARY_PATH=/opt/lib")
		}
		box := w.Create("fix", "clone", flags...)
		w.AddEnv("TERMINFO="+w.Home+"/application/terminfo", "COLORTERM=truecolor")
		ssh := w.RemoteOf(box.SSHHost, "SendEnv COLORTERM\n"+w.OK("ssh-config"))
		for term, want := range map[string]string{"xterm-own": "xterm-own", "xterm-home": "xterm-home", "nowhere": "xterm-256color"} {
			w.AddEnv("TERM=" + term)
			ssh.AddEnv("TERM=" + term)
			shell := w.OpenTerminal("shell", "fix")
			shell.Send("exec sh start-tmux\r")
			for _, terminal := range []*e2e.Terminal{
				shell, w.OpenTerminal("exec", "fix", "-t", "--", "sh", "start-tmux"), w.OpenTerminal("agent", "fix"),
				ssh.TerminalOf(ssh.SSH("-t", "sh '"+box.Workspace+"/start-tmux'")),
			} {
				terminal.Await(want + " utf8=1 truecolor")
				terminal.Send("\r")
				terminal.Exit()
			}
		}
		e2e.Equal(w, "what is left in the home", w.Sh("fix", "ls -d ~/.terminfo 2>/dev/null || true"), "")
	})
}
