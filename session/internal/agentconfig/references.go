package agentconfig

import (
	"bytes"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lazy"
)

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

// addReferred adds what a setting names, and reports whether the sandbox will have that.
func (g *gatherer) addReferred(name string) bool {
	// A directory that holds the agent's own has its conversations, and its settings with their secrets.
	holdsOwn := slices.ContainsFunc(g.ownDirs(), func(pair [2]string) bool { return backends.Within(pair[0], name) })
	if holdsOwn || !fileset.Exists(name) {
		return false
	}
	return g.isTracked(name) || g.addWhole(spot{host: name, inside: g.inside(name)}, agent.Written)
}

var scriptExtensions = strings.Fields(".sh .bash .zsh .py .js .mjs .cjs .ts .rb .pl")

func (g *gatherer) isScript(name string) bool {
	if slices.Contains(scriptExtensions, filepath.Ext(name)) {
		return true
	}
	// A program of a package, such as npx, needs all that lies around it.
	if strings.Contains(hostguard.RealPath(name), "/node_modules/") || g.inOwnDir(name) == "" && g.isOnPath(name) {
		return false
	}
	opened, err := g.Guard.OpenFile(name)
	if err != nil {
		return false
	}
	defer opened.Close()
	start, _ := io.ReadAll(io.LimitReader(opened, 2)) // what cannot be read is no script
	return string(start) == "#!"
}

func (g *gatherer) isOnPath(name string) bool {
	return slices.Contains(filepath.SplitList(g.Caller.Env.Get("PATH")), filepath.Dir(name))
}

// importWord matches @PATH, in which a space has a backslash before it.
var importWord = lazy.Regexp(`(?:^|\s)@(?:[^\s\\#]|\\ )+`)

// addInstructions adds a file of instructions and those that it imports. Of one that git tracks it adds only the imports.
func (g *gatherer) addInstructions(at spot, depth int) {
	if g.visits++; g.seen[at.inside] || depth > maxImportDepth || g.visits > maxVisits {
		return
	}
	g.seen[at.inside] = true
	// A project must not learn of the user's files by way of a link, nor cause a warning for a file that it has anyway.
	if p := g.projectOf(at.host); at.tracked && (!g.Guard.Trusts(at.host) || !backends.Within(hostguard.RealPath(at.host), p.Tree)) {
		return
	}
	text, ok := g.readChecked(at.host, g.closed)
	if !ok {
		return
	}
	var out []byte
	isCode := false
	for line := range bytes.Lines(text) {
		if start := bytes.TrimSpace(line); bytes.HasPrefix(start, []byte("```")) || bytes.HasPrefix(start, []byte("~~~")) {
			isCode = !isCode
		}
		if !isCode && bytes.IndexByte(line, '@') >= 0 {
			line = importWord().ReplaceAllFunc(line, func(word []byte) []byte {
				before, written, _ := strings.Cut(string(word), "@")
				return []byte(before + "@" + g.addImport(at, written, depth))
			})
		}
		out = append(out, line...)
	}
	if !at.tracked {
		g.putText(at, g.withoutSecrets(at, out), false)
	}
}

// addImport returns how the import is to be written inside.
func (g *gatherer) addImport(from spot, written string, depth int) string {
	name := strings.ReplaceAll(written, `\ `, " ")
	if strings.Contains(name, "$") {
		return written
	}
	// A link's imports may lie beside it, or beside the file in the repository of dotfiles that it leads to.
	source := g.resolve(name, filepath.Dir(from.host))
	if !fileset.Exists(source) {
		source = g.resolve(name, filepath.Dir(hostguard.RealPath(from.host)))
	}
	info, err := os.Stat(source)
	if err != nil || !info.Mode().IsRegular() {
		return written
	}
	to := spot{host: source, inside: g.inside(source), tracked: g.isTracked(source)}
	switch {
	case to.tracked:
	case from.tracked && !g.isOpenToProject(source):
		g.leaveOut(g.shown(source), "the project's "+g.shown(from.host)+" imports it, and a project cannot choose such a file of yours",
			"let it in with "+g.remedyFor(source))
		return written
	case isSecretFile(source, &target{info, hostguard.RealPath(source)}):
		g.leaveOut(g.shown(source), "it is named like a file of secrets", "")
		return written
	}
	g.addInstructions(to, depth+1)
	if rest, inHome := strings.CutPrefix(name, "~/"); inHome && to.inside == path.Join(guest.Home, rest) {
		return written
	}
	relative, _ := filepath.Rel(path.Dir(from.inside), to.inside) // both are absolute
	if relative == path.Clean(name) {
		return written
	}
	return strings.ReplaceAll("./"+relative, " ", `\ `)
}

// isOpenToProject reports whether a tracked file may bring in one of the user's: Markdown in the project, or at the top of
// the agent's own directory, where Claude Code's manual has users keep their notes for a project.
func (g *gatherer) isOpenToProject(name string) bool {
	isOwn := slices.ContainsFunc(g.ownDirs(), func(pair [2]string) bool { return pair[0] == filepath.Dir(name) })
	return filepath.Ext(name) == ".md" && (isOwn || g.projectOf(name) != nil)
}
