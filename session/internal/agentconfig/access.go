package agentconfig

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
)

const unshareHint = "delete the sandboxes that share or mount that directory, with `berth rm --force` once their work has landed"

// target is a file or a directory, with the path that it has without links.
type target struct {
	fs.FileInfo
	resolved string
}

// isHidden reports whether the config keeps a file of the project from the sandbox, under that name or the one that it leads to.
func (g *gatherer) isHidden(name string) bool {
	return g.coversInProject(g.Hide, name) || len(g.Hide) > 0 && g.coversInProject(g.Hide, hostguard.RealPath(name))
}

func (g *gatherer) isOccupied(inside string) bool { return backends.WithinAny(inside, g.Occupied) }

func (g *gatherer) coversInProject(globs []string, name string) bool {
	p := g.projectOf(name)
	return p != nil && fileset.Covers(globs, strings.TrimPrefix(name, p.Tree+"/"))
}

// check follows the links to a file or a directory, and describes it. It returns nil for what a sandbox must not get, and says why.
func (g *gatherer) check(name string, forbidden []string) *target {
	resolved, links, err := backends.Trace(name)
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(resolved)
	}
	isPlanted := slices.ContainsFunc(links, func(link backends.Link) bool { return backends.WithinAny(link.Path, g.writable) })
	switch {
	case err != nil:
		g.leaveOut(g.displayName(name), "it leads nowhere", "")
	case isPlanted || backends.WithinAny(resolved, g.writable):
		g.leaveOut(g.displayName(name), "a sandbox can write it, and so could choose what another starts from", unshareHint)
	case backends.WithinAny(resolved, forbidden) || backends.Within(g.realHome, resolved):
		g.leaveOut(g.displayName(name), "it leads to credentials or berth's own state", "")
	case slices.ContainsFunc(links, g.isProjectsLink) && !g.isOpenToProject(resolved):
		g.leaveOut(g.displayName(name), "a link of the project's leads to it, and a project cannot choose such a file of yours", "")
	case info.Mode().IsRegular() || info.IsDir():
		return &target{info, resolved}
	}
	return nil
}

// isProjectsLink reports whether a link may have come into the user's tree unseen, with a commit or from a sandbox.
// One in the place of a set-up raises an alert before it lands, so that is the user's own unless git tracks it.
func (g *gatherer) isProjectsLink(link backends.Link) bool {
	return g.isTracked(link.Path) || g.projectOf(link.Path) != nil && !agent.IsSetUp(g.displayName(link.Path))
}

// isOpenToProject reports whether a project may bring in a file: one that git tracks, Markdown in the project, or Markdown at the
// top of the agent's own directory, where Claude Code's manual has users keep their notes for a project.
func (g *gatherer) isOpenToProject(name string) bool {
	isOwn := slices.ContainsFunc(g.ownDirs(), func(pair [2]string) bool { return pair[0] == filepath.Dir(name) })
	return g.isTracked(name) || filepath.Ext(name) == ".md" && (isOwn || g.projectOf(name) != nil)
}

func (g *gatherer) read(name string) ([]byte, error) {
	opened, err := g.Guard.OpenFile(name)
	if err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	defer opened.Close()
	text, err := io.ReadAll(io.LimitReader(opened, maxFile+1))
	if len(text) > maxFile {
		return nil, errTooLarge
	}
	return text, err
}

// readChecked reports false for a file that cannot be had, and says why.
func (g *gatherer) readChecked(name string, forbidden []string) ([]byte, bool) {
	if info := g.check(name, forbidden); info == nil || info.IsDir() {
		return nil, false
	}
	text, err := g.read(name)
	if err != nil {
		g.leaveOut(g.displayName(name), err.Error(), "")
	}
	return text, err == nil
}

// Read returns the text of a file that the user's settings name, or "". It is for a key that stays on the host.
func (s Source) Read(name string) string {
	if name = s.Caller.Absolute(name); !s.Guard.Trusts(name) {
		return ""
	}
	text, _ := (&gatherer{Source: s}).read(name) // the agent is then told that it has no key
	return string(text)
}
