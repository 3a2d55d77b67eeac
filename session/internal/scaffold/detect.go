package scaffold

import (
	"cmp"
	"slices"
	"strings"

	"github.com/berth/berth/backends/toolchain"
)

// Manager is a package manager, with the kind of project that it finds in a tree.
type Manager struct {
	toolchain.Project
	Name string
	// Missing says that a sandbox will not have it.
	Missing bool
	// StandsInFor is the name of the project's own manager, if that is missing and this one can do its work.
	StandsInFor string
}

// Detect finds the manager for each language that a tree has. hasProgram says whether a sandbox will have a program.
func Detect(tree string, hasProgram func(name string) bool) (chosen []Manager) {
	var languages []string
	found := map[string][]Manager{}
	for _, m := range toolchain.Table {
		for _, p := range m.Projects {
			if !p.IsIn(tree) {
				continue
			}
			if found[p.Language] == nil {
				languages = append(languages, p.Language)
			}
			// The standard manager comes with its language.
			missing := !p.Standard && !slices.ContainsFunc(strings.Fields(m.Programs), hasProgram)
			found[p.Language] = append(found[p.Language], Manager{Project: p, Name: m.Name, Missing: missing})
		}
	}
	for _, language := range languages {
		chosen = append(chosen, choose(found[language]))
	}
	return chosen
}

func choose(candidates []Manager) Manager {
	slices.SortStableFunc(candidates, func(a, b Manager) int { return cmp.Compare(b.Rank, a.Rank) })
	best := candidates[0]
	standard := slices.IndexFunc(candidates, func(m Manager) bool { return m.Standard })
	if !best.Missing || standard < 0 {
		return best
	}
	candidates[standard].StandsInFor = best.Name
	return candidates[standard]
}

// setup returns the command that installs, in a project that has git ignore those lock files.
func (m Manager) setup(ignored []string) string {
	isOwn := func(name string) bool { return toolchain.Matches(toolchain.Named(m.Name).Locks, name) }
	if m.Unlocked != "" && slices.ContainsFunc(ignored, isOwn) {
		return m.Unlocked
	}
	return m.Setup
}
