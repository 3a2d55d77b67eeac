package relocate

import (
	"bytes"
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/berth/berth/backends"
)

// syntax says how a file writes a path.
type syntax int

const (
	plain syntax = iota
	jsonText
	// source is Python or JavaScript, where a path stands in quotes of either kind.
	source
	shell
	yaml
	// pth has a path on each line, or Python code after "import".
	pth
	// depInfo is a rule for make, as rustc and C compilers write it.
	depInfo
)

var runsShell = regexp.MustCompile(`^#![^\n]*[/ ](ba|da|z|k)?sh\b`)

func syntaxOf(name string, content []byte) syntax {
	switch path.Ext(name) {
	case ".json", ".map", ".toml":
		return jsonText
	case ".py", ".js", ".cjs", ".mjs", ".ts", ".xsh":
		return source
	case ".yaml", ".yml":
		return yaml
	case ".pth":
		return pth
	case ".d":
		return depInfo
	case ".sh", ".csh", ".fish":
		return shell
	}
	if path.Base(name) == "activate" || runsShell.Match(content) {
		return shell
	}
	return plain
}

// writer builds the new content, and follows the quotes of its last line. The tools quote no path across lines.
type writer struct {
	syntax
	out       []byte
	lineStart int
	// quote is the quotation mark that is open, '#' in a comment, or 0.
	quote   byte
	escaped bool
}

func (w *writer) copyByte(c byte) {
	startsWord := len(w.out) == w.lineStart || strings.IndexByte(" \t", w.out[len(w.out)-1]) >= 0
	w.out = append(w.out, c)
	switch {
	case c == '\n':
		w.lineStart, w.quote, w.escaped = len(w.out), 0, false
	case w.escaped:
		w.escaped = false
	case c == '\\':
		w.escaped = w.quote != '\''
	case w.quote == 0 && (c == '\'' || c == '"' || c == '#' && startsWord):
		w.quote = c
	case c == w.quote && c != '#':
		w.quote = 0
	}
}

func (w *writer) splitsAtSpaces() bool {
	return w.quote == 0 && (w.syntax == shell || w.syntax == depInfo)
}

var (
	inSource      = strings.NewReplacer(`\`, `\\`, `'`, `\'`, `"`, `\"`, "\n", `\n`, "\r", `\r`)
	inShellDouble = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "$", `\$`, "`", "\\`")
)

// writePath writes a directory as its place needs it. It returns how many bytes of the text after it have been written too.
func (w *writer) writePath(dir string, after []byte) (taken int) {
	switch {
	case !strings.ContainsFunc(dir, needsEscape):
	case bytes.HasSuffix(w.out, []byte(fileURL)):
		dir = percentEncode(dir)
	case w.syntax == jsonText, w.syntax == yaml && w.quote == '"':
		dir = inJSON(dir)
	case w.syntax == source, w.syntax == pth && bytes.HasPrefix(w.out[w.lineStart:], []byte("import")):
		dir = inSource.Replace(dir)
	case w.quote == '#':
		dir = strings.ReplaceAll(dir, "\n", `\n`)
	case w.syntax == depInfo:
		dir = strings.ReplaceAll(dir, " ", `\ `)
	case w.syntax == shell && w.quote == '"':
		dir = inShellDouble.Replace(dir)
	case w.syntax == shell && w.quote == '\'':
		dir = strings.ReplaceAll(dir, "'", `'\''`)
	case w.syntax == shell:
		dir = backends.ShellQuote(dir)
	case w.syntax == yaml && w.quote == '\'':
		dir = strings.ReplaceAll(dir, "'", "''")
	case w.syntax == yaml && bytes.HasSuffix(w.out, []byte(" ")):
		// Quotes must go around the whole value or key.
		taken = len(restOfScalar.FindSubmatch(after)[1])
		dir = `"` + inJSON(dir+string(after[:taken])) + `"`
	}
	w.out = append(w.out, dir...)
	return taken
}

var restOfScalar = regexp.MustCompile(`^(.*?)(?:: | #|:?\r?\n|:?$)`)

func inJSON(text string) string {
	var quoted bytes.Buffer
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(text) // a string can always be encoded
	return quoted.String()[1 : quoted.Len()-len("\"\n")]
}

func percentEncode(text string) string {
	var encoded []byte
	for _, c := range []byte(text) {
		if isLiteral(rune(c)) {
			encoded = append(encoded, c)
		} else {
			encoded = fmt.Appendf(encoded, "%%%02X", c)
		}
	}
	return string(encoded)
}
