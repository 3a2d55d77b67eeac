package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Place sets where the code will be, which needs no git.
func (c *Host) Place(kind protocol.Checkout, at project.Location, source protocol.Source) error {
	c.State = State{
		Checkout: kind, Workspace: insideWorkspace, Tree: at.Tree, CommonDir: at.CommonDir,
		HostEnv: git.Essentials(c.Caller.Env), Remote: "berth-" + c.Name, Populated: time.Now(),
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
	case c.SharesUserTree():
		c.Workspace, c.HostPath = at.Tree, at.Tree
	case c.HasWorktree():
		c.HostPath = filepath.Join(c.Worktrees, c.Name+"-"+c.ID)
		c.Workspace = c.HostPath
	}
	return nil
}

// Plan settles the repositories, branch and base. It changes nothing.
func (c *Host) Plan(ctx context.Context, at project.Location, source protocol.Source) error {
	if at.GitDir == "" {
		return c.planRepos(ctx, source.Repos)
	}
	if err := c.checkOwned(at); err != nil {
		return err
	}
	h, err := c.open(ctx, at.CommonDir)
	if protocol.IsKind(err, protocol.KindUnavailable) && !c.HasOwnBranch() {
		// These two work without git on the host.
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
		c.Target, err = here.Branch(ctx)
		return errors.Join(err, c.planRepos(ctx, source.Repos))
	}
	// Each question is a process, and none depends on another.
	var current, named, base, tip string
	var asking errgroup.Group
	asking.Go(func() (err error) { current, err = here.Branch(ctx); return err })
	asking.Go(func() (err error) { base, named, err = findBase(ctx, here, source.Base); return err })
	if !c.SharesUserTree() {
		tip, err = c.planBranch(ctx, h, source)
	}
	if err := cmp.Or(asking.Wait(), err); err != nil {
		return err
	}
	if c.Target, base = cmp.Or(named, current), cmp.Or(tip, base); base == "" && !c.SharesUserTree() {
		return protocol.Errorf(protocol.KindUnsupported, "HEAD has no commit yet to start a %s from", c.Checkout).
			WithHint("make a first commit, or use --checkout shared")
	}
	if protocol.On(source.IncludeDirty) {
		if head, err := here.Commit(ctx, "HEAD"); err != nil || head != base || at.IsBare() {
			return errors.Join(err, protocol.Errorf(protocol.KindInvalidParams, "--include-dirty needs the sandbox to start from the HEAD of your work tree"))
		}
	}
	return c.planRepo(ctx, Repo{Path: ".", Base: base}, at)
}

// checkOwned stops at a .git file that a sandbox may have pointed at a repository which it was never given.
func (c *Host) checkOwned(at project.Location) error {
	if backends.WithinAny(at.Tree, c.Caller.Untrusted) && at.GitDir == at.CommonDir && !backends.WithinAny(at.CommonDir, c.Caller.Untrusted) {
		return protocol.Errorf(protocol.KindRefused, "the repository of %s has been redirected to %s", at.Tree, at.CommonDir).
			WithHint("a sandbox may have done that; look at its .git before you run git there")
	}
	return nil
}

// findBase also returns the branch that was named, if one was.
func findBase(ctx context.Context, here git.Repo, named string) (base, branch string, err error) {
	if base, err = here.Commit(ctx, cmp.Or(named, "HEAD")); named == "" {
		return base, "", err
	}
	if err != nil || base == "" {
		return "", "", errors.Join(err, protocol.Errorf(protocol.KindNotFound, "the base %q names no commit", named))
	}
	ref, err := here.Line(ctx, "rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", named)
	if branch, ok := strings.CutPrefix(ref, git.Heads); ok {
		return base, branch, err
	}
	return base, "", err
}

// planBranch returns the branch's tip, if it exists.
func (c *Host) planBranch(ctx context.Context, h *git.Host, source protocol.Source) (tip string, err error) {
	if c.Branch = source.Branch; c.Branch == "" {
		c.Branch, err = freeBranch(ctx, h, "berth/"+c.Name)
	} else if h.Run(ctx, "check-ref-format", git.Heads+c.Branch) != nil || c.Branch[0] == '-' || c.Branch == "HEAD" {
		err = protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid branch name", c.Branch)
	} else {
		tip, err = h.Commit(ctx, git.Heads+c.Branch)
	}
	c.InsideBranch, c.OwnBranch = c.Branch, tip == ""
	if err == nil && tip != "" && source.Base != "" {
		return "", protocol.Errorf(protocol.KindAlreadyExists, "the branch %s exists, so it cannot start from %s", c.Branch, source.Base).
			WithHint("leave out --base, or choose a new branch")
	}
	return tip, err
}

