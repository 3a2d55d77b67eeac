//go:build linux

package e2e

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/charmbracelet/x/vt"
	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// Terminal is a user's terminal with a berth command in it.
type Terminal struct {
	*World
	Cmd    *exec.Cmd
	master *os.File
	Exit   func() int

	mu     sync.Mutex
	screen *vt.Emulator
	raw    strings.Builder
}

// OpenTerminal runs berth on a new terminal.
func (w *World) OpenTerminal(args ...string) *Terminal {
	w.Helper()
	return w.TerminalOf(w.Command(args...))
}

// TerminalOf runs any command on a new terminal.
func (w *World) TerminalOf(cmd *exec.Cmd) *Terminal {
	w.Helper()
	t := &Terminal{World: w, Cmd: cmd, screen: vt.NewEmulator(100, 30)}
	t.Cmd.Env = protocol.Env{"TERM=xterm-256color"}.With(w.Env...)
	opened, err := pty.StartWithSize(t.Cmd, &pty.Winsize{Rows: 30, Cols: 100})
	rig.Must(w, err)
	// Only a descriptor that does not block can be closed while it is read.
	fd, err := unix.FcntlInt(opened.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	rig.Must(w, errors.Join(err, syscall.SetNonblock(fd, true), opened.Close()))
	t.master = os.NewFile(uintptr(fd), "terminal")
	go func() { _, _ = io.Copy(t.master, t.screen) }()
	go func() { _, _ = io.Copy(t, t.master) }()
	t.Exit = sync.OnceValue(func() int {
		_ = t.Cmd.Wait()
		return t.Cmd.ProcessState.ExitCode()
	})
	w.Cleanup(func() {
		_, _ = t.Cmd.Process.Kill(), t.master.Close()
		t.Exit()
	})
	return t
}

// Write takes the command's output.
func (t *Terminal) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.raw.Write(p)
	return t.screen.Write(p)
}

// Shown returns what is on the screen, and all bytes that led to it.
func (t *Terminal) Shown() (screen, raw string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.screen.String(), t.raw.String()
}

// Await returns the screen once it shows text.
func (t *Terminal) Await(text string) string {
	t.Helper()
	for deadline := time.Now().Add(rig.Timeout); ; time.Sleep(10 * time.Millisecond) {
		if screen, _ := t.Shown(); strings.Contains(screen, text) {
			return screen
		} else if time.Now().After(deadline) {
			t.Fatalf("no %q on the screen:\n%s", text, screen)
		}
	}
}

// Send types keys.
func (t *Terminal) Send(keys string) {
	_, err := t.master.WriteString(keys)
	rig.Must(t, err)
}

// HangUp closes the terminal, and waits for the command to exit.
func (t *Terminal) HangUp() {
	rig.Must(t, t.master.Close())
	t.Exit()
}
