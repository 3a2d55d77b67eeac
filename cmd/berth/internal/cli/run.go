package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/charmbracelet/x/ansi"
	"github.com/docker/go-units"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) runCommand() *cobra.Command {
	var params protocol.StartRunParams
	var detach bool
	cmd := &cobra.Command{
		Use:   "run [NAME] [flags] [-- AGENT_ARG...]",
		Short: "Give an agent a task, and watch it work",
		Long: "Run an agent unattended. Without NAME it gets a sandbox of its own, which stays until its work has landed.\n" +
			"With NAME it creates or reuses that sandbox. Ctrl-C cancels the run; closing the terminal does not.",
		Example: "  berth run --agent claude --prompt 'fix the failing test'\n" +
			"  berth run fix --agent codex --prompt-file task.md --arg ISSUE=42 --max-iterations 5\n" +
			"  berth run --agent claude --prompt 'tidy the docs' -- --max-budget-usd 2\n" +
			"  berth run --resume run-3fa9c2d1 --prompt 'add a test for it' --merge",
		Args: func(cmd *cobra.Command, args []string) error { return wantArgs(0, 1, "")(cmd, beforeDash(cmd, args)) },
		RunE: func(cmd *cobra.Command, args []string) error {
			names := beforeDash(cmd, args)
			params.Sandbox, params.AgentArgs = strings.Join(names, ""), args[len(names):]
			if cmd.Flags().Changed("max-iterations") && params.MaxIterations < 1 {
				return usageError("--max-iterations must be at least 1")
			}
			if err := readPrompt(cmd.Flags(), &params); err != nil {
				return err
			}
			return c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
				run, err := client.Call(ctx, host, protocol.RunStart, params)
				if err != nil || detach {
					return report(c, run, err, func(run protocol.Run) { fmt.Println(run.ID) })
				}
				return c.followRun(ctx, host, run)
			})(cmd, args)
		},
		ValidArgsFunction: c.names(protocol.ListParams{}, false),
	}
	flags := cmd.Flags()
	flags.StringVar(&params.Agent, "agent", "", "claude, codex, opencode, gemini, pi, or an `AGENT` of your config")
	flags.StringVarP(&params.Prompt, "prompt", "p", "", "the task, sent as it is; - or no prompt at all reads stdin")
	flags.StringVar(&params.PromptFile, "prompt-file", "", "a `FILE` with the task, in which {{KEY}} and commands are filled in")
	flags.StringArrayVar((*[]string)(&params.Args), "arg", nil, "give a key of the prompt file its value: `KEY=VALUE`")
	flags.StringVar(&params.Model, "model", "", "the model, as the agent names it")
	flags.StringVar(&params.Effort, "effort", "", "how hard the model thinks, as the agent names it")
	flags.StringVar(&params.Label, "label", "", "a note that tells this run from others")
	flags.StringVarP(&params.Cwd, "workdir", "w", "", "work in `DIR`: absolute, or relative to the workspace")
	flags.IntVar(&params.MaxIterations, "max-iterations", 0,
		"start the agent afresh up to `N` times, until it gives the signal (default 1)")
	flags.StringArrayVar(&params.CompletionSignals, "completion-signal", nil,
		"the `TEXT` by which the agent ends the loop (default <promise>COMPLETE</promise>)")
	millisecondFlag(flags, "idle-timeout", "fail if the agent prints nothing for this `DURATION` (default 10m)", false,
		func(ms int64) { params.IdleTimeoutMs = ms })
	millisecondFlag(flags, "timeout", "fail if the whole run takes longer than this `DURATION`", false,
		func(ms int64) { params.TimeoutMs = ms })
	millisecondFlag(flags, "max-wait",
		"wait up to this `DURATION` for a rate limit or an outage to pass (default 6h in a loop, else 2m)", true,
		func(ms int64) { params.MaxWaitMs = &ms })
	switchFlag(flags, &params.Merge, "merge", "merge into the target branch if the run succeeds")
	flags.StringVar(&params.Resume, "resume", "", "go on with the conversation of this `RUN`, in its sandbox")
	flags.BoolVarP(&detach, "detach", "d", false, "print the run's id, and leave it running")
	sourceFlags(flags, &params.Source)
	optionFlags(flags, &params.Options)
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // these fail only for a flag that is not there
	_ = cmd.RegisterFlagCompletionFunc("resume", c.runIDs)
	return c.withJSON(cmd)
}

func millisecondFlag(flags *pflag.FlagSet, name, usage string, mayBeZero bool, set func(int64)) {
	flags.Func(name, usage, func(text string) error {
		length, err := protocol.ParseDuration(text)
		if err != nil || length == 0 && !mayBeZero {
			return errors.New("it is not a duration such as 90s, 2h or 7d")
		}
		set((length + time.Millisecond - 1).Milliseconds())
		return nil
	})
}

// maxPipedPrompt leaves room for the host's limit of 8 MiB in UTF-16.
const maxPipedPrompt = 17 << 20

