package watch

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/fsnotify/fsnotify"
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
	"[:alpha:]", "a-zA-Z", "[:digit:]", "0-9", "[:alnum:]", "a-zA-Z0-9", "[:lower:]", "a-z",
	"[:upper:]", "A-Z", "[:xdigit:]", "0-9a-fA-F", "[:space:]", " \t",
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
		r.glob = toGlob.Replace(line)
		if strings.HasSuffix(line, "/**") {
			r.glob += "/*" // it matches what is in a directory, and not the directory
		}
		if line == "" || trimmed[0] == '#' || !doublestar.ValidatePattern(r.glob) || len(parsed.list) == maxRules {
			continue
		}
		const special = `*?[]\`
		r.prefix, r.suffix = line, line
		if strings.ContainsAny(line, special) {
			r.prefix = line[:strings.IndexAny(line, special)]
			r.suffix = strings.TrimPrefix(line[strings.LastIndexAny(line, special)+1:], "/")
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
		if (isDir || !r.dirOnly) && strings.HasSuffix(subject, r.suffix) && strings.HasPrefix(subject, r.prefix) &&
			doublestar.MatchUnvalidated(r.glob, subject) {
			return !r.negated, true
		}
	}
	return false, false
}

const ignoreFile = ".gitignore"

// below is a path in the tree as seen from the directory, which is above it.
func (d *directory) below(name string) string {
	if d.path == "." {
		return name
	}
	return name[len(d.path)+1:]
}

// classify reports whether git's rules ignore an entry of the directory, and whether its changes are reported. Those
// of an ignored file are if git tracks it.
func (d *directory) classify(name string, isDir bool) (ignored, counts bool) {
	if base := path.Base(name); base == ".git" || isOwnTemporary(base) {
		return true, false
	}
	// Nothing in an ignored directory can be taken back by a rule.
	decided := d.ignored && d.repo == nil
	ignored = decided
	top := d
	for ; top != nil; top = top.parent {
		if !decided {
			ignored, decided = top.rules.match(top.below(name), isDir)
		}
		if top.repo != nil {
			break
		}
	}
	if top == nil {
		return ignored, !ignored
	}
	if !decided {
		ignored, _ = top.repo.excludes.match(top.below(name), isDir)
	}
	return ignored, !ignored || top.repo.tracks(top.below(name), isDir)
}

// readRules reads a directory's ignore file and finds its repository, given which of the two it may have.
// If that changes anything, all below it must be listed again.
func (t *tree) readRules(d *directory, hasRules, hasGit bool) {
	text := ""
	// Git does not follow a link here.
	if name := path.Join(d.path, ignoreFile); hasRules {
		if info, err := t.root.Lstat(name); err == nil && info.Mode().IsRegular() {
			text = string(readFile(t.root, name, maxSmallFile))
		}
	}
	if text != d.rules.text {
		d.rules = parseRules(text)
		t.unlist(d)
	}
	var gitDirs []string
	if hasGit || t.spec.GitDirs[d.path] != nil {
		gitDirs = t.spec.gitDirsOf(d.path)
	}
	if (gitDirs == nil) == (d.repo == nil) && (d.repo == nil || slices.Equal(gitDirs, d.repo.gitDirs)) {
		return
	}
	t.unlist(d)
	delete(t.repos, d)
	d.repo = nil
	if gitDirs != nil && len(t.repos) < maxRepos {
		d.repo, t.repos[d] = &repo{gitDirs: gitDirs}, true
		t.watchGitDirs(d.repo)
		d.repo.reload(t.globalRules)
	}
}

const maxRepos = 1000

func (t *tree) watchGitDirs(r *repo) {
	for _, dir := range r.gitDirs {
		for _, dir := range []string{dir, filepath.Join(dir, "info")} {
			if !hasLinks(dir) {
				t.add(dir)
			}
		}
	}
}

// decidesRules is true of the names of the files outside the tree that the rules come from.
func (s Spec) decidesRules(base string) bool {
	return base == "index" || base == "exclude" || base == "info" || s.IgnoreFile != "" && base == filepath.Base(s.IgnoreFile)
}

func (t *tree) readGlobalRules() {
	if file, err := filepath.EvalSymlinks(t.spec.IgnoreFile); t.spec.IgnoreFile != "" && err == nil {
		t.add(filepath.Dir(t.spec.IgnoreFile))
		t.globalRules = string(readIn(filepath.Dir(file), filepath.Base(file), maxSmallFile))
	} else if info, err := os.Stat(filepath.Dir(t.spec.IgnoreFile)); t.spec.IgnoreFile != "" && err == nil && info.IsDir() {
		t.add(filepath.Dir(t.spec.IgnoreFile))
		t.globalRules = ""
	}
}

// reloadRepos adds to dirty whatever a changed index or exclude file may bear on.
func (t *tree) reloadRepos(dirty map[string]fsnotify.Op) {
	t.readGlobalRules()
	for d := range t.repos {
		t.watchGitDirs(d.repo)
		rulesChanged, moved := d.repo.reload(t.globalRules)
		if rulesChanged {
			t.unlist(d)
			dirty[d.path] |= 0
		}
		for _, name := range moved {
			if !filepath.IsLocal(name) {
				continue
			}
			for name = path.Join(d.path, name); name != d.path && name != "."; name = path.Dir(name) {
				dirty[name] |= 0
			}
		}
	}
}

// inGitDir reports whether a path lies below one.
func inGitDir(name string) bool {
	return strings.HasPrefix(name, ".git/") || strings.Contains(name, "/.git/")
}
