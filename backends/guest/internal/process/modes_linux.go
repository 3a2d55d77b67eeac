package process

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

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
		for flags, bit := range map[*uint32]uint32{&t.Iflag: inputFlags[opcode], &t.Lflag: localFlags[opcode], &t.Oflag: outputFlags[opcode]} {
			if *flags &^= bit; value != 0 {
				*flags |= bit
			}
		}
	}
	return unix.IoctlSetTermios(fd, unix.TCSETS, t)
}
