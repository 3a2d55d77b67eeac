// Package rig gives tests the real things that they run against: a built berth,
// a private Docker engine, images and an ordinary user. It asserts nothing about berth.
package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/backends"
)

// dir holds what the tests of one package share. Any user can read it, and its
// name is short enough for sockets.
var (
	dir      string
	cleanups []func()
)

// Main runs a package's tests, and then ends and removes what the rig made.
func Main(m *testing.M) {
	var err error
	if dir, err = os.MkdirTemp("/tmp", "berth-rig"); err == nil {
		err = os.Chmod(dir, 0o755)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	for _, cleanup := range slices.Backward(cleanups) {
		cleanup()
	}
	if err := backends.RemoveTree(dir); err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// Missing skips a test for want of something, and lists it for the end of `make
// test`. In CI it fails the test. Tests must skip in no other way, apart from Slow.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("BERTH_TEST_STRICT") != "" {
		t.Fatalf("this test needs %s", what)
	}
	skip(t, what)
}

func skip(t testing.TB, what string) {
	t.Helper()
	if list, err := os.OpenFile(os.Getenv("BERTH_TEST_SKIPS"), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		defer list.Close()
		fmt.Fprintf(list, "%s\t%s\n", what, t.Name())
	}
	t.Skipf("needs %s", what) //nolint:forbidigo // it is listed
}

// Slow skips a test under -short, which leaves out engines, virtual machines and whatever else takes many seconds.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("this test is slow") //nolint:forbidigo // it was asked for
	}
}

// Tool returns the path of a program that the test needs.
func Tool(t testing.TB, name string) string {
	t.Helper()
	if which := os.Getenv(gitVariable); which != "" && name == "git" {
		return Installed(t, "git-"+which) + "/bin/git"
	}
	path := findTool(name)
	if path == "" {
		Missing(t, name)
	}
	return path
}

// findTool prefers the system's own, which a version manager's shim would hide.
func findTool(name string) string {
	for _, candidate := range []string{"/usr/bin/" + name, "/usr/sbin/" + name, "/bin/" + name, "/sbin/" + name, name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return ""
}

// Installed returns a directory that .ci/install-tools made under .tools.
func Installed(t testing.TB, name string) string {
	t.Helper()
	path := installed(name)
	if !Exists(path) {
		Missing(t, ".tools/"+name)
	}
	return path
}

func installed(name string) string { return Source(".tools/" + name) }

// Source returns the absolute path of a file of berth's own source tree.
func Source(name string) string {
	_, thisFile, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(thisFile), "../../..", name)
}

// NeedRoot is Missing for a test that must start as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root")
	}
}

// TempDir is testing's, for directories that a sandbox may fill or another user may be given.
func TempDir(t testing.TB) string {
	t.Helper()
	temp, err := os.MkdirTemp(dir, "t")
	Must(t, err)
	Must(t, os.Chmod(temp, 0o755))
	t.Cleanup(func() { Must(t, backends.RemoveTree(temp)) })
	return temp
}

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WriteFile writes a file and its directories. One that begins with #! is executable.
func WriteFile(t testing.TB, path, content string) {
	t.Helper()
	mode := os.FileMode(0o644)
	if len(content) > 1 && content[:2] == "#!" {
		mode = 0o755
	}
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Must(t, os.WriteFile(path, []byte(content), mode))
}

// ReadFile returns a file's content.
func ReadFile(t testing.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Must(t, err)
	return string(content)
}

// Exists reports whether there is anything at path.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Timeout is how long a test waits for what should happen at once.
const Timeout = 60 * time.Second

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}
