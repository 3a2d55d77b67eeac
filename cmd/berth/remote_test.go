//go:build linux

package main

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/proxy"

	"github.com/berth/berth/backends/backendtest/rig"
)

// remote is a machine that OpenSSH's programs reach: a sandbox, or a real sshd.
type remote struct {
	*world
	config, host string
}

func (w *world) remoteOf(host, config string) remote {
	r := remote{w.in(rig.TempDir(w)), "", host}
	r.config = r.file("config")
	rig.WriteFile(w, r.config, config)
	r.env = r.env.With("RSYNC_RSH=ssh -F "+r.config, "GIT_SSH_COMMAND=ssh -F "+r.config)
	return r
}

func (w *world) sandboxRemote(flags ...string) remote {
	return w.remoteOf(w.create("fix", "mountless", flags...).SSHHost, w.ok("ssh-config"))
}

func (r remote) openssh(program string, args ...string) *exec.Cmd {
	return r.program(program, append([]string{"-F", r.config}, args...)...)
}

// ssh takes options, and last the command.
func (r remote) ssh(args ...string) *exec.Cmd {
	return r.openssh("ssh", slices.Insert(args, len(args)-1, r.host)...)
}

func (r remote) with(input string, cmd *exec.Cmd) outcome {
	cmd.Stdin = strings.NewReader(input)
	return r.finish(cmd)
}

// master opens a connection that later commands share, and returns what ends it.
func (r remote) master() (remote, func()) {
	shared := r.remoteOf(r.host, "ControlPath "+r.file("master")+"\n"+rig.ReadFile(r, r.config))
	cmd := shared.openssh("ssh", "-M", "-N", r.host)
	rig.Must(r, cmd.Start())
	rig.Eventually(r, "the master listens", func() bool { return shared.finish(shared.openssh("ssh", "-O", "check", r.host)).code == 0 })
	return shared, func() {
		shared.finish(shared.openssh("ssh", "-O", "exit", r.host))
		_ = cmd.Wait()
	}
}

func (r remote) control(verb, kind, spec string) outcome {
	return r.finish(r.openssh("ssh", "-O", verb, kind, spec, r.host))
}

