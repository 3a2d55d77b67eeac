package checkout

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/watch"
)

// Revisions holds the last revision of each repository in a sandbox, by its path.
type Revisions map[string]*revision.Cache

func (c *Host) revisionsDir() string { return filepath.Join(c.Dir, "revisions") }

func (c *Host) revisionDir(f found) string {
	return filepath.Join(c.revisionsDir(), fmt.Sprintf("%.8x%s", sha256.Sum256([]byte(f.Path)), c.taskSuffix()))
}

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

	live    *Live
	options ReviewOptions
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
	// AnyCommit lets Into be any revision, for a look.
	AnyCommit bool
	// complete has even the largest uncommitted files read, and fresh has nothing taken from the last revision.
	complete, fresh bool
}

// Review works out the revision.
func (c *Live) Review(ctx context.Context, options ReviewOptions) (r *Review, err error) {
	r = &Review{live: c, options: options, target: options.Into}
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
		p, err := r.revise(ctx, f, i == 0 && main >= 0)
		if err != nil {
			return nil, err
		}
		r.parts = append(r.parts, p)
		fmt.Fprintf(hash, "%q %s", f.Path, p.Digest())
	}
	r.ID = hex.EncodeToString(hash.Sum(nil)[:16])
	if err := r.noteWork(); err != nil {
		return nil, err
	}
	return r, r.saveOperation(ctx)
}

// HasTarget reports whether it was worked out against a branch.
func (r *Review) HasTarget() bool { return r.noTarget == nil }

func (r *Review) isNested(f found) bool {
	return slices.ContainsFunc(r.parts, func(p *part) bool {
		return slices.ContainsFunc(p.Dirty.Nested, func(dir string) bool { return p.shown(dir) == f.Path })
	})
}

func (r *Review) revise(ctx context.Context, f found, isMain bool) (p *part, err error) {
	c := r.live
	p = &part{found: f}
	source := revision.Source{
		Tree: c.tree(f.Repo), Target: f.Base, Applied: f.Applied, Known: append(slices.Clone(c.allSeeds(ctx)), f.Base),
		Dir: c.revisionDir(f),
	}
	source.Complete, source.Fresh = r.options.complete, r.options.fresh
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
	source.Host, source.Behind = p.host, r.submodulesBehind(ctx, f, state)
	if p.host != nil {
		gitDir := project.At(source.UserTree).GitDir
		source.TreeHasTarget = isMain && !c.SharesUserTree() && project.Read(gitDir+"/HEAD") == "ref: "+git.Heads+r.target+"\n"
		source.Rules = stamp(append(filesIn(p.host.Dir, "config", "info/attributes"), source.UserTree+"/.gitattributes", gitDir+"/HEAD"))
	}
	if f.index >= 0 && c.pool(f.index).Exists() {
		source.Borrowed = []string{c.pool(f.index).Objects()}
	}
	if c.Revisions == nil {
		c.Revisions = Revisions{}
	}
	key := f.Path + c.taskSuffix()
	if c.Revisions[key] == nil {
		c.Revisions[key] = &revision.Cache{}
	}
	p.Revision, err = c.Revisions[key].Compute(ctx, source, state)
	return p, err
}

// lands reports whether a repository is the project's, or one of its submodules that came from the host.
func (r *Review) lands(f found) bool {
	if r.main == nil {
		return false
	}
	return f.Path == r.main.Path || f.Submodule && backends.Within(r.live.TreeOf(f.Repo), r.live.TreeOf(r.main.Repo))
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
	if err != nil || reflect.DeepEqual(operation, c.Operation) && (operation != nil || c.Updating == "") {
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
