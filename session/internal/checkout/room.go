package checkout

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// spareRoom is for directories, refs and their logs.
const spareRoom = 256 << 10

// checkRoom comes before git writes to the user's tree. Git deletes a file before it writes the new one, and
// does not go back if the disk fills. The files that are replaced are not counted as room, since they may be open.
func checkRoom(ctx context.Context, h *git.Host, tree, gitDir string, differences []git.Difference) error {
	var disk syscall.Statfs_t
	// Some file systems do not tell.
	if syscall.Statfs(tree, &disk) != nil || disk.Blocks == 0 {
		return nil //nolint:nilerr // git finds out
	}
	var ids strings.Builder
	for _, d := range differences {
		ids.WriteString(d.New.ID + "\n")
	}
	sizes, err := h.WithEnv("GIT_NO_LAZY_FETCH=1").WithInput(ids.String()).Output(ctx, "cat-file", "--batch-check=%(objectsize)")
	if err != nil {
		return err
	}
	const block = 4096
	needed := int64(spareRoom)
	for line := range strings.Lines(sizes) {
		size, _ := strconv.ParseInt(strings.TrimSpace(line), 10, 64) // a deleted file has none
		needed += (size + block - 1) / block * block
	}
	if index, err := os.Stat(filepath.Join(gitDir, "index")); err == nil {
		needed += index.Size()
	}
	if free := float64(disk.Bavail) * float64(disk.Bsize); free < float64(needed) {
		return protocol.Errorf(protocol.KindUnavailable, "the disk of %s has %s free and this needs %s, so nothing was changed", tree, units.BytesSize(free), units.BytesSize(float64(needed))).
			WithHint("make room; `berth ls --size` and `berth prune` may help")
	}
	return nil
}
