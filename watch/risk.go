package watch

import (
	"cmp"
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
		".exrc": byEditor, ".nvim.lua": byEditor, ".nvimrc": byEditor, ".lazy.lua": byEditor,
		".dir-locals.el": byEditor, ".devcontainer.json": byEditor,
	}
	// Where a directory lists parts, only they count.
	riskyDirs = map[string]struct{ reason, parts string }{
		".husky": {reason: byGit}, ".githooks": {reason: byGit}, ".git-hooks": {reason: byGit},
		".vscode": {reason: byEditor}, ".zed": {reason: byEditor}, ".devcontainer": {reason: byEditor},
		".idea":   {byEditor, "runconfigurations tools watchertasks.xml startuptasks.xml"},
		".berth":  {reason: "berth takes a project's config and prompts from here"},
		".cursor": {byAgent, "hooks.json mcp.json hooks"},
	}
)

// IsHooksDir reports whether every file below a directory of a tree is a risk as one of git's hooks, whatever the config says.
func IsHooksDir(dir string) bool {
	isUnscanned := func(part string) bool { return strings.EqualFold(part, ".git") || slices.Contains(dependencies, part) }
	return Spec{}.within(dir) == byGit && !slices.ContainsFunc(strings.Split(dir, "/"), isUnscanned)
}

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
	case slices.Contains(s.AgentPaths, base):
		return byAgent
	case strings.HasSuffix(base, ".code-workspace"):
		return byEditor
	}
	return s.within(name)
}

// within gives the reason of the risky directory that a path is, or is in.
func (s Spec) within(name string) string {
	if s.HooksDir != "" && strings.HasPrefix(name+"/", s.HooksDir+"/") || slices.Contains(s.HookScripts, name) {
		return byGit
	}
	for _, linked := range s.Linked {
		if strings.HasPrefix(name+"/", linked.Path+"/") {
			return linked.Reason
		}
	}
	if name[0] != '.' && !strings.Contains(name, "/.") {
		return ""
	}
	parts := strings.Split(strings.ToLower(name), "/")
	for i, part := range parts {
		last := i == len(parts)-1
		if dir, ok := riskyDirs[part]; ok && (dir.parts == "" || last || slices.Contains(strings.Fields(dir.parts), parts[i+1])) {
			return dir.reason
		}
		for _, risky := range s.AgentPaths {
			if dir, entry, nested := strings.Cut(risky, "/"); nested && dir == part && (last || entry == parts[i+1]) {
				return byAgent
			}
		}
	}
	return ""
}

// leadsToHooks reports whether git's hooks, or a script of theirs, lie below a directory.
func (s Spec) leadsToHooks(dir string) bool {
	isBelow := func(name string) bool { return strings.HasPrefix(name, dir+"/") }
	return isBelow(s.HooksDir) || slices.ContainsFunc(s.HookScripts, isBelow)
}

// dependencies are full of other projects' settings, which nobody opens.
var dependencies = []string{"node_modules", ".venv", "venv", "site-packages", ".terraform", "__pycache__", "_deps"}

// nearestFirst keeps those nearest the top of the tree, so that a flood in one folder hides no other risk.
func nearestFirst(risks []Risk) []Risk {
	slices.SortFunc(risks, func(a, b Risk) int {
		return cmp.Or(strings.Count(a.Path, "/")-strings.Count(b.Path, "/"), strings.Compare(a.Path, b.Path))
	})
	return risks[:min(len(risks), maxRisks)]
}

// maxScanned bounds the risks that a Scan finds.
const maxScanned = 10 * maxRisks

// Findings are the outcome of a Scan.
type Findings struct {
	Risks []Risk `json:"risks,omitempty"`
	// Linked are the paths in the tree that risky links lead to, whenever they were made.
	Linked []Risk `json:"linked,omitempty"`
	// Partial says that there was more than a scan looks at.
	Partial bool `json:"partial,omitempty"`
}

type scanner struct {
	Spec
	found Findings
	root  *os.Root
	left  int
}

