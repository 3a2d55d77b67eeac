package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/spelling"
)

// Place starts the State with the kind of checkout and where its code will be. It runs no git.
// workspace is the place of a worktree or a clone.
func (c *Host) Place(kind protocol.Checkout, at project.Location, source protocol.Source, workspace string) error {
	c.State = State{
		Checkout: kind, Workspace: cmp.Or(workspace, InsideWorkspace), Tree: at.Tree, CommonDir: at.CommonDir,
		HostEnv: git.Essentials(c.Caller.Env), Umask: c.Caller.Umask,
		Remote: "berth-" + c.Name, Populated: time.Now(), Pooled: true, Inode: inodeOf(at.CommonDir),
	}
	switch {
	case !c.HasOwnBranch() && (source.Branch != "" || source.Base != "" || protocol.On(source.IncludeDirty)):
		return protocol.Errorf(protocol.KindInvalidParams, "a %s checkout has no use for a branch, a base or uncommitted changes", kind).
			WithHint("those are for --checkout worktree and clone")
	case c.ComesFromProject() && len(source.Repos) > 0:
		return protocol.Errorf(protocol.KindInvalidParams, "--repo is for --checkout mountless")
	case c.HasOwnBranch() && at.GitDir == "":
		return protocol.Errorf(protocol.KindUnsupported, "%s is not in a git repository, which a %s checkout needs", at.Tree, kind).
			WithHint("use --checkout shared")
	case at.GitDir != "" && c.ComesFromProject() && strings.Contains(at.Tree+at.CommonDir, "\n"):
		// Git lists the directories that it borrows objects from one to a line.
		return protocol.Errorf(protocol.KindUnsupported, "the path of the project %q has a newline, so its work could not be reviewed or merged",
			at.Tree).WithHint("rename the directory")
	case c.SharesUserTree():
		c.Workspace, c.HostPath = at.Tree, at.Tree
	case c.HasWorktree():
		c.HostPath = workspace
	}
	return nil
}

// entryFor names the git directory of the sandbox's i-th worktree.
func (c *Host) entryFor(commonDir string, i int) string {
	return filepath.Join(commonDir, "worktrees", fmt.Sprintf("berth-%s-%d", c.ID, i))
}

// Plan chooses the repositories, branch and base. It changes nothing.
func (c *Host) Plan(ctx context.Context, at project.Location, source protocol.Source) error {
	if at.GitDir == "" {
		return c.planRepos(ctx, source.Repos)
	}
	h, err := c.openOwned(ctx, at)
	if protocol.IsKind(err, protocol.KindUnavailable) && !c.HasOwnBranch() {
		// Only a checkout with a branch of its own needs git on the host.
		if c.SharesUserTree() {
			c.Repos = []Repo{{Path: ".", GitDir: at.GitDir, CommonDir: at.CommonDir, Tree: at.Tree}}
		}
		return c.planRepos(ctx, source.Repos)
	}
	if err != nil {
		return err
	}
	here := h.At(at.GitDir, "")
	if !c.ComesFromProject() {
		if c.ProjectHead, c.Target, err = here.Head(ctx); err != nil {
			return err
		}
		return c.planRepos(ctx, source.Repos)
	}
	// These run at once, because each takes a process and none depends on another.
	var head, current, named, base, tip string
	var lookups errgroup.Group
	lookups.Go(func() (err error) { head, current, err = here.Head(ctx); return err })
	if source.Base != "" {
		lookups.Go(func() (err error) { base, named, err = findBase(ctx, here, source.Base); return err })
	}
	if !c.SharesUserTree() {
		tip, err = c.planBranch(ctx, h, source)
	}
	lookupErr := lookups.Wait()
	if err := cmp.Or(lookupErr, err); err != nil {
		return err
	}
	c.Target, base = cmp.Or(named, current), cmp.Or(tip, base, head)
	if base == "" && !c.SharesUserTree() {
		return protocol.Errorf(protocol.KindUnsupported, "HEAD has no commit yet to start a %s from", c.Checkout).
			WithHint("make a first commit, or use --checkout shared")
	}
	if protocol.On(source.IncludeDirty) && (head != base || at.IsBare()) {
		return protocol.Errorf(protocol.KindInvalidParams, "--include-dirty needs the sandbox to start from the HEAD of your work tree")
	}
	return c.planRepo(ctx, h, Repo{Path: ".", Base: base}, at)
}

