//go:build linux

package main

import (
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
	"github.com/berth/berth/rpc/protocol"
)

// handleOn still means that process when its pid has gone to another.
func handleOn(t testing.TB, pid int) *os.Process {
	process, err := os.FindProcess(pid)
	rig.Must(t, err)
	return process
}

func TestFaultTheHostIsKilledAtAnyPoint(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addConfig(scriptedAgents)
		w.ok("ls")
		kills := map[bool]int{false: rounds(15, 150), true: rounds(5, 50)}[w.usesDocker()]
		random, usual := seeded(w), map[string]time.Duration{}
		for n := 0; kills > 0; n++ {
			verb := ordealVerbs[n%len(ordealVerbs)]
			o := w.prepareOrdeal(n, verb, []string{"worktree", "worktree", "clone"}[random.IntN(3)])
			host, cmd, ended := handleOn(w, w.hostPid()), w.command(o.args()...), make(chan error, 1)
			// It begins with a guess. A verb that ends before its kill has shown how long it takes.
			if usual[verb] == 0 {
				usual[verb] = 2 * timed(func() { w.ok("doctor", "--help") }) * map[bool]time.Duration{false: 5, true: 25}[w.usesDocker()]
			}
			delay, began := time.Duration(random.Float64()*float64(usual[verb])), time.Now()
			rig.Must(w, cmd.Start())
			go func() { ended <- cmd.Wait() }()
			select {
			case err := <-ended:
				rig.Must(w, err)
				usual[verb] = time.Since(began)
				o.judge(true)
			case <-time.After(delay):
				w.Logf("%s, %s: killed after %v", o.name, o.checkout, delay)
				rig.Must(w, host.Kill())
				kills, usual[verb] = kills-1, usual[verb]*11/10
				o.judge(<-ended == nil)
			}
		}
	})
}

func TestFaultTheGuestIsKilledAtAnyPoint(t *testing.T) {
	w := scriptedWorld(t)
	random, usual := seeded(t), time.Duration(0)
	for n := range rounds(4, 40) {
		var o *ordeal
		usual = timed(func() { o = w.prepareOrdeal(n, ordealVerbs[1+n%4], []string{"worktree", "clone"}[random.IntN(2)]) })
		guest, cmd := handleOn(t, w.jails()[0]), w.command(o.args()...)
		rig.Must(t, cmd.Start())
		time.Sleep(time.Duration(random.Float64() * float64(usual) / 2))
		_ = guest.Kill() // the verb may have ended it
		o.judge(cmd.Wait() == nil)
	}
}

func TestFaultTheEngineRestarts(t *testing.T) {
	w := parallelWorld(t, "native")
	w.ownEngine = rig.OwnDocker(t)
	w.Cleanup(w.tearDown) // while the engine is still there
	w.setenv("DOCKER_HOST=" + w.ownEngine.Host)
	w.configure("backend = 'docker'\nimage = '" + rig.ToolsImage + "'\n" + scriptedAgents)
	random := seeded(t)
	for n := range rounds(2, 15) {
		var o *ordeal
		usual := timed(func() { o = w.prepareOrdeal(n, ordealVerbs[(n+3)%5], []string{"worktree", "clone"}[random.IntN(2)]) })
		cmd := w.command(o.args()...)
		rig.Must(t, cmd.Start())
		time.Sleep(time.Duration(random.Float64() * float64(max(usual/2, 300*time.Millisecond))))
		var failure error
		w.ownEngine.Restart(t, func() { failure = cmd.Wait() })
		w.Logf("%s, %s: %v", o.name, o.checkout, failure)
		o.judge(failure == nil)
	}
}

