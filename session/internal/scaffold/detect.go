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
	for _, kinds := range toolchain.CandidatesIn(tree) {
		best := Manager{Project: kinds[0].Project, Name: kinds[0].Manager}
		programs := strings.Fields(cmp.Or(best.Needs, toolchain.Named(best.Name).Programs))
		// The standard manager comes with its language.
		best.Missing = !best.Standard && !slices.ContainsFunc(programs, hasProgram)
		if i := slices.IndexFunc(kinds, func(k toolchain.Kind) bool { return k.Standard }); best.Missing && i >= 0 {
			best = Manager{Project: kinds[i].Project, Name: kinds[i].Manager, StandsInFor: best.Name}
		}
		chosen = append(chosen, best)
	}
	return chosen
}

// install returns the command that installs, in a project that has git ignore those lock files.
func (m Manager) install(ignored []string) string {
	isOwn := func(name string) bool { return toolchain.Matches(toolchain.Named(m.Name).Locks, name) }
	if m.Unlocked != "" && slices.ContainsFunc(ignored, isOwn) {
		return m.Unlocked
	}
	return m.Install
}
