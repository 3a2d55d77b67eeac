package checkout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/watch"
)

// Revisions holds the last revision of each repository in a sandbox, by its path.
type Revisions map[string]*revision.Cache

func (c *Host) revisionsDir() string { return filepath.Join(c.Dir, "revisions") }

// TempDir makes a directory on the host for objects that one request needs.
func (c *Host) TempDir() (string, error) {
	if err := os.MkdirAll(c.revisionsDir(), 0o700); err != nil {
		return "", err
	}
	return os.MkdirTemp(c.revisionsDir(), "temp-")
}

// Review is a sandbox's revision: what landing its work would do to the target as it is now. It can be used until the next is made.
type Review struct {
	// ID is the revision as clients know it.
	ID string

	live *Live
	// parts are the repositories, and main is the project's.
	parts []*part
	main  *part
	// target is the branch, at the commit tip. noTarget says why there is none, and the work is then measured from its base.
	target, tip string
	noTarget    error
	// onTarget says that the sandbox commits straight to the target, as a shared one mostly does.
	onTarget bool
	// astray says why the sandbox does not hold its released branch.
	astray error
	// scanned waits for the scan for risky files.
	scanned func() (watch.Findings, error)
}

// part is the revision of one repository.
type part struct {
	found
	*revision.Revision
	// host is the user's repository that it lands in, or nil.
	host *git.Host
}

// ReviewOptions are for a review that is not the plain one.
type ReviewOptions struct {
	// Into takes the place of the target.
	Into string
	// Alerts has the scan for risky files run meanwhile. Without it, that waits until it is needed.
	Alerts bool
	// complete is as for a revision.
	complete bool
}

// Review works out the revision.
func (c *Live) Review(ctx context.Context, options ReviewOptions) (r *Review, err error) {
	r = &Review{live: c, target: options.Into}
	if r.astray, err = c.followBranch(ctx); err != nil {
		return nil, err
	}
	spec, populated := c.WatchSpec(), c.Populated
	r.scanned = sync.OnceValues(func() (watch.Findings, error) { return scan(ctx, c.Guest, spec, populated) })
	if options.Alerts {
		go r.scanned() //nolint:errcheck // Alerts gets the same outcome
	}
	all, err := c.repositories(ctx)
	if err != nil {
		return nil, err
	}
	main, err := c.mainRepo(ctx, all)
	r.noTarget = err
	// The project's repository comes first, since it says which repositories in it are part of its files.
	if main > 0 {
		first := all[main]
		all = slices.Insert(slices.Delete(all, main, main+1), 0, first)
	}
	hash := sha256.New()
	for i, f := range all {
		if r.isNested(f) {
			continue
		}
		p, err := r.revise(ctx, f, i == 0 && main >= 0, options.complete)
		if err != nil {
			return nil, err
		}
		r.parts = append(r.parts, p)
		fmt.Fprintf(hash, "%q %s", f.Path, p.Digest())
	}
	r.ID = hex.EncodeToString(hash.Sum(nil)[:16])
	return r, r.saveOperation(ctx)
}

// HasTarget reports whether it was worked out against a branch.
func (r *Review) HasTarget() bool { return r.noTarget == nil }

func (r *Review) isNested(f found) bool {
	return slices.ContainsFunc(r.parts, func(p *part) bool {
		return slices.ContainsFunc(p.Dirty.Nested, func(dir string) bool { return p.shown(dir) == f.Path })
	})
}

func (r *Review) revise(ctx context.Context, f found, isMain, complete bool) (p *part, err error) {
	c := r.live
	p = &part{found: f}
	source := revision.Source{
		Tree: c.tree(f.Repo), Target: f.Base, Applied: f.Applied, Complete: complete, Known: append(slices.Clone(c.allSeeds(ctx)), f.Base),
		Dir: filepath.Join(c.revisionsDir(), fmt.Sprintf("%.8x", sha256.Sum256([]byte(f.Path)))),
	}
	var state review.State
	looked := inBackground(func() (err error) {
		state, err = source.Tree.State(ctx)
		return err
	})
	if isMain {
		r.main = p
		r.findTarget(ctx)
	}
	if err := looked(); err != nil {
		return nil, err
	}
	switch {
	case isMain:
		source.Target, source.UserTree = r.mainTarget(ctx, state), c.Tree
	case f.Submodule && r.lands(f):
		source.Target, source.UserTree = r.submoduleTarget(ctx, p), f.Tree
	default:
		source.Target = pulledSince(ctx, source.Tree.Git(), f.Base, state.Head, "refs/remotes/origin/HEAD")
	}
	source.Host = p.host
	if f.index >= 0 && c.pool(f.index).Exists() {
		source.Borrowed = []string{c.pool(f.index).Objects()}
	}
	if c.Revisions == nil {
		c.Revisions = Revisions{}
	}
	if c.Revisions[f.Path] == nil {
		c.Revisions[f.Path] = &revision.Cache{}
	}
	p.Revision, err = c.Revisions[f.Path].Compute(ctx, source, state)
	return p, err
}

