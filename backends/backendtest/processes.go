package backendtest

import (
	"io"
	"strings"
	"sync"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// running is a command whose output can be read while it runs.
type running struct {
	*guest.Process
	box    *Box
	status chan protocol.ExitStatus

	mu     sync.Mutex
	output strings.Builder
}

func (b *Box) begin(cmd guest.Command) *running {
	b.Helper()
	p, err := b.Guest.Start(b.Context(), cmd)
	rig.Must(b, err)
	r := &running{Process: p, box: b, status: make(chan protocol.ExitStatus, 1)}
	go func() {
		status, err := p.Wait(r, r)
		if err != nil {
			status.ExitCode = -1
		}
		r.status <- status
	}()
	return r
}

func (r *running) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.output.Write(p)
}

func (r *running) await(text string) {
	r.box.Helper()
	rig.Eventually(r.box, "the command prints "+text, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return strings.Contains(r.output.String(), text)
	})
}

func (r *running) send(text string) {
	r.box.Helper()
	_, err := io.WriteString(r.Stdin(), text)
	rig.Must(r.box, err)
}

func (r *running) ends(code int, signal string) {
	r.box.Helper()
	if got := <-r.status; got.ExitCode != code || got.Signal != signal {
		r.box.Errorf("the command ended with %+v, want %d %s", got, code, signal)
	}
}

// sleeping counts the processes that sleep for a given number of seconds.
func (b *Box) sleeping(seconds string) int {
	b.Helper()
	return strings.Count(b.Try("cat /proc/[0-9]*/cmdline").Stdout, "sleep\x00"+seconds+"\x00")
}

func (b *Box) awaitSleeping(seconds string, want int) {
	b.Helper()
	rig.Eventually(b, "the right processes sleep for "+seconds, func() bool { return b.sleeping(seconds) == want })
}

// endSleepers ends what an earlier case left running on purpose.
func (b *Box) endSleepers() {
	b.Helper()
	b.Try(`for p in /proc/[0-9]*; do read -r name < $p/comm && test "$name" = sleep && kill -s KILL "${p#/proc/}"; done`)
	b.awaitSleeping("1000", 0)
	b.awaitSleeping("2000", 0)
}

func exitStatus(b *Box) {
	b.Sh("echo 'exit 9' > ~/plain; cp ~/plain ~/script; chmod +x ~/script")
	for _, c := range []struct {
		cmd     guest.Command
		code    int
		signal  string
		message string
	}{
		{cmd: shell("exit 0")},
		{cmd: shell("exit 255"), code: 255},
		{cmd: shell("exit 137"), code: 137},
		{cmd: shell("kill -s TERM $$"), code: 143, signal: "SIGTERM"},
		{cmd: guest.Command{Args: []string{"./script"}}, code: 9},
		{cmd: guest.Command{Args: []string{"no-such-program"}}, code: 127, message: "not found"},
		{cmd: guest.Command{Args: []string{"./plain"}}, code: 126, message: "permission denied"},
		{cmd: guest.Command{Args: []string{"true"}, Dir: "/nowhere"}, code: 126, message: "/nowhere"},
		{cmd: guest.Command{Args: []string{"no-such-program"}, Detach: true}, code: 127, message: "not found"},
	} {
		if got := b.runOn(b.Guest, c.cmd, ""); got.ExitCode != c.code || got.Signal != c.signal ||
			!strings.Contains(got.Stderr, c.message) {
			b.Errorf("%q: %+v", c.cmd.Args, got)
		}
	}
	b.Want("grep SigIgn /proc/self/status | cut -f2 | cut -c9-", "00000000")
}

func streams(b *Box) {
	var every strings.Builder
	for i := range 5 << 20 {
		every.WriteByte(byte(i * 7))
	}
	// The output after cat shows that closing the input leaves the other direction open.
	got := b.runOn(b.Guest, shell("cat; echo end; echo aside >&2"), every.String())
	if got.Stdout != every.String()+"end\n" || got.Stderr != "aside\n" {
		b.Errorf("%d bytes came back, and %q on stderr", len(got.Stdout), got.Stderr)
	}
	if got := b.runOn(b.Guest, shell("head -c 1"), every.String()); got.Stdout != "\x00" {
		b.Errorf("a command that reads little: %+v", got)
	}
	const odd = "a b\n'\"$x\xff"
	if got := b.Try(`printf %s "$1"`, odd); got.Stdout != odd {
		b.Errorf("the argument arrived as %q", got.Stdout)
	}
	var many sync.WaitGroup
	for range 20 {
		many.Go(func() { b.Want("seq 3000 | tail -n 1", "3000") })
	}
	many.Wait()
}

