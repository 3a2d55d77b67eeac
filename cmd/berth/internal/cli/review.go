package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) statusCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "status NAME",
		Short:   "List a sandbox's commits and changed files since its base",
		Example: "  berth status fix",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			result, err := client.Call(ctx, host, protocol.ChangesList, protocol.SandboxParams{Sandbox: args[0]})
			return report(c, result, err, printChanges)
		}),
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
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "diff NAME [PATH...]",
		Short:   "Print a sandbox's work since its base, as a patch",
		Long:    "Print the committed, uncommitted and untracked changes since the base. Paths are as `berth status` shows them.",
		Example: "  berth diff fix\n  berth diff fix src > work.patch",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			result, err := client.Call(ctx, host, protocol.ChangesDiff, protocol.PathsParams{Sandbox: args[0], Paths: args[1:]})
			err = report(c, result, err, printPatch)
			if err == nil && result.Truncated {
				return errors.New("the patch is cut off at 16 MiB; name fewer paths, or use `berth fetch` and git")
			}
			return err
		}),
	}))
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
