//go:build linux

package network_test

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/proxy"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func sandboxRemote(w *e2e.World, flags ...string) e2e.Remote {
	return w.RemoteOf(w.Create("fix", "mountless", flags...).SSHHost, w.OK("ssh-config"))
}

func inBackground(script string) string { return "nohup " + script + " >/dev/null 2>&1 </dev/null &\n" }

// shoutOnHost is such a server in the test itself.
func shoutOnHost(t testing.TB, network, address string) string {
	listener, err := net.Listen(network, address)
	rig.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			text, _ := io.ReadAll(conn)
			_, _ = io.WriteString(conn, strings.ToUpper(string(text)))
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}

type remoteCase struct {
	want string
	run  func(e2e.Remote) string
}

var sessionCases = map[string]remoteCase{
	"untouched bytes, two outputs and a half-close": {`{3 a` + "\r\nb\x00\xff" + ` err}`, func(r e2e.Remote) string {
		return fmt.Sprint(r.With("a\r\nb\x00\xff", r.SSH("cat; printf err >&2; exit 3")))
	}},
	"the variables of a session": {"home agent agent bash 3 4 tty= C", func(r e2e.Remote) string {
		return r.Must(r.SSH("-o", "SetEnv=LC_PAPER=C LD_PRELOAD=x",
			`[ "$PWD" = "$HOME" ] && set -- $SSH_CLIENT && n=$# && set -- $SSH_CONNECTION &&
			echo home ${USER/root/agent} ${LOGNAME/root/agent} ${SHELL##*/} $n $# tty=$SSH_TTY $LC_PAPER $LD_PRELOAD`))
	}},
	"a login shell": {"{0 -bash profile\n }", func(r e2e.Remote) string {
		r.Must(r.SSH("echo READ=profile > .bash_profile"))
		return fmt.Sprint(r.With("echo $0 $READ", r.OpenSSH("ssh", "-T", r.Host)))
	}},
	"a command that is not there": {
		"127", func(r e2e.Remote) string { return fmt.Sprint(r.Finish(r.SSH("no-such-program")).Code) },
	},
	"death by a signal": {
		"{255  }", func(r e2e.Remote) string { return fmt.Sprint(r.Finish(r.SSH("kill -s TERM $$"))) },
	},
	"output of a child that outlives the command": {
		"early\nlate", func(r e2e.Remote) string { return r.Must(r.SSH("(sleep 0.5; echo late) & echo early")) },
	},
	"a reader that leaves": {"y", func(r e2e.Remote) string {
		return r.Must(r.Program("sh", "-c", "ssh -F config "+r.Host+" yes | head -1"))
	}},
	"an unknown subsystem": {"255", func(r e2e.Remote) string { return fmt.Sprint(r.Finish(r.SSH("-s", "nothing")).Code) }},
	"a terminal joins the outputs": {"out\r\nerr\r\nvt100", func(r e2e.Remote) string {
		return r.Must(r.SSH("-ttq", "-o", "SetEnv=TERM=vt100", `echo out; echo err >&2; [ "$(tty)" = "$SSH_TTY" ] && echo $TERM`))
	}},
	"a terminal's modes, size and keys": {"done", func(r e2e.Remote) string {
		script := `stty -a | tr -d '\n' | grep -o 'intr = ^B\| -ixon\| iutf8' | tr -d '\n'; echo; trap 'stty size' WINCH; trap 'echo interrupted; exit 7' INT
			echo ready; while :; do sleep 0.05; done`
		term := r.TerminalOf(r.Program("sh", "-c", `stty intr ^B -ixon iutf8; exec "$@"`, "sh", "ssh", "-F", r.Config, "-tq",
			r.Host, script))
		term.Await("intr = ^B -ixon iutf8")
		term.Await("ready")
		r.Must(r.Program("stty", "-F", r.Must(r.Program("readlink", fmt.Sprintf("/proc/%d/fd/0", term.Cmd.Process.Pid))), "rows", "33",
			"cols", "99"))
		term.Await("33 99")
		term.Send("\x02")
		term.Await("interrupted")
		e2e.Equal(r, "the status", term.Exit(), 7)
		return "done"
	}},
	"a hundred channels at once": {"100", func(r e2e.Remote) string {
		shared, end := r.Master()
		defer end()
		var all sync.WaitGroup
		for i := range 100 {
			all.Go(func() {
				e2e.Equal(r, "a channel",
					shared.Finish(shared.SSH(fmt.Sprintf("mkdir -p many; echo >> many/%d; until [ -e many/go ]; do sleep 0.5; done; "+
						"echo %[1]d", i))).Stdout, fmt.Sprintln(i))
			})
		}
		defer all.Wait()
		return shared.Must(shared.SSH("mkdir -p many; until [ $(ls many | wc -l) = 100 ]; do sleep 0.2; done; ls many | wc -l; " +
			"touch many/go"))
	}},
	"a command outlives its channel": {"alive", func(r e2e.Remote) string {
		cmd := r.SSH("echo started; until [ -e cut ]; do sleep 0.05; done; echo alive > outlived")
		out, err := cmd.StdoutPipe()
		rig.Must(r, cmp.Or(err, cmd.Start()))
		_, _ = bufio.NewReader(out).ReadString('\n')
		_, _ = cmd.Process.Kill(), cmd.Wait()
		return r.Must(r.SSH("touch cut; until [ -s outlived ]; do sleep 0.05; done; cat outlived"))
	}},
}

