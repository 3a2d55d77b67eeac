//go:build linux

package deps_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// inOwnMounts runs the test again in a mount namespace, so that its loop device goes with its processes. It reports whether this is that run.
func inOwnMounts(t *testing.T) bool {
	const variable = "BERTH_TEST_OWN_MOUNTS"
	if os.Getenv(variable) != "" {
		return true
	}
	rig.NeedRoot(t)
	cmd := exec.Command(rig.Tool(t, "unshare"), "--mount", os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), variable+"=1")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	e2e.WantIn(t, string(out), "--- PASS: "+t.Name())
	return false
}

func TestCopiesAreReflinksOnXFSAndRealOnExt4(t *testing.T) {
	t.Parallel()
	tools := map[string]string{"xfs": rig.Tool(t, "mkfs.xfs"), "ext4": rig.Tool(t, "mkfs.ext4")}
	if !rig.Exists("/dev/loop-control") {
		rig.Missing(t, "loop devices")
	}
	if !inOwnMounts(t) {
		return
	}
	const size = 16 << 20
	for kind, mkfs := range tools {
		t.Run(kind, func(t *testing.T) {
			dir := rig.TempDir(t)
			disk, top := filepath.Join(dir, "disk"), filepath.Join(dir, "top")
			const script = `truncate -s 400M "$2"; "$1" -q "$2"; mkdir "$3"; mount -o loop "$2" "$3"`
			if out, err := exec.Command("sh", "-ec", script, "sh", mkfs, disk, top).CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
			t.Cleanup(func() { rig.Must(t, unix.Unmount(top, unix.MNT_DETACH)) })
			used := func() int64 {
				var stat unix.Statfs_t
				rig.Must(t, unix.Statfs(top, &stat))
				return int64(stat.Blocks-stat.Bfree) * stat.Bsize
			}
			w := e2e.NewWorldIn(t, top, "native")
			project(w, installScript+fmt.Sprintf("head -c %d /dev/urandom > node_modules/large", size), "")
			w.Create("for-the-guest-program", "worktree", "--no-hooks")
			before := used()
			w.Create("a", "worktree")
			awaitSpares(w, 3)
			wantInstalled(w, w.Create("b", "worktree"), token(w, "a"))
			awaitSpares(w, 3)
			e2e.Equal(t, "the room of two sandboxes, a result and three spares, in copies", (used()-before+size/4)/size,
				map[string]int64{"xfs": 1, "ext4": 6}[kind])

			sum := w.Sh("a", "cksum node_modules/large")
			w.Sh("b", "printf spoilt | dd of=node_modules/large conv=notrunc 2>/dev/null")
			w.Create("c", "worktree")
			e2e.Equal(t, "after a write in place", w.Sh("a", "cksum node_modules/large")+w.Sh("c", "cksum node_modules/large"), sum+sum)

			// A rename cannot cross to another file system.
			w.Configure(fmt.Sprintf("worktrees = %q\n", dir+"/elsewhere"))
			wantInstalled(w, w.Create("elsewhere", "worktree"), token(w, "a"))
		})
	}
}