func TestFaultTheDiskIsFull(t *testing.T) {
	t.Parallel()
	rig.NeedRoot(t)
	const page = 4096
	disk := rig.TempDir(t)
	rig.Must(t, syscall.Mount("none", disk, "tmpfs", 0, "size=96m,mode=755"))
	t.Cleanup(func() { rig.Must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	w := newWorldIn(t, disk, "native")
	w.addConfig(scriptedAgents)
	w.ok("rm", "--force", w.create("first", "shared").Name)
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
		o := w.prepareOrdeal(n, ordealVerbs[n%len(ordealVerbs)], []string{"worktree", "clone"}[random.IntN(2)])
		// Most verbs need only a few pages.
		free := random.IntN(1 + random.IntN(24))
		fill(free)
		got := w.run(o.args()...)
		w.Logf("%s, %s, %d pages free: %d %s", o.name, o.checkout, free, got.code, got.stderr)
		if got.code != 0 {
			failures++
		}
		// An agent's own failure is in its own words.
		if said := strings.ToLower(got.stderr); got.code != 0 && o.verb != "run" && !strings.Contains(said, "space") && !strings.Contains(said, "disk") {
			t.Errorf("it does not name the disk: %s", got.stderr)
		}
		w.ok("ls")
		rig.Must(t, os.Remove(disk+"/filler"))
		o.judge(got.code == 0)
	}
	equal(t, "some verb met the full disk", failures > 0, true)

	// The objects of this file are small, and would fit.
	w.commitFiles(2000) // for an index that is larger than the reserve
	w.create("large", "worktree")
	w.sh("large", "head -c 4000000 /dev/zero >> README.md; git commit -qam Large")
	fill(400)
	for _, verb := range []string{"apply", "merge"} {
		w.fails(1, []string{verb, "large"}, "free and this needs", "nothing was changed")
		equal(t, "your file after "+verb, w.read("README.md"), "# A project\n")
	}
	fill(0)
	w.ok("rm", "--force", "large")
	rig.Must(t, os.Remove(disk+"/filler"))
}

func TestFaultARecordIsDamaged(t *testing.T) {
	w := scriptedWorld(t)
	o := w.prepareOrdeal(0, "run", "worktree")
	w.ok(o.args()...)
	w.sh(o.name, "curl -s http://127.0.0.1:1; true")
	w.ok("secret", "ls")
	other := w.in(w.newRepo("other"))
	other.create("other", "mountless")
	id := w.inspect(o.name).ID
	w.ok("host", "stop")
	var records []string
	rig.Must(t, filepath.WalkDir(w.state(""), func(name string, _ fs.DirEntry, err error) error {
		if strings.Contains(filepath.Ext(name), ".json") && (strings.Contains(name, id) || strings.Contains(name, "/runs/")) {
			records = append(records, name)
		}
		return err
	}))
	equal(t, "there are records to damage", len(records) >= 4, true)
	random := seeded(t)
	for n := range rounds(1, 8) * len(records) {
		name := records[n%len(records)]
		whole := rig.ReadFile(t, name)
		at := random.IntN(len(whole))
		damaged := []string{"", whole[:at], whole[:at] + strings.Repeat("\x00", len(whole)-at), "null", "[]", `{"format": 1}`}[random.IntN(6)]
		rig.WriteFile(t, name, damaged)
		what := fmt.Sprintf("with %s as %.40q", filepath.Base(name), damaged)
		listing := w.run("ls")
		if listing.code != 0 || !strings.Contains(listing.stdout, o.name) && !strings.Contains(listing.stderr, id) {
			t.Errorf("%s, ls neither lists the sandbox nor tells of it: %+v", what, listing)
		}
		if !strings.Contains(listing.stdout, o.name) {
			wantIn(t, w.run("doctor").stdout, id)
		}
		equal(t, what+", another sandbox", other.sh("other", "echo works"), "works")
		for _, args := range [][]string{{"status", o.name}, {"runs"}, {"net", "log", o.name}, {"prune", "--force"}} {
			if got := w.run(args...); got.code > 1 || got.code == 1 && !strings.Contains(got.stderr, id) && !strings.Contains(got.stderr, o.name) {
				t.Errorf("%s, %s: %+v", what, args, got)
			}
		}
		w.ok("host", "stop")
		rig.WriteFile(t, name, whole)
	}
	other.ok("rm", "--force", "other")
	o.judge(true)
}

func TestFaultFloodsInASandboxWithLimits(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.create("flood", "mountless", "--pids", "64", "--memory", "128m", "--cpus", "0.5")
	w.create("calm", "mountless")
	e, pid := w.editor(), w.host().Pid
	// Nobody acknowledges or reads the first two, and the last has no reader at all.
	e.start("flood", "yes", obj{})
	unread := w.command("exec", "flood", "--", "yes")
	_, err := unread.StdoutPipe()
	rig.Must(t, errors.Join(err, unread.Start()))
	defer func() { _, _ = unread.Process.Kill(), unread.Wait() }()
	w.ok("exec", "flood", "--detach", "--", "yes")
	// It has an end, so that an engine that ignores the limit fails the test and spares the machine.
	const hoard = "exec tail < <(head -c 1G /dev/zero) >/dev/null"
	equal(t, "the status of what takes too much memory", w.run("exec", "flood", "--", "bash", "-c", hoard).code, 128+int(syscall.SIGKILL))
	forks := e.start("flood", "exec bash -c 'for i in {1..500}; do sleep 600 & done; wait' 2>&1", obj{})
	e.next("the pid limit", func(m message) bool {
		if m.Method != protocol.ExecOutput.Method {
			return false
		}
		out := decode[protocol.OutputParams](t, string(m.Params))
		return out.Exec == forks && strings.Contains(string(out.Data), "fork")
	})
	for range rounds(10, 500) {
		equal(t, "another sandbox", w.sh("calm", "echo served"), "served")
		equal(t, "the list", countRunning(w.list()), 2)
	}
	w.wantBounded(pid)
	w.ok("stop", "flood")
	equal(t, "the flooded sandbox, afterwards", w.sh("flood", "echo served"), "served")
}

// wantBounded checks that the host is the same, and has never had memory of the order of what was thrown at it.
func (w *world) wantBounded(pid int) {
	w.Helper()
	equal(w, "the host", w.host().Pid, pid)
	limit := 400 << 10
	if w.berth != rig.Guest(w) {
		limit *= 4 // for the race detector
	}
	peak := procNumber(w, pid, "status", "VmHWM:")
	if w.Logf("the host's peak is %.0f MiB", peak/1024); peak > float64(limit) {
		w.Error("that is too much")
	}
}
