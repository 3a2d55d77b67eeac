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

// Task is the key for the user's own words.
const Task = "TASK"

// HasKey reports whether a template would use an argument with that key.
func HasKey(text, key string) bool {
	t := &Template{args: map[string]string{key: ""}}
	_ = t.split(text) // Parse reports what is wrong with it
	return slices.Contains(t.keys(), key)
}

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
	data = protocol.DecodeText(data)
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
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
	if err := t.split(text); err != nil {
		return nil, err
	}
	used := t.keys()
	missing := slices.DeleteFunc(slices.Clone(used), t.hasValue)
	if len(missing) > 0 {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt has no value for %s", strings.Join(missing, ", ")).
			WithHint(`give it with --arg %s=VALUE, or write \{{%[1]s}} to keep the braces`, missing[0])
	}
	t.Unused = slices.DeleteFunc(slices.Sorted(maps.Keys(t.args)), func(key string) bool { return slices.Contains(used, key) })
	return t, nil
}

func (t *Template) hasValue(key string) bool {
	_, given := t.args[key]
	return given || key == SourceBranch || key == TargetBranch
}

// split turns the text into parts. Code and comments hold no commands, and only those keys that have a value.
func (t *Template) split(text string) error {
	done := 0
	for _, code := range findCode(text) {
		before, written := text[done:code.start], text[code.start:code.stop]
		done = code.stop
		isCommand := code.isSpan && strings.HasSuffix(before, "!") && !strings.HasPrefix(written, "``") && !strings.Contains(written, "\n")
		if !isCommand {
			t.parts = append(append(t.parts, splitKeys(before, anyKey)...), splitKeys(written, t.hasValue)...)
			continue
		}
		c, err := parseCommand(strings.Trim(written, "`"), t.args)
		if err != nil {
			return err
		}
		t.parts = append(append(t.parts, splitKeys(strings.TrimSuffix(before, "!"), anyKey)...), part{command: c})
	}
	t.parts = append(t.parts, splitKeys(text[done:], anyKey)...)
	return nil
}

func anyKey(string) bool { return true }

func splitKeys(text string, isKey func(string) bool) (parts []part) {
	done := 0
	for _, at := range keyPattern().FindAllStringSubmatchIndex(text, -1) {
		next := part{key: text[at[2]:at[3]]}
		if text[at[0]] == '\\' {
			next = part{text: text[at[0]+1 : at[1]]}
		} else if !isKey(next.key) {
			continue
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
	if task := t.args[Task]; task != "" && slices.Contains(t.keys(), Task) {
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
