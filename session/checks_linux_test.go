package session

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lease"
)

// agentLease is like that of a run which a new host has taken over.
func agentLease(b box) *Lease {
	l := b.Acquire(b.lab.Context(), hostguard.Unattended(b.Record()), "a run")
	b.lab.Cleanup(l.Release)
	rig.Must(b.lab, l.Protect(b.lab.Context(), lease.Terms{Holder: "a run", Kind: lease.Agent, Cancel: func(string) {}}))
	return l
}

func (b box) do(script string) {
	b.lab.Helper()
	var said strings.Builder
	params := protocol.RunParams{Command: protocol.Command{Command: []string{"sh", "-ec", script}}}
	result, err := b.Run(b.lab.Context(), b.lab.caller(), params, "", RunStreams{strings.NewReader(""), &said, &said})
	if err != nil || result.ExitCode != 0 {
		b.lab.Fatalf("%s: %v, %s", script, err, &said)
	}
}

func (l *lab) onHost(script string) {
	l.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = l.home+"/project", l.env
	if out, err := cmd.CombinedOutput(); err != nil {
		l.Fatalf("%s: %v, %s", script, err, out)
	}
}

func TestARunsLeaseChecksUpdatesAndMerges(t *testing.T) {
	t.Parallel()
	lab := newLab(t, "native", nil)
	lab.onHost("git init -q; git add file; git commit -qm First")
	b, ctx := lab.create(protocol.Options{}, lab.home+"/project"), t.Context()
	l := agentLease(b)
	var heard []string
	observer := CheckObserver{
		Starting: func(commands []string) { heard = append(heard, fmt.Sprint(commands)) },
		Ended:    func(result protocol.CheckResult) { heard = append(heard, fmt.Sprint(result.ExitCode)) },
	}
	if results, err := l.Check(ctx, observer); results != nil || err != nil {
		t.Fatalf("without checks: %v, %v", results, err)
	}
	rig.Must(t, l.RequireChecks(ctx, []string{"false"}))
	rig.Must(t, l.RequireChecks(ctx, []string{"true", "grep both file"}))
	b.do("cd project; echo ours > file")
	if results, err := l.Check(ctx, observer); len(results) != 2 || !protocol.IsKind(err, protocol.KindCheckFailed) {
		t.Fatalf("with work that fails: %v, %v", results, err)
	}

	b.do("cd project; git commit -qam Ours")
	lab.onHost("echo theirs > file; git commit -qam Theirs")
	if _, err := l.Check(ctx, observer); !ConflictsWithTarget(err) || len(protocol.AsError(err).Paths) != 1 {
		t.Fatalf("with work that conflicts: %v", err)
	}
	_, err := l.Update(ctx, protocol.UpdateParams{})
	rig.Must(t, err)
	b.do("cd project; echo both > file")
	_, err = l.Check(ctx, observer)
	rig.Must(t, err)

	lab.onHost("echo mine > file")
	if _, err := l.Merge(ctx, protocol.MergeParams{Commit: true}); !protocol.IsKind(err, protocol.KindConflict) || ConflictsWithTarget(err) {
		t.Fatalf("with the user's file in the way: %v", err)
	}
	lab.onHost("git checkout -q file")
	result, err := l.MergeObserved(ctx, protocol.MergeParams{Commit: true, Unattended: true}, observer, checkout.MergeIntent{})
	rig.Must(t, err)
	left, err := l.Checks(ctx)
	rig.Must(t, err)
	got := fmt.Sprint(heard, len(result.Checks), left, b.LandedAt("").IsZero(), l.held.Kind() == lease.Agent)
	if want := "[[true grep both file] 0 1 [true grep both file] 0 0] 2 [] false true"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWorkWithoutATargetIsCheckedAsItIs(t *testing.T) {
	t.Parallel()
	lab := newLab(t, "native", nil)
	lab.configure(`check = ["ls; pwd; false"]`)
	b := lab.create(protocol.Options{})
	l := agentLease(b)
	for _, step := range [][2]string{{"touch work", "work\n/workspace"}, {"git init -q", "work\n/home/agent/berth-checks/workspace"}} {
		b.do(step[0])
		if results, err := l.Check(t.Context(), CheckObserver{}); len(results) != 1 || results[0].Output != step[1] {
			t.Errorf("after %s: %+v, %v", step[0], results, err)
		}
	}
}
