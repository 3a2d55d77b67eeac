package agentconfig

import (
	"cmp"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/agent"
)

// importedDir has the files that a set-up refers to, and that lie neither in an agent's directory nor in the project.
// At their own paths in the home, other programs would obey them.
const importedDir = guest.Home + "/.imported"

func (g *gatherer) onHost(dir agent.Dir) string {
	return cmp.Or(dir.Moved.In(g.Caller.Env), filepath.Join(g.home, dir.Path))
}

func (g *gatherer) projectOf(name string) *Project {
	for i, p := range g.Projects {
		if backends.Within(name, p.Tree) {
			return &g.Projects[i]
		}
	}
	return nil
}

// ownDirs returns the agent's directories on the host and inside, in pairs.
func (g *gatherer) ownDirs() (pairs [][2]string) {
	for _, dir := range g.setup.Dirs {
		if dir.Path != "." {
			pairs = append(pairs, [2]string{g.onHost(dir), path.Join(guest.Home, dir.Path)})
		}
	}
	return pairs
}

// inOwnDir returns the path inside of a file in one of the agent's directories, or "".
func (g *gatherer) inOwnDir(name string) string {
	for _, pair := range g.ownDirs() {
		if backends.Within(name, pair[0]) {
			return pair[1] + name[len(pair[0]):]
		}
	}
	return ""
}

// inside returns where the sandbox has a file of the host that the set-up refers to.
func (g *gatherer) inside(name string) string {
	if own := g.inOwnDir(name); own != "" {
		return own
	}
	if p := g.projectOf(name); p != nil {
		return p.Workspace + name[len(p.Tree):]
	}
	return path.Join(importedDir, strings.TrimPrefix(name, g.home+"/"))
}

// translate gives the paths in a setting that lead into the agent's directories or the project as they are inside.
func (g *gatherer) translate(text string) string {
	pairs := g.ownDirs()
	for _, p := range g.Projects {
		pairs = append(pairs, [2]string{p.Tree, p.Workspace})
	}
	var prefixes []string
	for _, pair := range pairs {
		if text == pair[0] {
			return pair[1]
		}
		prefixes = append(prefixes, pair[0]+"/", pair[1]+"/")
	}
	return strings.NewReplacer(prefixes...).Replace(text)
}

// resolve makes a path absolute as an agent or its shell would on the host, from dir.
func (g *gatherer) resolve(name, dir string) string {
	name = os.Expand(strings.Replace(name, `"`, "", 1), func(variable string) string {
		if variable == "CLAUDE_PROJECT_DIR" && len(g.Projects) > 0 {
			return g.Projects[0].Tree
		}
		return g.Caller.Env.Get(variable)
	})
	if rest, inHome := strings.CutPrefix(name, "~/"); inHome {
		return filepath.Join(g.home, rest)
	}
	if filepath.IsAbs(name) {
		return filepath.Clean(name)
	}
	return filepath.Join(dir, name)
}

// isTracked reports whether the sandbox has a file of the project by itself.
func (g *gatherer) isTracked(name string) bool {
	p := g.projectOf(name)
	return p != nil && !p.isUntracked(strings.TrimPrefix(name, p.Tree+"/"))
}

// displayName is a path of the host as the user knows it.
func (g *gatherer) displayName(name string) string {
	if p := g.projectOf(name); p != nil {
		return strings.TrimPrefix(name, p.Tree+"/")
	}
	if rest, inHome := strings.CutPrefix(name, g.home+"/"); inHome {
		return "~/" + rest
	}
	return name
}
