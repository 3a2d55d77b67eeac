package git_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestAFailureOnAFullDiskSaysSo(t *testing.T) {
	t.Parallel()
	rig.NeedRoot(t)
	p := newProject(t)
	p.sh("mv .git ../saved; mkdir .git")
	rig.Must(t, syscall.Mount("none", p.gitDir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { rig.Must(t, syscall.Unmount(p.gitDir, syscall.MNT_DETACH)) })
	p.sh("cp -R ../saved/. .git")
	host := p.open()
	saysFull := func(commit string) bool {
		err := host.Run(t.Context(), "update-ref", "refs/berth/new", commit)
		if err == nil {
			t.Fatal("git wrote the ref")
		}
		return strings.Contains(err.Error(), "may be full")
	}

	equal(t, "another failure blames the disk", saysFull("no-such-commit"), false)
	p.sh("head -c 2000000 /dev/zero > .git/filler || true")
	equal(t, "a full disk is named", saysFull("HEAD"), true)
}
