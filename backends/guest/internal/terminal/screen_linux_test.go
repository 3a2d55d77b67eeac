package terminal

import (
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestAControlStringLeavesNothingOnTheScreen(t *testing.T) {
	for _, sequence := range []string{
		"\x1b]0;✳ Claude Code\a", "\x1b]2;✳ a task\x1b\\", "\x1b]0;✳ cancelled\x18", "\x1bPq✳ data\a✳ more\x1b\\",
		"\x1b_é✳ data\x1b\\", "\x1b^✳ data\x1b\\", "\x1bX✳ data\x1b\\",
	} {
		for _, size := range []int{1, 3, 100} {
			s := newScreen(protocol.TerminalSize{Rows: 3, Cols: 40})
			for piece := range slices.Chunk([]byte("]✳ a"+sequence+"b ✳"), size) {
				s.draw(piece)
			}
			if got := strings.TrimSpace(s.String()); got != "]✳ ab ✳" {
				t.Errorf("%q in pieces of %d: the screen shows %q", sequence, size, got)
			}
		}
	}
}
