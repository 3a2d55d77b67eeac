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
	"sync"
	"testing"
)

// guestVariable hands the built guest to tests that run as a user who cannot build it.
const guestVariable = "BERTH_TEST_GUEST"

func build(output string, cgo bool, flags ...string) (string, error) {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-o", output}, flags, []string{"github.com/berth/berth/cmd/berth"})...)
	cmd.Env = append(os.Environ(), "GOOS=linux", "CGO_ENABLED="+map[bool]string{false: "0", true: "1"}[cgo])
	if text, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build berth: %w\n%s", err, text)
	}
	return output, nil
}

var (
	static = sync.OnceValues(func() (string, error) {
		if built := os.Getenv(guestVariable); built != "" {
			return built, nil
		}
		return build(filepath.Join(dir, "bin", "berth-guest-linux-"+runtime.GOARCH), false, "-trimpath", "-ldflags=-s -w")
	})
	racing = sync.OnceValues(func() (string, error) { return build(filepath.Join(dir, "bin", "berth"), true, "-race") })
	linked = sync.OnceValues(func() (string, error) { return build(filepath.Join(dir, "dynamic", "berth"), true, raceFlag()...) })
)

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
