//go:build linux

package lifecycle_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestExecPassesOnStreamsAndStatus(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Create("fix", "shared")
		cmd := w.Command("exec", "fix", "-w", "src", "-e", "A=1", "-e", "HOME", "--", "sh", "-c",
			`cat; ls; echo "$A $HOME $1" >&2; exit 7`, "sh", "\xff")
		cmd.Stdin = strings.NewReader("in\x00put\n")
		e2e.Equal(w, "the outcome", w.Finish(cmd), e2e.Outcome{Code: 7, Stdout: "in\x00put\nmain.go\n", Stderr: "1 " + w.Home + " \xff\n"})
		e2e.Equal(w, "after a signal", w.Run("exec", "fix", "--", "sh", "-c", "kill -s USR1 $$"), e2e.Outcome{Code: 138})
		w.Fails(127, e2e.Argv("exec fix -- no-such-program"), "not found")
		w.Fails(127, e2e.Argv("exec fix --detach -- no-such-program"), "not found")
		w.Fails(126, e2e.Argv("exec fix -- ./README.md"), "permission denied")
		w.Fails(137, e2e.Argv("exec fix --timeout 1s -- sleep 1000"), "timed out")
		w.Fails(125, e2e.Argv("exec nobody -- true"), `no sandbox "nobody"`)
		w.Fails(2, e2e.Argv("exec fix"), "command")
		w.Fails(2, e2e.Argv("exec fix --what -- true"), "--what")
		if !w.UsesDocker() {
			w.Fails(125, e2e.Argv("exec fix --root -- true"), "no root user", "--backend docker")
		}
	})
}

func TestATimeoutSparesTheOutputOfACommandThatWasInTime(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "mountless")
	// The reader starts only after berth would have given up on a guest that would not answer.
	script := `"$0" exec fix --timeout 3s -- head -c 400000 /dev/zero | { sleep 15; wc -c; }`
	e2e.Equal(t, "the outcome", w.Finish(w.Program("sh", "-c", script, w.Berth)), e2e.Outcome{Stdout: "400000\n"})
}

func TestEndingTheCLIEndsTheWholeTree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	for signal, code := range map[syscall.Signal]int{syscall.SIGTERM: 143, syscall.SIGKILL: -1} {
		cmd := w.Command("exec", "fix", "--", "sh", "-c", e2e.LateWriters)
		rig.Must(t, cmd.Start())
		w.AwaitSleepers("fix", "1000", 1)
		rig.Must(t, cmd.Process.Signal(signal))
		_ = cmd.Wait()
		e2e.Equal(t, "the exit code", cmd.ProcessState.ExitCode(), code)
		w.AwaitSleepers("fix", "1000", 0)
		w.WantNoSurvivor("fix")
	}
	e2e.Equal(t, "into a closed pipe", w.Must(w.Program("sh", "-c", `"$0" exec fix -- sh -c 'sleep 1000 & yes' | head -n 1`, w.Berth)), "y")
	w.AwaitSleepers("fix", "1000", 0)
}

// screen is a program on a real terminal.
type screen struct {
	*e2e.World
	*os.File
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) await(text string) {
	s.Helper()
	rig.Eventually(s.World, "the screen shows "+text, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return strings.Contains(s.text.String(), text)
	})
}

func (s *screen) enter(line string) {
	_, err := io.WriteString(s.File, line+"\r")
	rig.Must(s.World, err)
}

func TestShellsOnARealTerminal(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		rig.Tool(w, "ssh")
		w.Create("fix", "mountless")
		w.AddEnv("TERM=vt220")
		for _, verb := range []string{"shell", "ssh"} {
			cmd := w.Command(verb, "fix")
			terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 101})
			rig.Must(w, err)
			s := &screen{World: w, File: terminal}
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
			w.AwaitSleepers("fix", "1000", 1)
			s.enter("\x03")
			w.AwaitSleepers("fix", "1000", 0)
			s.enter("exit 6")
			_ = cmd.Wait()
			e2e.Equal(w, "the exit code of "+verb, cmd.ProcessState.ExitCode(), 6)
			rig.Must(w, terminal.Close())
		}
	})
}

