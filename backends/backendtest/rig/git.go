package rig

import (
	"os"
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
	return systemPath
}

// PathWithGit is Path with the "oldest" git that berth supports, or the "newest".
func PathWithGit(t testing.TB, which string) string {
	t.Helper()
	return Installed(t, "git-"+which) + "/bin:" + systemPath
}
