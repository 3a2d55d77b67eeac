package session

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestGitDifferencesSayWhatMendsThem(t *testing.T) {
	t.Parallel()
	l := newLab(t, "native", nil)
	user := func(script string) {
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir, cmd.Env = l.home+"/project", l.env
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
	}
	user(`git init -q; echo 'file filter=strip' >.gitattributes; git add .; git commit -qm Begin; git remote add origin git@work:app
		echo true >.git/hooks/commit-msg; chmod +x .git/hooks/commit-msg; git config --global pull.rebase true`)
	b := l.create(protocol.Options{}, l.home+"/project")
	// Each of wanted is the name of a check, a part of its detail and a part of its hint.
	want := func(when string, wanted ...[3]string) {
		t.Helper()
		lease := b.Acquire(t.Context(), l.caller(), "a test")
		defer lease.Release()
		got, err := lease.GitDifferences(t.Context())
		rig.Must(t, err)
		isMissing := func(one [3]string) bool {
			return !slices.ContainsFunc(got, func(check protocol.Check) bool {
				return check.Name == one[0] && strings.Contains(check.Detail, one[1]) && strings.Contains(check.Hint, one[2])
			})
		}
		if len(got) != len(wanted) || slices.ContainsFunc(wanted, isMissing) {
			t.Errorf("%s: got %+v\nwant %q", when, got, wanted)
		}
	}
	want("in a new sandbox")

	user(`cp .git/hooks/commit-msg .git/hooks/pre-commit; git config filter.strip.clean no-such-filter; git config commit.gpgSign true
		git config gpg.format ssh; git remote add fork https://token@example.com/fork
		mkdir ~/.ssh; printf 'Host work\nPort 2222\n' >~/.ssh/config`)
	signing := [3]string{"git signing", "not lent", "ssh_agent = true"}
	remote := [3]string{"git remotes", "fork", "add -- 'fork' 'https://example.com/fork'"}
	want("after the user's changes", signing, remote,
		[3]string{"git hooks", "pre-commit", "berth recreate"}, [3]string{"git filters", "strip does not run", "berth recreate"},
		[3]string{"git remotes", "SSH config", "berth recreate"}, [3]string{"git settings", "have changed", "berth recreate"})

	_, err := b.Recreate(t.Context(), l.caller(), protocol.RecreateParams{})
	rig.Must(t, err)
	want("after a recreate", signing, remote, [3]string{"git filters", "no no-such-filter", "put no-such-filter on your PATH"})
}