func TestCopy(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Create("fix", "mountless")
		rig.WriteFile(w, w.File("src/run me"), "#!/bin/sh\necho ran")
		rig.Must(w, os.Symlink("main.go", w.File("src/link")))
		e2e.Equal(w, "the count", e2e.Decode[protocol.CopyResult](w, w.OK("cp", "--json", "src", "fix:")),
			protocol.CopyResult{Files: 3, Bytes: 31})
		w.OK("cp", "src/.", "fix:renamed")
		w.OK("cp", "README.md", "fix:~/notes")
		e2e.Equal(w, "inside", w.Sh("fix", "'src/run me'; readlink renamed/link; cat ~/notes"), "ran\nmain.go\n# A project")

		w.OK("cp", "fix:renamed", "back")
		w.Must(w.Program("diff", "-r", "--no-dereference", "src", "back"))
		w.Fails(1, e2e.Argv("cp fix:missing ."), "missing")
		w.Fails(1, e2e.Argv("cp missing fix:"), "missing")
		w.Fails(1, e2e.Argv("cp fix:src README.md"), "README.md", "directory")
		w.Fails(1, e2e.Argv("cp README.md fix:nowhere/"), "nowhere")
		w.Sh("fix", "chmod 777 src/main.go; ln -s /etc away")
		w.Fails(1, e2e.Argv("cp fix:away ."), "refusing", "/etc")
		modes := `umask 027; chmod 600 back/main.go; "$0" cp fix:src/main.go back/; "$0" cp fix:src/main.go back/new; stat -c %a back/main.go back/new`
		e2e.Equal(w, "the modes on the host", w.Must(w.Program("sh", "-c", modes, w.Berth)), "600\n750")
		w.Fails(2, e2e.Argv("cp a b"), "NAME:PATH")
		e2e.Equal(w, "what changed on the host", w.Git("status", "--short"), "?? back/\n?? src/link\n?? \"src/run me\"")
	})
}

func TestWhatASandboxPlantsInASharedDirectoryIsNotFollowedOrRun(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.Tool(t, "ssh")
	w.Create("fix", "shared")
	private := w.Home + "/private"
	rig.WriteFile(t, private+"/key", "dummy")
	w.Sh("fix", "ln -s "+private+" out; mkdir bin; printf '#!/bin/sh\ntouch marker' > bin/ssh; chmod +x bin/ssh")
	w.Fails(1, e2e.Argv("cp fix:README.md out/key"), "escapes")
	w.Fails(1, e2e.Argv("cp out/key fix:/tmp/"), "escapes")
	w.Sh("fix", "ln -s src near")
	w.OK("cp", "near/.", "fix:/tmp/near")
	e2e.Equal(t, "through a link that stays inside", w.Sh("fix", "ls /tmp/near"), "main.go")
	e2e.Equal(t, "the private file", rig.ReadFile(t, private+"/key"), "dummy")
	w.AddEnv("PATH=bin:" + w.File("bin") + ":/usr/bin:/bin")
	e2e.Equal(t, "over the real ssh", w.OK("ssh", "fix", "--", "echo real"), "real")
	e2e.Equal(t, "the marker exists", rig.Exists(w.File("marker")), false)
}

func TestWatchPrintsEditsAndNoTerminalEscapes(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	cmd := w.Command("watch", "fix")
	output, err := cmd.StdoutPipe()
	rig.Must(t, err)
	cmd.Stderr = cmd.Stdout
	rig.Must(t, cmd.Start())
	lines := bufio.NewScanner(output)
	expect := func(text string) {
		t.Helper()
		lines.Scan()
		e2e.WantIn(t, lines.Text(), text)
	}
	expect("watching fix")
	w.Sh("fix", `git tag unreported; mkdir "$(printf 'a\033[2Jb')"`)
	expect(`created a\x1b[2Jb/`)
	w.OK("rm", "fix")
	expect("fix was removed")
	rig.Must(t, cmd.Wait())
}
