// Package checkout places a sandbox's code and brings its work back. It works
// on the host's repository through package git and inside through the guest, and
// knows nothing of backends or of when a sandbox runs.
//
// Whatever reads a sandbox's files runs inside. The host only takes objects,
// checked, and moves refs.
package checkout

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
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
	// HostEnv is for host git when no caller is there.
	HostEnv protocol.Env `json:"hostEnv,omitempty"`

	// IgnoreFile holds the user's own ignore rules, and HooksDir is where in the tree their git looks for hooks.
	IgnoreFile string `json:"ignoreFile,omitempty"`
	HooksDir   string `json:"hooksDir,omitempty"`
	// Populated is the time from which on a file's changes may be the sandbox's.
	Populated time.Time `json:"furnished,omitzero"`

	// Branch is the name on the host. InsideBranch differs if that name was taken at a restore.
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
	// which history does not show, Squashed is the commit that went in.
	Landed   string `json:"landed,omitempty"`
	Squashed string `json:"squashed,omitempty"`
	// Kept is the branch that the last removal made for a clone's work.
	Kept git.Ref `json:"kept,omitzero"`
	// Relied are the commits that the last removal left to the host.
	Relied []Reliance `json:"relied,omitempty"`
	// Repos are those that berth put there. A submodule comes after what holds it.
	Repos []Repo `json:"repos,omitempty"`
}

// Repo is one repository in a sandbox.
type Repo struct {
	// Path is relative to the workspace.
	Path string `json:"path"`
	// GitDir is inside. In a shared or worktree checkout the host has one at the same path.
	GitDir string `json:"gitDir"`
	// CommonDir and Tree are where it came from on the host, unless it came from a URL.
	CommonDir string `json:"commonDir,omitempty"`
	Tree      string `json:"tree,omitempty"`
	// Stores are the host's object directories that it reads.
	Stores    []string `json:"stores,omitempty"`
	Submodule bool     `json:"submodule,omitempty"`
	LFS       bool     `json:"lfs,omitempty"`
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
	Others

	hosts map[string]*git.Host
	// linked is what the last scan found risky links to lead to.
	linked []watch.Risk
}

// Live is the checkout of a running sandbox. It adds the steps that need the guest.
type Live struct {
	*Host
	Guest *guest.Client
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

// userTree returns git on one of the user's own work trees. While a sandbox can
// write that tree, git runs in that sandbox.
func (c *Host) userTree(ctx context.Context, h *git.Host, tree string) (git.Repo, project.Location, error) {
	at := project.At(tree)
	if at.CommonDir != h.Dir || at.IsBare() {
		return git.Repo{}, at, protocol.Errorf(protocol.KindNotFound, "%s is not a work tree of %s", tree, h.Dir)
	}
	if client := c.Sharing(tree); client != nil {
		return git.Inside(client, tree), at, nil
	}
	repo, _, err := h.Worktree(ctx, at.GitDir, tree)
	return repo, at, err
}

// dir is a repository's work tree inside.
func (c *Host) dir(r Repo) string {
	if path.IsAbs(r.Path) {
		return r.Path
	}
	return path.Join(c.Workspace, r.Path)
}

func (c *Live) inside(r Repo) git.Repo {
	return git.Inside(c.Guest, c.dir(r)).WithEnv("GIT_DIR="+r.GitDir, "GIT_WORK_TREE="+c.dir(r))
}

// ownPath is a path in the sandbox's own directory that belongs to the i-th repository.
func (c *Host) ownPath(name string, i int) string {
	return filepath.Join(c.Dir, name+"-"+strconv.Itoa(i))
}

// pinPrefix is where the host keeps every tip that the sandbox was lent or gave back.
// Without them, a `git gc` on the host could take what the sandbox builds on.
func (c *Host) pinPrefix() string { return "refs/berth/keep/" + c.ID + "/" }

func (c *Host) pin(ctx context.Context, h *git.Host, ids ...string) error {
	var u git.Updates
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		u.Set(c.pinPrefix()+id, id)
	}
	return u.Apply(ctx, h.Repo, "keep")
}

// pinned lists the commits that the sandbox was given or gave back.
func (c *Host) pinned(ctx context.Context, h *git.Host) (ids []string, err error) {
	pins, err := h.Refs(ctx, c.pinPrefix())
	for _, pin := range pins {
		ids = append(ids, pin.ID)
	}
	return ids, err
}

// trackingPrefix is where the host keeps the sandbox's branches.
func (c *Host) trackingPrefix() string { return "refs/remotes/" + c.Remote + "/" }

func (c *Host) warn(format string, args ...any) { c.Caller.Warn(fmt.Sprintf(format, args...)) }

// landings holds a *sync.Mutex for each host repository.
var landings sync.Map

// land lets one sandbox at a time change a repository's branches or files, so
// that merges which come together all succeed.
func land(commonDir string) (done func()) {
	lock, _ := landings.LoadOrStore(commonDir, &sync.Mutex{})
	lock.(*sync.Mutex).Lock()
	return lock.(*sync.Mutex).Unlock
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// some names the first few of many paths.
func some(paths []string) string {
	const most = 10
	if len(paths) <= most {
		return strings.Join(paths, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(paths[:most], ", "), len(paths)-most)
}

// aboutPaths makes an error that names files. format has one %s for them.
func aboutPaths(kind protocol.Kind, paths []string, format string, args ...any) *protocol.Error {
	err := protocol.Errorf(kind, format, append(args, some(paths))...)
	err.Paths = paths[:min(len(paths), 1000)]
	return err
}
