//go:build linux

package faults_test

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// handleOn still means that process when its pid has gone to another.
func handleOn(t testing.TB, pid int) *os.Process {
	process, err := os.FindProcess(pid)
	rig.Must(t, err)
	return process
}

// fault does its harm, and calls awaitVerb before it repairs anything.
type fault func(awaitVerb func())

// injectFaults runs verbs in turn until count faults have struck, each at a random point of a verb that had not ended.
// prepare is called just before each verb starts.
func injectFaults(w *e2e.World, count int, verbs []string, prepare func() fault) {
	random, usual := seeded(w), map[string]time.Duration{}
	// This is only a first guess. A verb that ends before its fault has shown how long it takes.
	guess := e2e.Timed(func() { w.OK("doctor", "--help") }) * map[bool]time.Duration{false: 10, true: 50}[w.UsesDocker()]
	for n := 0; count > 0; n++ {
		verb := verbs[n%len(verbs)]
		usual[verb] = cmp.Or(usual[verb], guess)
		o := prepareOrdeal(w, n, verb, []string{"worktree", "worktree", "clone"}[random.IntN(3)])
		strike, cmd, ended := prepare(), w.Command(o.args()...), make(chan error, 1)
		delay, began := time.Duration(random.Float64()*float64(usual[verb])), time.Now()
		rig.Must(w, cmd.Start())
		go func() { ended <- cmd.Wait() }()
		var failure error
		select {
		case failure = <-ended:
			rig.Must(w, failure)
			usual[verb] = time.Since(began)
		case <-time.After(delay):
			w.Logf("%s, %s: struck after %v", o.name, o.checkout, delay)
			strike(func() { failure = <-ended })
			count--
			usual[verb] = usual[verb] * 11 / 10
		}
		o.judge(failure == nil)
	}
}

func TestFaultTheHostIsKilledAtAnyPoint(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		w.OK("ls")
		kills := map[bool]int{false: rounds(15, 150), true: rounds(5, 50)}[w.UsesDocker()]
		injectFaults(w, kills, ordealVerbs, func() fault {
			host := handleOn(w, w.HostPid())
			return func(awaitVerb func()) {
				rig.Must(w, host.Kill())
				awaitVerb()
			}
		})
	})
}

func TestFaultTheGuestIsKilledAtAnyPoint(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	injectFaults(w, rounds(4, 40), []string{"run", "merge", "recreate", "rm"}, func() fault {
		guest := handleOn(t, w.Jails()[0])
		return func(awaitVerb func()) {
			_ = guest.Kill() // the verb may have ended it
			awaitVerb()
		}
	})
}

func TestFaultTheEngineRestarts(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.OwnEngine = rig.OwnDocker(t)
	w.Cleanup(w.TearDown) // while the engine is still there
	w.AddEnv("DOCKER_HOST=" + w.OwnEngine.Host)
	w.Configure("backend = 'docker'\nimage = '" + rig.ToolsImage + "'\n" + e2e.ScriptedAgents)
	injectFaults(w, rounds(2, 15), []string{"recreate", "rm", "create", "run", "merge"}, func() fault {
		return func(awaitVerb func()) { w.OwnEngine.Restart(t, awaitVerb) }
	})
}

