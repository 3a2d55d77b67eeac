//go:build linux

package e2e

import (
	"slices"
	"strings"
)

// DescribeEnvironment is a script that writes all that a process inherits to ~/ways/WAY, where WAY is its argument.
const DescribeEnvironment = `mkdir -p ~/ways; {
	env
	echo "umask $(umask)"; echo "user $(id)"; echo "runtime directory $(stat -c %a "$XDG_RUNTIME_DIR")"
	cat /proc/self/limits; grep -E '^(Sig(Ign|Blk)|NoNewPrivs|CapEff)' /proc/self/status
} > ~/next-$$; mv ~/next-$$ ~/ways/$1
`

// ownToAWay are the beginnings of the variables that say how a process came in, or that a shell keeps for itself.
var ownToAWay = strings.Fields(`_= PWD= OLDPWD= SHLVL= TERM= TERMINFO= SSH_CLIENT= SSH_CONNECTION= SSH_TTY=
	BERTH_HOOK= BERTH_SANDBOX BERTH_WORKSPACE= BERTH_HOST_PATH= BERTH_PROJECT= BERTH_BRANCH= BERTH_MODEL= BERTH_EFFORT= BERTH_REPORT=`)

// Environment returns the lines that DescribeEnvironment wrote for a way in, without those that are the way's own.
func (w *World) Environment(sandbox, way string) []string {
	w.Helper()
	return slices.DeleteFunc(strings.Split(w.Sh(sandbox, "cat ~/ways/"+way), "\n"), func(line string) bool {
		return slices.ContainsFunc(ownToAWay, func(prefix string) bool { return strings.HasPrefix(line, prefix) })
	})
}

// WantSameEnvironment compares ways in with the one that is called exec.
func (w *World) WantSameEnvironment(sandbox string, ways ...string) {
	w.Helper()
	want := w.Environment(sandbox, "exec")
	for _, way := range ways {
		got := w.Environment(sandbox, way)
		Equal(w, "what "+way+" lacks", Without(want, got), "")
		Equal(w, "what only "+way+" has", Without(got, want), "")
	}
}

// Without joins those of lines that are not among the others.
func Without(lines, others []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) }), "\n")
}