func terminal(b *Box) {
	b.Fails("test -t 0")
	cmd := shell(`stty size; read -r line; echo "got $line"; stty size; exec sleep 1000`)
	cmd.Terminal = &protocol.TerminalSize{Rows: 30, Cols: 100}
	r := b.begin(cmd)
	r.await("30 100\r\n")
	rig.Must(b, r.Resize(protocol.TerminalSize{Rows: 50, Cols: 132}))
	r.send("typed\r")
	r.await("got typed\r\n50 132\r\n")
	b.awaitSleeping("1000", 1)
	r.send("\x03")
	r.ends(130, "SIGINT")

	cmd.Args = []string{"wc", "-c"}
	if got := b.runOn(b.Guest, cmd, "abc"); !strings.HasSuffix(got.Stdout, "3\r\n") {
		b.Errorf("input that ends in the middle of a line: %+v", got)
	}
}

func signals(b *Box) {
	r := b.begin(shell(`trap 'echo caught; exit 5' USR1; echo up; while :; do sleep 0.05; done`))
	r.await("up")
	// A signal must pass input that the command is not reading.
	go func() { _, _ = r.Stdin().Write(make([]byte, 4<<20)) }()
	b.Sh("true")
	rig.Must(b, r.Signal("SIGUSR1"))
	r.ends(5, "")
	r.await("caught")
}

// family leaves three sleepers: a child, one in its own session, and one whose parent is gone.
const family = `sleep "$1" & setsid sleep "$1" & (setsid sh -c 'trap "" TERM; sleep "$0" &' "$1" &) ; `

func cancelKillsTheTree(b *Box) {
	bystander := b.begin(shell(family+"read -r line", "2000"))
	b.awaitSleeping("2000", 3)
	for signal, code := range map[string]int{"SIGKILL": 137, "SIGTERM": 143} {
		r := b.begin(shell(family+"wait", "1000"))
		b.awaitSleeping("1000", 3)
		rig.Must(b, r.Cancel(signal))
		r.ends(code, signal)
		if left := b.sleeping("1000"); left != 0 {
			b.Errorf("%d processes survived %s", left, signal)
		}
	}
	r := b.begin(shell(family+"wait", "1000"))
	b.awaitSleeping("1000", 3)
	rig.Must(b, r.Close())
	b.awaitSleeping("1000", 0)

	b.awaitSleeping("2000", 3)
	bystander.send("\n")
	bystander.ends(0, "")
}

func exitSparesTheTree(b *Box) {
	// The background processes hold the output open, and one goes on writing to it.
	b.Want(`(until test -e ~/go; do sleep 0.05; done; seq 100000 && touch ~/wrote) & set -- 1000; `+family+"echo done", "done")
	b.awaitSleeping("1000", 3)
	later := b.begin(shell("echo up; sleep 3000"))
	later.await("up")
	rig.Must(b, later.Cancel("SIGKILL"))
	later.ends(137, "SIGKILL")
	b.Sh("touch ~/go")
	rig.Eventually(b, "the background writer finishes", func() bool { return b.Try("test -e ~/wrote").ExitCode == 0 })
	b.awaitSleeping("1000", 3)
}

func lostConnection(b *Box) {
	attached := b.begin(shell(family+"wait", "1000"))
	b.runOn(b.Guest, guest.Command{Args: []string{"sleep", "2000"}, Detach: true}, "")
	b.awaitSleeping("1000", 3)
	rig.Must(b, b.Guest.Close())
	attached.ends(-1, "")

	b.Guest = b.connect(nil)
	b.awaitSleeping("1000", 0)
	b.awaitSleeping("2000", 1)
}

func orphansAreReaped(b *Box) {
	b.Sh("for i in 1 2 3 4 5; do (sleep 0.3 >/dev/null 2>&1 &); done")
	b.awaitSleeping("0.3", 0)
	rig.Eventually(b, "no zombie is left", func() bool { return !strings.Contains(b.Try("cat /proc/[0-9]*/status").Stdout, "zombie") })
}
