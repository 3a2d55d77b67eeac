package watch

import (
	"cmp"
	"path"
	"slices"
	"strings"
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
		".mcp.json": byAgent,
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
	if s.HooksDir != "" && strings.HasPrefix(name+"/", s.HooksDir+"/") {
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

// dependencies are full of other projects' settings, which nobody opens.
var dependencies = []string{"node_modules", ".venv", "venv", "site-packages", ".terraform", "__pycache__", "_deps"}

// nearestFirst keeps those nearest the top of the tree, so that a flood in one folder hides no other risk.
func nearestFirst(risks []Risk) []Risk {
	slices.SortFunc(risks, func(a, b Risk) int {
		return cmp.Or(strings.Count(a.Path, "/")-strings.Count(b.Path, "/"), strings.Compare(a.Path, b.Path))
	})
	return risks[:min(len(risks), maxRisks)]
}
