package agentconfig

import (
	"bytes"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lazy"
)

// importWord matches @PATH, in which a space has a backslash before it.
var importWord = lazy.Regexp(`(?:^|\s)@(?:[^\s\\#]|\\ )+`)

// addInstructions adds a file of instructions and those that it imports. Of one that git tracks it adds only the imports.
func (g *gatherer) addInstructions(at location, depth int) {
	g.visits++
	if g.seen[at.inside] || depth > maxImportDepth || g.visits > maxVisits || g.isHidden(at.host) {
		return
	}
	g.seen[at.inside] = true
	// A project must not learn of the user's files by way of a link, nor cause a warning for a file that it has anyway.
	if p := g.projectOf(at.host); at.tracked && (!g.Guard.Trusts(at.host) || !backends.Within(hostguard.RealPath(at.host), p.Tree)) {
		return
	}
	text, ok := g.readChecked(at.host, g.forbidden)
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
func (g *gatherer) addImport(from location, written string, depth int) string {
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
	to := location{host: source, inside: g.inside(source), tracked: g.isTracked(source)}
	switch {
	case to.tracked:
	// Instructions land from a sandbox without an alert, so an untracked file is no more the user's own than a tracked one.
	case g.projectOf(hostguard.RealPath(from.host)) != nil && !g.isOpenToProject(source):
		if g.isOccupied(path.Join(guest.Home, strings.TrimPrefix(name, "~/"))) || g.coversInProject(g.Copied, source) {
			return written
		}
		why := "the project's " + g.displayName(from.host) + " imports it, and a project cannot choose such a file of yours"
		g.leaveOut(g.displayName(source), why, "let it in with "+g.remedyFor(source))
		return written
	case isSecretFile(source, &target{info, hostguard.RealPath(source)}):
		g.leaveOut(g.displayName(source), "it is named like a file of secrets", "")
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
