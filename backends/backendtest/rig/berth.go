package rig

import (
	"errors"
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

// guestVariable hands the built guest to tests that run as a user who cannot build it.
const guestVariable = "BERTH_TEST_GUEST"

// build builds berth from the source in sourceDir, and copies it to output. Every package of tests needs the same
// programs, so they are kept under a name in bin/test, where `go build` leaves alone one that is up to date.
func build(name, sourceDir, output string, cgo bool, flags ...string) (string, error) {
	kept := Source("bin/test/" + name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(kept), 0o755), os.MkdirAll(filepath.Dir(output), 0o755)); err != nil {
		return "", err
	}
	lock := flock.New(kept + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	cmd := exec.Command("go", slices.Concat([]string{"build", "-o", kept}, flags, []string{"./cmd/berth"})...)
	cmd.Dir = sourceDir
	cmd.Env = append(os.Environ(), "GOOS=linux", "CGO_ENABLED="+map[bool]string{false: "0", true: "1"}[cgo])
	if text, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build berth: %w\n%s", err, text)
	}
	// Another process writes the copy. A descriptor of this one could leak to a child, and keep the program from starting.
	if text, err := exec.Command("cp", kept, output).CombinedOutput(); err != nil {
		return "", fmt.Errorf("copy berth: %w\n%s", err, text)
	}
	return output, nil
}

var (
	static = sync.OnceValues(func() (string, error) {
		if built := os.Getenv(guestVariable); built != "" {
			return built, nil
		}
		return build("static", Source("."), filepath.Join(dir, "bin", "berth-guest-linux-"+runtime.GOARCH), false, "-trimpath", "-ldflags=-s -w")
	})
	racing = sync.OnceValues(func() (string, error) { return buildDynamic(filepath.Join(dir, "bin", "berth")) })
	linked = sync.OnceValues(func() (string, error) { return buildDynamic(filepath.Join(dir, "dynamic", "berth")) })
)

// buildDynamic adds the race detector if the tests have it.
func buildDynamic(output string) (string, error) {
	return build("dynamic"+strings.Join(raceFlag(), ""), Source("."), output, true, raceFlag()...)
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
