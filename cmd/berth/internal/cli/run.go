package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) runCommand() *cobra.Command {
	var params protocol.StartRunParams
	var detach bool
	cmd := &cobra.Command{
		Use:   `run [NAME] ["THE TASK"] [flags] [-- AGENT_ARG...]`,
		Short: "Give an agent a task, and watch it work",
		Long: "Run an agent unattended. Without NAME it gets a sandbox that is named after the task, and stays until its work has landed.\n" +
			"With NAME it creates or reuses that sandbox. Ctrl-C cancels the run; closing the terminal does not.",
		Example: "  berth run 'fix the failing test'\n" +
			"  berth run -d 'match this design' --attach mockup.png --check 'npm test' --merge\n" +
			"  berth run fix --agent codex --prompt-file task.md --arg ISSUE=42 --max-iterations 5\n" +
			"  berth run --agent claude 'tidy the docs' -- --max-budget-usd 2",
		Args: func(cmd *cobra.Command, args []string) error {
			if words := beforeDash(cmd, args); len(words) > 2 {
				return usageError("run takes a name and a task at most; put the task in quotes: %q", strings.Join(words, " "))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			words := beforeDash(cmd, args)
			params.AgentArgs = args[len(words):]
			if err := nameAndTask(cmd.Flags(), words, &params); err != nil {
				return err
			}
			if cmd.Flags().Changed("max-iterations") && params.MaxIterations < 1 {
				return usageError("--max-iterations must be at least 1")
			}
			if err := readPrompt(cmd.Flags(), &params); err != nil {
				return err
			}
			return c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
				run, err := client.Call(ctx, host, protocol.RunStart, params)
				if err != nil || detach {
					return report(c, run, err, func(run protocol.Run) {
						fmt.Println(run.ID)
						if isTerminal(os.Stderr) {
							printStart(run)
						}
					})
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
	flags.StringArrayVar(&params.Checks, "check", nil, "a shell `COMMAND` that the work must pass, beside those of the config")
	flags.Func("max-fixes", "give a failed check or a conflict back to the agent up to `N` times (default 2)", func(text string) error {
		fixes, err := strconv.Atoi(text)
		params.MaxFixes = &fixes
		return err
	})
	flags.Func("max-tokens", "end the run once it has used more than `N` tokens, such as 500k or 2M", func(text string) (err error) {
		if params.MaxTokens, err = units.FromHumanSize(text); err != nil || params.MaxTokens < 1 {
			return errors.New("it is not a number such as 20000, 500k or 2M")
		}
		return nil
	})
	attachFlag(flags, &params.Attach)
	switchFlag(flags, &params.Merge, "merge", "merge into the target branch if the run succeeds")
	flags.StringVar(&params.Resume, "resume", "", "go on with the conversation of this `RUN`, in its sandbox")
	flags.BoolVarP(&detach, "detach", "d", false, "print the run's id, and leave it running")
	sourceFlags(flags, &params.Source)
	optionFlags(flags, &params.Options)
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // these fail only for a flag that is not there
	_ = cmd.RegisterFlagCompletionFunc("resume", c.runIDs)
	return c.withJSON(cmd)
}

// nameAndTask tells the two apart. One word alone is a name, and what could be no name is a task.
func nameAndTask(flags *pflag.FlagSet, words []string, params *protocol.StartRunParams) error {
	isName := func(word string) bool {
		return flags.Changed("prompt") || !strings.ContainsFunc(word, func(r rune) bool { return r <= ' ' || r > '~' })
	}
	switch {
	case len(words) == 2:
		params.Sandbox, params.Task = words[0], words[1]
	case len(words) == 1 && isName(words[0]):
		params.Sandbox = words[0]
		return nil
	case len(words) == 1:
		params.Task = words[0]
	default:
		return nil
	}
	if params.Task == "" {
		return usageError("the task is empty")
	}
	return nil
}

func attachFlag(flags *pflag.FlagSet, files *[]string) {
	flags.StringArrayVar(files, "attach", nil, "give the agent this image or other `FILE`")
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
	case !given && (params.Task != "" || isTerminal(os.Stdin)):
		in = nil // the config may have one
	}
	if in != nil {
		text, err := readPiped(in)
		if err != nil {
			return err
		}
		*into, params.PromptFile = text, ""
	}
	if (flags.Changed("prompt") || flags.Changed("prompt-file")) && params.Prompt+params.Template+params.PromptFile == "" {
		return usageError("the prompt is empty")
	}
	// JSON encoding would silently replace invalid bytes.
	if !utf8.ValidString(params.Task + params.Prompt + params.Template + strings.Join(params.Args, "") + strings.Join(params.AgentArgs, "")) {
		return usageError("the prompt and its arguments must be UTF-8 text")
	}
	return nil
}

func readPiped(in io.Reader) (string, error) {
	text, err := io.ReadAll(io.LimitReader(in, maxPipedPrompt))
	if err != nil {
		return "", fmt.Errorf("read the prompt: %w", err)
	}
	if len(text) == maxPipedPrompt {
		return "", usageError("the prompt is larger than 8 MiB")
	}
	return string(protocol.DecodeText(text)), nil
}