// lands reports whether a repository is the project's, or one of its submodules that came from the host.
func (r *Review) lands(f found) bool {
	if r.main == nil {
		return false
	}
	return f.Path == r.main.Path || f.Submodule && backends.Within(r.live.TreeOf(f.Repo), r.live.TreeOf(r.main.Repo))
}

// findTarget opens the user's repository, and finds the target there.
func (r *Review) findTarget(ctx context.Context) {
	c := r.live
	r.main.host, r.noTarget = c.open(ctx, c.CommonDir)
	if r.noTarget != nil {
		return
	}
	if r.target != "" && r.target != c.Target {
		r.tip, r.noTarget = branchTip(ctx, r.main.host, r.target)
		return
	}
	r.tip, r.noTarget = c.targetTip(ctx, r.main.host)
	r.target = c.Target
}

// branchTip fails for anything but a branch. Unlike a revision, a listed ref cannot be main~1.
func branchTip(ctx context.Context, h *git.Host, branch string) (string, error) {
	refs, err := h.Refs(ctx, git.Heads+branch)
	if err != nil {
		return "", err
	}
	if len(refs) != 1 || refs[0].Name != git.Heads+branch {
		return "", protocol.Errorf(protocol.KindNotFound, "the host has no branch %q", branch)
	}
	return refs[0].ID, nil
}

// targetTip follows a target that has been renamed.
func (c *Host) targetTip(ctx context.Context, h *git.Host) (string, error) {
	if c.Target == "" {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%s was created on a detached HEAD, so it has no target branch", c.Name).
			WithHint("merge takes one with --into")
	}
	tip, err := branchTip(ctx, h, c.Target)
	if !protocol.IsKind(err, protocol.KindNotFound) {
		return tip, err
	}
	if renamed := hostrepo.RenamedTo(ctx, h, c.Target); renamed != "" {
		c.Target = renamed
		if err := c.Save(c.State); err != nil {
			return "", err
		}
		return branchTip(ctx, h, renamed)
	}
	gone := protocol.Errorf(protocol.KindNotFound, "the host has no branch %q, which is the target of %s", c.Target, c.Name)
	if current, _ := h.At(project.At(c.Tree).GitDir, "").Branch(ctx); current != "" && current != c.Target {
		return "", gone.WithHint("`berth merge %s --into %s` makes that the target", c.Name, shellWords(current)).
			WithActions(protocol.ChangesMerge.Action("Merge into "+current, protocol.MergeParams{Sandbox: c.ID, Into: current}))
	}
	return "", gone.WithHint("make it again, or give merge another with --into")
}

// mainTarget returns the commit that the project's repository is measured against.
func (r *Review) mainTarget(ctx context.Context, state review.State) string {
	c := r.live
	// What a shared sandbox commits to the target has landed unseen. So it is shown until a merge says that it has been reviewed.
	r.onTarget = c.SharesUserTree() && r.target == state.Branch && (r.target == c.Target || r.noTarget == nil)
	if !r.onTarget {
		return cmp.Or(r.tip, r.main.Base)
	}
	inside := c.inside(r.main.Repo)
	if r.main.Base == "" || r.main.Base == state.Head || state.Head == "" {
		return r.main.Base
	}
	reviewed, _ := inside.MergeBase(ctx, r.main.Base, state.Head) // without one, all is new
	return pulledSince(ctx, inside, reviewed, state.Head, "@{upstream}")
}

// pulledSince returns the last commit that head has from a remote's branch, if that comes after base, and else base.
func pulledSince(ctx context.Context, repo git.Repo, base, head, remote string) string {
	if base == "" || head == "" || base == head {
		return base
	}
	// Each of these fails where there is no such branch.
	pulled, _ := repo.MergeBase(ctx, remote, head)
	if later, _ := repo.IsAncestor(ctx, base, cmp.Or(pulled, base)); later && pulled != "" {
		return pulled
	}
	return base
}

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

// Operation returns the first that git has left unfinished, or nil.
func (r *Review) Operation(ctx context.Context) (*protocol.Operation, error) {
	for _, p := range r.parts {
		if p.State.Operation != "" {
			unsolved, err := p.Unsolved(ctx)
			return &protocol.Operation{Kind: p.State.Operation, Conflicts: p.allShown(unsolved)}, err
		}
	}
	return nil, nil
}

// maxSavedConflicts bounds those that the sandbox's description lists.
const maxSavedConflicts = 100

// saveOperation keeps it for the sandbox's description, which must not start the sandbox.
func (r *Review) saveOperation(ctx context.Context) error {
	c := r.live
	operation, err := r.Operation(ctx)
	if operation != nil {
		operation.Conflicts = operation.Conflicts[:min(len(operation.Conflicts), maxSavedConflicts)]
	}
	if err != nil || reflect.DeepEqual(operation, c.Operation) {
		return err
	}
	c.Operation = operation
	if operation == nil {
		c.Updating = ""
	}
	return c.Save(c.State)
}

func (f found) allShown(names []string) []string {
	shown := make([]string, len(names))
	for i, name := range names {
		shown[i] = f.shown(name)
	}
	return shown
}
