// Package relocate rewrites the absolute paths that package managers leave in what they install, so that a copy works
// in another directory. It reads and writes no files.
package relocate

import (
	"bytes"
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/berth/berth/backends"
)

// Move is a directory that is at another path in the copy. Both are absolute and clean. One that lacks either is ignored.
type Move struct{ From, To string }

// longestFirst puts a directory before those that hold it.
func longestFirst(moves []Move) []Move {
	moves = slices.DeleteFunc(slices.Clone(moves), func(m Move) bool { return m.From == "" || m.To == "" })
	slices.SortStableFunc(moves, func(a, b Move) int { return cmp.Compare(len(b.From), len(a.From)) })
	return moves
}

// Link returns the target of a symbolic link, or any other path, after the moves.
func Link(target string, moves []Move) string {
	for _, move := range longestFirst(moves) {
		if rest, ok := strings.CutPrefix(target, move.From); ok && (rest == "" || rest[0] == '/') {
			return move.To + rest
		}
	}
	return target
}

// Mentions reports whether content is text that holds one of the paths, in any of the spellings that File knows.
func Mentions(content []byte, from []string) bool {
	for _, dir := range from {
		if dir == "" || !bytes.Contains(content, literalStart(dir)) {
			continue
		}
		if isBinary(content) {
			return false
		}
		p := compile(dir)
		for i := range content {
			if end := p.match(content, i); end > 0 && endsPath(content[end:], true) {
				return true
			}
		}
	}
	return false
}

// File returns the content of a file after the moves. Its name and its first line tell how a path is written in it.
// Content that is not text stays as it is.
func File(name string, content []byte, moves []Move) []byte {
	moves = slices.DeleteFunc(longestFirst(moves), func(m Move) bool { return !bytes.Contains(content, literalStart(m.From)) })
	if len(moves) == 0 || isBinary(content) {
		return content
	}
	header, body := pythonHeader(name, string(content), moves)
	w := writer{syntax: syntaxOf(name, content), out: []byte(header)}
	if header != "" {
		content, w.syntax = []byte(body), source
	}
	patterns := make([]pattern, len(moves))
	for i, move := range moves {
		patterns[i] = compile(move.From)
	}
next:
	for i := 0; i < len(content); {
		for m, p := range patterns {
			if end := p.match(content, i); end > 0 && endsPath(content[end:], w.splitsAtSpaces()) {
				i = end + w.writePath(moves[m].To, content[end:])
				continue next
			}
		}
		w.copyByte(content[i])
		i++
	}
	return w.out
}

func isBinary(content []byte) bool { return bytes.IndexByte(content, 0) >= 0 }

// isLiteral reports whether every syntax writes a character as it is.
func isLiteral(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '/' || r == '.' || r == '_' || r == '-'
}

func needsEscape(r rune) bool { return !isLiteral(r) }

// literalStart returns as much of a path as all its spellings begin with.
func literalStart(dir string) []byte {
	if i := strings.IndexFunc(dir, needsEscape); i >= 0 {
		dir = dir[:i]
	}
	return []byte(dir)
}

// pattern finds a directory. Tools differ in which characters they escape, so each character may be in any spelling.
type pattern struct {
	start []byte
	// rest is nil if start is the whole path.
	rest *regexp.Regexp
}

func compile(dir string) pattern {
	p := pattern{start: literalStart(dir)}
	if len(p.start) == len(dir) {
		return p
	}
	expression := "^"
	for rest := dir[len(p.start):]; rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		expression += spellings(r, rest[:size])
		rest = rest[size:]
	}
	p.rest = regexp.MustCompile(expression)
	return p
}

// spellings returns a regular expression for a character, which is those bytes in the path.
func spellings(r rune, encoded string) string {
	itself := regexp.QuoteMeta(string(r))
	if isLiteral(r) {
		return itself
	}
	unicodeEscape := fmt.Sprintf(`\\U%08x|`, r)
	for _, unit := range utf16.AppendRune(nil, r) {
		unicodeEscape += fmt.Sprintf(`\\u%04x`, unit)
	}
	others := map[rune]string{'\'': `'\\''|'"'"'|''|`, '\n': `\\n|`, '\t': `\\t|`}[r]
	return `(?:` + others + `(?i:` + percentEncode(encoded) + `|` + unicodeEscape + `)|\\?` + itself + `)`
}

