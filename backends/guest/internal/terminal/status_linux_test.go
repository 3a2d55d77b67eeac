package terminal

import (
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
)

func TestWhatATerminalConcludesOfAProgramWithHooks(t *testing.T) {
	// Each step takes a second. "." is silence, "*" is output, a word in lower case is a report, and all else is typed.
	for steps, want := range map[string]wire.State{
		"prompted * . . . *":                  wire.StateWorking,
		"prompted" + strings.Repeat(" .", 16): wire.StateIdle,
		"prompted" + strings.Repeat(" *", 16): wire.StateWorking,
		"prompted \x1b . .":                   wire.StateIdle,
		"prompted \x1b[27u . .":               wire.StateIdle,
		"prompted \x1b[99;5u . .":             wire.StateIdle,
		"prompted \x1b * * *":                 wire.StateWorking,
		"prompted \x1b[A . .":                 wire.StateWorking,
		"prompted \x1b ended . .":             wire.StateEnded,
		"asking" + strings.Repeat(" .", 16):   wire.StateAsking,
		"asking * * * *":                      wire.StateAsking,
		"asking \r * * *":                     wire.StateWorking,
		"asking \r * . . . *":                 wire.StateAsking,
		"asking \x1b . .":                     wire.StateIdle,
		"failed nonsense \r * * * . .":        wire.StateFailed,
	} {
		status, now := &tracker{reports: true, changed: func() {}}, time.Now()
		for step := range strings.SplitSeq(steps, " ") {
			now = now.Add(time.Second)
			switch {
			case step == ".":
			case step == "*":
				status.output(now)
			case step[0] >= 'a':
				status.report(now, wire.State(step), "")
			default:
				status.input(now, []byte(step))
			}
			status.check(now)
		}
		if got := status.current().State; got != want {
			t.Errorf("%q: got %s, want %s", steps, got, want)
		}
	}
}

func TestCtrlZInEveryEncoding(t *testing.T) {
	for keys, want := range map[string]bool{
		"\x1a": true, "\x1b[122;5u": true, "\x1b[122;69:1u": true, "\x1b[1103::122;5u": true, "\x1b[27;5;122~": true,
		"z": false, "\x1b[122u": false, "\x1b[122;1:3u": false, "\x1b[122;2u": false,
	} {
		if got := suspendKey().MatchString(keys); got != want {
			t.Errorf("%q: got %v", keys, got)
		}
	}
}
