package cli

import (
	"errors"
	"io"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// relay joins this program's standard streams to a process, and passes on its status.
func relay(process client.Process) error {
	// This ends with the program. A process need not read its input.
	go func() {
		_, _ = io.CopyBuffer(process.Stdin(), struct{ io.Reader }{os.Stdin}, make([]byte, 128<<10))
		_ = process.Stdin().Close()
	}()
	status, err := process.Wait(os.Stdout, os.Stderr)
	if err != nil {
		return err
	}
	return exitWith(status)
}

// forwardSignals passes on changes of the terminal's size, and the signals that
// ask a program to end. The first of those lets the command clean up and then
// takes its descendants; a second kills all at once; a third gives up on the sandbox.
func forwardSignals(process client.Process) (stop func()) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGWINCH, syscall.SIGTERM, syscall.SIGQUIT)
	// Under nohup, or in the background of a script, these stay ignored.
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGHUP} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	go func() {
		asked := 0
		// A failure to send shows in the process's Wait.
		for sig := range signals {
			if sig == syscall.SIGWINCH {
				_ = process.Resize(terminalSize())
				continue
			}
			asked++
			switch asked {
			case 1:
				_ = process.Cancel(unix.SignalName(sig.(syscall.Signal)))
			case 2:
				_ = process.Cancel("SIGKILL")
			default:
				_ = process.Close()
			}
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
	}
}

func terminalSize() protocol.TerminalSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(file.Fd())); err == nil && cols > 0 {
			return protocol.TerminalSize{Rows: uint16(rows), Cols: uint16(cols)}
		}
	}
	return protocol.TerminalSize{Rows: 24, Cols: 80}
}

// makeRaw hands every key to the command's terminal, if stdin is one.
func makeRaw() (restore func(), err error) {
	if !isTerminal(os.Stdin) {
		return func() {}, nil
	}
	fd := int(os.Stdin.Fd())
	state, err := term.MakeRaw(fd)
	if err != nil {
		return nil, err
	}
	// Dying of a closed stdout would leave the terminal raw.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return func() { _ = term.Restore(fd, state) }, nil // fails if the terminal has gone
}

// awaitStdoutClosed returns when nobody is left to read this program's output.
func awaitStdoutClosed() {
	fds := []unix.PollFd{{Fd: int32(unix.Stdout)}}
	for {
		if _, err := unix.Poll(fds, -1); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if fds[0].Revents&(unix.POLLERR|unix.POLLHUP) == 0 {
		select {} // this system cannot tell
	}
}
