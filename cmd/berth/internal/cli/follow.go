package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/charmbracelet/x/ansi"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// redialPause lets `berth host restart` start the next host first, which may be a newer one.
	redialPause = 300 * time.Millisecond
	// A command gives up after maxBriefHosts hosts in a row that have each lasted less than briefHost.
	maxBriefHosts, briefHost = 20, time.Second
)

// acrossHosts calls use again with a new host each time that one ends, since runs outlive it.
func (c *cli) acrossHosts(ctx context.Context, host *client.Client, use func(*client.Client) error) error {
	err := use(host)
	for brief := 0; errors.Is(err, client.ErrHostGone) && brief < maxBriefHosts; brief++ {
		select {
		case <-time.After(redialPause):
		case <-ctx.Done():
			return ctx.Err()
		}
		began := time.Now()
		if host, err = client.Dial(ctx, c.options()); err == nil {
			showNotifications(host)
			err = use(host)
			_ = host.Close()
		}
		if time.Since(began) > briefHost {
			brief = 0
		}
	}
	return err
}

// followRun shows a run to its end, and cancels it when ctx ends.
func (c *cli) followRun(ctx context.Context, host *client.Client, run protocol.Run) error {
	if !c.json {
		printStart(run)
	}
	view, uncancelled := eventView{cli: c, run: run, follow: true}, context.WithoutCancel(ctx)
	err := c.acrossHosts(uncancelled, host, func(host *client.Client) error {
		defer context.AfterFunc(ctx, func() {
			printNote("cancelling; a second Ctrl-C stops waiting for that")
			_, _ = client.Call(uncancelled, host, protocol.RunCancel, protocol.RunIDParams{Run: run.ID}) // the events show how it ended
		})()
		return view.show(uncancelled, host)
	})
	if err != nil {
		return err
	}
	return failureOf(view.run)
}

func printStart(run protocol.Run) {
	if run.Status == protocol.RunQueued {
		printNote("%s: queued in %s, since %s", run.ID, run.Sandbox, run.WaitingFor)
	} else {
		printNote("%s: %s is at work in %s", run.ID, run.Agent, run.Sandbox)
	}
}

// failureOf is nil for a run that succeeded, and for one that only has a question.
func failureOf(run protocol.Run) error {
	how := string(run.Status)
	switch {
	case run.Status == protocol.RunSucceeded || run.Status == protocol.RunNeedsInput && run.Error == "":
		return nil
	case run.Status == protocol.RunNeedsInput:
		how = "needs input"
	case run.Status != protocol.RunFailed:
		how = "was " + how
	}
	return &protocol.Error{Kind: protocol.KindFailed, Message: strings.TrimSuffix(run.ID+" "+how+": "+run.Error, ": "), Hint: run.Hint}
}

// eventView prints a run's events, and can go on with another host where it has left off.
type eventView struct {
	*cli
	// run is as last heard of, and seq is that of the last event that was printed.
	run protocol.Run
	seq int64
	// follow goes on to the run's end, and log adds the times and the first prompt.
	follow, log bool
	prompted    bool
}

func (v *eventView) show(ctx context.Context, host *client.Client) error {
	var state protocol.SubscribeRunResult
	var failure error
	// The handler waits for the reply, which has come before the first event. mu keeps it from going on once this has returned.
	var mu sync.Mutex
	subscribed, done, over := make(chan struct{}), make(chan struct{}), false
	end := func(err error) {
		if !over {
			over, failure = true, err
			close(done)
		}
	}
	locked := func(act func()) {
		mu.Lock()
		defer mu.Unlock()
		act()
	}
	client.On(host, protocol.RunDidEmit, func(event protocol.RunEvent) {
		<-subscribed
		locked(func() {
			if over {
				return
			}
			err := v.take(event)
			if err != nil || event.Result != nil || !v.follow && event.Seq >= state.Seq && state.EndedAt.IsZero() {
				end(err)
			}
		})
	})
	client.On(host, protocol.ShowMessage, func(m protocol.MessageParams) {
		if m.Type == protocol.MessageError {
			locked(func() { end(errors.New(m.Message)) })
		} else {
			printWarning(m.Message)
		}
	})
	since := v.seq
	result, err := client.Call(ctx, host, protocol.RunSubscribe, protocol.SubscribeRunParams{Run: v.run.ID, Since: since})
	if state = result; err == nil {
		v.run = result.Run
	}
	close(subscribed)
	if err != nil || !v.follow && result.Seq <= since {
		return err
	}
	if result.Status == protocol.RunWaiting && !v.json {
		printNote("%s is waiting: %s", result.ID, oneLine(result.WaitingFor))
	}
	select {
	case <-done:
	case <-host.Done():
		locked(func() { end(client.ErrHostGone) })
	case <-ctx.Done():
		locked(func() { end(ctx.Err()) })
	}
	return failure
}

