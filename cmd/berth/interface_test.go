//go:build linux

package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/charmbracelet/x/vt"
	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// terminal is a user's terminal with a berth command in it.
type terminal struct {
	*world
	cmd    *exec.Cmd
	master *os.File
	exit   func() int

	mu     sync.Mutex
	screen *vt.Emulator
	raw    strings.Builder
}

func (w *world) openTerminal(args ...string) *terminal {
	w.Helper()
	return w.terminalOf(w.command(args...))
}

func (w *world) terminalOf(cmd *exec.Cmd) *terminal {
	w.Helper()
	t := &terminal{world: w, cmd: cmd, screen: vt.NewEmulator(100, 30)}
	t.cmd.Env = w.env.With("TERM=xterm-256color")
	opened, err := pty.StartWithSize(t.cmd, &pty.Winsize{Rows: 30, Cols: 100})
	rig.Must(w, err)
	// Only a descriptor that does not block can be closed while it is read.
	fd, err := unix.FcntlInt(opened.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	rig.Must(w, errors.Join(err, syscall.SetNonblock(fd, true), opened.Close()))
	t.master = os.NewFile(uintptr(fd), "terminal")
	go func() { _, _ = io.Copy(t.master, t.screen) }()
	go func() { _, _ = io.Copy(t, t.master) }()
	t.exit = sync.OnceValue(func() int {
		_ = t.cmd.Wait()
		return t.cmd.ProcessState.ExitCode()
	})
	w.Cleanup(func() {
		_, _ = t.cmd.Process.Kill(), t.master.Close()
		t.exit()
	})
	return t
}

func (t *terminal) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.raw.Write(p)
	return t.screen.Write(p)
}

func (t *terminal) shown() (screen, raw string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.screen.String(), t.raw.String()
}

// await returns the screen once it shows text.
func (t *terminal) await(text string) string {
	t.Helper()
	for deadline := time.Now().Add(rig.Patience); ; time.Sleep(10 * time.Millisecond) {
		if screen, _ := t.shown(); strings.Contains(screen, text) {
			return screen
		} else if time.Now().After(deadline) {
			t.Fatalf("no %q on the screen:\n%s", text, screen)
		}
	}
}

func (t *terminal) send(keys string) {
	_, err := t.master.WriteString(keys)
	rig.Must(t, err)
}

func (t *terminal) hangUp() {
	rig.Must(t, t.master.Close())
	t.exit()
}

// drawing stands in for an agent's interface. It draws its frame once, and far more than a replay could hold after that.
const drawing = `#!/bin/sh
stty -echo
printf '\033[?1049h\033[?2004h\033[>1u\033[1;1Hthe frame %s\033[10;5H\033[31mred\033[m' "$*"
while printf '\033[20;1H\033[Kwaiting' && read -r line; do
	case $line in
	spin) yes "$(printf '\033[15;1Hspinning')" | tr -d '\n' | head -c 3000000 ;;
	ask) until [ -e ~/alone ]; do sleep 0.02; done
		stty raw; printf '\033[12;34H\033[6n'; head -c 8 | tail -c 6 > ~/answer; stty -raw ;;
	quit) exit 7 ;;
	esac
	printf '\033[18;1H\033[Kgot %s at %s' "$line" "$(stty size)"
done
`

func TestAnAgentsInterfaceSurvivesItsTerminalAndItsHost(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.commit("drawing", drawing)
		w.addConfig("agent = 'mine'\n[agents.mine]\ncommand = ['false']\ninteractive = ['./drawing']\n")
		first := w.openTerminal("agent", "--", "an argument")
		first.await("waiting")
		first.send("spin\r")
		first.await("got spin at 30 100")
		first.send("\r")
		before := first.await("got  at")
		first.hangUp()
		w.fails(1, argv("agent -- more"), "open in mine already")

		w.killHost()
		second := w.openTerminal("agent")
		equal(w, "the screen", strings.TrimSpace(second.await("waiting")), strings.TrimSpace(before))
		wantIn(w, before, "the frame an argument")
		rig.Eventually(w, "the modes are back", func() bool { _, raw := second.shown(); return strings.Contains(raw, "\x1b[>1u") })
		_, raw := second.shown()
		wantIn(w, raw, "\x1b[?1049h", "\x1b[?2004h", "\x1b[31mred")

		third := w.openTerminal("agent", "mine")
		second.await("berth agent mine --agent mine")
		equal(w, "the exit code of the one that was sent away", second.exit(), 0)
		third.await("waiting")
		third.send("ask\r")
		rig.Eventually(w, "the agent has read that", func() bool { return strings.Contains(w.sh("mine", "cat /proc/[0-9]*/cmdline; true"), "sleep\x000.02") })
		third.send("\x1c")
		third.await("goes on")
		equal(w, "where the cursor is said to be", w.sh("mine", "touch ~/alone; until [ -s ~/answer ]; do sleep 0.02; done; cat ~/answer"), "12;34R")

		e := w.editor()
		exec := decode[protocol.StartResult](w, e.call("exec/start", obj{"sandbox": "mine", "agent": "mine", "command": []string{}, "terminal": obj{"rows": 40, "cols": 90}})).Exec
		e.awaitOutput("the frame")
		e.call("exec/input", obj{"exec": exec, "data": []byte("size\r")})
		e.awaitOutput("got size at 40 90")
		e.quit()

		last := w.openTerminal("agent")
		last.await("got size")
		last.send("quit\r")
		equal(w, "the agent's exit code", last.exit(), 7)
	})
}
