//go:build linux

package main

import (
	"bufio"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestExecPassesOnStreamsAndStatus(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("fix", "shared")
		cmd := w.command("exec", "fix", "-w", "src", "-e", "A=1", "-e", "HOME", "--", "sh", "-c", `cat; ls; echo "$A $HOME $1" >&2; exit 7`, "sh", "\xff")
		cmd.Stdin = strings.NewReader("in\x00put\n")
		equal(w, "the outcome", w.finish(cmd), outcome{7, "in\x00put\nmain.go\n", "1 " + w.home + " \xff\n"})
		equal(w, "after a signal", w.run("exec", "fix", "--", "sh", "-c", "kill -s USR1 $$"), outcome{code: 138})
		w.fails(127, argv("exec fix -- no-such-program"), "not found")
		w.fails(127, argv("exec fix --detach -- no-such-program"), "not found")
		w.fails(126, argv("exec fix -- ./README.md"), "permission denied")
		w.fails(137, argv("exec fix --timeout 1s -- sleep 1000"), "timed out")
		w.fails(125, argv("exec nobody -- true"), `no sandbox "nobody"`)
		w.fails(2, argv("exec fix"), "command")
		w.fails(2, argv("exec fix --what -- true"), "--what")
		if !w.usesDocker() {
			w.fails(125, argv("exec fix --root -- true"), "no root user", "--backend docker")
		}
	})
}

func TestATimeoutSparesTheOutputOfACommandThatWasInTime(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	// The reader starts only after berth has lost patience with a guest that would not answer.
	script := `"$0" exec fix --timeout 3s -- head -c 400000 /dev/zero | { sleep 15; wc -c; }`
	equal(t, "the outcome", w.finish(w.program("sh", "-c", script, w.berth)), outcome{stdout: "400000\n"})
}

func TestEndingTheCLIEndsTheWholeTree(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	for signal, code := range map[syscall.Signal]int{syscall.SIGTERM: 143, syscall.SIGKILL: -1} {
		cmd := w.command("exec", "fix", "--", "sh", "-c", lateWriters)
		rig.Must(t, cmd.Start())
		w.awaitSleepers("fix", "1000", 1)
		rig.Must(t, cmd.Process.Signal(signal))
		_ = cmd.Wait()
		equal(t, "the exit code", cmd.ProcessState.ExitCode(), code)
		w.awaitSleepers("fix", "1000", 0)
		w.wantNoSurvivor("fix")
	}
	equal(t, "into a closed pipe", w.must(w.program("sh", "-c", `"$0" exec fix -- sh -c 'sleep 1000 & yes' | head -n 1`, w.berth)), "y")
	w.awaitSleepers("fix", "1000", 0)
}

// screen is a program on a real terminal.
type screen struct {
	*world
	*os.File
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) await(text string) {
	s.Helper()
	rig.Eventually(s.world, "the screen shows "+text, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return strings.Contains(s.text.String(), text)
	})
}

func (s *screen) enter(line string) {
	_, err := io.WriteString(s.File, line+"\r")
	rig.Must(s.world, err)
}

func TestShellsOnARealTerminal(t *testing.T) {
	onEachBackend(t, func(w *world) {
		rig.Tool(w, "ssh")
		w.create("fix", "mountless")
		w.setenv("TERM=vt220")
		for _, verb := range []string{"shell", "ssh"} {
			cmd := w.command(verb, "fix")
			terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 101})
			rig.Must(w, err)
			s := &screen{world: w, File: terminal}
			go func() {
				for in := bufio.NewReader(terminal); ; {
					c, err := in.ReadByte()
					if err != nil {
						return
					}
					s.mu.Lock()
					s.text.WriteByte(c)
					s.mu.Unlock()
				}
			}()
			s.enter(`echo "$TERM in $PWD at $(stty size)"`)
			s.await("vt220 in /workspace at 31 101")
			rig.Must(w, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 120}))
			s.enter(`until [ "$(stty size)" = "40 120" ]; do sleep 0.02; done; sleep 1000`)
			w.awaitSleepers("fix", "1000", 1)
			s.enter("\x03")
			w.awaitSleepers("fix", "1000", 0)
			s.enter("exit 6")
			_ = cmd.Wait()
			equal(w, "the exit code of "+verb, cmd.ProcessState.ExitCode(), 6)
			rig.Must(w, terminal.Close())
		}
	})
}

