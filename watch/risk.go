package watch

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// maxRisks bounds those that are reported at once.
const maxRisks = 200

// Risk is a file that the host would run, or obey, without being asked to.
type Risk struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

const (
	byGit    = "git runs this as a hook"
	byEditor = "an editor may run what this names"
	byShell  = "a shell's tools load this on entering the directory"
	byAgent  = "a coding agent runs what this names"
	byConfig = "git runs what its config and hooks name"
	// NestedRepository is the reason for a repository that lies in another.
	NestedRepository = "this is a nested repository, whose config and hooks your git would obey"
)

// Names are in lower case, since the host's file system may not tell.
var (
	riskyFiles = map[string]string{
		".envrc": byShell, "mise.toml": byShell, ".mise.toml": byShell, "mise.local.toml": byShell,
		".pre-commit-config.yaml": byGit, "lefthook.yml": byGit, ".lefthook.yml": byGit, "lefthook-local.yml": byGit,
		".exrc": byEditor, ".nvim.lua": byEditor, ".nvimrc": byEditor, ".lazy.lua": byEditor, ".dir-locals.el": byEditor, ".devcontainer.json": byEditor,
		".mcp.json": byAgent, "opencode.json": byAgent, "opencode.jsonc": byAgent,
	}
	// Where a directory lists parts, only they count.
	riskyDirs = map[string]struct{ reason, parts string }{
		".husky": {reason: byGit}, ".githooks": {reason: byGit}, ".git-hooks": {reason: byGit},
		".vscode": {reason: byEditor}, ".zed": {reason: byEditor}, ".devcontainer": {reason: byEditor},
		".idea":     {byEditor, "runconfigurations tools watchertasks.xml startuptasks.xml"},
		".berth":    {reason: "berth takes a project's config and prompts from here"},
		".claude":   {byAgent, "settings.json settings.local.json hooks skills agents commands"},
		".codex":    {byAgent, "config.toml hooks.json hooks"},
		".gemini":   {byAgent, "settings.json hooks commands"},
		".cursor":   {byAgent, "hooks.json mcp.json hooks"},
		".opencode": {byAgent, "opencode.json opencode.jsonc plugin plugins tool tools"},
		".pi":       {byAgent, "settings.json extensions"},
	}
)

// Reason says why a path in the tree is a risk, or is "". A link in the place of a risky directory is one.
func (s Spec) Reason(name string, isDir bool) string {
	base := strings.ToLower(path.Base(name))
	switch {
	case base == ".git":
		if tree := path.Dir(name); s.OnHost && s.GitDirs[tree] == nil {
			return NestedRepository
		}
		return ""
	case isDir:
		return ""
	case riskyFiles[base] != "":
		return riskyFiles[base]
	case strings.HasSuffix(base, ".code-workspace"):
		return byEditor
	}
	return s.within(name)
}

// within gives the reason of the risky directory that a path is, or is in.
func (s Spec) within(name string) string {
	if s.HooksDir != "" && strings.HasPrefix(name+"/", s.HooksDir+"/") {
		return byGit
	}
	if name[0] != '.' && !strings.Contains(name, "/.") {
		return ""
	}
	parts := strings.Split(strings.ToLower(name), "/")
	for i, part := range parts {
		if dir, ok := riskyDirs[part]; ok && (dir.parts == "" || i == len(parts)-1 || slices.Contains(strings.Fields(dir.parts), parts[i+1])) {
			return dir.reason
		}
	}
	return ""
}

// dependencies are full of other projects' settings, which nobody opens.
var dependencies = []string{"node_modules", ".venv", "venv", "site-packages", ".terraform", "__pycache__"}

// Scan finds the risks in a tree, ignored or not. It reports false if there was more than it looks at.
func Scan(spec Spec) (risks []Risk, whole bool, err error) {
	root, err := os.OpenRoot(spec.Root)
	if err != nil {
		return nil, false, err
	}
	defer root.Close()
	note := func(name, reason string) {
		file := name
		if !filepath.IsAbs(name) {
			file = filepath.Join(spec.Root, name)
		}
		var info unix.Stat_t
		if unix.Lstat(file, &info) == nil && !time.Unix(0, info.Ctim.Nano()).Before(spec.Since) {
			risks = append(risks, Risk{name, reason})
		}
	}
	for _, file := range spec.exposedFiles(func(string) {}) {
		note(strings.TrimPrefix(file, spec.Root+"/"), byConfig)
	}
	left := maxEntries
	for queue := []string{""}; len(queue) > 0; queue = queue[1:] {
		for _, entry := range readDir(root, queue[0]+".", left+1) {
			name := queue[0] + entry.Name()
			if left--; left < 0 || len(risks) == 10*maxRisks {
				return risks, false, nil
			}
			if reason := spec.Reason(name, entry.IsDir()); reason != "" {
				note(name, reason)
			} else if entry.IsDir() && entry.Name() != ".git" && !slices.Contains(dependencies, entry.Name()) && len(name) < 1024 {
				queue = append(queue, name+"/")
			}
		}
	}
	return risks, true, nil
}

// exposedFiles lists the Exposed files, and those in the Exposed directories. It names each directory before it looks there.
func (s Spec) exposedFiles(entering func(dir string)) (files []string) {
	for _, exposed := range s.Exposed {
		entering(filepath.Dir(exposed))
		if info, err := os.Lstat(exposed); err != nil || !info.IsDir() {
			files = append(files, exposed)
			continue
		}
		entering(exposed)
		entries, _ := os.ReadDir(exposed)
		for _, entry := range entries[:min(len(entries), maxRisks)] {
			files = append(files, filepath.Join(exposed, entry.Name()))
		}
	}
	return files
}

// readDir is empty for what cannot be read. It takes the types from the directory itself, which a File of a Root does not.
func readDir(root *os.Root, name string, limit int) []fs.DirEntry {
	opened, err := root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer opened.Close()
	fd, err := unix.FcntlInt(opened.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	dir := os.NewFile(uintptr(fd), opened.Name())
	defer dir.Close()
	entries, _ := dir.ReadDir(limit)
	return entries
}