// ask sends a word, half-closes, and returns the whole answer. It tries until there is one.
func ask(t testing.TB, dial func() (net.Conn, error)) (answer string) {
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

func dialer(network, address string) func() (net.Conn, error) {
	return func() (net.Conn, error) { return net.Dial(network, address) }
}

// shouter is a server that answers a line in upper case, given an address of socat's.
func shouter(listen string) string {
	return "socat -t 30 " + listen + ",fork SYSTEM:'head -1 | tr a-z A-Z'"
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
	run  func(remote) string
}

var sessionCases = map[string]remoteCase{
	"untouched bytes, two outputs and a half-close": {`{3 a` + "\r\nb\x00\xff" + ` err}`, func(r remote) string {
		return fmt.Sprint(r.with("a\r\nb\x00\xff", r.ssh("cat; printf err >&2; exit 3")))
	}},
	"the variables of a session": {"home agent agent bash 3 4 tty= de", func(r remote) string {
		return r.must(r.ssh("-o", "SetEnv=LC_PAPER=de LD_PRELOAD=x", `[ "$PWD" = "$HOME" ] && set -- $SSH_CLIENT && n=$# && set -- $SSH_CONNECTION &&
			echo home ${USER/root/agent} ${LOGNAME/root/agent} ${SHELL##*/} $n $# tty=$SSH_TTY $LC_PAPER $LD_PRELOAD`))
	}},
	"a login shell": {"{0 -bash profile\n }", func(r remote) string {
		r.must(r.ssh("echo READ=profile > .bash_profile"))
		return fmt.Sprint(r.with("echo $0 $READ", r.openssh("ssh", "-T", r.host)))
	}},
	"a command that is not there":                 {"127", func(r remote) string { return fmt.Sprint(r.finish(r.ssh("no-such-program")).code) }},
	"death by a signal":                           {"{255  }", func(r remote) string { return fmt.Sprint(r.finish(r.ssh("kill -s TERM $$"))) }},
	"output of a child that outlives the command": {"early\nlate", func(r remote) string { return r.must(r.ssh("(sleep 0.5; echo late) & echo early")) }},
	"a reader that leaves":                        {"y", func(r remote) string { return r.must(r.program("sh", "-c", "ssh -F config "+r.host+" yes | head -1")) }},
	"an unknown subsystem":                        {"255", func(r remote) string { return fmt.Sprint(r.finish(r.ssh("-s", "nothing")).code) }},
	"a terminal joins the outputs": {"out\r\nerr\r\nvt100", func(r remote) string {
		return r.must(r.ssh("-ttq", "-o", "SetEnv=TERM=vt100", `echo out; echo err >&2; [ "$(tty)" = "$SSH_TTY" ] && echo $TERM`))
	}},
	"a terminal's modes, size and keys": {"done", func(r remote) string {
		script := `stty -a | tr -d '\n' | grep -o 'intr = ^B\| -ixon\| iutf8' | tr -d '\n'; echo; trap 'stty size' WINCH; trap 'echo interrupted; exit 7' INT
			echo ready; while :; do sleep 0.05; done`
		term := r.terminalOf(r.program("sh", "-c", `stty intr ^B -ixon iutf8; exec "$@"`, "sh", "ssh", "-F", r.config, "-tq", r.host, script))
		term.await("intr = ^B -ixon iutf8")
		term.await("ready")
		r.must(r.program("stty", "-F", r.must(r.program("readlink", fmt.Sprintf("/proc/%d/fd/0", term.cmd.Process.Pid))), "rows", "33", "cols", "99"))
		term.await("33 99")
		term.send("\x02")
		term.await("interrupted")
		equal(r, "the status", term.exit(), 7)
		return "done"
	}},
	"a hundred channels at once": {"100", func(r remote) string {
		shared, end := r.master()
		defer end()
		var all sync.WaitGroup
		for i := range 100 {
			all.Go(func() {
				equal(r, "a channel", shared.finish(shared.ssh(fmt.Sprintf("mkdir -p many; echo >> many/%d; until [ -e many/go ]; do sleep 0.5; done; echo %[1]d", i))).stdout, fmt.Sprintln(i))
			})
		}
		defer all.Wait()
		return shared.must(shared.ssh("mkdir -p many; until [ $(ls many | wc -l) = 100 ]; do sleep 0.2; done; ls many | wc -l; touch many/go"))
	}},
	"a command outlives its channel": {"alive", func(r remote) string {
		cmd := r.ssh("echo started; until [ -e cut ]; do sleep 0.05; done; echo alive > outlived")
		out, err := cmd.StdoutPipe()
		rig.Must(r, cmp.Or(err, cmd.Start()))
		_, _ = bufio.NewReader(out).ReadString('\n')
		_, _ = cmd.Process.Kill(), cmd.Wait()
		return r.must(r.ssh("touch cut; until [ -s outlived ]; do sleep 0.05; done; cat outlived"))
	}},
}

var fileCases = map[string]remoteCase{
	"scp by both protocols": {"same same same same", func(r remote) string {
		var results []string
		for _, protocol := range []string{"-s", "-O"} {
			for _, size := range []int{0, 10 << 20} {
				data := make([]byte, size)
				_, _ = rand.Read(data)
				rig.WriteFile(r, r.file("a file"), string(data))
				r.must(r.openssh("scp", protocol, "a file", r.host+":copied"))
				r.must(r.openssh("scp", protocol, r.host+":copied", "back"))
				results = append(results, map[bool]string{true: "same"}[r.read("back") == string(data)])
			}
		}
		return strings.Join(results, " ")
	}},
	"scp keeps modes, and with -p times": {"755 600 750 600 1000000000\n1 1", func(r remote) string {
		r.must(r.program("sh", "-ec", "mkdir -m 750 tree; echo > tree/run; chmod 755 tree/run; echo > tree/key; chmod 600 tree/key; touch -d @1000000000 tree/key"))
		r.must(r.openssh("scp", "-r", "tree", r.host+":plain"))
		r.must(r.openssh("scp", "-rp", "tree", r.host+":~/kept"))
		return r.must(r.ssh("echo $(stat -c %a plain/run plain/key kept kept/key) $(stat -c %Y kept/key)")) + "\n" +
			fmt.Sprint(r.finish(r.openssh("scp", r.host+":missing", ".")).code, r.finish(r.openssh("scp", "tree/run", r.host+":/proc/denied")).code)
	}},
	"sftp": {"one two\nmoved\n640 2\nhard link moved", func(r remote) string {
		rig.WriteFile(r, r.file("half"), "one ")
		rig.WriteFile(r, r.file("whole"), "one two\n")
		got := r.with("mkdir s\ncd s\nput half f\nreput whole f\nrename f moved\nln -s moved link\nln moved hard\nchmod 640 moved\nput -f half synced\nrm synced\n"+
			"mkdir empty\nrmdir empty\nls -l\ndf\nget link got\n", r.openssh("sftp", "-b", "-", r.host))
		equal(r, "sftp: "+got.stderr, got.code, 0)
		return r.read("got") + r.must(r.ssh("cd s; readlink link; stat -c '%a %h' moved; echo *"))
	}},
	"rsync": {"new\n../a", func(r remote) string {
		r.must(r.program("sh", "-ec", "mkdir -p from/sub; echo old > from/a; echo > from/gone; ln -s ../a from/sub/link"))
		r.must(r.program("rsync", "-rlpt", "from/", r.host+":synced"))
		r.must(r.program("sh", "-ec", "echo new > from/a; rm from/gone"))
		r.must(r.program("rsync", "-rlptzc", "--delete", "from/", r.host+":synced"))
		r.must(r.program("rsync", "-rlpt", r.host+":synced/", "to"))
		return r.must(r.program("sh", "-ec", "diff -r from to; cat to/a; readlink to/sub/link"))
	}},
	"git": {"Begin", func(r remote) string {
		r.must(r.ssh("git init -q --bare -b main 'a repo'"))
		r.in(r.home+"/my project").git("push", "-q", r.host+":a repo", "main")
		r.git("clone", "-q", r.host+":a repo", "clone")
		return r.git("-C", "clone", "log", "--format=%s")
	}},
}

var forwardCases = map[string]remoteCase{
	"local forwards": {"HELLO HELLO", func(r remote) string {
		shared, end := r.master()
		defer end()
		port := rig.FreePort(r)
		home := shared.must(shared.ssh(inBackground(shouter("TCP-LISTEN:"+port+",bind=127.0.0.1")) + inBackground(shouter("UNIX-LISTEN:in.sock")) + "pwd"))
		shared.control("forward", "-L", r.file("tcp")+":localhost:"+port)
		shared.control("forward", "-L", r.file("unix")+":"+home+"/in.sock")
		return ask(r, dialer("unix", r.file("tcp"))) + " " + ask(r, dialer("unix", r.file("unix")))
	}},
	"remote forwards": {"TCP UNIX 600 in use: 255 cancelled", func(r remote) string {
		shared, end := r.master()
		defer end()
		server, home := shoutOnHost(r, "tcp", "127.0.0.1:0"), r.must(r.ssh("pwd"))
		port := strings.TrimSpace(shared.control("forward", "-R", "0:"+server).stdout)
		shared.control("forward", "-R", home+"/out.sock:"+shoutOnHost(r, "unix", r.file("server")))
		got := shared.must(shared.ssh("echo $(echo tcp | socat -t 30 - TCP:localhost:" + port + "; echo unix | socat -t 30 - UNIX:out.sock; stat -c %a out.sock)"))
		got += fmt.Sprint(" in use: ", r.finish(r.ssh("-o", "ExitOnForwardFailure=yes", "-R", port+":"+server, "true")).code)
		fixed := rig.FreePort(r)
		shared.control("forward", "-R", fixed+":"+server)
		shared.must(shared.ssh("echo | socat - TCP:localhost:" + fixed))
		shared.control("cancel", "-R", fixed+":"+server)
		return got + " " + shared.must(shared.ssh("while echo | socat - TCP:localhost:"+fixed+" >/dev/null 2>&1; do :; done; echo cancelled"))
	}},
	"a forward to where nothing listens": {"255", func(r remote) string {
		return fmt.Sprint(r.finish(r.openssh("ssh", "-W", "localhost:"+rig.FreePort(r), r.host)).code)
	}},
}

// These do what each editor's own client does to start its server, with socat for that server.
var editorCases = map[string]remoteCase{
	"VS Code Remote-SSH": {"Linux HELLO HELLO", func(r remote) string {
		port, socks := rig.FreePort(r), rig.FreePort(r)
		reach := func(script string) string {
			cmd := r.ssh("-T", "-D", socks, "-o", "ConnectTimeout=15", "sh")
			in, inErr := cmd.StdinPipe()
			out, outErr := cmd.StdoutPipe()
			rig.Must(r, cmp.Or(inErr, outErr, cmd.Start()))
			defer func() { _, _ = in.Close(), cmd.Wait() }()
			_, _ = io.WriteString(in, script+"echo marker: end\n")
			said, _ := bufio.NewReader(out).ReadString(':')
			through, err := proxy.SOCKS5("tcp", "127.0.0.1:"+socks, nil, nil)
			rig.Must(r, err)
			return strings.ReplaceAll(strings.TrimSuffix(said, "marker:"), "\n", " ") + ask(r, func() (net.Conn, error) { return through.Dial("tcp", "127.0.0.1:"+port) })
		}
		return reach("uname -s\nmkdir -p ~/.vscode-server && cd ~/.vscode-server\n"+inBackground(shouter("TCP-LISTEN:"+port+",bind=127.0.0.1"))) + " " + reach("")
	}},
	"open-remote-ssh": {"Linux HELLO", func(r remote) string {
		port := rig.FreePort(r)
		script := base64.StdEncoding.EncodeToString([]byte(inBackground(shouter("TCP-LISTEN:" + port + ",bind=127.0.0.1"))))
		system := r.must(r.ssh("uname -s"))
		r.must(r.ssh("echo " + script + " | base64 -d | bash -l"))
		var got outcome
		rig.Eventually(r, "the server answers", func() bool {
			got = r.with("hello\n", r.openssh("ssh", "-W", "127.0.0.1:"+port, r.host))
			return got.code == 0
		})
		return system + " " + strings.TrimSpace(got.stdout)
	}},
	"Zed": {"Linux bash version 1 \x04\x00\x00\x00ping", func(r remote) string {
		shared, end := r.master()
		defer end()
		got := shared.must(shared.ssh("-q", "-T", `cd; echo $(uname -sm | cut -d' ' -f1) $(sh -c 'basename $SHELL')`))
		rig.WriteFile(r, shared.file("server"), "#!/bin/sh\n[ $1 = proxy ] && exec cat; echo version 1")
		shared.must(shared.program("gzip", "server"))
		shared.must(shared.ssh("mkdir .zed_server"))
		shared.must(shared.openssh("scp", "server.gz", r.host+":.zed_server/server.gz"))
		got += " " + shared.must(shared.ssh("-ttq", "gunzip -f .zed_server/server.gz && chmod 755 .zed_server/server && .zed_server/server version"))
		return got + " " + shared.with("\x04\x00\x00\x00ping", shared.ssh("-T", "cd; exec env RUST_LOG=info .zed_server/server proxy")).stdout
	}},
}

func TestRealClientsGetTheSameFromASandboxAsFromSSHD(t *testing.T) {
	t.Parallel()
	for _, server := range []string{"sshd", "native", "docker"} {
		t.Run(server, func(t *testing.T) {
			w := parallelWorld(t, server)
			var r remote
			if server == "sshd" {
				r = w.remoteOf("sshd", rig.StartSSHD(t).ClientConfig)
			} else {
				r = w.sandboxRemote()
			}
			for _, cases := range []map[string]remoteCase{sessionCases, fileCases, forwardCases, editorCases} {
				for _, name := range slices.Sorted(maps.Keys(cases)) {
					t.Run(name, func(t *testing.T) {
						own := *w
						own.TB = t
						equal(t, name, cases[name].run(own.remoteOf(r.host, rig.ReadFile(t, r.config))), cases[name].want)
					})
				}
			}
		})
	}
}
