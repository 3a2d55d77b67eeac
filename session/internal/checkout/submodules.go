package checkout

import (
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// parentOf returns the innermost repository that lands and holds the one at a path, or nil.
func (r *Review) parentOf(name string) (parent *part) {
	for _, p := range r.landingParts() {
		if strings.HasPrefix(r.live.TreeOf(Repo{Path: name}), r.live.TreeOf(p.Repo)+"/") {
			parent = p // one that lies deeper comes later
		}
	}
	return parent
}

// nameIn returns a submodule's path in its parent.
func (r *Review) nameIn(parent, submodule *part) string {
	return strings.TrimPrefix(r.live.TreeOf(submodule.Repo), r.live.TreeOf(parent.Repo)+"/")
}

// submoduleTarget returns the commit that the target names for a submodule, if the user's copy has it, and opens that copy.
func (r *Review) submoduleTarget(ctx context.Context, p *part) string {
	parent := r.parentOf(p.Path)
	h, err := r.live.open(ctx, p.CommonDir)
	if err != nil || parent == nil {
		return p.Base
	}
	p.host = h
	name := r.nameIn(parent, p)
	files, _ := parent.Git.FilesAt(ctx, parent.From, []string{name}) // without an answer, the base stands
	if has, _ := h.Has(ctx, []string{files[name].ID}); len(has) > 0 && files[name].IsGitlink() {
		return has[0]
	}
	return p.Base
}

// keepSubmodules makes sure that the submodules' commits which the sandbox's own commits name outlast it.
func (r *Review) keepSubmodules(ctx context.Context) error {
	c, named := r.live, map[*part]string{r.main: r.main.Head}
	for _, p := range r.landingParts() {
		parent := r.parentOf(p.Path)
		if parent == nil || p.host == nil || named[parent] == "" {
			continue
		}
		// Either fails if the commit has no such submodule.
		id, _ := c.inside(parent.Repo).ID(ctx, "rev-parse", "--verify", named[parent]+":"+r.nameIn(parent, p))
		if has, _ := c.inside(p.Repo).Has(ctx, []string{id}); len(has) == 0 {
			continue
		}
		named[p] = id
		if err := c.receive(ctx, p.host, p.Repo, []string{id}, nil); err != nil {
			return err
		}
		if err := c.keepInSubmodule(ctx, p.host, p.Repo, id); err != nil {
			return err
		}
	}
	return nil
}

// submodulesBehind lists the submodules of a repository that are still at a commit of the user's, while their pointer has moved on.
func (r *Review) submodulesBehind(ctx context.Context, parent found, state review.State) (names []string) {
	c := r.live
	for _, sub := range c.Repos {
		name, below := strings.CutPrefix(c.TreeOf(sub), c.TreeOf(parent.Repo)+"/")
		if below && sub.Submodule && slices.Contains(state.Changed, name) && c.pointerAhead(ctx, parent.Repo, sub, name) != "" {
			names = append(names, name)
		}
	}
	return names
}

// pointerAhead returns the commit that the index names for a submodule, if its checkout is merely behind that. It is "" if git fails.
func (c *Live) pointerAhead(ctx context.Context, parent, sub Repo, name string) string {
	repo := git.Inside(c.Guest, c.TreeOf(sub)).WithEnv("GIT_DIR=.git")
	pointer, _ := c.inside(parent).ID(ctx, "rev-parse", "--verify", ":"+name)
	head, _ := repo.Commit(ctx, "HEAD")
	if pointer == "" || head == pointer || head == "" || head != sub.Base && !c.isSeeded(ctx, head) {
		return ""
	}
	// Git fails for a commit that the submodule has not got yet.
	if behind, err := repo.IsAncestor(ctx, head, pointer); !behind && err == nil {
		return ""
	}
	return pointer
}

// followPointers checks out, in each submodule that is behind, the commit that an update has brought. That comes from the user's copy.
func (r *Review) followPointers(ctx context.Context) {
	c := r.live
	for _, p := range r.landingParts() {
		parent := r.parentOf(p.Path)
		if parent == nil || p.host == nil {
			continue
		}
		pointer := c.pointerAhead(ctx, parent.Repo, p.Repo, r.nameIn(parent, p))
		if pointer == "" {
			continue
		}
		err := c.send(ctx, p.host, p.Repo, pointer)
		if err == nil {
			err = c.addSeed(ctx, p.index, pointer)
		}
		if err == nil {
			err = c.tree(p.Repo).Porcelain().Run(ctx, "checkout", "--quiet", "--detach", "--no-overwrite-ignore", pointer)
		}
		if err != nil {
			c.warn("the submodule %s of %s stays at its old commit; is your own copy of it up to date? (%v)", p.Path, c.Name, err)
		}
	}
}
