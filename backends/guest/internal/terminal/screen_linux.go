package terminal

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"
	"github.com/charmbracelet/x/vt"

	"github.com/berth/berth/rpc/protocol"
)

// A cell takes about a hundred bytes, which is why these are modest.
const (
	scrollbackLines  = 1000
	maxRows, maxCols = 300, 600
)

// replayedModes are those that change what a terminal sends or how it wraps: cursor
// keys, wrapping, the mouse, focus, bracketed paste and colour scheme reports.
var replayedModes = []int{1, 7, 1000, 1002, 1003, 1004, 1006, 2004, 2031}

// screen is what a terminal would show, kept so that another can be made to show it.
type screen struct {
	*vt.Emulator
	strings stringFilter
	modes   map[int]bool
	// keyboard is the stack of the kitty keyboard protocol, and otherKeys xterm's modifyOtherKeys.
	keyboard  []int
	otherKeys int
}

func newScreen(size protocol.TerminalSize) *screen {
	s := &screen{Emulator: vt.NewEmulator(1, 1), modes: map[int]bool{}}
	s.resize(size)
	s.SetScrollbackSize(scrollbackLines)
	track := func(on bool) func(ansi.Mode) {
		return func(mode ansi.Mode) {
			if _, private := mode.(ansi.DECMode); private && slices.Contains(replayedModes, mode.Mode()) {
				s.modes[mode.Mode()] = on
			}
		}
	}
	s.SetCallbacks(vt.Callbacks{EnableMode: track(true), DisableMode: track(false)})
	handle := func(prefix, final byte, act func(first, second int)) {
		s.RegisterCsiHandler(ansi.Command(prefix, 0, final), func(params ansi.Params) bool {
			first, _, _ := params.Param(0, 0)
			second, _, _ := params.Param(1, 0)
			act(first, second)
			return true
		})
	}
	handle('>', 'u', func(flags, _ int) { s.keyboard = append(s.keyboard[max(0, len(s.keyboard)-15):], flags) })
	handle('<', 'u', func(count, _ int) { s.keyboard = s.keyboard[:max(0, len(s.keyboard)-max(count, 1))] })
	handle('>', 'm', func(resource, level int) {
		if resource == 4 {
			s.otherKeys = level
		}
	})
	return s
}

// A fault of the emulator must not end process 1. The screen is then wrong until the program draws it again.

func (s *screen) draw(output []byte) {
	defer func() { _ = recover() }()
	_, _ = s.Write(s.strings.filter(output)) // fails only once closed
}

func (s *screen) resize(size protocol.TerminalSize) {
	defer func() { _ = recover() }()
	s.Resize(min(max(int(size.Cols), 1), maxCols), min(max(int(size.Rows), 1), maxRows))
}

// replay returns the output that brings a terminal of the same size to this state.
func (s *screen) replay() string {
	var out strings.Builder
	if s.IsAltScreen() {
		out.WriteString(ansi.SetModeAltScreenSaveCursor)
	}
	out.WriteString(ansi.ResetStyle + ansi.CursorHomePosition + ansi.EraseEntireScreen)
	if !s.IsAltScreen() {
		for _, line := range s.Scrollback().Lines() {
			out.WriteString(line.Render() + ansi.ResetStyle + "\r\n")
		}
	}
	out.WriteString(strings.ReplaceAll(s.Render(), "\n", "\r\n"))
	cursor := s.CursorPosition()
	out.WriteString(ansi.ResetStyle + ansi.CursorPosition(cursor.X+1, cursor.Y+1))
	if s.CursorHidden() {
		out.WriteString(ansi.HideCursor)
	}
	for _, mode := range slices.Sorted(maps.Keys(s.modes)) {
		fmt.Fprintf(&out, "\x1b[?%d%s", mode, map[bool]string{true: "h", false: "l"}[s.modes[mode]])
	}
	for _, flags := range s.keyboard {
		fmt.Fprintf(&out, "\x1b[>%du", flags)
	}
	if s.otherKeys != 0 {
		fmt.Fprintf(&out, "\x1b[>4;%dm", s.otherKeys)
	}
	return out.String()
}

// stringFilter drops what is not ASCII from control strings, such as a window's title. The emulator takes
// a byte of a character there for a control, as 0x9C of "✳" for the string's end, and then prints the rest.
// The strings themselves must pass, since some are queries that it answers.
type stringFilter struct {
	escaped bool
	// open is the byte that began the string that has not ended, or zero.
	open byte
	// command is the start of an open OSC string.
	command []byte
	// notify, if set, gets the text of each notification for the desktop, and "" for a bell.
	notify func(text string)
}

// maxCommand bounds what is kept of an OSC string.
const maxCommand = 2 << 10

// filter takes output that may be cut anywhere, and leaves it as it is.
func (f *stringFilter) filter(output []byte) []byte {
	kept := make([]byte, 0, len(output))
	for _, b := range output {
		if f.notify != nil && (f.open == ']' || f.open == 0 && b == ansi.BEL) {
			f.listen(b)
		}
		switch {
		case f.open != 0 && b > ansi.DEL:
			continue
		case b == ansi.ESC, b == ansi.CAN, b == ansi.SUB, b == ansi.BEL && f.open == ']':
			f.open = 0
		case f.escaped && (b == ']' || b == 'P' || b == 'X' || b == '^' || b == '_'):
			f.open = b
		}
		f.escaped, kept = b == ansi.ESC, append(kept, b)
	}
	return kept
}

// listen takes a bell, or a byte of an OSC string.
func (f *stringFilter) listen(b byte) {
	switch {
	case f.open == 0:
		f.notify("")
	case b == ansi.BEL || b == ansi.ESC:
		if text, ok := notification(f.command); ok {
			f.notify(text)
		}
		f.command = f.command[:0]
	case b == ansi.CAN || b == ansi.SUB:
		f.command = f.command[:0]
	case len(f.command) < maxCommand:
		f.command = append(f.command, b)
	}
}
