package watch

import (
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// rules are the lines of one ignore file, as gitignore(5) describes them.
type rules struct {
	text string
	list []rule
}

type rule struct {
	glob string
	// Every match begins and ends with these, which spares most names the glob.
	prefix, suffix string
	// anchored matches the whole path, and not only its last name.
	anchored, dirOnly, negated bool
}

// maxRules bounds the work that one file can cause for each path.
const maxRules = 10_000

// toGlob turns what git's patterns have, and lack, into the library's.
var toGlob = strings.NewReplacer(
	`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`, "[]", `[\]`, "[!]", `[!\]`,
	"[:alpha:]", "a-zA-Z", "[:digit:]", "0-9", "[:alnum:]", "a-zA-Z0-9", "[:lower:]", "a-z", "[:upper:]", "A-Z", "[:xdigit:]", "0-9a-fA-F", "[:space:]", " \t",
)

func parseRules(text string) rules {
	parsed := rules{text: text}
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
		trimmed := strings.TrimRight(line, " ")
		if escapes := len(trimmed) - len(strings.TrimRight(trimmed, `\`)); escapes%2 == 1 && trimmed != line {
			trimmed += " "
		}
		var r rule
		line, r.negated = strings.CutPrefix(trimmed, "!")
		line, r.dirOnly = strings.CutSuffix(line, "/")
		r.anchored, line = strings.Contains(line, "/"), strings.TrimPrefix(line, "/")
		if r.glob = toGlob.Replace(line); strings.HasSuffix(line, "/**") {
			r.glob += "/*" // it matches what is in a directory, and not the directory
		}
		if line == "" || trimmed[0] == '#' || !doublestar.ValidatePattern(r.glob) || len(parsed.list) == maxRules {
			continue
		}
		const special = `*?[]\`
		if r.prefix, r.suffix = line, line; strings.ContainsAny(line, special) {
			r.prefix, r.suffix = line[:strings.IndexAny(line, special)], strings.TrimPrefix(line[strings.LastIndexAny(line, special)+1:], "/")
		}
		parsed.list = append(parsed.list, r)
	}
	return parsed
}

// match takes a path from the file's directory. The last rule that matches decides.
func (rs *rules) match(name string, isDir bool) (ignored, decided bool) {
	if len(rs.list) == 0 {
		return false, false
	}
	base := name[strings.LastIndexByte(name, '/')+1:]
	for i := len(rs.list) - 1; i >= 0; i-- {
		r, subject := &rs.list[i], base
		if r.anchored {
			subject = name
		}
		if (isDir || !r.dirOnly) && strings.HasSuffix(subject, r.suffix) && strings.HasPrefix(subject, r.prefix) && doublestar.MatchUnvalidated(r.glob, subject) {
			return !r.negated, true
		}
	}
	return false, false
}
