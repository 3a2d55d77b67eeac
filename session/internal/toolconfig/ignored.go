package toolconfig

import (
	"context"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
)

// A checkout has only what git tracks, and some files that decide a build are often ignored: lock files, go.work and .env.

// IgnoredLocks lists the lock files at the top of a tree that git ignores.
func IgnoredLocks(ctx context.Context, repo git.Repo, tree string) []string {
	return ignoredAmong(ctx, repo, filesAtTop(tree, toolchain.All(func(m toolchain.Manager) string { return m.Locks })))
}

// MissingFiles finds the ignored manifests and lock files at the top of a tree that a sandbox neither has nor is to be kept from.
// Files of variables are mostly left out on purpose, so they count only withVariables.
func MissingFiles(ctx context.Context, client *guest.Client, tree, workspace string, hide []string, withVariables bool) []protocol.Check {
	patterns := toolchain.All(func(m toolchain.Manager) string { return m.Manifests + " " + m.Locks })
	if withVariables {
		patterns = append(patterns, ".env", ".env.*")
	}
	lacking := slices.DeleteFunc(filesAtTop(tree, patterns), func(name string) bool {
		_, err := client.Stat(ctx, path.Join(workspace, name))
		return fileset.Covers(hide, name) || !protocol.IsKind(err, protocol.KindNotFound)
	})
	var checks []protocol.Check
	for _, name := range ignoredAmong(ctx, git.Inside(client, workspace), lacking) {
		checks = append(checks, Difference("files", fmt.Sprintf("copy = [%q] gives it to new sandboxes", name),
			"git ignores your %s, so the sandbox lacks it", name))
	}
	return checks
}

func filesAtTop(tree string, patterns []string) (names []string) {
	entries, _ := os.ReadDir(tree) // what cannot be listed cannot be compared
	wanted := strings.Join(patterns, " ")
	for _, entry := range entries {
		if entry.Type().IsRegular() && toolchain.Matches(wanted, entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}

func ignoredAmong(ctx context.Context, repo git.Repo, names []string) []string {
	if len(names) == 0 {
		return nil
	}
	said, _ := repo.WithInput(strings.Join(names, "\x00")).Fields(ctx, "check-ignore", "-z", "--stdin") // it fails if there is none
	// A sandbox's git may say anything.
	return slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(said, name) })
}
