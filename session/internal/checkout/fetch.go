package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// maxBranches bounds the refs that one repository inside can put on the host.
const maxBranches = 1000

// Fetch brings every branch of every repository to the host, under the sandbox's remote name.
func (c *Live) Fetch(ctx context.Context) (protocol.FetchResult, error) {
	return c.fetch(ctx, true, func(found) bool { return true })
}

func (c *Live) fetch(ctx context.Context, asked bool, wanted func(found) bool) (protocol.FetchResult, error) {
	result := protocol.FetchResult{Refs: []protocol.FetchedRef{}}
	if c.SharesUserTree() {
		return result, nil
	}
	if err := c.syncAndWarn(ctx, asked); err != nil {
		return result, err
	}
	all, err := c.repositories(ctx)
	if err != nil {
		return result, err
	}
	// One repository that cannot be fetched does not hold up the others.
	var errs []error
	byHost := map[*git.Host][]protocol.FetchedRef{}
	for _, f := range slices.DeleteFunc(all, func(f found) bool { return !wanted(f) }) {
		h, refs, err := c.fetchRepo(ctx, f)
		errs = append(errs, err)
		if err == nil {
			byHost[h], result.Refs = append(byHost[h], refs...), append(result.Refs, refs...)
		}
	}
	for h, refs := range byHost {
		errs = append(errs, c.remote().Track(ctx, h, refs))
	}
	return result, errors.Join(errs...)
}

// destination is the host's repository for a sandbox's: the one it came from, or else the project's.
func (c *Host) destination(ctx context.Context, f found) (*git.Host, error) {
	return c.open(ctx, cmp.Or(f.CommonDir, c.CommonDir))
}

var notInRefName = lazy.Regexp(`[^A-Za-z0-9_-]+`)

func (c *Live) fetchRepo(ctx context.Context, f found) (*git.Host, []protocol.FetchedRef, error) {
	h, err := c.destination(ctx, f)
	if err != nil {
		return nil, nil, err
	}
	tips, known, err := c.tips(ctx, f)
	if err != nil {
		return nil, nil, err
	}
	pins, err := h.Refs(ctx, string(c.pins()))
	if err != nil {
		return nil, nil, err
	}
	prefix := c.remote().Prefix()
	if !c.ComesFromProject() && f.Path != "." {
		prefix += strings.Trim(notInRefName().ReplaceAllString(f.Path, "-"), "-") + "/"
	}
	var wants []string
	var refs []protocol.FetchedRef
	for _, tip := range tips {
		// A branch that is still as it came from the host holds no work.
		if tip.Name == c.branchOf(f.Repo) || !slices.Contains(pins, git.Ref{Name: c.pins().Seeded(tip.ID), ID: tip.ID}) {
			wants = append(wants, tip.ID)
			refs = append(refs, protocol.FetchedRef{Ref: prefix + tip.Name, SHA: tip.ID, Repository: f.label()})
		}
	}
	for _, pin := range pins {
		known = append(known, pin.ID)
	}
	return h, refs, c.receive(ctx, h, f.Repo, wants, known)
}

// tips returns a repository's branches by their short names, and a HEAD that is
// on none as "detached". known is where its remotes stand.
func (c *Live) tips(ctx context.Context, f found) (tips []git.Ref, known []string, err error) {
	repo := c.inside(f.Repo)
	refs, err := repo.Refs(ctx, git.Heads, "refs/remotes/")
	for _, ref := range refs {
		if name, isBranch := strings.CutPrefix(ref.Name, git.Heads); !isBranch {
			known = append(known, ref.ID)
		} else if !f.linked {
			tips = append(tips, git.Ref{Name: name, ID: ref.ID})
		}
	}
	if len(tips) > maxBranches {
		return nil, nil, protocol.Errorf(protocol.KindRefused, "%s has more than %d branches", c.dir(f.Repo), maxBranches)
	}
	branch, branchErr := repo.Branch(ctx)
	head, headErr := repo.Commit(ctx, "HEAD")
	if branch == "" && head != "" {
		name := "detached"
		for slices.ContainsFunc(tips, func(tip git.Ref) bool { return tip.Name == name || strings.HasPrefix(tip.Name, name+"/") }) {
			name += "-head"
		}
		tips = append(tips, git.Ref{Name: name, ID: head})
	}
	return tips, known, errors.Join(err, branchErr, headErr)
}

