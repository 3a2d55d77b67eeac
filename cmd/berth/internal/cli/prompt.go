package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// withOptionalName lets the user leave out a command's first argument, the sandbox, which findName then supplies.
// following is the number of arguments that must come after that name.
func (c *cli) withOptionalName(cmd *cobra.Command, following int, among protocol.ListParams) *cobra.Command {
	check, run := cmd.Args, cmd.RunE
	lacksName := func(cmd *cobra.Command, args []string) bool {
		// If nothing comes before --, every argument belongs to the command to run.
		return len(args) == following || cmd.ArgsLenAtDash() == 0 && strings.Contains(cmd.Use, "-- COMMAND")
	}
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if lacksName(cmd, args) {
			args = append([]string{""}, args...)
		}
		return check(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !lacksName(cmd, args) {
			return run(cmd, args)
		}
		var name string
		if err := c.connected(func(ctx context.Context, host *client.Client, _ []string) (err error) {
			name, err = c.findName(ctx, host, among)
			return err
		})(cmd, nil); err != nil {
			return err
		}
		if name == "" {
			return protocol.AsError(check(cmd, nil)).WithHint("see `%s --help`", cmd.CommandPath())
		}
		return run(cmd, append([]string{name}, args...))
	}
	return cmd
}

// findName returns the sandbox whose worktree the user is in, or else the one that they pick, or else "".
func (c *cli) findName(ctx context.Context, host *client.Client, among protocol.ListParams) (string, error) {
	list, err := client.Call(ctx, host, protocol.SandboxList, among)
	if err != nil {
		return "", err
	}
	// A directory that cannot be found is in no worktree.
	dir, _ := filepath.Abs(c.dir)
	dir, _ = filepath.EvalSymlinks(dir)
	holdsDir := func(s protocol.Sandbox) bool {
		return s.Checkout == protocol.CheckoutWorktree && !among.Removed && backends.Within(dir, s.HostPath)
	}
	if i := slices.IndexFunc(list.Sandboxes, holdsDir); i >= 0 {
		return list.Sandboxes[i].Name, nil
	}
	// A submodule of a worktree is another project.
	if len(list.Sandboxes) == 0 && !among.Removed {
		all, err := client.Call(ctx, host, protocol.SandboxList, protocol.ListParams{All: true})
		if i := slices.IndexFunc(all.Sandboxes, holdsDir); i >= 0 {
			return all.Sandboxes[i].ID, err
		}
	}
	if len(list.Sandboxes) == 0 || !canAsk() {
		return "", nil
	}
	return pick(ctx, list.Sandboxes)
}

func pick(ctx context.Context, sandboxes []protocol.Sandbox) (string, error) {
	slices.SortStableFunc(sandboxes, func(a, b protocol.Sandbox) int { return b.LastUsedAt.Compare(a.LastUsedAt) })
	var rows [][]string
	for i, s := range sandboxes {
		rows = append(rows, []string{
			fmt.Sprintf("%3d", i+1), s.Name, string(s.State), cmp.Or(s.Branch, string(s.Checkout)), ago(s.LastUsedAt),
		})
	}
	writeTable(os.Stderr, rows)
	for {
		answer, err := askLine(ctx, "Which sandbox? (a number or a name) ")
		if err != nil || answer == "" {
			return "", cmp.Or(err, error(exitError{code: exitFailure}))
		}
		chosen := slices.DeleteFunc(slices.Clone(sandboxes), func(s protocol.Sandbox) bool { return !strings.HasPrefix(s.Name, answer) })
		if n, err := strconv.Atoi(answer); err == nil && n >= 1 && n <= len(sandboxes) {
			chosen = sandboxes[n-1 : n]
		} else if i := slices.IndexFunc(chosen, func(s protocol.Sandbox) bool { return s.Name == answer }); i >= 0 {
			chosen = chosen[i : i+1]
		}
		if len(chosen) != 1 {
			continue
		}
		// Several removed sandboxes may have the same name.
		if chosen[0].State == protocol.StateRemoved {
			return chosen[0].ID, nil
		}
		return chosen[0].Name, nil
	}
}

func canAsk() bool { return isTerminal(os.Stdin) && isTerminal(os.Stderr) }

// askLine reads no more than the answer, since a command may want the rest. At the end of the input the answer is empty.
func askLine(ctx context.Context, question string) (string, error) {
	fmt.Fprint(os.Stderr, clearLine(), question)
	answer := make(chan string, 1)
	// If ctx ends first, this ends with the program.
	go func() {
		var line []byte
		for next := make([]byte, 1); ; line = append(line, next[0]) {
			if n, _ := os.Stdin.Read(next); n == 0 || next[0] == '\n' {
				answer <- strings.TrimSpace(string(line))
				return
			}
		}
	}()
	select {
	case text := <-answer:
		return text, nil
	case <-ctx.Done():
		fmt.Fprintln(os.Stderr)
		return "", exitError{code: exitFailure}
	}
}

// confirm asks a question whose answer is no by default, and without a terminal.
func confirm(ctx context.Context, question string) (bool, error) {
	if !canAsk() {
		return false, nil
	}
	answer, err := askLine(ctx, question+" [y/N] ")
	return strings.EqualFold(answer, "y") || strings.EqualFold(answer, "yes"), err
}