// openOwned is open, but refuses a .git file that a sandbox may have pointed at a repository which it was never given,
// and another user's repository that git would refuse.
func (c *Host) openOwned(ctx context.Context, at project.Location) (*git.Host, error) {
	writable := c.Caller.Untrusted
	if backends.WithinAny(at.Tree, writable) && at.GitDir == at.CommonDir && !backends.WithinAny(at.CommonDir, writable) {
		return nil, protocol.Errorf(protocol.KindRefused, "the repository of %s has been redirected to %s", at.Tree, at.CommonDir).
			WithHint("a sandbox may have done that; look at its .git before you run git there")
	}
	h, err := c.open(ctx, at.CommonDir)
	if err != nil {
		return nil, err
	}
	return h, h.CheckOwner(ctx, c.Caller, at.Tree, at.GitDir)
}

// findBase returns the commit to start from and, if named is a branch, that branch.
func findBase(ctx context.Context, here git.Repo, named string) (base, branch string, err error) {
	base, err = here.Commit(ctx, named)
	if err != nil || base == "" {
		return "", "", errors.Join(err, protocol.Errorf(protocol.KindNotFound, "the base %q names no commit", named))
	}
	ref, err := here.Line(ctx, "rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", named)
	if branch, ok := strings.CutPrefix(ref, git.Heads); ok {
		return base, branch, err
	}
	return base, "", err
}

// planBranch chooses the sandbox's branch, and returns its tip if it exists.
func (c *Host) planBranch(ctx context.Context, h *git.Host, source protocol.Source) (tip string, err error) {
	c.Branch = source.Branch
	switch {
	case c.Branch == "":
		c.Branch, err = hostrepo.FreeBranch(ctx, h, "berth/"+c.Name)
	case h.Run(ctx, "check-ref-format", git.Heads+c.Branch) != nil || c.Branch[0] == '-' || c.Branch == "HEAD":
		err = protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid branch name", c.Branch)
	default:
		tip, err = h.Commit(ctx, git.Heads+c.Branch)
	}
	c.InsideBranch, c.OwnBranch = c.Branch, tip == ""
	if err == nil && tip != "" && source.Base != "" {
		return "", protocol.Errorf(protocol.KindAlreadyExists, "the branch %s exists, so it cannot start from %s", c.Branch, source.Base).
			WithHint("leave out --base, or choose a new branch")
	}
	return tip, err
}

// planRepo adds a repository that comes from the host, and then its submodules.
func (c *Host) planRepo(ctx context.Context, h *git.Host, r Repo, at project.Location) (err error) {
	r.CommonDir, r.Tree, r.GitDir, r.Origin = at.CommonDir, at.Tree, path.Join(c.TreeOf(r), ".git"), r.Base
	attributes := project.Read(filepath.Join(at.Tree, ".gitattributes"))
	r.LFS = fileset.Exists(filepath.Join(at.CommonDir, "lfs", "objects")) || strings.Contains(attributes, "filter=lfs")
	if c.SharesUserTree() {
		r.GitDir = at.GitDir
	} else if c.HasWorktree() {
		r.GitDir = c.entryFor(at.CommonDir, len(c.Repos))
	}
	if c.FilesOnHost() {
		if r.Stores, err = c.storesOf(h); err != nil {
			return err
		}
	}
	for _, filter := range h.Config.Subsections("filter") {
		if git.Encrypts(filter) && !c.SharesUserTree() && strings.Contains(attributes, "filter="+filter) {
			c.warn("the filter %q is not run, so its files are as git stores them", filter)
		}
	}
	c.Repos = append(c.Repos, r)
	if r.Base == "" || !fileset.Exists(filepath.Join(at.Tree, ".gitmodules")) {
		return nil
	}
	entries, err := h.Fields(ctx, "ls-tree", "-r", "-z", "--full-tree", r.Base)
	for _, entry := range entries {
		if rest, ok := strings.CutPrefix(entry, git.ModeGitlink+" commit "); ok && err == nil {
			id, name, _ := strings.Cut(rest, "\t")
			err = c.planSubmodule(ctx, Repo{Path: path.Join(r.Path, name), Base: id, Submodule: true}, filepath.Join(at.Tree, name))
		}
	}
	return err
}