func TestFaultTheDiskIsFull(t *testing.T) {
	t.Parallel()
	rig.NeedRoot(t)
	const page = 4096
	disk := rig.TempDir(t)
	rig.Must(t, syscall.Mount("none", disk, "tmpfs", 0, "size=96m,mode=755"))
	t.Cleanup(func() { rig.Must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	w := e2e.NewWorldIn(t, disk, "native")
	w.AddConfig(e2e.ScriptedAgents)
	w.OK("rm", "--force", w.Create("first", "shared").Name)
	fill := func(free int) {
		if err := os.WriteFile(disk+"/filler", make([]byte, 96<<20), 0o644); !errors.Is(err, syscall.ENOSPC) {
			t.Fatal("filling the disk:", err)
		}
		info, err := os.Stat(disk + "/filler")
		rig.Must(t, err)
		rig.Must(t, os.Truncate(disk+"/filler", info.Size()-int64(free*page)))
	}
	random, failures := seeded(t), 0
	for n := range rounds(10, 100) {
		o := prepareOrdeal(w, n, ordealVerbs[n%len(ordealVerbs)], []string{"worktree", "clone"}[random.IntN(2)])
		// Most verbs need only a few pages.
		free := random.IntN(1 + random.IntN(24))
		fill(free)
		got := w.Run(o.args()...)
		w.Logf("%s, %s, %d pages free: %d %s", o.name, o.checkout, free, got.Code, got.Stderr)
		if got.Code != 0 {
			failures++
		}
		// An agent's own failure is in its own words.
		if said := strings.ToLower(got.Stderr); got.Code != 0 && o.verb != "run" && !strings.Contains(said, "space") &&
			!strings.Contains(said, "disk") {
			t.Errorf("it does not name the disk: %s", got.Stderr)
		}
		w.OK("ls")
		rig.Must(t, os.Remove(disk+"/filler"))
		o.judge(got.Code == 0)
	}
	e2e.Equal(t, "some verb met the full disk", failures > 0, true)

	// The objects of this file are small, and would fit.
	w.CommitFiles(2000) // for an index that is larger than the reserve
	w.Create("large", "worktree")
	w.Sh("large", "head -c 4000000 /dev/zero >> README.md; git commit -qam Large")
	fill(400)
	for _, verb := range []string{"apply", "merge"} {
		w.Fails(1, []string{verb, "large"}, "free and this needs", "nothing was changed")
		e2e.Equal(t, "your file after "+verb, w.Read("README.md"), "# A project\n")
	}
	fill(0)
	w.OK("rm", "--force", "large")
	rig.Must(t, os.Remove(disk+"/filler"))
}

func TestFaultARecordIsDamaged(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	o := prepareOrdeal(w, 0, "run", "worktree")
	w.OK(o.args()...)
	w.Sh(o.name, "curl -s http://127.0.0.1:1; true")
	w.OK("secret", "ls")
	other := w.In(w.NewRepo("other"))
	other.Create("other", "mountless")
	id := w.Inspect(o.name).ID
	w.OK("host", "stop")
	var records []string
	rig.Must(t, filepath.WalkDir(w.State(""), func(name string, _ fs.DirEntry, err error) error {
		if strings.Contains(filepath.Ext(name), ".json") && (strings.Contains(name, id) || strings.Contains(name, "/runs/")) {
			records = append(records, name)
		}
		return err
	}))
	e2e.Equal(t, "there are records to damage", len(records) >= 4, true)
	random := seeded(t)
	for n := range rounds(1, 8) * len(records) {
		name := records[n%len(records)]
		whole := rig.ReadFile(t, name)
		at := random.IntN(len(whole))
		damaged := []string{
			"", whole[:at], whole[:at] + strings.Repeat("\x00", len(whole)-at), "null", "[]", `{"format": 1}`,
		}[random.IntN(6)]
		rig.WriteFile(t, name, damaged)
		what := fmt.Sprintf("with %s as %.40q", filepath.Base(name), damaged)
		listing := w.Run("ls")
		if listing.Code != 0 || !strings.Contains(listing.Stdout, o.name) && !strings.Contains(listing.Stderr, id) {
			t.Errorf("%s, ls neither lists the sandbox nor tells of it: %+v", what, listing)
		}
		if !strings.Contains(listing.Stdout, o.name) {
			e2e.WantIn(t, w.Run("doctor").Stdout, id)
		}
		e2e.Equal(t, what+", another sandbox", other.Sh("other", "echo works"), "works")
		for _, args := range [][]string{{"status", o.name}, {"runs"}, {"net", "log", o.name}, {"prune", "--force"}} {
			if got := w.Run(args...); got.Code > 1 || got.Code == 1 && !strings.Contains(got.Stderr, id) &&
				!strings.Contains(got.Stderr, o.name) {
				t.Errorf("%s, %s: %+v", what, args, got)
			}
		}
		w.OK("host", "stop")
		rig.WriteFile(t, name, whole)
	}
	other.OK("rm", "--force", "other")
	o.judge(true)
}

func TestFaultFloodsInASandboxWithLimits(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.Create("flood", "mountless", "--pids", "64", "--memory", "128m", "--cpus", "0.5")
	w.Create("calm", "mountless")
	e, pid := w.Editor(), w.Host().Pid
	// Nobody acknowledges or reads the first two, and the last has no reader at all.
	e.Start("flood", "yes", e2e.Obj{})
	unread := w.Command("exec", "flood", "--", "yes")
	_, err := unread.StdoutPipe()
	rig.Must(t, errors.Join(err, unread.Start()))
	defer func() { _, _ = unread.Process.Kill(), unread.Wait() }()
	w.OK("exec", "flood", "--detach", "--", "yes")
	// It has an end, so that an engine that ignores the limit fails the test and spares the machine.
	const hoard = "exec tail < <(head -c 1G /dev/zero) >/dev/null"
	e2e.Equal(t, "the status of what takes too much memory", w.Run("exec", "flood", "--", "bash", "-c", hoard).Code,
		128+int(syscall.SIGKILL))
	forks := e.Start("flood", "exec bash -c 'for i in {1..500}; do sleep 600 & done; wait' 2>&1", e2e.Obj{})
	e.Next("the pid limit", func(m e2e.Message) bool {
		if m.Method != protocol.ExecOutput.Method {
			return false
		}
		out := e2e.Decode[protocol.OutputParams](t, string(m.Params))
		return out.Exec == forks && strings.Contains(string(out.Data), "fork")
	})
	for range rounds(10, 500) {
		e2e.Equal(t, "another sandbox", w.Sh("calm", "echo served"), "served")
		e2e.Equal(t, "the list", countRunning(w.List()), 2)
	}
	wantBounded(w, pid)
	w.OK("stop", "flood")
	e2e.Equal(t, "the flooded sandbox, afterwards", w.Sh("flood", "echo served"), "served")
}

// wantBounded checks that the host is the same, and has never had memory of the order of what was thrown at it.
func wantBounded(w *e2e.World, pid int) {
	w.Helper()
	e2e.Equal(w, "the host", w.Host().Pid, pid)
	limit := 400 << 10
	if w.Berth != rig.Guest(w) {
		limit *= 4 // for the race detector
	}
	peak := e2e.ProcNumber(w, pid, "status", "VmHWM:")
	if w.Logf("the host's peak is %.0f MiB", peak/1024); peak > float64(limit) {
		w.Error("that is too much")
	}
}
