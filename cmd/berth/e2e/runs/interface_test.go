//go:build linux

package runs_test

import (
	"slices"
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

// notifying stands in for an agent that has no hooks.
const notifying = `#!/bin/sh
stty -echo
trap 'kill -STOP $$' TSTP
while echo "ready $((turn += 1))"; do
	read -r line
	case $line in
	ring) sleep 0.5; printf '\a' ;;
	notify) printf '\033]9;4;1;50\a\033]777;notify;Größe;is %s right?\033\\' "$MY_TOKEN" ;;
	quit) exit ;;
	esac
done
`

func TestAProgramWithoutHooksIsHeardByItsNotifications(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("notifying", notifying)
	w.AddConfig("agent = 'mine'\n[agents.mine]\ncommand = ['./notifying']\nenv = ['MY_TOKEN=dummy-token-of-the-agent']\n")
	opened := w.OpenTerminal("agent")
	opened.Await("ready 1")
	opened.Send("\x1a")
	opened.Await("ready 2")
	opened.Send("ring\r")
	awaitActivity(opened, "mine", protocol.ActivityNeedsInput, "")
	opened.Send("\r")
	awaitActivity(opened, "mine", protocol.ActivityIdle, "")
	opened.Send("notify\r")
	awaitActivity(opened, "mine", protocol.ActivityNeedsInput, "Größe: is [secret] right?")

	opened.Send("\x1b[92;69:1u")
	opened.Await("goes on")
	w.KillHost()
	awaitActivity(opened, "mine", protocol.ActivityNeedsInput, "Größe: is [secret] right?")
	w.OpenTerminal("agent").Await("ready 5")
	w.Sh("mine", `for p in /proc/[0-9]*; do [ "$(cat $p/comm)" != notifying ] || kill ${p#/proc/}; done 2>/dev/null; true`)
	awaitActivity(opened, "mine", protocol.ActivityIdle, "")
}

// resuming stands in for claude. A run of it ends when its prompt, which is a script, does.
const resuming = `#!/bin/sh
[ "$1" = -p ] || { echo "in ${PWD##*/}: $*" | sed 's/--[dps][^ ]* //g'; read -r line; exit; }
echo '{"type": "system", "session_id": "talk-1"}'
sh
echo '{"type": "result", "result": "Done."}'
`

func TestAnInterfaceResumesAFinishedRunAsThatWasStarted(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit("resuming", resuming)
	w.Commit("src/resuming", resuming)
	w.AddConfig("[agents.mine]\nadapter = 'claude'\ncommand = ['./resuming']\n")
	w.Fails(1, e2e.Argv("agent --resume"), "no run")
	w.AgentRun("plain", "--prompt", "true").Want(protocol.RunSucceeded)
	w.Fails(1, e2e.Argv("agent plain --resume"), "no conversation")

	flags := []string{"--agent", "mine", "--model", "big", "-w", "src", "--prompt"}
	own := w.AgentRun(append(flags, "echo talk > ~/.claude.log", "--", "--extra")...)
	e2e.Equal(t, "the run's sandbox is removed", own.Removed, true)
	opened := w.OpenTerminal("agent", own.ID, "--resume")
	opened.Await("in src: --resume talk-1 --model big --extra")
	opened.HangUp()
	w.OpenTerminal("agent", "--resume").Await("in src: --resume talk-1")

	id := w.OK(append(append([]string{"run", "box", "--detach"}, flags...), "until [ -e /tmp/go ]; do sleep 0.05; done")...)
	w.Fails(1, e2e.Argv("agent box --resume"), "has not finished", "berth wait "+id)
	w.Sh("box", "touch /tmp/go")
	w.OK("wait", id)
	w.OpenTerminal("agent", "box", "--agent", "mine", "-w", "src").Await("in src:")
	w.Fails(1, e2e.Argv("agent box --resume"), "another conversation", "berth agent box --agent mine")
}

// reporting stands in for claude and its hooks. Its one turn has two bursts of edits.
const reporting = `#!/bin/sh
echo ready; read -r line
echo '{"prompt": "Make two files"}' | /.berth/berth __guest report prompted prompt
echo one > one; read -r line
echo two > two
echo '{"said": "Done. Anything else?"}' | /.berth/berth __guest report ended said
read -r line
`

func TestRewindUndoesTheWholeTurnOfAnInterfaceThatReportsIt(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("reporting", reporting)
		w.AddConfig("agent = 'mine'\n[agents.mine]\nadapter = 'claude'\ncommand = ['./reporting']\n")
		opened := w.OpenTerminal("agent")
		opened.Await("ready")
		opened.Send("\r")
		awaitCheckpoint := func(reason protocol.CheckpointReason) {
			rig.Eventually(w, "there is a checkpoint for "+string(reason), func() bool {
				return slices.ContainsFunc(w.History("mine"), func(c protocol.Checkpoint) bool { return c.Reason == reason })
			})
		}
		awaitCheckpoint(protocol.CheckpointPause)
		opened.Send("\r")
		awaitActivity(opened, "mine", protocol.ActivityReview, "")
		awaitCheckpoint(protocol.CheckpointAfterTurn)
		opened.Send("\r")
		opened.Exit()
		w.Rewind("mine")
		e2e.Equal(w, "what is left", w.Sh("mine", "git status --porcelain"), "")
	})
}