// planSubmodule takes a submodule from the user's own copy, so it needs no network.
func (c *Host) planSubmodule(ctx context.Context, r Repo, tree string) error {
	resolved, _ := filepath.EvalSymlinks(tree) // empty if it is not there
	at := project.At(tree)
	if at.GitDir != "" && resolved == tree && filepath.IsLocal(r.Path) {
		h, err := c.openOwned(ctx, at)
		if err != nil {
			return err
		}
		if has, err := h.Has(ctx, []string{r.Base}); err != nil {
			return err
		} else if len(has) > 0 {
			return c.planRepo(ctx, h, r, at)
		}
	}
	if !c.SharesUserTree() {
		c.warn("the submodule %s stays empty, because your own copy lacks its commit; "+
			"run `git submodule update --init` in your own tree, then create the sandbox again", r.Path)
	}
	return nil
}

// planRepos plans the repositories of a mountless sandbox, each in a directory of its name.
func (c *Host) planRepos(ctx context.Context, addresses []string) error {
	for _, address := range addresses {
		r := Repo{Path: repoName(address)}
		switch {
		case git.WithoutCredentials(address) != address:
			return protocol.Errorf(protocol.KindRefused, "the URL of %s holds a credential, which the sandbox would keep",
				git.WithoutCredentials(address))
		case !filepath.IsLocal(r.Path) || r.Path == "." || r.Path == ".git" || address[0] == '-':
			return protocol.Errorf(protocol.KindInvalidParams, "%q is not the URL or path of a repository", address)
		case slices.ContainsFunc(c.Repos, func(other Repo) bool { return other.Path == r.Path }):
			return protocol.Errorf(protocol.KindInvalidParams, "two repositories are named %s", r.Path).
				WithHint("clone one of them yourself, inside")
		case filepath.IsAbs(address):
			if err := c.planLocalRepo(ctx, r, address); err != nil {
				return err
			}
		default:
			r.GitDir, r.URL = path.Join(c.TreeOf(r), ".git"), address
			c.Repos = append(c.Repos, r)
		}
	}
	return nil
}

func repoName(address string) string {
	address = strings.TrimSuffix(strings.TrimRight(address, "/"), "/.git")
	return strings.TrimSuffix(address[strings.LastIndexAny(address, "/:")+1:], ".git")
}

func (c *Host) planLocalRepo(ctx context.Context, r Repo, dir string) error {
	resolved, err := spelling.Resolve(strings.TrimSuffix(dir, "/.git"))
	at := project.At(resolved)
	if err != nil || at.GitDir == "" {
		return protocol.Errorf(protocol.KindNotFound, "%s is not a git repository", dir)
	}
	h, err := c.openOwned(ctx, at)
	if err != nil {
		return err
	}
	if r.Base, err = h.At(at.GitDir, "").Commit(ctx, "HEAD"); err != nil || r.Base == "" {
		return errors.Join(err, protocol.Errorf(protocol.KindNotFound, "%s has no commit at its HEAD", dir))
	}
	return c.planRepo(ctx, h, r, at)
}
