package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/charmbracelet/x/ansi"
	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) runsCommand() *cobra.Command {
	var params protocol.ListRunsParams
	cmd := &cobra.Command{
		Use:     "runs",
		Short:   "List this project's runs, newest first",
		Example: "  berth runs\n  berth runs --all --json",
		Args:    noArgs,
		RunE: request(c, protocol.RunList, flagsOnly(&params), func(list protocol.Runs) {
			rows := [][]string{{"RUN", "STATUS", "LANDED", "TASK", "AGENT", "SANDBOX", "STARTED", "TIME", "TOKENS", "LABEL"}}
			for _, run := range list.Runs {
				rows = append(rows, []string{
					run.ID, inWords(run.Status), landedWord(run), cmp.Or(shortened(run.Title, maxTitle), "-"), run.Agent, run.Sandbox,
					ago(run.StartedAt), timeTaken(run), cmp.Or(tokens(run.Usage), "-"), run.Label,
				})
			}
			printTable(rows)
		}),
	}
	cmd.Flags().BoolVarP(&params.All, "all", "a", false, "list those of every project")
	return c.withJSON(cmd)
}

// maxTitle is how much of a task's title a table shows, in characters.
const maxTitle = 40

// landedWord is a dash for a run that has left nothing to land.
func landedWord(run protocol.Run) string {
	switch {
	case run.Landed:
		return "yes"
	case run.Work != nil && run.Work.Files > 0 || run.Work == nil && len(run.Commits) > 0:
		return "no"
	}
	return "-"
}

func (c *cli) logsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:   "logs RUN",
		Short: "Print a run's events, or a detached command's output",
		Long: "Print a run's prompts, tool calls, results and checks, with their times. For the id of a detached command print its output.\n" +
			"For a sandbox print that of its detached commands or, if it has none, its latest run.",
		Example: "  berth logs run-3fa9c2d1 -f\n  berth logs fix -f",
		Args:    wantArgs(1, 1, "the id of a run or a detached command"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			commands, err := detachedCommands(ctx, host, args[0])
			if err == nil && len(commands) > 0 {
				err = c.showOutput(ctx, host, commands, follow)
			} else if err == nil {
				view := eventView{cli: c, run: protocol.Run{ID: args[0]}, follow: follow, log: true}
				err = c.acrossHosts(ctx, host, func(host *client.Client) error { return view.show(ctx, host) })
			}
			if ctx.Err() == nil {
				return err
			}
			return nil
		}),
		ValidArgsFunction: c.runIDs,
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the run ends; Ctrl-C leaves it running")
	return c.withJSON(cmd)
}

func (c *cli) waitCommand() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use:     "wait (RUN... | --all)",
		Short:   "Wait for runs to end, and fail if one does",
		Long:    "Wait for runs to end, and print their summaries. The name of a sandbox stands for its latest run.",
		Example: "  berth wait fix docs\n  berth wait --all",
		Args: func(cmd *cobra.Command, args []string) error {
			if all && len(args) > 0 {
				return usageError("wait takes runs or --all, not both")
			}
			return wantArgs(map[bool]int{false: 1}[all], -1, "a run, a sandbox or --all")(cmd, args)
		},
		RunE: c.connected(func(ctx context.Context, host *client.Client, refs []string) error {
			ids, err := runsToAwait(ctx, host, refs)
			if err != nil {
				return err
			}
			var outcome error
			err = c.acrossHosts(ctx, host, func(host *client.Client) error {
				for ; len(ids) > 0; ids = ids[1:] {
					run, err := c.awaitRun(ctx, host, ids[0])
					if err != nil {
						return err
					}
					if failure := failureOf(run); failure != nil {
						printError(failure)
						outcome = exitError{code: exitFailure}
					}
					if len(ids) > 1 && !c.json {
						fmt.Println()
					}
				}
				return nil
			})
			return cmp.Or(err, outcome)
		}),
		ValidArgsFunction: c.runIDs,
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "wait for all of this project's runs that are under way or in the inbox")
	return c.withJSON(cmd)
}

// runsToAwait finds the runs at once, since a mistyped name should not show only after hours.
// Without refs it takes the unfinished ones, and those in the inbox: one that has failed a moment ago must not be missed.
func runsToAwait(ctx context.Context, host *client.Client, refs []string) (ids []string, err error) {
	for _, ref := range refs {
		run, err := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: ref})
		if err != nil {
			return nil, err
		}
		ids = append(ids, run.ID)
	}
	if len(refs) > 0 {
		return ids, nil
	}
	list, err := client.Call(ctx, host, protocol.RunList, protocol.ListRunsParams{})
	if err != nil {
		return nil, err
	}
	inbox, err := client.Call(ctx, host, protocol.InboxList, protocol.InboxParams{})
	for _, run := range slices.Backward(list.Runs) {
		if run.EndedAt.IsZero() || slices.ContainsFunc(inbox.Items, func(item protocol.InboxItem) bool { return item.Run == run.ID }) {
			ids = append(ids, run.ID)
		}
	}
	return ids, err
}

// awaitRun prints a run once it has ended. It first says so if that is waiting, since it may be for a key that this shell lacks.
func (c *cli) awaitRun(ctx context.Context, host *client.Client, id string) (protocol.Run, error) {
	run, err := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: id})
	if err != nil {
		return run, err
	}
	if run.Status == protocol.RunWaiting {
		printNote("%s is waiting: %s", id, oneLine(run.WaitingFor))
	}
	run, err = client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: id})
	return run, report(c, run, err, printSummary)
}

