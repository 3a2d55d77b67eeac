package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) statusCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "status NAME",
		Short:   "List a sandbox's commits and changed files since its base",
		Example: "  berth status fix",
		RunE:    request(c, protocol.ChangesList, sandboxArg, printChanges),
	}))
}

func printChanges(result protocol.ChangesResult) {
	var commits, changes [][]string
	for _, commit := range result.Commits {
		if commit.Repository != "" {
			commit.Subject += " (" + commit.Repository + ")"
		}
		commits = append(commits, []string{"commit", commit.SHA[:min(len(commit.SHA), 12)], commit.Subject})
	}
	for _, change := range result.Changes {
		detail := fmt.Sprintf("+%d -%d", change.Added, change.Removed)
		if change.Binary {
			detail = "binary"
		}
		if change.Uncommitted {
			detail += ", uncommitted"
		}
		if change.From != "" {
			change.Path = change.From + " -> " + change.Path
		}
		changes = append(changes, []string{string(change.Kind), change.Path, detail})
	}
	printTable(commits)
	printTable(changes)
	if len(commits)+len(changes) == 0 {
		fmt.Println("no changes")
	}
	if result.Truncated {
		printWarning("there is more than is listed")
	}
	for _, overlap := range result.Overlaps {
		fmt.Println("overlap", describeOverlap(overlap))
	}
	printAlerts(result.Alerts...)
	for _, note := range result.Notes {
		printWarning(note)
	}
}

func describeOverlap(overlap protocol.Overlap) string {
	places := overlap.Sandboxes
	if overlap.UserTree {
		places = append(slices.Clone(places), "your own tree")
	}
	return printable(overlap.Path + " (changed in " + strings.Join(places, ", ") + ")")
}

func printAlerts(alerts ...protocol.Alert) {
	for _, alert := range alerts {
		printWarning(alert.Path + ": " + alert.Reason)
	}
}

func (c *cli) diffCommand() *cobra.Command {
	var params protocol.DiffParams
	cmd := &cobra.Command{
		Use:     "diff NAME [PATH...]",
		Short:   "Print a sandbox's work since its base, as a patch",
		Long:    "Print the committed, uncommitted and untracked changes since the base. Paths are as `berth status` shows them.",
		Example: "  berth diff fix\n  berth diff fix src > work.patch\n  berth diff fix --run run-1a2b3c4d",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: request(c, protocol.ChangesDiff, func(args []string) protocol.DiffParams {
			params.Sandbox, params.Paths = args[0], args[1:]
			return params
		}, printPatch, func(result protocol.DiffResult) error {
			if result.Truncated {
				return errors.New("the patch is cut off at 16 MiB; name fewer paths, or use `berth fetch` and git")
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&params.From, "from", "", "print only what has changed since this `CHECKPOINT`")
	cmd.Flags().StringVar(&params.Run, "run", "", "print only what changed during this `RUN`")
	return c.withJSON(c.onSandbox(cmd))
}

var patchColours = map[byte]string{'+': "32", '-': "31", '@': "36", 'd': "1"}

// printPatch is exact, except on a terminal, where a file must not be able to steer the screen.
func printPatch(result protocol.DiffResult) {
	if result.Raw != nil {
		result.Diff = string(result.Raw)
	}
	if !isTerminal(os.Stdout) {
		fmt.Print(result.Diff)
		return
	}
	for line := range strings.Lines(result.Diff) {
		text := printableKeeping(strings.TrimSuffix(line, "\n"), "\t")
		if colour := patchColours[line[0]]; colour != "" && os.Getenv("NO_COLOR") == "" {
			text = "\x1b[" + colour + "m" + text + "\x1b[m"
		}
		fmt.Println(text)
	}
}

func (c *cli) fetchCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "fetch NAME",
		Short:   "Bring a sandbox's branches to your repository, as berth-NAME/BRANCH",
		Example: "  berth fetch fix\n  git log berth-fix/berth/fix",
		RunE: request(c, protocol.ChangesFetch, sandboxArg, func(result protocol.FetchResult) {
			var rows [][]string
			for _, ref := range result.Refs {
				rows = append(rows, []string{ref.SHA[:12], strings.TrimPrefix(ref.Ref, "refs/remotes/"), ref.Repository})
			}
			printTable(rows)
			if len(rows) == 0 {
				printNote("there is nothing to fetch")
			}
		}),
	}))
}