var fileCases = map[string]remoteCase{
	"scp by both protocols": {"same same same same", func(r e2e.Remote) string {
		var results []string
		for _, protocol := range []string{"-s", "-O"} {
			for _, size := range []int{0, 10 << 20} {
				data := make([]byte, size)
				_, _ = rand.Read(data)
				rig.WriteFile(r, r.File("a file"), string(data))
				r.Must(r.OpenSSH("scp", protocol, "a file", r.Host+":copied"))
				r.Must(r.OpenSSH("scp", protocol, r.Host+":copied", "back"))
				results = append(results, map[bool]string{true: "same"}[r.Read("back") == string(data)])
			}
		}
		return strings.Join(results, " ")
	}},
	"scp keeps modes, and with -p times": {"755 600 750 600 1000000000\n1 1", func(r e2e.Remote) string {
		r.Must(r.Program("sh", "-ec",
			"mkdir -m 750 tree; echo > tree/run; chmod 755 tree/run; echo > tree/key; chmod 600 tree/key; touch -d @1000000000 tree/key"))
		r.Must(r.OpenSSH("scp", "-r", "tree", r.Host+":plain"))
		r.Must(r.OpenSSH("scp", "-rp", "tree", r.Host+":~/kept"))
		return r.Must(r.SSH("echo $(stat -c %a plain/run plain/key kept kept/key) $(stat -c %Y kept/key)")) + "\n" +
			fmt.Sprint(r.Finish(r.OpenSSH("scp", r.Host+":missing", ".")).Code,
				r.Finish(r.OpenSSH("scp", "tree/run", r.Host+":/proc/denied")).Code)
	}},
	"sftp": {"one two\nmoved\n640 2\nhard link moved", func(r e2e.Remote) string {
		rig.WriteFile(r, r.File("half"), "one ")
		rig.WriteFile(r, r.File("whole"), "one two\n")
		got := r.With("mkdir s\ncd s\nput half f\nreput whole f\nrename f moved\nln -s moved link\nln moved hard\nchmod 640 moved\n"+
			"put -f half synced\nrm synced\n"+
			"mkdir empty\nrmdir empty\nls -l\ndf\nget link got\n", r.OpenSSH("sftp", "-b", "-", r.Host))
		e2e.Equal(r, "sftp: "+got.Stderr, got.Code, 0)
		return r.Read("got") + r.Must(r.SSH("cd s; readlink link; stat -c '%a %h' moved; echo *"))
	}},
	"rsync": {"new\n../a", func(r e2e.Remote) string {
		r.Must(r.Program("sh", "-ec", "mkdir -p from/sub; echo old > from/a; echo > from/gone; ln -s ../a from/sub/link"))
		r.Must(r.Program("rsync", "-rlpt", "from/", r.Host+":synced"))
		r.Must(r.Program("sh", "-ec", "echo new > from/a; rm from/gone"))
		r.Must(r.Program("rsync", "-rlptzc", "--delete", "from/", r.Host+":synced"))
		r.Must(r.Program("rsync", "-rlpt", r.Host+":synced/", "to"))
		return r.Must(r.Program("sh", "-ec", "diff -r from to; cat to/a; readlink to/sub/link"))
	}},
	"git": {"Begin", func(r e2e.Remote) string {
		r.Must(r.SSH("git init -q --bare -b main 'a repo'"))
		r.In(r.Home+"/my project").Git("push", "-q", r.Host+":a repo", "main")
		r.Git("clone", "-q", r.Host+":a repo", "clone")
		return r.Git("-C", "clone", "log", "--format=%s")
	}},
}

