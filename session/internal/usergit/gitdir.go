package usergit

import (
	"context"

	"github.com/berth/berth/session/internal/git"
)

// AssumesGitDirectory returns a tracked file by which a project's hooks or its install take .git for a directory, or "".
// That fails in any linked work tree, where .git is a file.
func AssumesGitDirectory(ctx context.Context, repo git.Repo) string {
	for _, search := range [][]string{
		{".git/COMMIT_EDITMSG", "--", ":!*.md", ":!*.rst", ":!*.txt", ":!*test*", ":!*spec*", ":!*.vim", ":!*.el", ":!*ignore"},
		{".git/hooks", "--", "package.json", "composer.json", "pom.xml", "build.gradle*", "build.rs"},
		// That version alone cannot install its hooks there. Each manager spells it in its own way.
		{
			"simple-git-hooks@2.13.", "-e", "simple-git-hooks-2.13.", "-e", "simple-git-hooks@npm:2.13.",
			"--", "pnpm-lock.yaml", "package-lock.json", "yarn.lock", "bun.lock",
		},
	} {
		// Git fails if it finds nothing.
		found, _ := repo.Fields(ctx, append([]string{"grep", "--cached", "-I", "-l", "-z", "-F", "-e"}, search...)...)
		if len(found) > 0 {
			return found[0]
		}
	}
	return ""
}

func (s *Setup) compareGitDirectory(ctx context.Context, r Repo, inside git.Repo) {
	if r.GitDir != r.Tree+"/.git" || r.InsideGitDir == r.InsideTree+"/.git" {
		return
	}
	if name := AssumesGitDirectory(ctx, inside); name != "" {
		s.leaveOut("git hooks", name+" takes .git for a directory, and in a worktree it is a file", `checkout = "clone" has a directory there`)
	}
}