var mergeWords = map[protocol.MergeOutcome]string{
	protocol.UpToDate: "has it all already, at", protocol.FastForward: "is fast-forwarded to",
	protocol.Merged: "has the merge", protocol.Squashed: "has it as one commit,",
}

func (c *cli) mergeCommand() *cobra.Command {
	var params protocol.MergeParams
	cmd := &cobra.Command{
		Use:   "merge NAME",
		Short: "Merge a sandbox's commits into the branch that it was made from",
		Long: "Merge a sandbox's HEAD into a branch of yours. On a conflict, or if your own uncommitted work is in the way, " +
			"nothing changes.",
		Example: "  berth merge fix\n  berth merge fix --commit --squash -m 'Fix the login' --rm",
		RunE: request(c, protocol.ChangesMerge, flagsAndArg(&params, &params.Sandbox), func(result protocol.MergeResult) {
			fmt.Printf("%s %s %.12s\n", printable(result.Into), mergeWords[result.Outcome], result.SHA)
			printAlerts(result.Alerts...)
			if result.Removal != nil {
				printNote("%s is removed", params.Sandbox)
				printLeftBehind(params.Sandbox, *result.Removal)
			}
		}),
	}
	cmd.Flags().StringVar(&params.Into, "into", "", "merge into this `BRANCH` instead")
	cmd.Flags().BoolVar(&params.Squash, "squash", false, "make it one commit")
	cmd.Flags().BoolVar(&params.Commit, "commit", false, "first commit what is uncommitted inside")
	cmd.Flags().BoolVar(&params.LeaveUncommitted, "leave-uncommitted", false, "merge even though files inside are uncommitted")
	cmd.Flags().StringVarP(&params.Message, "message", "m", "", "the `MESSAGE` of the commits that this makes")
	cmd.Flags().BoolVar(&params.Remove, "rm", false, "remove the sandbox afterwards")
	return c.withJSON(c.onSandbox(cmd))
}

func (c *cli) applyCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "apply NAME [PATH...]",
		Short:   "Put a sandbox's work in your tree, uncommitted",
		Long:    "Merge the changes since the base into your files. On a conflict nothing changes. Paths are as `berth status` shows them.",
		Example: "  berth apply fix\n  berth apply fix src/login.go",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: request(c, protocol.ChangesApply, pathArgs, func(result protocol.ApplyResult) {
			for _, path := range result.Paths {
				fmt.Println(printable(path))
			}
			printAlerts(result.Alerts...)
			if len(result.Paths) == 0 {
				printNote("your tree has it all already")
			}
		}),
	}))
}

