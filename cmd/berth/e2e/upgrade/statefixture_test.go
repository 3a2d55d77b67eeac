//go:build linux

package upgrade_test

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// A fixture is an archive of one user's berth and home, as some version left them. This file
// has how one is made, kept and unpacked; state_test.go has what is in it.

var (
	keepState = flag.String("keep-state", "", "keep the state that this version writes as testdata/state/`NAME`.tar.gz")
	byRelease = flag.Bool("by-release", false, "have the released berth write that state")
)

const (
	// fixtureRoot is where every fixture is written and opened, in a mount namespace. Records hold paths, and hashes of them.
	fixtureRoot = "/mnt"
	// apartVariable is set in those namespaces, to the directory of the programs under test.
	apartVariable = "BERTH_TEST_APART"
)

// apart runs the calling test again in mount and network namespaces of its own, where paths and ports are the same every time.
// Only there does it return a world, which is empty.
func apart(t *testing.T) *e2e.World {
	t.Helper()
	programs := os.Getenv(apartVariable)
	if programs == "" {
		t.Parallel()
		rig.Slow(t)
		rig.NeedRoot(t)
		for _, name := range []string{"git", "ssh", "socat", "curl", "ip", "tar", "dockerd", "iptables", "nsenter", "busybox"} {
			rig.Tool(t, name)
		}
		programs = rig.TempDir(t)
		rig.Must(t, os.Link(rig.Berth(t), filepath.Join(programs, "berth")))
		rig.Must(t, os.Link(rig.Guest(t), filepath.Join(programs, filepath.Base(rig.Guest(t)))))
		if *byRelease {
			rig.Must(t, os.Link(rig.ReleasedBerth(t), filepath.Join(programs, "released")))
		}
		self, err := os.Executable()
		rig.Must(t, err)
		thisTest := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
		cmd := exec.Command(self, "-test.v", "-test.run="+thisTest, "-keep-state="+*keepState, fmt.Sprint("-by-release=", *byRelease))
		cmd.Env = append(os.Environ(), apartVariable+"="+programs)
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET}
		if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
			t.Fatalf("in namespaces of its own: %v\n%s", err, output)
		}
		return nil
	}
	rig.Must(t, syscall.Mount(rig.TempDir(t), fixtureRoot, "", syscall.MS_BIND, ""))
	// Records would name the tools that are installed there.
	rig.Must(t, syscall.Mount(rig.TempDir(t), "/usr/local", "", syscall.MS_BIND, ""))
	// ssh refuses a user who has no account.
	accounts := filepath.Join(rig.TempDir(t), "passwd")
	rig.WriteFile(t, accounts, fmt.Sprintf("root:x:0:0::/root:/bin/sh\ntest:x:%d:%[1]d::%s/home:/bin/sh\n", rig.OrdinaryID, fixtureRoot))
	rig.Must(t, syscall.Mount(accounts, "/etc/passwd", "", syscall.MS_BIND, ""))
	w := &e2e.World{TB: t, Berth: fixtureRoot + "/bin/berth", Home: fixtureRoot + "/home", BerthHome: fixtureRoot + "/berth", Project: "/"}
	w.Env = protocol.Env{
		"HOME=" + w.Home, "BERTH_HOME=" + w.BerthHome, "PATH=/usr/bin:/bin", "GORACE=atexit_sleep_ms=0", "GIT_CONFIG_NOSYSTEM=1",
		"DOCKER_HOST=unix://" + engineSocket,
	}
	w.Must(w.Program("ip", "link", "set", "lo", "up"))
	w.Must(w.Program("cp", "-R", programs, filepath.Dir(w.Berth)))
	t.Cleanup(func() {
		if rig.Exists(engineSocket) {
			rig.Must(t, syscall.Unmount(engineSocket, syscall.MNT_DETACH))
		}
	})
	t.Cleanup(w.TearDown)
	return w
}

// packState archives the world of a host that has ended, and deletes it. Guest programs are large, and are left as empty files.
func packState(w *e2e.World, archive string) {
	w.Helper()
	guests, err := filepath.Glob(w.State("guests/*"))
	rig.Must(w, err)
	for _, guest := range guests {
		rig.Must(w, os.Truncate(guest, 0))
	}
	outside := w.In("/")
	outside.User = nil
	saveEngine(outside)
	wantNothingOfThisMachine(w)
	outside.Must(outside.Program("tar", "-czf", archive, "--sort=name", "--numeric-owner", "-C", fixtureRoot, "berth", "home", "engine"))
	for _, top := range []string{w.BerthHome, w.Home, engineDir} {
		rig.Must(w, backends.RemoveTree(top))
	}
}

func wantNothingOfThisMachine(w *e2e.World) {
	w.Helper()
	source := rig.Source(".")
	for _, top := range []string{w.BerthHome, w.Home, engineDir} {
		rig.Must(w, filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			content := rig.ReadFile(w, path)
			for _, trace := range []string{source + "/", "/berth-rig", "\x7fELF"} {
				if strings.Contains(content, trace) {
					return fmt.Errorf("%s holds %q", path, trace)
				}
			}
			return nil
		}))
	}
}

// unpackState leaves the archive's guests empty, so a sandbox runs only if its start installs the present one.
func unpackState(w *e2e.World, archive string) {
	w.Helper()
	w.User, w.Project = nil, "/"
	w.Must(w.Program("tar", "-xzpf", archive, "--numeric-owner", "-C", fixtureRoot))
	if rig.Exists(engineDir) {
		restoreEngine(w)
	}
	w.User, w.Project = &syscall.Credential{Uid: rig.OrdinaryID, Gid: rig.OrdinaryID}, filepath.Join(w.Home, "project")
}

func TestTheStateOfEarlierVersionsOpens(t *testing.T) {
	t.Parallel()
	archives, err := filepath.Glob("testdata/state/*.tar.gz")
	if err != nil || len(archives) == 0 {
		t.Fatalf("there is no fixture: %v", err)
	}
	for _, archive := range archives {
		t.Run(strings.TrimSuffix(filepath.Base(archive), ".tar.gz"), func(t *testing.T) {
			if w := apart(t); w != nil {
				// The source may lie under the root of fixtures, where only the working directory still reaches it.
				copied := filepath.Join(rig.TempDir(t), "state.tar.gz")
				rig.WriteFile(t, copied, rig.ReadFile(t, archive))
				unpackState(w, copied)
				wantStateWhole(w)
			}
		})
	}
}

func TestTheStateOfThisVersionOpensAndHasAFixture(t *testing.T) {
	w := apart(t)
	if w == nil {
		return
	}
	// Configs hold the program's path, so whichever version is in use lies there.
	install := func(name string) {
		rig.Must(t, exec.Command("cp", "--remove-destination", filepath.Join(os.Getenv(apartVariable), name), w.Berth).Run())
	}
	if *byRelease {
		install("released")
	}
	format := writeState(w)
	install("berth")
	archive := filepath.Join(rig.TempDir(t), "state.tar.gz")
	packState(w, archive)
	unpackState(w, archive)
	wantStateWhole(w)

	if kept := "testdata/state/" + *keepState + ".tar.gz"; *keepState != "" && !t.Failed() {
		if rig.Exists(kept) {
			t.Fatalf("%s is there, and a fixture is never replaced", kept)
		}
		rig.WriteFile(t, kept, rig.ReadFile(t, archive))
	}
	if name := fmt.Sprint("format-", format); !rig.Exists("testdata/state/" + name + ".tar.gz") {
		t.Errorf("this format has no fixture; add one with: go test ./cmd/berth/e2e/upgrade -run %s -keep-state %s", t.Name(), name)
	}
}
