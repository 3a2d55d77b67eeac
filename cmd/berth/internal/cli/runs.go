package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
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
			rows := [][]string{{"RUN", "STATUS", "AGENT", "SANDBOX", "STARTED", "TIME", "COMMITS", "TOKENS", "LABEL"}}
			for _, run := range list.Runs {
				rows = append(rows, []string{
					run.ID, string(run.Status), run.Agent, run.Sandbox, ago(run.StartedAt), timeTaken(run),
					strconv.Itoa(len(run.Commits)), cmp.Or(tokens(run.Usage), "-"), run.Label,
				})
			}
			printTable(rows)
		}),
	}
	cmd.Flags().BoolVarP(&params.All, "all", "a", false, "list those of every project")
	return c.withJSON(cmd)
}

func (c *cli) logsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:   "logs RUN",
		Short: "Print a run's events, or a detached command's output",
		Long: "Print a run's events from the start. For the id of a detached command print its output, " +
			"and for a sandbox that of all of them.",
		Example: "  berth logs run-3fa9c2d1 -f\n  berth logs fix -f",
		Args:    wantArgs(1, 1, "the id of a run or a detached command"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			commands, err := detachedCommands(ctx, host, args[0])
			if err == nil && len(commands) > 0 {
				err = c.showOutput(ctx, host, commands, follow)
			} else if err == nil {
				_, err = c.showEvents(ctx, host, args[0], follow)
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
	return c.withJSON(&cobra.Command{
		Use:     "wait RUN...",
		Short:   "Wait for runs to end, and fail unless all succeed",
		Example: `  berth wait "$first" "$second"`,
		Args:    wantArgs(1, -1, "the id of a run"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, ids []string) error {
			// A mistyped id should not show only after hours.
			for _, id := range ids {
				if _, err := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: id}); err != nil {
					return err
				}
			}
			var outcome error
			for _, id := range ids {
				run, err := client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: id})
				if err := report(c, run, err, printSummary); err != nil {
					return err
				}
				if failure := failureOf(run); failure != nil {
					printError(failure)
					outcome = exitError{code: exitFailure}
				}
			}
			return outcome
		}),
		ValidArgsFunction: c.runIDs,
	})
}

func (c *cli) cancelCommand() *cobra.Command {
	return c.withJSON(&cobra.Command{
		Use:     "cancel RUN",
		Short:   "End a run's agent, or a detached command, with all that it started",
		Example: "  berth cancel run-3fa9c2d1",
		Args:    wantArgs(1, 1, "the id of a run"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			if strings.HasPrefix(args[0], detachedPrefix) {
				return c.killDetached(ctx, host, args[0])
			}
			run, err := client.Call(ctx, host, protocol.RunCancel, protocol.RunIDParams{Run: args[0]})
			return report(c, run, err, printSummary)
		}),
		ValidArgsFunction: c.runIDs,
	})
}

func (c *cli) runIDs(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	return complete(cmd.Context(), c, protocol.RunList, protocol.ListRunsParams{}, func(list protocol.Runs) (ids []string) {
		for _, run := range list.Runs {
			ids = append(ids, cobra.CompletionWithDesc(run.ID, printable(fmt.Sprint(run.Status, " ", run.Label))))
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
	_, runErr := client.Call(ctx, host, protocol.RunGet, protocol.RunIDParams{Run: ref})
	if !protocol.IsKind(runErr, protocol.KindNotFound) {
		return nil, runErr
	}
	if sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: ref}); err == nil {
		for _, command := range sandbox.Detached {
			commands = append(commands, protocol.DetachedParams{Sandbox: sandbox.ID, Exec: command.Exec})
		}
		if commands == nil {
			err = protocol.Errorf(protocol.KindNotFound, "%s has no detached command", ref).
				WithHint("for an agent's log, give an id that `berth runs` lists")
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