// Scan finds the risks in a tree, ignored or not.
func Scan(spec Spec) (Findings, error) {
	root, err := os.OpenRoot(spec.Root)
	if err != nil {
		return Findings{}, err
	}
	defer root.Close()
	s := scanner{Spec: spec, root: root, left: maxEntries}
	for _, file := range spec.exposedFiles(func(string) {}) {
		if s.isRecent(file) {
			s.found.Risks = append(s.found.Risks, Risk{strings.TrimPrefix(file, spec.Root+"/"), byConfig})
		}
	}
	s.walk(".", "", false)
	for i := 0; i < len(s.found.Linked) && i < maxRisks; i++ {
		target := s.found.Linked[i]
		if info, err := root.Lstat(target.Path); err == nil && info.IsDir() {
			s.walk(target.Path, target.Reason, false)
		} else if err == nil {
			s.note(target, false, false)
		}
	}
	return s.found, nil
}

func changeTimes(file string) (changed, modified time.Time) {
	var info unix.Stat_t
	if unix.Lstat(file, &info) != nil {
		return time.Time{}, time.Time{}
	}
	return time.Unix(0, info.Ctim.Nano()), time.Unix(0, info.Mtim.Nano())
}

func (s *scanner) isRecent(file string) bool {
	changed, _ := changeTimes(file)
	return !changed.IsZero() && !changed.Before(s.Since)
}

// walk looks for risks below dir. If reason is set, every file there is a risk. If moved is, every risk counts as recent.
func (s *scanner) walk(dir, reason string, moved bool) {
	if reason != "" || dir != "." && s.within(dir) != "" {
		// A move leaves the times of the files in a directory as they are, and sets only one of its own.
		changed, modified := changeTimes(filepath.Join(s.Root, dir))
		moved = moved || !changed.Before(s.Since) && !changed.Equal(modified)
	}
	prefix := strings.TrimPrefix(dir+"/", "./")
	for _, entry := range readDir(s.root, dir, s.left+1) {
		s.left--
		if s.left < 0 || len(s.found.Risks) >= maxScanned {
			s.found.Partial = true
			return
		}
		name := prefix + entry.Name()
		if why := s.Reason(name, entry.IsDir()); why != "" {
			s.note(Risk{name, why}, entry.IsDir(), moved)
		} else if !entry.IsDir() && reason != "" {
			s.note(Risk{name, reason}, false, moved)
		} else if entry.IsDir() && entry.Name() != ".git" && !slices.Contains(dependencies, entry.Name()) && len(name) < 1024 {
			s.walk(name, reason, moved)
		}
	}
}

func (s *scanner) note(risk Risk, isDir, moved bool) {
	files := []string{filepath.Join(s.Root, risk.Path)}
	if isDir {
		files = runnableIn(files[0], func(string) {})
	}
	if moved || slices.ContainsFunc(files, s.isRecent) {
		s.found.Risks = append(s.found.Risks, risk)
	}
	for _, target := range s.targets(risk) {
		if !slices.Contains(s.found.Linked, target) && len(s.found.Linked) < maxRisks {
			s.found.Linked = append(s.found.Linked, target)
		}
	}
}

// targets returns where in the tree a risk leads, first and last, if it is a link.
func (s Spec) targets(risk Risk) (targets []Risk) {
	link := filepath.Join(s.Root, risk.Path)
	first, err := os.Readlink(link)
	if err != nil {
		return nil
	}
	if !filepath.IsAbs(first) {
		first = filepath.Join(filepath.Dir(link), first)
	}
	last, _ := filepath.EvalSymlinks(link) // empty if it leads nowhere
	for _, target := range slices.Compact([]string{path.Clean(first), last}) {
		if name, inTree := strings.CutPrefix(target, s.Root+"/"); inTree {
			targets = append(targets, Risk{name, risk.Reason})
		}
	}
	return targets
}

// runnableIn lists the files of a git directory that make git run programs.
func runnableIn(gitDir string, entering func(dir string)) []string {
	var obeyed Spec
	for _, name := range []string{"hooks", "config", "config.worktree", "commondir"} {
		obeyed.Exposed = append(obeyed.Exposed, filepath.Join(gitDir, name))
	}
	return obeyed.exposedFiles(entering)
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
