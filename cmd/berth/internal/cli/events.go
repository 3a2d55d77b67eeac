package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/charmbracelet/x/ansi"
	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// showEvents prints a run's events: with follow to its end, which it returns, and else those so far.
func (c *cli) showEvents(ctx context.Context, host *client.Client, id string, follow bool) (protocol.Run, error) {
	var run protocol.SubscribeRunResult
	var failure error
	// The handler waits for the reply, which has come before the first event.
	subscribed, done := make(chan struct{}), make(chan struct{})
	end, over := sync.OnceFunc(func() { close(done) }), false
	client.On(host, protocol.RunDidEmit, func(event protocol.RunEvent) {
		if <-subscribed; over {
			return
		}
		failure = report(c, event, nil, func(event protocol.RunEvent) { printEvent(event, run.MaxIterations) })
		if event.Result != nil {
			run.Run = *event.Result
		}
		over = failure != nil || event.Result != nil || !follow && event.Seq >= run.Seq && run.EndedAt.IsZero()
		if over {
			end()
		}
	})
	client.On(host, protocol.ShowMessage, func(m protocol.MessageParams) {
		if m.Type != protocol.MessageError {
			printWarning(m.Message)
		} else if !over {
			failure, over = errors.New(m.Message), true
			end()
		}
	})
	result, err := client.Call(ctx, host, protocol.RunSubscribe, protocol.SubscribeRunParams{Run: id})
	run = result
	close(subscribed)
	if err != nil || !follow && result.Seq == 0 {
		return result.Run, err
	}
	select {
	case <-done:
		return run.Run, failure
	case <-host.Done():
		return result.Run, client.ErrHostGone
	case <-ctx.Done():
		return result.Run, ctx.Err()
	}
}

// printableLines is printable for text that keeps its lines and tabs. Colours are dropped, not spelled out.
func printableLines(text string) string {
	return printableKeeping(ansi.Strip(text), "\n\t")
}

func dim(file *os.File, text string) string {
	if !isTerminal(file) || os.Getenv("NO_COLOR") != "" {
		return text
	}
	return "\x1b[2m" + text + "\x1b[m"
}

func printEvent(event protocol.RunEvent, iterations int) {
	switch event.Type {
	case protocol.EventIteration:
		if iterations > 1 {
			fmt.Printf("== iteration %d of %d\n", event.Iteration, iterations)
		}
	case protocol.EventText:
		fmt.Println(printableLines(event.Text))
	case protocol.EventToolCall:
		summary := []rune(oneLine(event.Text))
		if len(summary) > 160 {
			summary = append(summary[:160], '…')
		}
		fmt.Println(dim(os.Stdout, printable("> "+event.Tool+" "+string(summary))))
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

func timeTaken(run protocol.Run) string {
	return cmp.Or(run.EndedAt, time.Now()).Sub(run.StartedAt).Round(time.Second).String()
}

func tokens(usage protocol.Usage) string {
	in := usage.InputTokens + usage.CacheReadTokens + usage.CacheWriteTokens
	if in+usage.OutputTokens == 0 {
		return ""
	}
	short := func(n int64) string {
		return units.CustomSize("%.4g%s", float64(n), 1000, []string{"", "k", "M", "G", "T"})
	}
	return short(in) + " in, " + short(usage.OutputTokens) + " out"
}

func printSummary(run protocol.Run) {
	facts := []string{string(run.Status) + " after " + timeTaken(run)}
	if run.MaxIterations > 1 {
		facts = append(facts, fmt.Sprintf("%d of %d iterations", run.Iterations, run.MaxIterations))
		if run.Status == protocol.RunSucceeded && run.CompletionSignal == "" {
			facts = append(facts, "with no completion signal")
		}
	}
	usage := tokens(run.Usage)
	if run.Usage.CostUSD > 0 {
		usage += fmt.Sprintf(", about $%.2f", run.Usage.CostUSD)
	}
	fields := [][]string{{run.ID, strings.Join(facts, ", ")}, {"reason", oneLine(run.Error)}, {"tokens", usage}}
	const most = 20
	for _, commit := range run.Commits[:min(len(run.Commits), most)] {
		fields = append(fields, []string{"commit", fmt.Sprintf("%.12s %s", commit.SHA, commit.Subject)})
	}
	if more := len(run.Commits) - most; more > 0 {
		fields = append(fields, []string{"commits", fmt.Sprint("and ", more, " more")})
	} else if len(run.Commits) == 0 {
		fields = append(fields, []string{"commits", "none"})
	}
	printFields(slices.Concat(fields, locationFields(run), nextSteps(run)))
}

func locationFields(run protocol.Run) (fields [][]string) {
	if run.Merge != nil {
		fields = append(fields, []string{
			"merged", fmt.Sprintf("%s %s %.12s", run.Merge.Into, mergeWords[run.Merge.Outcome], run.Merge.SHA),
		})
	} else if len(run.Commits) > 0 {
		fields = append(fields, []string{"branch", run.Branch})
	}
	switch {
	case run.PreservedPath != "":
		fields = append(fields, []string{"sandbox", run.Sandbox + " is kept, with its files at " + run.PreservedPath})
	case !run.Removed:
		fields = append(fields, []string{"sandbox", run.Sandbox})
	}
	for _, work := range run.Lacks {
		fields = append(fields, []string{"left there", work})
	}
	return fields
}

func nextSteps(run protocol.Run) (fields [][]string) {
	if run.Merge == nil && (len(run.Commits)+len(run.Lacks) > 0 || !run.Removed && run.Status != protocol.RunFailed) {
		merge := "berth merge " + run.ID
		if slices.ContainsFunc(run.Lacks, func(work string) bool { return strings.HasPrefix(work, "uncommitted") }) {
			merge += " --commit"
		}
		fields = [][]string{{"review", "berth diff " + run.ID}, {"take it", merge}, {"or try it", "berth apply " + run.ID}}
	}
	if run.PreservedPath != "" {
		fields = append(fields, []string{"discard it", "berth rm " + run.ID})
	}
	if run.Resumable {
		fields = append(fields, []string{"go on", "berth run --resume " + run.ID + " --prompt ..."})
	}
	return fields
}