// related reports whether a repository inside shares its history with its destination.
func (c *Live) related(ctx context.Context, f found) bool {
	h, err := c.destination(ctx, f)
	if err != nil || f.CommonDir != "" {
		return err == nil
	}
	// A failure here means that no relation could be shown.
	roots, _ := c.inside(f.Repo).Output(ctx, "rev-list", "--max-parents=0", "HEAD", "--")
	has, _ := h.Has(ctx, slices.DeleteFunc(strings.Fields(roots), func(id string) bool { return !git.IsID(id) }))
	return slices.ContainsFunc(has, func(id string) bool {
		holders, _ := h.Refs(ctx, "--count=1", "--contains="+id, git.Heads)
		return len(holders) > 0
	})
}

// mainRepo returns the repository inside that is the project's, and all that were found. It is the first step
// of merge, apply and update, and refuses a sandbox that does not hold its released branch.
func (c *Live) mainRepo(ctx context.Context) (found, []found, error) {
	if err := c.requireBranch(ctx); err != nil {
		return found{}, nil, err
	}
	all, err := c.repositories(ctx)
	if err != nil {
		return found{}, nil, err
	}
	if c.ComesFromProject() {
		return all[0], all, nil
	}
	var candidates []found
	var paths []string
	for _, f := range all {
		if !f.linked && !f.Submodule && cmp.Or(f.CommonDir, c.CommonDir) == c.CommonDir && c.related(ctx, f) {
			candidates, paths = append(candidates, f), append(paths, f.Path)
		}
	}
	if len(candidates) != 1 {
		return found{}, nil, protocol.Errorf(protocol.KindUnsupported, "%s must hold exactly one clone of %s for that, and holds %d %s",
			c.Name, c.Tree, len(paths), fileset.Summary(paths)).
			WithHint("`berth fetch %s` brings the commits of all its repositories", c.Name)
	}
	return candidates[0], all, nil
}

// receive copies commits out of the sandbox, with their large files, and pins them. known are commits that both sides may have.
func (c *Live) receive(ctx context.Context, h *git.Host, r Repo, wants, known []string) error {
	if c.SharesUserTree() || len(wants) == 0 {
		return nil
	}
	known = slices.DeleteFunc(append(known, r.Base), func(id string) bool { return id == "" })
	if err := h.Receive(ctx, c.inside(r), wants, known); err != nil {
		return fmt.Errorf("fetch from %s: %w", c.Name, err)
	}
	if err := c.pins().Keep(ctx, h, wants...); err != nil {
		return err
	}
	return c.receiveLFS(ctx, h, r)
}

// send copies a commit with its history and large files into a sandbox that does not read the host's objects.
func (c *Live) send(ctx context.Context, h *git.Host, r Repo, tip string) error {
	if c.FilesOnHost() {
		return nil
	}
	pins, err := h.Refs(ctx, string(c.pins()))
	if err != nil {
		return err
	}
	var known []string
	for _, pin := range append(pins, git.Ref{ID: r.Base}) {
		if pin.ID != "" {
			known = append(known, pin.ID)
		}
	}
	if err := h.Send(ctx, c.inside(r), []string{tip}, known); err != nil {
		return err
	}
	return c.sendLFS(ctx, h, r, tip)
}

func (c *Live) syncAndWarn(ctx context.Context, asked bool) error {
	notes, err := c.Sync(ctx, asked)
	for _, note := range notes {
		c.Caller.Warn(note)
	}
	return err
}