func (c *cli) cancelCommand() *cobra.Command {
	return c.withJSON(&cobra.Command{
		Use:     "cancel RUN",
		Short:   "End a run's agent, or a detached command, with all that it started",
		Long:    "End a run's agent and keep its work. For a run that has ended, take its failure or its question out of the inbox.",
		Example: "  berth cancel fix\n  berth cancel run-3fa9c2d1",
		Args:    wantArgs(1, 1, "the id of a run"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			if strings.HasPrefix(args[0], detachedPrefix) {
				return c.killDetached(ctx, host, args[0])
			}
			run, err := client.Call(ctx, host, protocol.RunCancel, protocol.RunIDParams{Run: args[0]})
			return report(c, run, err, func(run protocol.Run) {
				printSummary(run)
				if run.Status == protocol.RunFailed || run.Status == protocol.RunInterrupted || run.Status == protocol.RunNeedsInput {
					printNote("%s had ended already, and is now dismissed", run.ID)
				}
			})
		}),
		ValidArgsFunction: c.runIDs,
	})
}

func (c *cli) runIDs(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	return complete(cmd.Context(), c, protocol.RunList, protocol.ListRunsParams{}, func(list protocol.Runs) (ids []string) {
		for _, run := range list.Runs {
			ids = append(ids, cobra.CompletionWithDesc(run.ID, printable(fmt.Sprint(run.Status, " ", cmp.Or(run.Label, run.Title)))))
		}
		return ids
	})
}

const (
	detachedPrefix = "exec-"
	pollInterval   = 150 * time.Millisecond
)

// detachedCommands returns the command with that id, or all of the sandbox with that name. For a run it returns none.
func detachedCommands(ctx context.Context, host *client.Client, ref string) (commands []protocol.DetachedParams, err error) {
	run, runErr := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: ref})
	if run.ID == ref || runErr != nil && !protocol.IsKind(runErr, protocol.KindNotFound) {
		return nil, runErr
	}
	if sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: ref}); err == nil {
		for _, command := range sandbox.Detached {
			commands = append(commands, protocol.DetachedParams{Sandbox: sandbox.ID, Exec: command.Exec})
		}
		if commands == nil && runErr != nil {
			err = protocol.Errorf(protocol.KindNotFound, "%s has no detached command, and has had no run", ref)
		}
		return commands, err
	}
	if !strings.HasPrefix(ref, detachedPrefix) {
		return nil, runErr
	}
	command, err := findDetached(ctx, host, ref)
	return []protocol.DetachedParams{command}, err
}

func findDetached(ctx context.Context, host *client.Client, id string) (protocol.DetachedParams, error) {
	list, err := client.Call(ctx, host, protocol.SandboxList, protocol.ListParams{All: true})
	for _, sandbox := range list.Sandboxes {
		for _, command := range sandbox.Detached {
			if command.Exec == id {
				return protocol.DetachedParams{Sandbox: sandbox.ID, Exec: id}, nil
			}
		}
	}
	if err == nil {
		err = protocol.Errorf(protocol.KindNotFound, "there is no detached command %q", id).
			WithHint("`berth inspect NAME` lists a sandbox's")
	}
	return protocol.DetachedParams{}, err
}

func (c *cli) killDetached(ctx context.Context, host *client.Client, id string) error {
	command, err := findDetached(ctx, host, id)
	if err != nil {
		return err
	}
	result, err := client.Call(ctx, host, protocol.ExecKill, command)
	return report(c, result, err, func(protocol.Empty) {})
}

// showOutput prints what the commands have written, and with follow what they write until all have ended.
func (c *cli) showOutput(ctx context.Context, host *client.Client, commands []protocol.DetachedParams, follow bool) error {
	several, last := len(commands) > 1, ""
	for ; ; time.Sleep(pollInterval) {
		var running []protocol.DetachedParams
		for _, command := range commands {
			part, err := client.Call(ctx, host, protocol.ExecLogs, command)
			for ; err == nil && len(part.Data) > 0; part, err = client.Call(ctx, host, protocol.ExecLogs, command) {
				if several && last != command.Exec {
					printNote("%s:", command.Exec)
				}
				last = command.Exec
				if part.Offset > command.Offset {
					printWarning(fmt.Sprintf("%d bytes of output are no longer kept", part.Offset-command.Offset))
				}
				if err := report(c, part, nil, printOutput); err != nil {
					return err
				}
				command.Offset = part.Offset + int64(len(part.Data))
			}
			if err != nil && (!several || !protocol.IsKind(err, protocol.KindNotFound)) {
				return err
			} else if err != nil {
				printWarning(protocol.AsError(err).Message)
			}
			if part.More && follow {
				running = append(running, command)
			}
		}
		if len(running) == 0 {
			return nil
		}
		commands = running
	}
}

// printOutput is exact, except on a terminal, which a sandbox must not be able to steer.
func printOutput(part protocol.LogsResult) {
	if isTerminal(os.Stdout) {
		fmt.Print(printableKeeping(ansi.Strip(string(part.Data)), "\n\r\t"))
	} else {
		fmt.Print(string(part.Data))
	}
}
