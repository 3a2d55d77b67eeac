package terminal

import (
	"bytes"
	"cmp"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
)

// Not every agent reports that a turn was interrupted or has failed, or that a permission was given.
// But each draws a spinner or a clock while it works, and nothing at its prompt.
const (
	// quietAfterKey is the silence that shows that an agent has stopped after a key that interrupts, and quietAlone that after none.
	quietAfterKey, quietAlone = 1500 * time.Millisecond, 15 * time.Second
	// busyAfterAnswer is how long an agent must go on drawing after an answer in order to count as working.
	busyAfterAnswer = 2 * quietAfterKey
	// checkInterval is how often those are looked at, and only during a turn.
	checkInterval = 250 * time.Millisecond
	// beepTime is how long after a key a bell only says that the key was wrong.
	beepTime = 300 * time.Millisecond
)

// Each key is matched as a terminal sends it plainly, in kitty's protocol, and with xterm's modifyOtherKeys.
var (
	interruptKey = lazyRegexp(`^\x1b+$|\x03|\x1b\[(27(;[\d:]+)?u|99[:;]|27;5;99~)`)
	answerKey    = lazyRegexp(`\r|^[1-9y]$|\x1b\[13(;[\d:]+)?u`)
	suspendKey   = lazyRegexp(`\x1a|\x1b\[(\d+:\d*:)?122(:\d*)*;(5|69|133|197)[:;u]|\x1b\[27;5;(122|90)~`)
	// terminalsOwn matches what a terminal sends by itself: focus, the mouse, and answers to queries.
	terminalsOwn = lazyRegexp(`^(\x1b\[([IO]|[<?>][\d;$]*[A-Za-z]|[\d;]+[Rnt])|\x1b[\]P][^\a\x1b]*(\a|\x1b\\))+$`)
)

func lazyRegexp(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// tracker works out the status of a held terminal, from its program's reports and from what passes through it.
type tracker struct {
	// reports says that the program has hooks. Its bells and notifications then add nothing.
	reports bool
	// changed is called without mu.
	changed func()

	mu     sync.Mutex
	status wire.TerminalStatus
	// drawn and typed are the times of the last output and the last key.
	drawn, typed time.Time
	// interrupted and answered say what the user has pressed since the last report.
	interrupted, answered bool
}

func (t *tracker) current() wire.TerminalStatus {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.status
}

// update runs change with mu held, and tells of any difference.
func (t *tracker) update(now time.Time, change func(*wire.TerminalStatus)) {
	t.mu.Lock()
	before := t.status
	change(&t.status)
	differs := t.status.State != before.State || t.status.Text != before.Text || t.status.Turns != before.Turns
	if differs {
		t.status.Since = now
		t.interrupted, t.answered = false, false
	}
	t.mu.Unlock()
	if differs {
		t.changed()
	}
}

func (t *tracker) report(now time.Time, state wire.State, text string) {
	t.update(now, func(status *wire.TerminalStatus) {
		t.drawn = now
		switch state {
		case wire.StatePrompted:
			status.Turns++
			status.FirstPrompt, status.LastPrompt = cmp.Or(status.FirstPrompt, text), text
			status.State, status.Text = wire.StateWorking, ""
		case wire.StateWorking, wire.StateIdle:
			status.State, status.Text = state, ""
		case wire.StateAsking:
			// An agent may tell of one question twice, and says less the second time.
			if status.State != wire.StateAsking || t.answered {
				status.State, status.Text = state, text
				t.answered = false
			}
		case wire.StateEnded, wire.StateFailed:
			status.State, status.Text = state, text
		}
	})
}

// notify takes a bell, which has no text, or a notification for the desktop.
func (t *tracker) notify(now time.Time, text string) {
	t.update(now, func(status *wire.TerminalStatus) {
		isBeep := text == "" && (now.Sub(t.typed) < beepTime || status.State == wire.StateAsking)
		if !t.reports && !isBeep {
			status.State, status.Text = wire.StateAsking, bounded(text)
		}
	})
}

func (t *tracker) output(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drawn = now
}

func (t *tracker) input(now time.Time, keys []byte) {
	if terminalsOwn().Match(keys) {
		return
	}
	t.update(now, func(status *wire.TerminalStatus) {
		t.typed = now
		switch {
		case !t.reports:
			status.State, status.Text = wire.StateIdle, ""
		case interruptKey().Match(keys):
			t.interrupted = true
		case answerKey().Match(keys):
			t.interrupted, t.answered = false, true
		}
	})
}

// inTurn reports whether check has anything to look for.
func (t *tracker) inTurn() bool {
	state := t.current().State
	return t.reports && (state == wire.StateWorking || state == wire.StateAsking)
}

// check concludes what the program has not reported.
func (t *tracker) check(now time.Time) {
	t.update(now, func(status *wire.TerminalStatus) {
		quiet, sinceKey := now.Sub(t.drawn), now.Sub(t.typed)
		switch {
		case status.State != wire.StateWorking && status.State != wire.StateAsking:
		case t.interrupted && min(quiet, sinceKey) >= quietAfterKey, status.State == wire.StateWorking && quiet >= quietAlone:
			status.State, status.Text = wire.StateIdle, ""
		case t.answered && min(quiet, sinceKey) >= quietAfterKey:
			t.answered = false // it waits for a further answer
		case status.State == wire.StateAsking && t.answered && sinceKey >= busyAfterAnswer:
			status.State, status.Text = wire.StateWorking, ""
		}
	})
}

// notification returns the text of an OSC string that asks for one on the desktop, as 9 and 777 do.
func notification(osc []byte) (string, bool) {
	if text, found := bytes.CutPrefix(osc, []byte("777;notify;")); found {
		return strings.Trim(strings.Replace(string(text), ";", ": ", 1), ": "), true
	}
	text, found := bytes.CutPrefix(osc, []byte("9;"))
	// With a number after the 9 it is one of ConEmu's commands, such as a report of progress.
	first, _, _ := bytes.Cut(text, []byte(";"))
	return string(text), found && len(bytes.Trim(first, "0123456789")) > 0
}