// match returns where the directory ends if it begins at content[i], and otherwise 0.
func (p pattern) match(content []byte, i int) (end int) {
	if content[i] != '/' || !bytes.HasPrefix(content[i:], p.start) || !startsPath(content[:i]) {
		return 0
	}
	end = i + len(p.start)
	if p.rest == nil {
		return end
	}
	if rest := p.rest.Find(content[end:]); rest != nil {
		return end + len(rest)
	}
	return 0
}

const fileURL = "file://"

// startsPath reports whether a slash after that text begins a path, rather than continuing one.
func startsPath(before []byte) bool {
	return len(before) == 0 || strings.IndexByte(" \t\r\n\"'`=:;,([!>", before[len(before)-1]) >= 0 ||
		bytes.HasSuffix(before, []byte(fileURL)) || string(before) == "\ufeff"
}

// endsPath reports whether a directory's name ends before that text. Where spaces do not split, "app copy" is not "app".
func endsPath(after []byte, splitsAtSpaces bool) bool {
	if bytes.HasPrefix(after, []byte(`'\''`)) || bytes.HasPrefix(after, []byte(`'"'"'`)) {
		return false
	}
	return len(after) == 0 || strings.IndexByte("/\r\n\"'`:<", after[0]) >= 0 || splitsAtSpaces && strings.IndexByte(" \t;)", after[0]) >= 0
}

const (
	// Between these stands the interpreter, in a header that both sh and Python can read. pip and uv write the same.
	wrapperStart, wrapperEnd = "#!/bin/sh\n'''exec' ", " \"$0\" \"$@\"\n' '''\n"
	pythonBeside             = `"$(dirname -- "$(realpath -- "$0")")/python"`
	// maxFirstLine is what older kernels read of a script.
	maxFirstLine = 127
)

// Script is File for nothing but the lines that choose the interpreter of a Python script.
func Script(name, text string, moves []Move) string {
	header, body := pythonHeader(name, text, longestFirst(moves))
	return header + body
}

var pythonInBin = regexp.MustCompile(`^(.*/bin/python[0-9.]*t?)( -\w+)?\r?$`)

// pythonHeader returns new first lines for a script whose Python moves, and the rest of it. Otherwise all is the body.
func pythonHeader(name, text string, moves []Move) (header, body string) {
	inBin := path.Base(path.Dir(name)) == "bin"
	if rest, ok := strings.CutPrefix(text, wrapperStart); ok && inBin {
		command, body, isWrapped := strings.Cut(rest, wrapperEnd)
		hasMoved := slices.ContainsFunc(moves, func(m Move) bool { return Mentions([]byte(command), []string{m.From}) })
		if isWrapped && hasMoved && strings.Contains(command, "/bin/python") {
			return wrapperStart + pythonBeside + wrapperEnd, body
		}
	}
	first, body, _ := strings.Cut(text, "\n")
	command, isScript := strings.CutPrefix(first, "#!")
	if !isScript {
		return "", text
	}
	parts := pythonInBin.FindStringSubmatch(command)
	if parts == nil {
		return "", text
	}
	python, flags := Link(parts[1], moves), parts[2]
	switch line := "#!" + python + flags; {
	case python == parts[1]:
		return "", text
	// This is better where it works: after the wrapper's string, a script cannot have both a docstring and a __future__ import.
	case len(line) <= maxFirstLine && !strings.ContainsAny(python, " \t\r\n"):
		return line + "\n", body
	case inBin:
		return wrapperStart + pythonBeside + flags + wrapperEnd, body
	}
	return wrapperStart + backends.ShellQuote(python) + flags + wrapperEnd, body
}
