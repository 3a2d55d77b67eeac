package process

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// stdio is a command's standard streams.
type stdio struct {
	// child holds the command's ends, until it has started.
	child [3]*os.File
	// input and outputs are the guest's ends. On a terminal both are the master.
	input    *os.File
	outputs  []*os.File
	terminal bool
	// midLine says that the input so far does not end in a newline.
	midLine bool
}

func openStdio(cmd *wire.Command) (*stdio, error) {
	s := &stdio{}
	var err error
	switch {
	case cmd.Detach:
		s.child[0], err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
		s.child[1], s.child[2] = s.child[0], s.child[0]
	case cmd.Terminal != nil:
		err = s.openTerminal(*cmd.Terminal, cmd.Modes)
	default:
		s.outputs = make([]*os.File, 2)
		var errs [3]error
		s.child[0], s.input, errs[0] = os.Pipe()
		s.outputs[0], s.child[1], errs[1] = os.Pipe()
		s.outputs[1], s.child[2], errs[2] = os.Pipe()
		err = errors.Join(errs[:]...)
	}
	if err != nil {
		s.closeChild()
		s.hangup()
		return nil, fmt.Errorf("open the command's input and output: %w", err)
	}
	return s, nil
}

// openTerminal keeps the master in non-blocking mode, so that deadlines and
// Close wake a read. The pty libraries do not.
func (s *stdio) openTerminal(size protocol.TerminalSize, modes []byte) error {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	s.input, s.outputs, s.terminal = master, []*os.File{master}, true
	var number uint32
	if err := control(master, func(fd int) (err error) {
		number, err = unix.IoctlGetUint32(fd, unix.TIOCGPTN)
		return errors.Join(err, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0), setModes(fd, modes))
	}); err != nil {
		return err
	}
	slave, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	s.child = [3]*os.File{slave, slave, slave}
	return s.resize(size)
}

func control(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

func (s *stdio) resize(size protocol.TerminalSize) error {
	if !s.terminal {
		return nil
	}
	return control(s.input, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	})
}

// Write writes to the command's input.
func (s *stdio) Write(p []byte) (int, error) {
	s.midLine = !bytes.HasSuffix(p, []byte("\n"))
	return s.input.Write(p)
}

// Close ends the command's input. A terminal has no half-close, so it gets
// Ctrl-D, and one more if the first only sends off a partial line.
func (s *stdio) Close() error {
	if s.terminal {
		keys := []byte{4}
		if s.midLine {
			keys = append(keys, 4)
		}
		_, err := s.input.Write(keys)
		return err
	}
	return s.input.Close()
}

// Closing a file twice, or a nil one, is harmless in these two.

func (s *stdio) closeChild() {
	for _, file := range s.child {
		_ = file.Close()
	}
}

func (s *stdio) hangup() {
	_ = s.input.Close()
	for _, file := range s.outputs {
		_ = file.Close()
	}
}

var outputBuffers = sync.Pool{New: func() any { return new([256<<10 - 32]byte) }}

// maxBuffered is the most that a pipe holds unless its size was raised by root.
const maxBuffered = 1 << 20

// pump copies src to dst until src ends or its deadline passes, and then what is
// still buffered. It calls flushed at that point. If a background process holds
// src open, pump goes on discarding, so that the process is spared a SIGPIPE.
func pump(dst io.Writer, src *os.File, flushed func()) {
	defer src.Close()
	array := outputBuffers.Get().(*[256<<10 - 32]byte)
	defer outputBuffers.Put(array)
	buf := array[:]
	_, err := io.CopyBuffer(dst, &widening{file: src}, buf)
	if !errors.Is(err, os.ErrDeadlineExceeded) || src.SetReadDeadline(time.Time{}) != nil {
		flushed()
		return
	}
	_, _ = io.CopyBuffer(dst, io.LimitReader(readyBytes{src}, maxBuffered), buf)
	flushed()
	_, _ = io.Copy(io.Discard, struct{ io.Reader }{src})
}

// bulk is how much must pass through a pipe before it is widened, since a user's pipes share a budget.
const bulk = 4 << 20

// widening is the reading end of a pipe, which grows once it carries bulk. That lets both sides run for longer.
type widening struct {
	file   *os.File
	passed int
}

func (w *widening) Read(p []byte) (int, error) {
	n, err := w.file.Read(p)
	if w.passed < bulk {
		w.passed += n
		if w.passed >= bulk {
			// This fails for a terminal, and when the budget is spent.
			_ = control(w.file, func(fd int) error {
				_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, maxBuffered)
				return err
			})
		}
	}
	return n, err
}

// readyBytes reads a non-blocking file, and ends when nothing is ready.
type readyBytes struct{ file *os.File }

func (r readyBytes) Read(p []byte) (int, error) {
	var n int
	err := control(r.file, func(fd int) (err error) {
		n, err = unix.Read(fd, p)
		return err
	})
	if err != nil || n == 0 {
		return 0, io.EOF
	}
	return n, nil
}

// These give the meaning on Linux of the opcodes in RFC 4254, section 8, and RFC 8160.
// The size and parity of characters are left out, since a pseudo-terminal has no choice in them.
var (
	controlCharacters = map[byte]int{
		1: unix.VINTR, 2: unix.VQUIT, 3: unix.VERASE, 4: unix.VKILL, 5: unix.VEOF, 6: unix.VEOL, 7: unix.VEOL2, 8: unix.VSTART,
		9: unix.VSTOP, 10: unix.VSUSP, 12: unix.VREPRINT, 13: unix.VWERASE, 14: unix.VLNEXT, 18: unix.VDISCARD,
	}
	inputFlags = map[byte]uint32{
		30: unix.IGNPAR, 31: unix.PARMRK, 32: unix.INPCK, 33: unix.ISTRIP, 34: unix.INLCR, 35: unix.IGNCR, 36: unix.ICRNL,
		37: unix.IUCLC, 38: unix.IXON, 39: unix.IXANY, 40: unix.IXOFF, 41: unix.IMAXBEL, 42: unix.IUTF8,
	}
	localFlags = map[byte]uint32{
		50: unix.ISIG, 51: unix.ICANON, 52: unix.XCASE, 53: unix.ECHO, 54: unix.ECHOE, 55: unix.ECHOK, 56: unix.ECHONL,
		57: unix.NOFLSH, 58: unix.TOSTOP, 59: unix.IEXTEN, 60: unix.ECHOCTL, 61: unix.ECHOKE, 62: unix.PENDIN,
	}
	outputFlags = map[byte]uint32{70: unix.OPOST, 71: unix.OLCUC, 72: unix.ONLCR, 73: unix.OCRNL, 74: unix.ONOCR, 75: unix.ONLRET}
)

const (
	// An opcode from here on has no known length, and ends the modes.
	firstUndefinedMode = 160
	// noCharacter turns a control character off.
	noCharacter = 255
)

func setModes(fd int, modes []byte) error {
	t, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	for ; len(modes) >= 5 && modes[0] != 0 && modes[0] < firstUndefinedMode; modes = modes[5:] {
		opcode, value := modes[0], binary.BigEndian.Uint32(modes[1:])
		if i, ok := controlCharacters[opcode]; ok {
			t.Cc[i] = byte(value % noCharacter)
		}
		bits := map[*uint32]uint32{&t.Iflag: inputFlags[opcode], &t.Lflag: localFlags[opcode], &t.Oflag: outputFlags[opcode]}
		for flags, bit := range bits {
			*flags &^= bit
			if value != 0 {
				*flags |= bit
			}
		}
	}
	return unix.IoctlSetTermios(fd, unix.TCSETS, t)
}
