package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) runCommand() *cobra.Command {
	var params protocol.StartRunParams
	var detach bool
	cmd := &cobra.Command{
		Use:   "run [NAME]",
		Short: "Give an agent a task, and watch it work",
		Long: "Run an agent unattended. Without NAME it gets a sandbox of its own, which stays until its work has landed.\n" +
			"With NAME it creates or reuses that sandbox. Ctrl-C cancels the run; closing the terminal does not.",
		Example: "  berth run --agent claude --prompt 'fix the failing test'\n" +
			"  berth run fix --agent codex --prompt-file task.md --arg ISSUE=42 --max-iterations 5\n" +
			"  berth run --resume run-3fa9c2d1 --prompt 'add a test for it' --merge",
		Args: wantArgs(0, 1, ""),
		RunE: func(cmd *cobra.Command, args []string) error {
			params.Sandbox = strings.Join(args, "")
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

// maxPipedPrompt is above the host's limit, so that a prompt that is too long is refused there and not cut short here.
const maxPipedPrompt = 9 << 20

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
		*into, params.PromptFile = string(text), ""
		if err != nil {
			return fmt.Errorf("read the prompt: %w", err)
		}
	}
	if (flags.Changed("prompt") || flags.Changed("prompt-file")) && params.Prompt+params.Template+params.PromptFile == "" {
		return usageError("the prompt is empty")
	}
	// JSON encoding would silently replace invalid bytes.
	if text := params.Prompt + params.Template + strings.Join(params.Args, ""); len(text) < maxPipedPrompt && !utf8.ValidString(text) {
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