var forwardCases = map[string]remoteCase{
	"local forwards": {"HELLO HELLO", func(r e2e.Remote) string {
		shared, end := r.Master()
		defer end()
		port := rig.FreePort(r)
		home := shared.Must(shared.SSH(inBackground(e2e.Shouter(r, "TCP-LISTEN:"+port+",bind=127.0.0.1")) +
			inBackground(e2e.Shouter(r, "UNIX-LISTEN:in.sock")) + "pwd"))
		shared.Control("forward", "-L", r.File("tcp")+":localhost:"+port)
		shared.Control("forward", "-L", r.File("unix")+":"+home+"/in.sock")
		return e2e.Ask(r, e2e.Dialer("unix", r.File("tcp"))) + " " + e2e.Ask(r, e2e.Dialer("unix", r.File("unix")))
	}},
	"remote forwards": {"TCP UNIX 600 in use: 255 cancelled", func(r e2e.Remote) string {
		shared, end := r.Master()
		defer end()
		server, home := shoutOnHost(r, "tcp", "127.0.0.1:0"), r.Must(r.SSH("pwd"))
		port := strings.TrimSpace(shared.Control("forward", "-R", "0:"+server).Stdout)
		shared.Control("forward", "-R", home+"/out.sock:"+shoutOnHost(r, "unix", r.File("server")))
		rig.Tool(r, "socat")
		got := shared.Must(shared.SSH("echo $(echo tcp | socat -t 30 - TCP:localhost:" + port +
			"; echo unix | socat -t 30 - UNIX:out.sock; stat -c %a out.sock)"))
		got += fmt.Sprint(" in use: ", r.Finish(r.SSH("-o", "ExitOnForwardFailure=yes", "-R", port+":"+server, "true")).Code)
		fixed := rig.FreePort(r)
		shared.Control("forward", "-R", fixed+":"+server)
		shared.Must(shared.SSH("echo | socat - TCP:localhost:" + fixed))
		shared.Control("cancel", "-R", fixed+":"+server)
		return got + " " + shared.Must(shared.SSH("while echo | socat - TCP:localhost:"+fixed+
			" >/dev/null 2>&1; do :; done; echo cancelled"))
	}},
	"a forward to where nothing listens": {"255", func(r e2e.Remote) string {
		return fmt.Sprint(r.Finish(r.OpenSSH("ssh", "-W", "localhost:"+rig.FreePort(r), r.Host)).Code)
	}},
}

