// Package prompt reads a prompt file: text with keys to fill in and commands to
// replace by their output. It runs nothing itself. What is filled in is never
// read again, so neither a value nor a command's output can add a command.
package prompt

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// MaxSize bounds a prompt, as it is given and once it is filled in.
const MaxSize = 8 << 20

// The keys that berth fills in.
const (
	SourceBranch = "SOURCE_BRANCH"
	TargetBranch = "TARGET_BRANCH"
)

// Template is a prompt that has been checked against its arguments.
type Template struct {
	parts []part
	args  map[string]string
	// Unused lists the arguments that it has no key for.
	Unused []string
}

// part is text, a key or a command.
type part struct {
	text, key string
	command   *command
}

// Literal is a prompt that is sent as it is.
func Literal(text string) *Template { return &Template{parts: []part{{text: text}}} }

// Decode reads a file as editors save it: UTF-8 or, with a byte order mark, UTF-16, and with any line ends.
func Decode(name string, data []byte) (string, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%s is not UTF-8 text", name).WithHint("save it as UTF-8")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data)), nil
}

var (
	keyName    = lazy.Regexp(`^[A-Za-z_]\w*$`)
	keyPattern = lazy.Regexp(`\\?\{\{[\pZ\t]*([A-Za-z_]\w*)[\pZ\t]*\}\}`)
)

// Parse checks a template against arguments that are written KEY=VALUE.
func Parse(text string, args []string) (*Template, error) {
	t := &Template{args: map[string]string{}}
	for _, arg := range args {
		key, value, ok := strings.Cut(arg, "=")
		switch {
		case !ok || !keyName().MatchString(key) || strings.ContainsRune(value, 0):
			return nil, protocol.Errorf(protocol.KindInvalidParams, "%q is not an argument for the prompt", key).
				WithHint("write KEY=VALUE, with letters, digits and '_' in the key")
		case key == SourceBranch || key == TargetBranch:
			return nil, protocol.Errorf(protocol.KindInvalidParams, "%s is built in, and cannot be given", key)
		}
		t.args[key] = value
	}
	for line := range strings.Lines(text) {
		if err := t.parseLine(line); err != nil {
			return nil, err
		}
	}
	used := t.keys()
	missing := slices.DeleteFunc(slices.Clone(used), func(key string) bool {
		_, given := t.args[key]
		return given || key == SourceBranch || key == TargetBranch
	})
	if len(missing) > 0 {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt has no value for %s", strings.Join(missing, ", ")).
			WithHint(`give it with --arg %s=VALUE, or write \{{%[1]s}} to keep the braces`, missing[0])
	}
	t.Unused = slices.DeleteFunc(slices.Sorted(maps.Keys(t.args)), func(key string) bool { return slices.Contains(used, key) })
	return t, nil
}

// parseLine passes over Markdown's code spans, so that `stop!` or `go` holds no command.
func (t *Template) parseLine(line string) error {
	done := 0
	for at := 0; at < len(line); {
		if line[at] != '`' {
			at++
			continue
		}
		ticks := len(line[at:]) - len(strings.TrimLeft(line[at:], "`"))
		length := strings.Index(line[at+ticks:], line[at:at+ticks])
		if length < 0 {
			at += ticks
			continue
		}
		end := at + 2*ticks + length
		if ticks == 1 && at > done && line[at-1] == '!' {
			c, err := parseCommand(line[at+1:end-1], t.args)
			if err != nil {
				return err
			}
			t.parts, done = append(append(t.parts, splitKeys(line[done:at-1])...), part{command: c}), end
		}
		at = end
	}
	t.parts = append(t.parts, splitKeys(line[done:])...)
	return nil
}

func splitKeys(text string) (parts []part) {
	done := 0
	for _, at := range keyPattern().FindAllStringSubmatchIndex(text, -1) {
		next := part{key: text[at[2]:at[3]]}
		if text[at[0]] == '\\' {
			next = part{text: text[at[0]+1 : at[1]]}
		}
		parts, done = append(parts, part{text: text[done:at[0]]}, next), at[1]
	}
	return append(parts, part{text: text[done:]})
}

