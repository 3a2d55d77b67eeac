package checkout

import (
	"context"
	"path"
	"slices"
	"unicode/utf8"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// Diff returns the work since the base as a patch.
func (c *Live) Diff(ctx context.Context, paths []string) (protocol.DiffResult, error) {
	if _, err := c.followBranch(ctx); err != nil {
		return protocol.DiffResult{}, err
	}
	patch := stream.NewCapped(maxDiff)
	all, err := c.repositories(ctx)
	for _, f := range all {
		if chosen, wanted := f.choose(paths); wanted && err == nil {
			err = c.addDiff(ctx, patch, f, chosen)
		}
	}
	result := protocol.DiffResult{Diff: patch.String(), Truncated: patch.Cut}
	if !utf8.ValidString(result.Diff) {
		result.Raw = []byte(result.Diff)
	}
	return result, err
}

func (c *Live) addDiff(ctx context.Context, patch *stream.Capped, f found, paths []string) error {
	tree, err := c.snapshot(ctx, f.Repo)
	if err != nil {
		return err
	}
	point, err := c.forkPoint(ctx, f.Repo)
	if err != nil {
		return err
	}
	args := []string{"diff-tree", "-p", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "-M"}
	if f.Path != "." {
		// The lines that describe a rename take no prefix.
		args = append(args, "--no-renames", "--src-prefix="+path.Join("a", f.Path)+"/", "--dst-prefix="+path.Join("b", f.Path)+"/")
	}
	return c.inside(f.Repo).WithEnv("GIT_LITERAL_PATHSPECS=1").Stream(ctx, patch, slices.Concat(args, []string{point, tree, "--"}, paths)...)
}