// readPrompt reads a prompt from stdin or a named pipe, which the host cannot open. The host reads ordinary files.
func readPrompt(flags *pflag.FlagSet, params *protocol.StartRunParams) error {
	in, into := os.Stdin, &params.Prompt
	info, statErr := os.Stat(params.PromptFile)
	switch given := flags.Changed("prompt"); {
	case given && params.PromptFile != "":
		return usageError("run takes --prompt or --prompt-file, not both")
	case params.PromptFile == "-" || params.PromptFile == "/dev/stdin":
		into = &params.Template
	case statErr == nil && (info.Mode()&os.ModeNamedPipe != 0 || strings.HasPrefix(params.PromptFile, "/dev/fd/")):
		file, err := os.Open(params.PromptFile)
		if err != nil {
			return err
		}
		defer file.Close()
		in, into = file, &params.Template
	case params.PromptFile != "" || given && params.Prompt != "-":
		in = nil
	case !given && isTerminal(os.Stdin):
		in = nil // the config may have one
	}
	if in != nil {
		text, err := io.ReadAll(io.LimitReader(in, maxPipedPrompt))
		if err != nil {
			return fmt.Errorf("read the prompt: %w", err)
		}
		if len(text) == maxPipedPrompt {
			return usageError("the prompt is larger than 8 MiB")
		}
		*into, params.PromptFile = string(protocol.DecodeText(text)), ""
	}
	if (flags.Changed("prompt") || flags.Changed("prompt-file")) && params.Prompt+params.Template+params.PromptFile == "" {
		return usageError("the prompt is empty")
	}
	// JSON encoding would silently replace invalid bytes.
	if !utf8.ValidString(params.Prompt + params.Template + strings.Join(params.Args, "") + strings.Join(params.AgentArgs, "")) {
		return usageError("the prompt and its arguments must be UTF-8 text")
	}
	return nil
}

// followRun shows a run to its end, and cancels it when ctx ends.
func (c *cli) followRun(ctx context.Context, host *client.Client, run protocol.Run) error {
	if !c.json {
		printNote("%s: %s is at work in %s", run.ID, run.Agent, run.Sandbox)
	}
	uncancelled := context.WithoutCancel(ctx)
	defer context.AfterFunc(ctx, func() {
		printNote("cancelling; a second Ctrl-C stops waiting for that")
		_, _ = client.Call(uncancelled, host, protocol.RunCancel, protocol.RunIDParams{Run: run.ID}) // the events show how it ended
	})()
	run, err := c.showEvents(uncancelled, host, run.ID, true)
	if err != nil {
		return err
	}
	return failureOf(run)
}

// failureOf is nil for a run that succeeded.
func failureOf(run protocol.Run) error {
	if run.Status == protocol.RunSucceeded {
		return nil
	}
	how := string(run.Status)
	if run.Status != protocol.RunFailed {
		how = "was " + how
	}
	return &protocol.Error{Kind: protocol.KindFailed, Message: strings.TrimSuffix(run.ID+" "+how+": "+run.Error, ": "), Hint: run.Hint}
}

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
	printFields(slices.Concat(fields, locationFields(run), refusalFields(run.Refused), nextSteps(run)))
}

func refusalFields(refused *protocol.RunRefusals) (fields [][]string) {
	if refused == nil {
		return nil
	}
	for _, entry := range refused.Entries {
		fields = append(fields, []string{"refused", entry.Reason})
	}
	if refused.More > 0 {
		fields = append(fields, []string{"refused", fmt.Sprint("and ", refused.More, " more")})
	}
	for _, args := range refused.Commands {
		line := "berth"
		for _, arg := range args {
			// Of all that a rule may hold, only these mean something to a shell.
			if strings.ContainsAny(arg, "*[") {
				arg = backends.ShellQuote(arg)
			}
			line += " " + arg
		}
		if args[0] == "run" {
			line += " --prompt ..."
		}
		fields = append(fields, []string{"allow it", line})
	}
	return fields
}

func locationFields(run protocol.Run) (fields [][]string) {
	if run.Merge != nil {
		fields = append(fields, []string{
			"merged", fmt.Sprintf("%s %s %.12s", run.Merge.Into, mergeWords[run.Merge.Outcome].done, run.Merge.SHA),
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
	for _, work := range run.Dropped {
		fields = append(fields, []string{"dropped", work})
	}
	for _, work := range run.Lacks {
		fields = append(fields, []string{"left there", work})
	}
	return fields
}

func nextSteps(run protocol.Run) (fields [][]string) {
	if run.Merge == nil && !run.Removed && (len(run.Commits)+len(run.Lacks) > 0 || run.Status != protocol.RunFailed) {
		merge := "berth merge " + run.ID
		if slices.ContainsFunc(run.Lacks, func(work string) bool { return strings.HasPrefix(work, "uncommitted") }) {
			merge += " --commit"
		}
		fields = [][]string{{"review", "berth diff " + run.ID}, {"take it", merge}, {"or try it", "berth apply " + run.ID}}
	}
	if run.Undo != "" {
		fields = append(fields, []string{"undo it", "berth rewind " + run.ID + " " + run.Undo})
	}
	if run.PreservedPath != "" {
		fields = append(fields, []string{"remove it", "berth rm " + run.ID})
	}
	if run.Resumable {
		fields = append(fields, []string{"go on", "berth run --resume " + run.ID + " --prompt ..."})
	}
	return fields
}
