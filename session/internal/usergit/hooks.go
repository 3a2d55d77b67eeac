package usergit

import (
	"bytes"
	"context"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// These bound what is copied of one directory of hooks.
const (
	maxHookFiles, maxHookDepth = 500, 4
	maxHookBytes               = 2 * maxFile
)

// hookNames are those of githooks(5) that run in a work tree.
var hookNames = strings.Fields(`applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
	post-commit pre-rebase post-checkout post-merge pre-push reference-transaction pre-auto-gc post-rewrite sendemail-validate
	post-index-change`)

var (
	scriptName = lazy.Regexp(`\.(sh|bash|zsh|py|rb|pl|[cm]?js)$|^\.gitignore$`)
	// lfsHook matches one that git-lfs has written, and writes inside too if it is there.
	lfsHook = lazy.Regexp(`^#!/bin/sh\ncommand -v git-lfs .*\ngit lfs [\w-]+ "\$@"\n?$`)
	// installed matches the places that set-up fills.
	installed = lazy.Regexp(`(^|/)(node_modules|\.?venv|vendor)/`)
)

func isScript(name string, file File) bool {
	return file.Executable || bytes.HasPrefix(file.Content, []byte("#!")) || scriptName().MatchString(path.Base(name))
}

// hookFile is one in a directory of hooks, with the path that it has on the host without links.
type hookFile struct {
	File
	source string
}

// readHooks returns the hooks in a host directory and what they may need beside them, by their paths in it. Scripts are always
// taken. Other files are only if the directory is there for hooks alone, and lies in no work tree, where they may be secrets.
// Nothing is copied by way of a link in a work tree. If that leads to a script in the tree, the sandbox gets a link to its own.
func (s *Setup) readHooks(dir string) map[string]hookFile {
	top, files, room := s.resolve(dir), map[string]hookFile{}, maxHookBytes
	if link := s.linkInTree(dir); link != "" {
		s.leaveOutLink(link)
		return files
	}
	isWholeTree := slices.ContainsFunc(s.Repos, func(r Repo) bool { return r.Tree == top })
	isInTree := s.isInTree(top)
	isDedicated := strings.Contains(strings.ToLower(filepath.Base(dir)), "hook")
	visited := 0
	var walk func(below string, depth int)
	walk = func(below string, depth int) {
		entries, _ := os.ReadDir(filepath.Join(top, below)) // none for a file
		// Git's own hooks come first, so that no bound keeps them out.
		slices.SortStableFunc(entries, func(a, b os.DirEntry) int {
			return slices.Index(hookNames, b.Name()) - slices.Index(hookNames, a.Name())
		})
		for _, entry := range entries {
			name := path.Join(below, entry.Name())
			if visited++; visited > maxHookFiles || strings.HasSuffix(name, ".sample") || entry.Name() == ".git" {
				continue
			}
			if isWholeTree && !slices.Contains(hookNames, name) {
				continue
			}
			source, link := s.resolve(filepath.Join(top, name)), s.linkInTree(filepath.Join(top, name))
			if link != "" && !s.isInTree(source) {
				s.leaveOutLink(link)
				continue
			}
			file, isFile := s.read(source)
			isPlain := backends.Within(source, top) && (isDedicated && !isInTree && entry.Name()[0] != '.' || slices.Contains(hookNames, name))
			switch {
			case link != "" && !isFile:
				s.leaveOutLink(link)
			case link != "":
				if isScript(name, file) {
					files[name] = hookFile{File{Link: s.relocate(source)}, source}
				}
			case !isFile && source != "" && depth < maxHookDepth && entry.Name() != "node_modules":
				walk(name, depth+1)
			case isFile && (isPlain || isScript(name, file)) && len(file.Content) <= room && !lfsHook().Match(file.Content):
				room -= len(file.Content)
				file.Content = []byte(s.relocate(string(file.Content)))
				files[name] = hookFile{file, source}
			}
		}
	}
	if top != "" && top != s.resolve(s.Caller.Env.Get("HOME")) {
		walk("", 0)
	}
	return files
}

// leaveOutLink notes a link in a work tree that readHooks has not followed.
func (s *Setup) leaveOutLink(link string) {
	if !slices.Contains(s.unfollowed, link) {
		s.unfollowed = append(s.unfollowed, link)
	}
	s.leaveOut("git hooks", unfollowedDetail(link),
		"track what the hooks need, or put it in their directory itself, and run `"+s.recreateHint()+"`")
}

func unfollowedDetail(links ...string) string {
	return "your git hooks get no copy of what lies behind a link in your tree: " + fileset.Summary(links)
}

// carryHooksPath returns core.hooksPath as the sandbox gets it. A directory outside the work tree is copied to Dir.
func (in scope) carryHooksPath(setting git.Setting) (string, bool) {
	dir := in.hostPath(setting.Value)
	if dir == "" || dir == os.DevNull || setting.Value == "" {
		return setting.Value, true
	}
	if r := in.repo; r != nil {
		below, inTree := r.below(dir)
		switch {
		case in.Shared && (inTree || backends.Within(dir, r.Host.Dir)):
			return setting.Value, true
		case inTree:
			return below, true
		case dir == filepath.Join(r.Host.Dir, "hooks"):
			return r.InsideGitDir + "/hooks", true
		}
	}
	if !in.isOwn(setting) {
		in.leaveOut("git hooks", "core.hooksPath is left out, since a sandbox could have set it",
			"look at "+setting.File+", remove the sandboxes that can write it, and run `berth recreate "+in.Name+"`")
		return "", false
	}
	top := withScripts(dir)
	for name, file := range in.readHooks(top) {
		in.files[path.Join(in.dir, "hooks", name)] = file.File
	}
	return in.dir + "/hooks" + dir[len(top):], true
}

// withScripts is the directory to copy for one of hooks. Husky's has only stubs, which call the scripts in the one above.
func withScripts(dir string) string { return strings.TrimSuffix(dir, "/_") }

// linkedHooks returns the setting for a shared repository whose own hooks are links to places that the sandbox does not have.
func (in scope) linkedHooks() git.Config {
	r := in.repo
	if !in.Shared || r == nil || in.settings.Config().Get("core.hookspath") != "" {
		return nil
	}
	files := in.readHooks(filepath.Join(r.Host.Dir, "hooks"))
	isShown := func(file hookFile) bool { return backends.WithinAny(file.source, []string{r.Tree, r.Host.Dir}) }
	if !slices.ContainsFunc(slices.Collect(maps.Values(files)), func(file hookFile) bool { return !isShown(file) }) {
		return nil
	}
	for name, file := range files {
		if isShown(file) {
			file.File = File{Link: file.source}
		}
		in.files[path.Join(in.dir, "hooks", name)] = file.File
	}
	return git.Config{{"core.hookspath", in.dir + "/hooks"}}
}

// hooksDir is where the user's git looks for the hooks of the i-th repository.
func (s *Setup) hooksDir(i int) string {
	r := &s.Repos[i]
	if value := r.Settings.Config().Get("core.hookspath"); value != "" {
		return scope{Setup: s, repo: r}.hostPath(value)
	}
	return filepath.Join(r.Host.Dir, "hooks")
}

// hookFiles returns those of the i-th repository that belong in its git directory and its work tree, by their paths inside.
// The former count beside a core.hooksPath too, since hooks there often call them.
func (s *Setup) hookFiles(i int) map[string]hookFile {
	r, files := s.Repos[i], map[string]hookFile{}
	if s.Shared {
		return files
	}
	for name, file := range s.readHooks(filepath.Join(r.Host.Dir, "hooks")) {
		files[path.Join(r.InsideGitDir, "hooks", name)] = file
		if _, inTree := r.below(file.source); inTree {
			s.relocate(file.source) // it may become a link to the sandbox's own file
		}
	}
	if below, inTree := r.below(s.hooksDir(i)); inTree {
		below = withScripts(below)
		for name, file := range s.readHooks(filepath.Join(r.Tree, below)) {
			files[path.Join(r.InsideTree, below, name)] = file
		}
	}
	return files
}

// tracked returns what the user's index has at or below some paths. It is empty if git fails.
func (r Repo) tracked(ctx context.Context, paths ...string) map[string]bool {
	names, _ := r.Host.At(r.GitDir, "").Literal().Fields(ctx, append([]string{"ls-files", "-z", "--cached", "--"}, paths...)...)
	tracked := map[string]bool{}
	for _, name := range names {
		tracked[name] = true
	}
	return tracked
}

func (s *Setup) exists(ctx context.Context, name string) bool {
	_, err := s.Guest.Stat(ctx, name)
	return err == nil
}
