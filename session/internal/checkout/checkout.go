// Package checkout places a sandbox's code and brings its work back. It works
// on the host's repository through package git and inside through the guest, and
// knows nothing of backends or of when a sandbox runs.
//
// Whatever reads a sandbox's files runs inside. The host only takes objects,
// checked, and moves refs.
//
// This package holds the state and puts the steps in order. Its parts never see that state:
//   - review reads the work in one repository, inside;
//   - landing merges and applies commits that are on the host;
//   - hostrepo keeps branches, the remote and linked worktrees in the user's repository, and pools of its objects;
//   - layout works out mounts and guards, and fileset matches globs.
package checkout

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/watch"
)

// insideWorkspace is where the code lives when it is not on the host.
const insideWorkspace = "/workspace"

// State is what a sandbox's record holds of its checkout. It holds no secret.
type State struct {
	Checkout  protocol.Checkout `json:"checkout"`
	Workspace string            `json:"workspace"`
	HostPath  string            `json:"hostPath,omitempty"`
	// Tree is the user's directory that the sandbox was made from, and CommonDir its repository, if any.
	Tree      string `json:"tree"`
	CommonDir string `json:"commonDir,omitempty"`
	// HostEnv is the environment for git on the host when berth acts by itself, with no client.
	HostEnv protocol.Env `json:"hostEnv,omitempty"`

	// IgnoreFile holds the user's own ignore rules, and HooksDir is where in the tree their git looks for hooks.
	IgnoreFile string `json:"ignoreFile,omitempty"`
	HooksDir   string `json:"hooksDir,omitempty"`
	// Populated is when berth finished putting files there. Only later changes may be the sandbox's.
	Populated time.Time `json:"furnished,omitzero"`

	// Branch is the name on the host. InsideBranch differs if that name was taken at a restore or a release.
	Branch       string `json:"branch,omitempty"`
	InsideBranch string `json:"insideBranch,omitempty"`
	// BranchReleased says that the user may check Branch out anywhere, and that the sandbox follows it.
	BranchReleased bool `json:"branchReleased,omitempty"`
	// OwnBranch says that berth made Branch, and so may delete it.
	OwnBranch bool   `json:"ownBranch,omitempty"`
	Target    string `json:"target,omitempty"`
	// Remote is the name under which the host's repository knows the sandbox's branches.
	Remote string `json:"remote"`
	// Landed is the commit that Target was at after the last merge. If that was a squash,
	// Squashed is the sandbox's commit that was squashed, which the history does not show.
	Landed   string `json:"landed,omitempty"`
	Squashed string `json:"squashed,omitempty"`
	// Kept is the branch that the last removal made for a clone's work.
	Kept git.Ref `json:"kept,omitzero"`
	// Relied are the commits that the last removal found on the host. They must have landed before the sandbox's last checkpoint goes.
	Relied []Reliance `json:"relied,omitempty"`
	// Parked are the refs that the sandbox had in the host's repositories, while it is removed. Its pools have their objects.
	Parked []ParkedRef `json:"parked,omitempty"`
	// Pooled says that the sandbox borrows objects only from its pools. It is false in a record of format 1, until the next instance.
	Pooled bool `json:"pooled,omitempty"`
	// Inode is that of CommonDir, and ProjectHead its HEAD if no Repo tells that. A project that has been renamed is known by them.
	Inode       uint64 `json:"inode,omitempty"`
	ProjectHead string `json:"projectHead,omitempty"`
	// Repos are the repositories that berth put in the sandbox. A submodule comes after what holds it.
	Repos []Repo `json:"repos,omitempty"`
}

// Repo is one repository in a sandbox.
type Repo struct {
	// Path is relative to the workspace.
	Path string `json:"path"`
	// GitDir is its git directory inside. In a shared checkout the host has it at the same path.
	GitDir string `json:"gitDir"`
	// CommonDir and Tree are where it came from on the host, unless it came from a URL.
	CommonDir string `json:"commonDir,omitempty"`
	Tree      string `json:"tree,omitempty"`
	// Stores are the object directories that it borrows from, inside. A worktree's pool is mounted there.
	Stores    []string `json:"stores,omitempty"`
	Submodule bool     `json:"submodule,omitempty"`
	LFS       bool     `json:"lfs,omitempty"`
	// Origin is the commit that it was made from, which its pool has.
	Origin string `json:"origin,omitempty"`
	// Base is the commit that its work is measured from, and Applied records what has been applied.
	Base    string `json:"base,omitempty"`
	Applied string `json:"applied,omitempty"`
}