// freeBranch returns wanted, or the first like it that no branch is in the way of.
func freeBranch(ctx context.Context, h *git.Host, wanted string) (string, error) {
	top, _, _ := strings.Cut(wanted, "/")
	refs, err := h.Refs(ctx, git.Heads+top+"*", git.Heads+top+"*/**")
	for n := 1; ; n++ {
		name := wanted
		if n > 1 {
			name += "-" + strconv.Itoa(n)
		}
		// A branch named like one of its directories can never be got past by a number.
		if slices.ContainsFunc(refs, func(r git.Ref) bool { return strings.HasPrefix(git.Heads+name, r.Name+"/") }) {
			name = strings.ReplaceAll(name, "/", "-")
		}
		if !slices.ContainsFunc(refs, func(r git.Ref) bool { return backends.Within(r.Name, git.Heads+name) }) {
			return name, err
		}
	}
}

// planRepo adds a repository that comes from the host, and then its submodules.
func (c *Host) planRepo(ctx context.Context, r Repo, at project.Location) error {
	h, err := c.open(ctx, at.CommonDir)
	if err != nil {
		return err
	}
	r.CommonDir, r.Tree, r.GitDir = at.CommonDir, at.Tree, path.Join(c.dir(r), ".git")
	attributes := project.Read(filepath.Join(at.Tree, ".gitattributes"))
	r.LFS = exists(filepath.Join(at.CommonDir, "lfs", "objects")) || strings.Contains(attributes, "filter=lfs")
	if c.SharesUserTree() {
		r.GitDir = at.GitDir
	} else if c.HasWorktree() {
		r.GitDir = filepath.Join(at.CommonDir, "worktrees", fmt.Sprintf("berth-%s-%d", c.ID, len(c.Repos)))
	}
	if c.FilesOnHost() {
		if r.Stores, err = c.stores(h, filepath.Join(at.CommonDir, "objects"), nil); err != nil {
			return err
		}
	}
	for _, filter := range h.Config.Subsections("filter") {
		if filter != "lfs" && !c.SharesUserTree() && strings.Contains(attributes, "filter="+filter) {
			c.warn("the filter %q is not run, so its files are as git stores them", filter)
		}
	}
	c.Repos = append(c.Repos, r)
	if r.Base == "" || !exists(filepath.Join(at.Tree, ".gitmodules")) {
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
	var has []string
	resolved, _ := filepath.EvalSymlinks(tree) // empty if it is not there
	at := project.At(tree)
	if at.GitDir != "" && resolved == tree && filepath.IsLocal(r.Path) {
		err := c.checkOwned(at)
		var h *git.Host
		if err == nil {
			h, err = c.open(ctx, at.CommonDir)
		}
		if err == nil {
			has, err = h.Has(ctx, []string{r.Base})
		}
		if err != nil {
			return err
		}
	}
	if len(has) > 0 {
		return c.planRepo(ctx, r, at)
	}
	if !c.SharesUserTree() {
		c.warn("the submodule %s stays empty, because your own copy lacks its commit; run `git submodule update --init` in your own tree, then create the sandbox again", r.Path)
	}
	return nil
}

// stores adds an object directory to found, and those that it borrows from.
func (c *Host) stores(h *git.Host, dir string, found []string) ([]string, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	if os.IsNotExist(err) && len(found) > 0 || slices.Contains(found, resolved) {
		return found, nil // git passes over these too
	}
	if err != nil {
		return nil, err
	}
	if backends.WithinAny(h.Dir, c.Caller.Untrusted) && !backends.WithinAny(resolved, c.Mounted) {
		return nil, protocol.Errorf(protocol.KindRefused, "the repository %s has been redirected: it borrows objects from %s", h.Dir, resolved).
			WithHint("a sandbox may have done that; look at objects/info/alternates")
	}
	found = append(found, resolved)
	for line := range strings.Lines(project.Read(filepath.Join(resolved, "info", "alternates"))) {
		if line = strings.TrimSuffix(line, "\n"); line == "" || line[0] == '#' {
			continue
		}
		if unquoted, err := strconv.Unquote(line); err == nil {
			line = unquoted
		}
		if !filepath.IsAbs(line) {
			line = filepath.Join(resolved, line)
		}
		if found, err = c.stores(h, line, found); err != nil {
			return nil, err
		}
	}
	return found, nil
}
