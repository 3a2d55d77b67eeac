package cli

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/term"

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
	lines := strings.Split(hint, "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	return strings.Join(lines, "\n  ")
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
