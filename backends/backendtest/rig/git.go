package rig

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// gitVariable chooses the git that tests give to berth: "oldest" or "newest". By default it is the machine's.
const gitVariable = "BERTH_TEST_GIT"

const systemPath = "/usr/bin:/bin"

// Path is the PATH of a test's user.
func Path(t testing.TB) string {
	t.Helper()
	if which := os.Getenv(gitVariable); which != "" {
		return PathWithGit(t, which)
	}
	// The README does not say where git and ssh must be installed.
	path := systemPath
	for _, name := range []string{"git", "ssh"} {
		if dir := filepath.Dir(findTool(name)); filepath.IsAbs(dir) && !slices.Contains(filepath.SplitList(path), dir) {
			path += ":" + dir
		}
	}
	return path
}

// PathWithGit is Path with the "oldest" git that berth supports, or the "newest".
func PathWithGit(t testing.TB, which string) string {
	t.Helper()
	return Installed(t, "git-"+which) + "/bin:" + systemPath
}
