package cli

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/charmbracelet/x/ansi"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// printable escapes whatever could steer a terminal, since a sandbox chooses
// file names and the text of its errors.
func printable(text string) string { return printableKeeping(text, "") }

func printableKeeping(text, kept string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) || strings.ContainsRune(kept, r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// printHint keeps a hint's own lines, which set off a command to paste.
func printHint(hint string) string {
	return strings.ReplaceAll(printableKeeping(hint, "\n"), "\n", "\n  ")
}

func printError(err error) {
	flat := protocol.AsError(err)
	line := printable(strings.NewReplacer(".\n", ". ", "\n", "; ").Replace(flat.Message))
	if flat.Hint != "" {
		line = strings.TrimSuffix(line, ".") + "; " + printHint(flat.Hint)
	}
	fmt.Fprintf(os.Stderr, "%sberth: %s\n", clearLine(), line)
	for _, detail := range flat.Details {
		fmt.Fprintf(os.Stderr, "  | %s\n", printable(detail))
	}
}

func printWarning(message string) { printNote("warning: %s", message) }

func printNote(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%sberth: %s\n", clearLine(), printable(fmt.Sprintf(format, args...)))
}

func printJSON(v any) error { return json.NewEncoder(os.Stdout).Encode(v) }

// printTable aligns rows of cells.
func printTable(rows [][]string) { writeTable(os.Stdout, rows) }

func writeTable(out io.Writer, rows [][]string) {
	// A tabwriter writes each cell by itself.
	buffered := bufio.NewWriterSize(out, 64<<10)
	table := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	_, _ = table.Flush(), buffered.Flush() // as with any print, a closed stdout ends the program by itself
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

func showsProgress() bool { return isTerminal(os.Stderr) && os.Getenv("TERM") != "dumb" }

func clearLine() string {
	if showsProgress() {
		return "\r\x1b[K"
	}
	return ""
}

// showNotifications prints the host's warnings, and on a terminal its progress.
func showNotifications(host *client.Client) {
	client.On(host, protocol.ShowMessage, func(m protocol.MessageParams) { printWarning(m.Message) })
	if !showsProgress() {
		return
	}
	client.On(host, protocol.Progress, func(p protocol.ProgressParams) {
		if p.Value.Percentage > 0 {
			p.Value.Message += fmt.Sprintf(" %d%%", p.Value.Percentage)
		}
		printProgress(p.Value.Message)
	})
}

// printProgress keeps to one line of the terminal, which the next takes over.
func printProgress(message string) {
	width, _, err := term.GetSize(int(os.Stderr.Fd()))
	if err != nil || width < 2 {
		width = 80
	}
	fmt.Fprint(os.Stderr, clearLine(), ansi.Truncate(printable(message), width-1, ""))
}

// withOptionalName lets the user leave out a command's first argument, the sandbox, which findName then supplies.
// following is the number of arguments that must come after that name.
func (c *cli) withOptionalName(cmd *cobra.Command, following int, among protocol.ListParams) *cobra.Command {
	check, run := cmd.Args, cmd.RunE
	lacksName := func(cmd *cobra.Command, args []string) bool {
		// If nothing comes before --, every argument belongs to the command to run, or is a path.
		return len(args) == following || cmd.ArgsLenAtDash() == 0 && strings.Contains(cmd.Use, "-- ")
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

// askLine is readAnswer with an empty answer at the end of the input.
func askLine(ctx context.Context, question string) (string, error) {
	answer, err := readAnswer(ctx, question)
	if errors.Is(err, io.EOF) {
		return "", nil
	}
	return answer, err
}

// readAnswer reads no more than one line, since a command may want the rest.
func readAnswer(ctx context.Context, question string) (string, error) {
	fmt.Fprint(os.Stderr, clearLine(), question)
	answer := make(chan []byte, 1)
	// If ctx ends first, this ends with the program.
	go func() {
		var line []byte
		for next := make([]byte, 1); !bytes.HasSuffix(line, []byte("\n")); line = append(line, next[0]) {
			if n, _ := os.Stdin.Read(next); n == 0 {
				break
			}
		}
		answer <- line
	}()
	select {
	case line := <-answer:
		if len(line) == 0 {
			return "", io.EOF
		}
		return strings.TrimSpace(string(line)), nil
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