func (v *eventView) take(event protocol.RunEvent) error {
	v.seq = event.Seq
	if event.Result != nil {
		v.run = *event.Result
	}
	return report(v.cli, event, nil, v.print)
}

func (v *eventView) print(event protocol.RunEvent) {
	mostLines := map[bool]int{true: math.MaxInt, false: shownLines}[v.log]
	step := func(text string) {
		if v.log {
			text = event.Time.Local().Format(time.TimeOnly) + " " + text
		}
		fmt.Println(dim(os.Stdout, printable(text)))
	}
	switch event.Type {
	case protocol.EventIteration:
		if v.run.MaxIterations > 1 {
			fmt.Printf("== iteration %d of %d\n", event.Iteration, v.run.MaxIterations)
		}
	case protocol.EventPrompt:
		if v.log {
			step("prompt:")
			printIndented(event.Text, mostLines)
		} else if v.prompted {
			step("prompt: " + shortened(event.Text, 160))
		}
		v.prompted = true
	case protocol.EventText:
		fmt.Println(printableLines(event.Text))
	case protocol.EventToolCall:
		step("> " + event.Tool + " " + shortened(event.Text, 160))
	case protocol.EventToolResult:
		if v.log || event.Failed {
			step("< " + event.Tool + " " + toolStatus(event))
			printIndented(event.Text, mostLines)
		}
	case protocol.EventChecking:
		step("checking: " + strings.ReplaceAll(event.Text, "\n", "; "))
	case protocol.EventCheck:
		step("check " + describeCheck(*event.Check))
		printIndented(event.Check.Output, mostLines)
	case protocol.EventLog:
		fmt.Fprintln(os.Stderr, dim(os.Stderr, printableLines(event.Text)))
	case protocol.EventRetry:
		printNote("retry: %s", oneLine(event.Text))
	case protocol.EventNotice:
		printWarning(event.Text)
	case protocol.EventFinished:
		fmt.Println()
		printSummary(*event.Result)
	}
}

// shownLines is how much of a failure is shown to one who is watching. The log has more.
const shownLines = 12

func toolStatus(event protocol.RunEvent) string {
	switch {
	case event.ExitCode != nil:
		return fmt.Sprint("exited with ", *event.ExitCode)
	case event.Failed:
		return "failed"
	}
	return "succeeded"
}

// printIndented prints the last lines of a text.
func printIndented(text string, most int) {
	if text = strings.TrimRight(text, "\r\n"); text == "" {
		return
	}
	lines := strings.Split(printableLines(text), "\n")
	lines = lines[max(0, len(lines)-most):]
	fmt.Println(dim(os.Stdout, "    "+strings.Join(lines, "\n    ")))
}

// shortened puts a text on one line of at most so many characters.
func shortened(text string, most int) string {
	short := []rune(oneLine(text))
	if len(short) > most {
		short = append(short[:most-1], '…')
	}
	return string(short)
}

// printableLines is printable for text that keeps its lines and tabs. Colours are dropped, not spelled out.
func printableLines(text string) string {
	if isPrintableLines(text) {
		return text
	}
	return printableKeeping(ansi.Strip(text), "\n\t")
}

// isPrintableLines spares most of an agent's output two slow passes.
func isPrintableLines(text string) bool {
	for _, r := range text {
		if isPlain := r >= ' ' && r <= '~' || r == '\n' || r == '\t'; !isPlain && (r == utf8.RuneError || !unicode.IsGraphic(r)) {
			return false
		}
	}
	return true
}

func dim(file *os.File, text string) string {
	if !isTerminal(file) || os.Getenv("NO_COLOR") != "" {
		return text
	}
	return "\x1b[2m" + text + "\x1b[m"
}