func (t *Template) keys() (keys []string) {
	for _, p := range t.parts {
		if p.key != "" {
			keys = append(keys, p.key)
		} else if p.command != nil {
			keys = append(keys, p.command.keys...)
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

// Shell runs a script with more variables, and returns its output. shown is the command as the user wrote it.
type Shell func(script string, env protocol.Env, shown string) (string, error)

// Task is what the prompt asks for, in the user's own words: the argument TASK, or else its text without what commands would add.
func (t *Template) Task() string {
	if task := t.args["TASK"]; task != "" && slices.Contains(t.keys(), "TASK") {
		return task
	}
	var out strings.Builder
	for _, p := range t.parts {
		out.WriteString(p.text + t.args[p.key])
	}
	return strings.TrimSpace(out.String())
}

// Fill makes the prompt, and runs its commands in order.
func (t *Template) Fill(source, target string, run Shell) (string, error) {
	values := map[string]string{SourceBranch: source, TargetBranch: target}
	maps.Copy(values, t.args)
	var out strings.Builder
	for _, p := range t.parts {
		out.WriteString(p.text + values[p.key])
		if p.command != nil {
			output, err := run(p.command.script, p.command.env(values), p.command.written)
			if err != nil {
				return "", err
			}
			out.WriteString(strings.TrimRight(output, "\n"))
		}
		if out.Len() > MaxSize {
			return "", protocol.Errorf(protocol.KindInvalidParams, "the prompt comes to more than %d MiB", MaxSize>>20)
		}
	}
	return out.String(), nil
}

// command is a shell script in which each key has become a variable, so that the shell never reads a value as code.
type command struct {
	written, script string
	keys            []string
}

func variable(key string) string { return "BERTH_ARG_" + key }

func (c *command) env(values map[string]string) (env protocol.Env) {
	for _, key := range c.keys {
		env = env.With(variable(key) + "=" + values[key])
	}
	return env
}

var wholeNumber = lazy.Regexp(`^-?\d+$`)

func parseCommand(written string, args map[string]string) (*command, error) {
	c := &command{written: written}
	var q quoting
	for _, p := range splitKeys(written) {
		if p.key == "" {
			q.scan(p.text)
			c.script += p.text
			continue
		}
		c.keys = append(c.keys, p.key)
		switch reference := "${" + variable(p.key) + "}"; {
		case strings.Contains(string(q), string(inSum)):
			// Some shells run commands that they find in a number.
			if value, given := args[p.key]; !wholeNumber().MatchString(value) && (given || p.key == SourceBranch || p.key == TargetBranch) {
				return nil, protocol.Errorf(protocol.KindInvalidParams, "%s is used in a sum, and must be a whole number", p.key)
			}
			c.script += reference
		case q.innermost() == '\'':
			c.script += `'"` + reference + `"'`
		case q.innermost() == '"':
			c.script += reference
		default:
			c.script += `"` + reference + `"`
		}
	}
	return c, nil
}

// quoting is the stack of what a shell has open: quotes, parentheses and sums.
type quoting []byte

const inSum = '+'

func (q quoting) innermost() byte {
	if len(q) == 0 {
		return 0
	}
	return q[len(q)-1]
}

func (q *quoting) scan(text string) {
	for i := 0; i < len(text); i++ {
		switch c, in := text[i], q.innermost(); {
		case c == in && (c == '\'' || c == '"'), c == ')' && (in == '(' || in == inSum):
			*q = (*q)[:len(*q)-1]
		case in == '\'':
		case c == '\\':
			i++
		case strings.HasPrefix(text[i:], "$(("):
			*q, i = append(*q, inSum, inSum), i+2
		case strings.HasPrefix(text[i:], "$("):
			*q, i = append(*q, '('), i+1
		case in != '"' && (c == '\'' || c == '"' || c == '('):
			*q = append(*q, c)
		}
	}
}
