package worktrees

import (
	"os"
	"path/filepath"
	"testing"
)

func TestADirectoryWithABlankMarkerIsUsedAndReleased(t *testing.T) {
	root, owner := t.TempDir(), Owner(t.TempDir())
	dir := filepath.Join(root, "app")
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, marker), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if got := owner.Choose(root, "/src/app", "fix", nil, nil); got != filepath.Join(dir, "fix") {
		t.Errorf("the place is %s", got)
	}
	err := owner.Release(dir)
	if left, _ := os.ReadDir(root); err != nil || len(left) > 0 {
		t.Errorf("%v is left: %v", left, err)
	}
}