// These do what each editor's own client does to start its server, with socat for that server.
var editorCases = map[string]remoteCase{
	"VS Code Remote-SSH": {"Linux HELLO HELLO", func(r e2e.Remote) string {
		port, socks := rig.FreePort(r), rig.FreePort(r)
		reach := func(script string) string {
			cmd := r.SSH("-T", "-D", socks, "-o", "ConnectTimeout=15", "sh")
			in, inErr := cmd.StdinPipe()
			out, outErr := cmd.StdoutPipe()
			rig.Must(r, cmp.Or(inErr, outErr, cmd.Start()))
			defer func() { _, _ = in.Close(), cmd.Wait() }()
			_, _ = io.WriteString(in, script+"echo marker: end\n")
			said, _ := bufio.NewReader(out).ReadString(':')
			through, err := proxy.SOCKS5("tcp", "127.0.0.1:"+socks, nil, nil)
			rig.Must(r, err)
			return strings.ReplaceAll(strings.TrimSuffix(said, "marker:"), "\n", " ") + e2e.Ask(r, func() (net.Conn, error) {
				return through.Dial("tcp", "127.0.0.1:"+port)
			})
		}
		return reach("uname -s\nmkdir -p ~/.vscode-server && cd ~/.vscode-server\n"+
			inBackground(e2e.Shouter(r, "TCP-LISTEN:"+port+",bind=127.0.0.1"))) + " " + reach("")
	}},
	"open-remote-ssh": {"Linux HELLO", func(r e2e.Remote) string {
		port := rig.FreePort(r)
		script := base64.StdEncoding.EncodeToString([]byte(inBackground(e2e.Shouter(r, "TCP-LISTEN:"+port+",bind=127.0.0.1"))))
		system := r.Must(r.SSH("uname -s"))
		r.Must(r.SSH("echo " + script + " | base64 -d | bash -l"))
		var got e2e.Outcome
		rig.Eventually(r, "the server answers", func() bool {
			got = r.With("hello\n", r.OpenSSH("ssh", "-W", "127.0.0.1:"+port, r.Host))
			return got.Code == 0
		})
		return system + " " + strings.TrimSpace(got.Stdout)
	}},
	"Zed": {"Linux bash version 1 \x04\x00\x00\x00ping", func(r e2e.Remote) string {
		shared, end := r.Master()
		defer end()
		got := shared.Must(shared.SSH("-q", "-T", `cd; echo $(uname -sm | cut -d' ' -f1) $(sh -c 'basename $SHELL')`))
		rig.WriteFile(r, shared.File("server"), "#!/bin/sh\n[ $1 = proxy ] && exec cat; echo version 1")
		shared.Must(shared.Program("gzip", "server"))
		shared.Must(shared.SSH("mkdir .zed_server"))
		shared.Must(shared.OpenSSH("scp", "server.gz", r.Host+":.zed_server/server.gz"))
		got += " " + shared.Must(shared.SSH("-ttq",
			"gunzip -f .zed_server/server.gz && chmod 755 .zed_server/server && .zed_server/server version"))
		return got + " " + shared.With("\x04\x00\x00\x00ping",
			shared.SSH("-T", "cd; exec env RUST_LOG=info .zed_server/server proxy")).Stdout
	}},
}

func TestRealClientsGetTheSameFromASandboxAsFromSSHD(t *testing.T) {
	t.Parallel()
	for _, server := range []string{"sshd", "native", "docker"} {
		t.Run(server, func(t *testing.T) {
			w := e2e.ParallelWorld(t, server)
			var r e2e.Remote
			if server == "sshd" {
				r = w.RemoteOf("sshd", rig.StartSSHD(t).ClientConfig)
			} else {
				r = sandboxRemote(w)
			}
			for _, cases := range []map[string]remoteCase{sessionCases, fileCases, forwardCases, editorCases} {
				for _, name := range slices.Sorted(maps.Keys(cases)) {
					t.Run(name, func(t *testing.T) {
						own := *w
						own.TB = t
						e2e.Equal(t, name, cases[name].run(own.RemoteOf(r.Host, rig.ReadFile(t, r.Config))), cases[name].want)
					})
				}
			}
		})
	}
}
