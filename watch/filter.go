package watch

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fsnotify/fsnotify"
)

const ignoreFile = ".gitignore"

// below is a path in the tree as seen from the directory, which is above it.
func (d *directory) below(name string) string {
	if d.path == "." {
		return name
	}
	return name[len(d.path)+1:]
}

// judge says of an entry of the directory whether git's rules ignore it, and whether it counts all the same.
func (d *directory) judge(name string, isDir bool) (ignored, counts bool) {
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
	if d.repo = nil; gitDirs != nil && len(t.repos) < maxRepos {
		d.repo, t.repos[d] = &repo{gitDirs: gitDirs}, true
		t.watchGitDirs(d.repo)
		d.repo.revise(t.globalRules)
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

// reviseRepos adds to dirty whatever a changed index or exclude file may bear on.
func (t *tree) reviseRepos(dirty map[string]fsnotify.Op) {
	t.readGlobalRules()
	for d := range t.repos {
		t.watchGitDirs(d.repo)
		rulesChanged, moved := d.repo.revise(t.globalRules)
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
