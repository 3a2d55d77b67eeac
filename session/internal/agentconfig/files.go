package agentconfig

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// These bound one agent's set-up. Git tries each of a project's copies, as an ignore rule, on every file.
const (
	maxFiles, maxProjectFiles = 10_000, 1000
	maxFile, maxTotal         = 16 << 20, 128 << 20
	// maxVisits counts all that is looked at, and maxDepth ends a loop of links.
	maxVisits, maxDepth = 5 * maxFiles, 32
	// maxImportDepth is as far as Claude Code and Gemini CLI follow imports.
	maxImportDepth = 5
	maxLeftOut     = 100
)

var errTooLarge = fmt.Errorf("a set-up has at most %d files and %d MiB, and a file %d MiB", maxFiles, maxTotal>>20, maxFile>>20)

// addWhole adds a file or a tree, and reports whether that is there to be had.
func (g *gatherer) addWhole(at location, kind agent.PartKind) bool {
	before, size := len(g.added), g.size
	err := g.addTree(at, kind, maxDepth)
	if err != nil {
		for _, name := range g.added[before:] {
			delete(g.result.files, name)
		}
		g.added, g.size = g.added[:before], size
		g.leaveOut(g.displayName(at.host), err.Error(), fmt.Sprintf("show it with `mounts = [%q]`", at.host+":"+at.inside+":ro"))
	}
	// Another setting may have named it already.
	isPart := func(name string) bool { return backends.Within(name, at.inside) }
	return len(g.added) > before || g.isOccupied(at.inside) || slices.ContainsFunc(g.added, isPart)
}

func (g *gatherer) addTree(at location, kind agent.PartKind, depth int) error {
	g.visits++
	if g.visits > maxVisits || depth == 0 {
		return errTooLarge
	}
	if g.isHidden(at.host) || kind != agent.Instructions && g.isOccupied(at.inside) {
		return nil
	}
	info := g.check(at.host, g.forbidden)
	switch {
	case info == nil:
		return nil
	case info.IsDir():
		// A virtual environment is tied to its path, and leads into the system.
		if fileset.Exists(filepath.Join(at.host, "pyvenv.cfg")) {
			g.leaveOut(g.displayName(at.host), "it is a virtual environment", "make it again with `setup`")
			return nil
		}
		for _, name := range g.list(at.host) {
			if err := g.addTree(location{host: filepath.Join(at.host, name), inside: path.Join(at.inside, name)}, kind, depth-1); err != nil {
				return err
			}
		}
		return nil
	case isSecretFile(at.host, info):
		if !g.coversInProject(g.Copied, at.host) {
			g.leaveOut(g.displayName(at.host), "it is named like a file of secrets", "let it in with "+g.remedyFor(at.host))
		}
		return nil
	case info.Size() > maxFile:
		return errTooLarge
	case kind == agent.Instructions:
		g.addInstructions(at, 0)
		return nil
	}
	return g.put(at.inside, &file{
		stamp: hash(fmt.Append(nil, info.resolved, info.ModTime().UnixNano(), info.Size(), info.Mode()))[:16],
		size:  info.Size(), executable: info.Mode()&0o100 != 0,
		content: func() ([]byte, error) {
			text, err := g.read(at.host)
			return g.withoutSecrets(at, text), err
		},
	})
}

func (g *gatherer) list(dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		g.leaveOut(g.displayName(dir), cmp.Or(errors.Unwrap(err), err).Error(), "")
	}
	for _, entry := range entries {
		// codex unpacks its own skills into .system at each start.
		if name := entry.Name(); name != ".git" && name != ".system" && name != "__pycache__" && name != ".DS_Store" {
			names = append(names, name)
		}
	}
	return names
}

func (g *gatherer) put(inside string, f *file) error {
	if g.result.files[inside] != nil || g.isOccupied(inside) {
		return nil
	}
	// The last tenth of the room is kept for instructions and settings.
	tenths := 9
	if f.isText {
		tenths = 10
	}
	if len(g.added) >= maxFiles*tenths/10 || g.size+f.size > maxTotal*int64(tenths)/10 {
		return errTooLarge
	}
	g.result.files[inside], g.added, g.size = f, append(g.added, inside), g.size+f.size
	return nil
}

func (g *gatherer) putText(at location, text []byte, isSettings bool) {
	err := g.put(at.inside, &file{
		stamp: hash(text), size: int64(len(text)), isText: true, isSettings: isSettings,
		content: func() ([]byte, error) { return text, nil },
	})
	if err != nil {
		g.leaveOut(g.displayName(at.host), err.Error(), "")
	}
}
