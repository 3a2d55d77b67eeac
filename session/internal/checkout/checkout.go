// Package checkout places a sandbox's code and brings its work back. It works
// on the host's repository through package git and inside through the guest, and
// knows nothing of backends or of when a sandbox runs.
//
// Whatever reads a sandbox's files runs inside. The host only takes objects,
// checked, and moves refs.
//
// This package holds the state and puts the steps in order. Its parts never see that state:
//   - review reads one repository, inside;
//   - revision works out, on the host, what landing that repository's work would do;
//   - landing writes the outcome to the user's branches, files and remote;
//   - hostrepo keeps branches, the remote and linked worktrees in the user's repository, and pools of its objects;
//   - layout works out mounts and guards, and fileset matches globs.
package checkout

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/guard"
	"github.com/berth/berth/session/internal/signing"
	"github.com/berth/berth/session/internal/usergit"
	"github.com/berth/berth/session/internal/worktrees"
	"github.com/berth/berth/watch"
)

// InsideWorkspace is where the code lives when it is not on the host. A clone that needs room beside it lies below that.
const InsideWorkspace = "/workspace"

// State is what a sandbox's record holds of its checkout. It holds no secret.
type State struct {
	Checkout  protocol.Checkout `json:"checkout"`
	Workspace string            `json:"workspace"`
	HostPath  string            `json:"hostPath,omitempty"`
	// Tree is the user's directory that the sandbox was made from, and CommonDir its repository, if any.
	Tree      string `json:"tree"`
	CommonDir string `json:"commonDir,omitempty"`
	// HostEnv and Umask are for git on the host when berth acts by itself, with no client.
	HostEnv protocol.Env `json:"hostEnv,omitempty"`
	Umask   *uint32      `json:"umask,omitempty"`

	// IgnoreFile holds the user's own ignore rules, and HooksDir is where in the tree their git looks for hooks.
	IgnoreFile string `json:"ignoreFile,omitempty"`
	HooksDir   string `json:"hooksDir,omitempty"`
	// HookScripts are the files of the tree that the hooks in their git's config name.
	HookScripts []string `json:"hookScripts,omitempty"`
	// Filters are those of the user's that git inside has run all along.
	Filters []string `json:"filters,omitempty"`
	// GitCopies tells the hooks and rules that berth has copied in from those that the sandbox has changed.
	GitCopies usergit.Digests `json:"gitCopies,omitempty"`
	// SetUpRisks has the digest of each risky file that set-up has written.
	SetUpRisks map[string]string `json:"setUpRisks,omitempty"`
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
	Work
	// Tasks are those that have, or have had, a git worktree inside.
	Tasks []TaskTree `json:"tasks,omitempty"`
	// Landings are those that have begun and are not over.
	Landings []landing.Intent `json:"landings,omitempty"`
	// Discarded says that the next removal takes the branch too, since the user has rejected the whole attempt.
	Discarded bool `json:"discarded,omitempty"`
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

// Work is what is recorded of the work in one work tree: the sandbox's main one, or a task's.
type Work struct {
	// Landed is the commit that Target was at after the last merge.
	Landed string `json:"landed,omitempty"`
	// Pushed has the branches that berth has pushed, the latest last.
	Pushed []landing.Pushed `json:"pushed,omitempty"`
	// Signed has the last commits of its landings that were signed, the latest last.
	Signed []signing.Copy `json:"signed,omitempty"`
	// Task is what an agent was last asked to do, and Summary what it said at the end. They name berth's commits and pull requests.
	Task    string `json:"task,omitempty"`
	Summary string `json:"summary,omitempty"`
	// Operation is what git had left unfinished at the last review. Updating is the commit that HEAD was at, if an update began that.
	Operation *protocol.Operation `json:"operation,omitempty"`
	Updating  string              `json:"updating,omitempty"`
	// Required are the checks that runs have asked for, until their work has landed. Checked has the latest results last.
	Required []string  `json:"required,omitempty"`
	Checked  []Checked `json:"checked,omitempty"`
	// LandedAt is the time of the last merge or push, and LeftUncommitted says that it went without some files.
	LandedAt        time.Time `json:"landedAt,omitzero"`
	LeftUncommitted bool      `json:"leftUncommitted,omitempty"`
}

// Repo is one repository in a sandbox.
type Repo struct {
	// Path is relative to the workspace.
	Path string `json:"path"`
	// GitDir is its git directory inside. In a shared checkout the host has it at the same path.
	GitDir string `json:"gitDir"`
	// SharedGitDir is set for a task's worktree. It is the git directory that has its objects and its branch.
	SharedGitDir string `json:"sharedGitDir,omitempty"`
	// CommonDir and Tree are where it came from on the host, unless it came from a URL.
	CommonDir string `json:"commonDir,omitempty"`
	Tree      string `json:"tree,omitempty"`
	// URL is that address, which holds no credential.
	URL string `json:"url,omitempty"`
	// Stores are the object directories that it borrows from, inside. A worktree's pool is mounted there.
	Stores    []string `json:"stores,omitempty"`
	Submodule bool     `json:"submodule,omitempty"`
	LFS       bool     `json:"lfs,omitempty"`
	// Origin is the commit that it was made from, which its pool has.
	Origin string `json:"origin,omitempty"`
	// Base stands for the target where there is none. It is the commit that the repository started at or, in a shared
	// checkout, the one that was last merged.
	Base string `json:"base,omitempty"`
	// Applied is the record of what has been applied, and Given that of the user's uncommitted files which it started with.
	Applied string `json:"applied,omitempty"`
	Given   string `json:"given,omitempty"`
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
	// Hide are the globs of the files that the sandbox must not get.
	Hide       []string
	SetUpFiles guard.SetUpFiles
	// Save records a change to State.
	Save func(State) error
	// BeforeOverwrite is called before berth overwrites or removes files in the sandbox, and can forbid that. It returns
	// the checkpoint that undoes it. paths are absolute, and none if git decides which files those are.
	BeforeOverwrite func(ctx context.Context, c *Live, what string, paths ...string) (string, error)
	// Revisions lasts from one operation to the next. It may be nil.
	Revisions Revisions
	Others

	// task is set if the checkout stands for one task, and not for the whole sandbox.
	task  *taskView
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
	// Copied says that berth has put files in the workspace that no pool has.
	Copied bool
	// Untracked are the files that Populate has copied from the user's tree.
	Untracked []string
	// smudging are the filters that Populate has to run.
	smudging []string
}

// With returns the checkout together with its sandbox's guest. The two values share their State.
func (c *Host) With(client *guest.Client) *Live { return &Live{Host: c, Guest: client} }

// Others is what a checkout needs to know of the rest of berth.
type Others struct {
	// Worktrees keeps the directories above the worktrees. IsSandboxTree tells those of any sandbox from the user's own.
	Worktrees     worktrees.Owner
	IsSandboxTree func(tree string) bool
	// UploadPack is the command that, given a sandbox's id and a path, serves a fetch from it.
	UploadPack []string
	// Mounted lists the host paths that sandboxes see already.
	Mounted []string
	// Branches lists the refs that the repository's other sandboxes work on.
	Branches []string
	// Pools returns the other sandboxes' pools, for the same project. It may be nil.
	Pools func() []hostrepo.Pool
	// Sharing returns the guest of a running sandbox that shares a host tree, or nil.
	Sharing func(tree string) *guest.Client
	// Reviewed returns, for each sandbox that can commit in the project's repository, the last commit that is the user's own.
	Reviewed func() []string
	// CheckConfig fails if a sandbox could have written the config or the hooks of the project's repository.
	// accept says that the user has looked at the changes so far.
	CheckConfig func(accept bool) error
	// ScriptPaths returns those of the scripts that a shell command names. It may be nil.
	ScriptPaths func(command, dir string, env protocol.Env) []string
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

// StartDir is where hooks and agents start: in the workspace or, if berth has put just one repository in that, in the repository.
func (s State) StartDir() string {
	tops := slices.DeleteFunc(slices.Clone(s.Repos), func(r Repo) bool { return r.Submodule })
	if len(tops) != 1 {
		return s.Workspace
	}
	return s.TreeOf(tops[0])
}

func (c *Live) tree(r Repo) review.Tree {
	return review.Tree{Guest: c.Guest, Dir: c.TreeOf(r), GitDir: r.GitDir}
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