func (c *cli) updateCommand() *cobra.Command {
	var params protocol.UpdateParams
	cmd := &cobra.Command{
		Use:     "update NAME",
		Short:   "Bring the target branch's new commits into a sandbox",
		Long:    "Merge the target branch inside the sandbox. Conflicts are left there, to be solved; the exit status is then 1.",
		Example: "  berth update fix --rebase",
		RunE: request(c, protocol.ChangesUpdate, flagsAndArg(&params, &params.Sandbox), func(result protocol.UpdateResult) {
			for _, path := range result.Conflicts {
				fmt.Println("conflict", printable(path))
			}
			if len(result.Conflicts) == 0 {
				fmt.Printf("%s has %s up to %.12s\n", params.Sandbox, printable(result.From), result.SHA)
			}
		}, func(result protocol.UpdateResult) error {
			if len(result.Conflicts) > 0 {
				return fmt.Errorf("the conflicts with %s are left in %s, to be solved there", result.From, params.Sandbox)
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&params.Rebase, "rebase", false, "rebase instead of merging")
	return c.withJSON(c.onSandbox(cmd))
}

// UploadPackVerb is written into users' git configs, so it cannot change.
const UploadPackVerb = "__upload-pack"

// uploadPackCommand is the far end of `git fetch berth-NAME`. Git appends the remote's path, which is ignored.
func (c *cli) uploadPackCommand() *cobra.Command {
	return &cobra.Command{
		Use:                UploadPackVerb + " STATE_DIR ID PATH",
		Hidden:             true,
		DisableFlagParsing: true,
		Args:               wantArgs(3, 3, "a state directory, an id and a path"),
		RunE: func(cmd *cobra.Command, args []string) error {
			options := c.options()
			options.StateDir, options.Dir = args[0], "/"
			process, err := client.Exec(cmd.Context(), options, protocol.StartParams{Command: protocol.Command{
				Sandbox: args[1], Command: []string{"git", "upload-pack", "."},
				Env: protocol.Env{"GIT_PROTOCOL=" + os.Getenv("GIT_PROTOCOL")},
			}})
			if err != nil {
				return err
			}
			return relay(process)
		},
	}
}

func (c *cli) watchCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "watch NAME",
		Short:   "Print a sandbox's edits as they happen",
		Example: "  berth watch fix\n  berth watch fix --json",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: args[0]})
			if err != nil {
				return err
			}
			ctx, end := context.WithCancelCause(ctx)
			defer end(nil)
			client.On(host, protocol.WatchDidChange, func(event protocol.WatchEvent) {
				if err := report(c, event, nil, printEdits); err != nil {
					end(exitError{exitFailure, err})
				}
			})
			client.On(host, protocol.WatchDidAlert, func(alert protocol.Alert) {
				if alert.Sandbox == sandbox.Name {
					_ = report(c, alert, nil, func(a protocol.Alert) { printAlerts(a) }) // the next edit fails the same way
				}
			})
			client.On(host, protocol.WatchDidOverlap, func(overlap protocol.Overlap) {
				if slices.Contains(overlap.Sandboxes, sandbox.Name) {
					// This fails only if stdout is closed.
					_ = report(c, overlap, nil, func(o protocol.Overlap) { fmt.Println(clock(), "overlap", describeOverlap(o)) })
				}
			})
			head := sandbox.Branch + " " + sandbox.Head
			client.On(host, protocol.SandboxDidChange, func(change protocol.SandboxChange) {
				switch now := change.Sandbox; {
				case now.ID != sandbox.ID:
				case now.State == protocol.StateRemoved:
					printNote("%s was removed", sandbox.Name)
					end(nil)
				case now.Head != "" && now.Branch+" "+now.Head != head && !c.json:
					head = now.Branch + " " + now.Head
					fmt.Printf("%s head    %.12s %s\n", clock(), printable(now.Head), printable(now.Branch))
				}
			})
			if _, err := client.Call(ctx, host, protocol.WatchSubscribe, protocol.SubscribeParams{Sandbox: args[0]}); err != nil {
				return err
			}
			printNote("watching %s", sandbox.Name)
			select {
			case <-host.Done():
				return client.ErrHostGone
			case <-ctx.Done():
				if failure, failed := errors.AsType[exitError](context.Cause(ctx)); failed {
					return failure
				}
				return nil
			}
		}),
	}))
}

func clock() string { return time.Now().Format(time.TimeOnly) }

func printEdits(event protocol.WatchEvent) {
	if event.Resync {
		fmt.Println(clock(), "resync  (some edits were missed)")
	}
	for _, change := range event.Changes {
		if change.IsDir {
			change.Path += "/"
		}
		fmt.Println(clock(), change.Kind, printable(change.Path))
	}
}
