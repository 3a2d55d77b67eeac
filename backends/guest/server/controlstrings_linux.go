package server

import "github.com/charmbracelet/x/ansi"

// stringFilter drops what is not ASCII from control strings, such as a window's title. The emulator takes
// a byte of a character there for a control, as 0x9C of "✳" for the string's end, and then prints the rest.
// The strings themselves must pass, since some are queries that it answers.
type stringFilter struct {
	escaped bool
	// open is the byte that began the string that has not ended, or zero.
	open byte
}

// filter takes output that may be cut anywhere, and leaves it as it is.
func (f *stringFilter) filter(output []byte) []byte {
	kept := make([]byte, 0, len(output))
	for _, b := range output {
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
