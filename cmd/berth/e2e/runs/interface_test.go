//go:build linux

package runs_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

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
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("drawing", drawing)
		w.AddConfig("agent = 'mine'\n[agents.mine]\ncommand = ['false']\ninteractive = ['./drawing']\n")
		first := w.OpenTerminal("agent", "--", "an argument")
		first.Await("waiting")
		first.Send("spin\r")
		first.Await("got spin at 30 100")
		first.Send("\r")
		before := first.Await("got  at")
		first.HangUp()
		w.Fails(1, e2e.Argv("agent -- more"), "open in mine already")

		w.KillHost()
		second := w.OpenTerminal("agent")
		e2e.Equal(w, "the screen", strings.TrimSpace(second.Await("waiting")), strings.TrimSpace(before))
		e2e.WantIn(w, before, "the frame an argument")
		rig.Eventually(w, "the modes are back", func() bool { _, raw := second.Shown(); return strings.Contains(raw, "\x1b[>1u") })
		_, raw := second.Shown()
		e2e.WantIn(w, raw, "\x1b[?1049h", "\x1b[?2004h", "\x1b[31mred")

		third := w.OpenTerminal("agent", "mine")
		second.Await("berth agent mine --agent mine")
		e2e.Equal(w, "the exit code of the one that was sent away", second.Exit(), 0)
		third.Await("waiting")
		third.Send("ask\r")
		rig.Eventually(w, "the agent has read that", func() bool {
			return strings.Contains(w.Sh("mine", "cat /proc/[0-9]*/cmdline; true"), "sleep\x000.02")
		})
		third.Send("\x1c")
		third.Await("goes on")
		e2e.Equal(w, "where the cursor is said to be",
			w.Sh("mine", "touch ~/alone; until [ -s ~/answer ]; do sleep 0.02; done; cat ~/answer"), "12;34R")

		e := w.Editor()
		exec := e2e.Decode[protocol.StartResult](w, e.Call("exec/start", e2e.Obj{
			"sandbox": "mine", "agent": "mine", "command": []string{}, "terminal": e2e.Obj{"rows": 40, "cols": 90},
		})).Exec
		e.AwaitOutput("the frame")
		e.Call("exec/input", e2e.Obj{"exec": exec, "data": []byte("size\r")})
		e.AwaitOutput("got size at 40 90")
		e.Quit()

		last := w.OpenTerminal("agent")
		last.Await("got size")
		last.Send("quit\r")
		e2e.Equal(w, "the agent's exit code", last.Exit(), 7)
	})
}
