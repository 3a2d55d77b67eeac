package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gofrs/flock"
)

const (
	// guestVariable hands the built guest to tests that run as a user who cannot build it.
	guestVariable = "BERTH_TEST_GUEST"
	// racingVariable hands a berth with the race detector to tests that run where there is no C compiler.
	racingVariable = "BERTH_TEST_RACING"
)

var staticFlags = []string{"-trimpath", "-ldflags=-s -w"}

func goBuild(program, output string, cgo bool, flags ...string) error {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-o", output}, flags, []string{"."})...)
	cmd.Dir = program
	cmd.Env = append(os.Environ(), "GOOS=linux", "CGO_ENABLED="+map[bool]string{false: "0", true: "1"}[cgo])
	if text, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build %s: %w\n%s", program, err, text)
	}
	return nil
}

// build builds the present berth. `go build` does nothing if the program that was kept is up to date.
func build(name, output string, cgo bool, flags ...string) (string, error) {
	return keep(name, output, func(kept string) error { return goBuild(Source("cmd/berth"), kept, cgo, flags...) })
}

// keep brings a program in bin/test up to date, and copies it to output. Every package of tests needs the same
// programs, and so they are built only once.
func keep(name, output string, update func(kept string) error) (string, error) {
	kept := Source("bin/test/" + name)
	if err := os.MkdirAll(filepath.Dir(kept), 0o755); err != nil {
		return "", err
	}
	lock := flock.New(kept + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	if err := update(kept); err != nil {
		return "", err
	}
	return output, copyProgram(kept, output)
}

// copyProgram has another process write the copy. A descriptor of this one could leak to a child, and keep the
// program from starting.
func copyProgram(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	if text, err := exec.Command("cp", from, to).CombinedOutput(); err != nil {
		return fmt.Errorf("copy %s: %w\n%s", from, err, text)
	}
	return nil
}

var (
	static = sync.OnceValues(func() (string, error) {
		if built := os.Getenv(guestVariable); built != "" {
			return built, nil
		}
		return build("static", filepath.Join(dir, "bin", "berth-guest-linux-"+runtime.GOARCH), false, staticFlags...)
	})
	racing = sync.OnceValues(func() (string, error) {
		output := filepath.Join(dir, "bin", "berth")
		if built := os.Getenv(racingVariable); built != "" {
			return output, copyProgram(built, output)
		}
		return buildDynamic(output)
	})
	released = sync.OnceValues(buildReleased)
	linked   = sync.OnceValues(func() (string, error) { return buildDynamic(filepath.Join(dir, "dynamic", "berth")) })
)

// buildDynamic adds the race detector if the tests have it.
func buildDynamic(output string) (string, error) {
	return build("dynamic"+strings.Join(raceFlag(), ""), output, true, raceFlag()...)
}

func raceFlag() []string {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return []string{"-race"}
	}
	return nil
}

func built(t testing.TB, build func() (string, error)) string {
	t.Helper()
	path, err := build()
	Must(t, err)
	return path
}

// Guest returns a static berth, as `make` builds it.
func Guest(t testing.TB) string {
	t.Helper()
	return built(t, static)
}

// Berth returns the program under test. Under the race detector it has the
// detector too, and takes the guest from beside it. That doubles a test's cost,
// so BERTH_TEST_RACED can hold a pattern for the names of the tests that get it.
func Berth(t testing.TB) string {
	t.Helper()
	raced, err := regexp.MatchString(os.Getenv("BERTH_TEST_RACED"), t.Name())
	Must(t, err)
	if guest := Guest(t); !raced || raceFlag() == nil {
		return guest
	}
	return built(t, racing)
}

// DynamicBerth returns a dynamically linked berth, with no guest beside it.
func DynamicBerth(t testing.TB) string {
	t.Helper()
	Tool(t, "gcc")
	return built(t, linked)
}

var shout = sync.OnceValues(func() (string, error) {
	return keep("shout", filepath.Join(dir, "shout"), func(kept string) error {
		return goBuild(Source("backends/backendtest/rig/shout"), kept, false, staticFlags...)
	})
})

// Shout returns a static server that runs in any sandbox. It takes a network and an address, and answers a line in upper case.
func Shout(t testing.TB) string {
	t.Helper()
	return built(t, shout)
}

// ReleasedCommit is the version whose state and guests are on users' machines.
const ReleasedCommit = "d04a41e515ff384cd2d4062553067a17eb5fb3fc"

// buildReleased builds ReleasedCommit only if no earlier run of the tests has.
func buildReleased() (string, error) {
	return keep("released-"+ReleasedCommit[:7], filepath.Join(dir, "released", "berth"), func(kept string) error {
		if Exists(kept) {
			return nil
		}
		source := filepath.Join(dir, "released-source")
		unpack := exec.Command("sh", "-ec", `mkdir "$1"; git archive -o "$1.tar" "$2"; tar -xf "$1.tar" -C "$1"`, "sh", source,
			ReleasedCommit)
		unpack.Dir = Source(".")
		if text, err := unpack.CombinedOutput(); err != nil {
			return fmt.Errorf("unpack %s: %w\n%s", ReleasedCommit, err, text)
		}
		if err := goBuild(source+"/cmd/berth", kept+".part", false, staticFlags...); err != nil {
			return err
		}
		return os.Rename(kept+".part", kept)
	})
}

// ReleasedBerth returns a static berth of ReleasedCommit, built from the repository's history. No tool can bring that
// history to a shallow clone or a source archive, so there the test is skipped, even where skips are failures.
func ReleasedBerth(t testing.TB) string {
	t.Helper()
	if exec.Command("git", "-C", Source("."), "cat-file", "-e", ReleasedCommit+"^{commit}").Run() != nil {
		skip(t, "the commit "+ReleasedCommit[:7]+" in this checkout")
	}
	return built(t, released)
}