func TestCopy(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("fix", "mountless")
		rig.WriteFile(w, w.file("src/run me"), "#!/bin/sh\necho ran")
		rig.Must(w, os.Symlink("main.go", w.file("src/link")))
		equal(w, "the count", decode[protocol.CopyResult](w, w.ok("cp", "--json", "src", "fix:")), protocol.CopyResult{Files: 3, Bytes: 31})
		w.ok("cp", "src/.", "fix:renamed")
		w.ok("cp", "README.md", "fix:~/notes")
		equal(w, "inside", w.sh("fix", "'src/run me'; readlink renamed/link; cat ~/notes"), "ran\nmain.go\n# A project")

		w.ok("cp", "fix:renamed", "back")
		w.must(w.program("diff", "-r", "--no-dereference", "src", "back"))
		w.fails(1, argv("cp fix:missing ."), "missing")
		w.fails(1, argv("cp missing fix:"), "missing")
		w.fails(1, argv("cp fix:src README.md"), "README.md", "directory")
		w.fails(1, argv("cp README.md fix:nowhere/"), "nowhere")
		w.sh("fix", "chmod 777 src/main.go; ln -s /etc away")
		w.fails(1, argv("cp fix:away ."), "refusing", "/etc")
		modes := `umask 027; chmod 600 back/main.go; "$0" cp fix:src/main.go back/; "$0" cp fix:src/main.go back/new; stat -c %a back/main.go back/new`
		equal(w, "the modes on the host", w.must(w.program("sh", "-c", modes, w.berth)), "600\n750")
		w.fails(2, argv("cp a b"), "NAME:PATH")
		equal(w, "what changed on the host", w.git("status", "--short"), "?? back/\n?? src/link\n?? \"src/run me\"")
	})
}

func TestWhatASandboxPlantsInASharedDirectoryIsNotFollowedOrRun(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.Tool(t, "ssh")
	w.create("fix", "shared")
	private := w.home + "/private"
	rig.WriteFile(t, private+"/key", "dummy")
	w.sh("fix", "ln -s "+private+" out; mkdir bin; printf '#!/bin/sh\ntouch marker' > bin/ssh; chmod +x bin/ssh")
	w.fails(1, argv("cp fix:README.md out/key"), "escapes")
	w.fails(1, argv("cp out/key fix:/tmp/"), "escapes")
	w.sh("fix", "ln -s src near")
	w.ok("cp", "near/.", "fix:/tmp/near")
	equal(t, "through a link that stays inside", w.sh("fix", "ls /tmp/near"), "main.go")
	equal(t, "the private file", rig.ReadFile(t, private+"/key"), "dummy")
	w.setenv("PATH=bin:" + w.file("bin") + ":/usr/bin:/bin")
	equal(t, "over the real ssh", w.ok("ssh", "fix", "--", "echo real"), "real")
	equal(t, "the marker exists", rig.Exists(w.file("marker")), false)
}

func TestWatchPrintsEditsAndNoTerminalEscapes(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	cmd := w.command("watch", "fix")
	output, err := cmd.StdoutPipe()
	rig.Must(t, err)
	cmd.Stderr = cmd.Stdout
	rig.Must(t, cmd.Start())
	lines := bufio.NewScanner(output)
	expect := func(text string) {
		t.Helper()
		lines.Scan()
		wantIn(t, lines.Text(), text)
	}
	expect("watching fix")
	w.sh("fix", `git tag unreported; mkdir "$(printf 'a\033[2Jb')"`)
	expect(`created a\x1b[2Jb/`)
	w.ok("rm", "fix")
	expect("fix was removed")
	rig.Must(t, cmd.Wait())
}