// Host is a sandbox's checkout for the length of one operation, with the steps that act on
// the host alone. Operations on one sandbox must not overlap.
type Host struct {
	State
	ID, Name string
	// Dir is the sandbox's own directory on the host, which the sandbox cannot write.
	Dir    string
	Caller backends.Caller
	// Unmade says that the sandbox's creation never finished.
	Unmade bool
	// Unguarded says that the git guard is off.
	Unguarded bool
	// Save records a change to State.
	Save func(State) error
	// BeforeOverwrite is called before berth overwrites or removes files in the sandbox, and can forbid that.
	BeforeOverwrite func(ctx context.Context, c *Live, what string) error
	Others

	hosts map[string]*git.Host
	// seeds are those of all its pools, once they have been read.
	seeds []string
	// linked holds the targets of the risky links that the last scan found.
	linked []watch.Risk
}

// Live is the checkout of a running sandbox. It adds the steps that need the guest.
type Live struct {
	*Host
	Guest *guest.Client
	// Copied says that Populate has put files in the workspace that no pool has.
	Copied bool
}

// With returns the checkout together with its sandbox's guest. The two values share their State.
func (c *Host) With(client *guest.Client) *Live { return &Live{Host: c, Guest: client} }

// Others is what a checkout needs to know of the rest of berth.
type Others struct {
	// Worktrees is the directory that holds every sandbox's worktree.
	Worktrees string
	// UploadPack is the command that, given a sandbox's id and a path, serves a fetch from it.
	UploadPack []string
	// Mounted lists the host paths that sandboxes see already.
	Mounted []string
	// Branches lists the refs that the repository's other sandboxes work on.
	Branches []string
	// Pools are the other sandboxes' pools, for the same project.
	Pools []hostrepo.Pool
	// Sharing returns the guest of a running sandbox that shares a host tree, or nil.
	Sharing func(tree string) *guest.Client
}

// open opens a repository on the host, once for each operation.
func (c *Host) open(ctx context.Context, commonDir string) (*git.Host, error) {
	if h := c.hosts[commonDir]; h != nil {
		return h, nil
	}
	if commonDir == "" {
		return nil, protocol.Errorf(protocol.KindUnsupported, "%s is not a git repository, so there is nowhere for commits to go", c.Tree).
			WithHint("push from inside, or take the files with `berth cp`")
	}
	h, err := git.Open(ctx, c.Caller, commonDir)
	if c.hosts == nil {
		c.hosts = map[string]*git.Host{}
	}
	c.hosts[commonDir] = h
	return h, err
}

// TreeOf is a repository's work tree inside.
func (s State) TreeOf(r Repo) string {
	if path.IsAbs(r.Path) {
		return r.Path
	}
	return path.Join(s.Workspace, r.Path)
}

func (c *Live) tree(r Repo) review.Tree {
	return review.Tree{Guest: c.Guest, Dir: c.TreeOf(r), GitDir: r.GitDir, Base: r.Base}
}

func (c *Live) inside(r Repo) git.Repo { return c.tree(r).Git() }

// userTree returns git on the work tree that the sandbox was made from.
func (c *Host) userTree(ctx context.Context) (git.Repo, error) {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return git.Repo{}, err
	}
	return hostrepo.OpenTree(ctx, h, c.Tree, c.Sharing)
}

func (c *Host) pins() hostrepo.Pins { return hostrepo.PinsOf(c.ID) }

func (c *Host) remote() hostrepo.Remote { return hostrepo.Remote{Name: c.Remote, URL: c.Dir} }

// branchOf is the branch that a repository starts on inside. A submodule has none.
func (s State) branchOf(r Repo) string {
	if r.Submodule || !s.ComesFromProject() {
		return ""
	}
	return s.InsideBranch
}

// ownPath is a path in the sandbox's own directory that belongs to the i-th repository.
func (c *Host) ownPath(name string, i int) string {
	return filepath.Join(c.Dir, name+"-"+strconv.Itoa(i))
}

func (c *Host) warn(format string, args ...any) { c.Caller.Warn(fmt.Sprintf(format, args...)) }

// inBackground starts work, and returns what waits for its outcome, any number of times.
func inBackground(work func() error) func() error {
	outcome := make(chan error, 1)
	go func() { outcome <- work() }()
	return sync.OnceValue(func() error { return <-outcome })
}
