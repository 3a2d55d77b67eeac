package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// changeVerbs show a sandbox's work, and land or reject it.
type changeVerbs struct{ *cli }

func (c changeVerbs) commands() []*cobra.Command {
	return []*cobra.Command{c.status(), c.diff(), c.discard(), c.merge(), c.apply(), c.push(), c.update()}
}

func (c changeVerbs) status() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "status NAME",
		Short:   "List the commits and changes that a sandbox would land",
		Example: "  berth status fix",
		RunE:    request(c.cli, protocol.ChangesList, sandboxArg, printStatus),
	}))
}

func printStatus(result protocol.ChangesResult) {
	printWork(result.Commits, result.Changes)
	if len(result.Commits)+len(result.Changes) == 0 {
		fmt.Println("no changes")
	} else {
		printNote("revision %s", result.Revision)
	}
	if result.Truncated {
		printWarning("there is more than is listed")
	}
	for _, overlap := range result.Overlaps {
		fmt.Println("overlap", describeOverlap(overlap))
	}
	if result.Operation != nil {
		fmt.Println("unfinished", printable(result.Operation.Kind))
	}
	for _, check := range result.Checks {
		fmt.Println("check", describeCheck(check))
	}
	for _, command := range result.Unchecked {
		fmt.Println("check not run:", printable(command))
	}
	for _, problem := range result.Problems {
		printWarning(problem.Message + "; " + problem.Hint)
	}
	printAlerts(result.Alerts...)
	for _, note := range result.Notes {
		printWarning(note)
	}
}

func describeCheck(check protocol.CheckResult) string {
	if check.ExitCode != 0 {
		return fmt.Sprintf("failed with %d: %s", check.ExitCode, printable(check.Command))
	}
	return "passed: " + printable(check.Command)
}

func printWork(commits []protocol.Commit, changes []protocol.FileChange) {
	var rows [][]string
	for _, commit := range commits {
		if commit.Repository != "" {
			commit.Subject += " (" + commit.Repository + ")"
		}
		rows = append(rows, []string{"commit", commit.SHA[:min(len(commit.SHA), 12)], commit.Subject})
	}
	printTable(rows)
	rows = nil
	for _, change := range changes {
		detail := fmt.Sprintf("+%d -%d", change.Added, change.Removed)
		if change.Binary {
			detail = "binary"
		} else if change.Uncounted {
			detail = "not counted"
		}
		if change.Uncommitted {
			detail += ", uncommitted"
		}
		if change.Conflicted {
			detail += ", conflict"
		}
		if change.From != "" {
			change.Path = change.From + " -> " + change.Path
		}
		rows = append(rows, []string{string(change.Kind), change.Path, detail})
	}
	printTable(rows)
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

const pathsHelp = "A path is no pattern. It starts at the current directory, or with :/ at the top of the project."

func (c changeVerbs) diff() *cobra.Command {
	var params protocol.DiffParams
	var noPager bool
	cmd := &cobra.Command{
		Use:     "diff NAME [PATH...]",
		Short:   "Print what a sandbox would land, as a patch",
		Long:    "Print what the committed, uncommitted and untracked work would change in the target as it is now. " + pathsHelp,
		Example: "  berth diff fix\n  berth diff fix src > work.patch\n  berth diff fix --stat --against other",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) (err error) {
			params.Sandbox = args[0]
			if params.Paths, err = c.pathsInside(ctx, host, args[0], args[1:]); err != nil {
				return err
			}
			if !c.json && !params.Stat {
				return withPatch(ctx, host, params, func(patch io.Reader, result protocol.DiffResult) error {
					if noPager {
						result.Pager = nil
					}
					return printPatch(patch, result.Pager)
				})
			}
			result, err := client.Call(ctx, host, protocol.ChangesDiff, params)
			if err := report(c.cli, result, err, printStat); err != nil || !result.Truncated {
				return err
			}
			return errors.New("the patch is cut off at 16 MiB; name fewer paths, or leave out --json")
		}),
	}
	cmd.Flags().BoolVar(&params.Stat, "stat", false, "list the files with their line counts instead")
	cmd.Flags().StringVar(&params.Against, "against", "", "compare with the `OTHER` sandbox, or take that branch as the target")
	cmd.Flags().StringVar(&params.From, "from", "", "print only what has changed since this `CHECKPOINT`")
	cmd.Flags().StringVar(&params.Run, "run", "", "print only what changed during this `RUN`")
	cmd.Flags().BoolVar(&noPager, "no-pager", false, "print to the terminal without your pager")
	return c.withJSON(c.onSandbox(cmd))
}

func printStat(result protocol.DiffResult) {
	printWork(nil, result.Changes)
	added, removed, files := 0, 0, "files"
	for _, change := range result.Changes {
		added, removed = added+change.Added, removed+change.Removed
	}
	if len(result.Changes) == 1 {
		files = "file"
	}
	if len(result.Changes) > 0 {
		fmt.Printf("%d %s changed, +%d -%d\n", len(result.Changes), files, added, removed)
	}
}

// withPatch has the host write a patch to a file, so that one of any size costs no memory.
func withPatch(ctx context.Context, host *client.Client, params protocol.DiffParams, use func(io.Reader, protocol.DiffResult) error) error {
	dir, err := os.MkdirTemp("", "berth-diff-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if params.Output, err = filepath.Abs(filepath.Join(dir, "patch")); err != nil {
		return err
	}
	result, err := client.Call(ctx, host, protocol.ChangesDiff, params)
	if err != nil {
		return err
	}
	patch, err := os.Open(params.Output)
	if err != nil {
		return err
	}
	defer patch.Close()
	// A reader that leaves early ends this program on the spot.
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return use(patch, result)
}

var patchColours = map[byte]string{'+': "32", '-': "31", '@': "36", 'd': "1"}

func showsColour() bool { return isTerminal(os.Stdout) && os.Getenv("NO_COLOR") == "" }

// printPatch is exact, except on a terminal, where a file must not be able to steer the screen.
func printPatch(patch io.Reader, pager []string) error {
	if !isTerminal(os.Stdout) {
		_, err := io.Copy(os.Stdout, patch)
		return err
	}
	lines := bufio.NewReader(patch)
	if _, err := lines.Peek(1); err != nil || len(pager) == 0 {
		return showPatch(os.Stdout, lines)
	}
	cmd := exec.Command(pager[0], pager[1:]...)
	// These are the defaults that git gives a pager. A later entry, of the user's, wins.
	cmd.Env = append([]string{"LESS=FRX", "LV=-c"}, os.Environ()...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = "/", os.Stdout, os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	// Ctrl-C is the pager's, which would be left on the terminal if this program ended first.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	if err := cmd.Start(); err != nil {
		return err
	}
	_ = showPatch(input, lines) // the user may quit before the end
	_ = input.Close()
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() >= 126 {
		return fmt.Errorf("run the pager %s: %w", pager[len(pager)-1], err)
	}
	return nil
}

func showPatch(to io.Writer, lines *bufio.Reader) error {
	out, colour := bufio.NewWriter(to), showsColour()
	for {
		line, err := lines.ReadString('\n')
		if line != "" {
			if _, err := fmt.Fprintln(out, showPatchLine(line, colour)); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return out.Flush()
		}
		if err != nil {
			return err
		}
	}
}
