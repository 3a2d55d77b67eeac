package protocol

// ChangesResult is a sandbox's work since its base: committed, uncommitted and untracked.
type ChangesResult struct {
	Changes []FileChange `json:"changes"`
	// Commits are newest first.
	Commits []Commit `json:"commits"`
	// Truncated says that there is more than is listed.
	Truncated bool `json:"truncated,omitempty"`
	// Alerts are the files that the host would run and that are new or changed, and the guards that are lost.
	Alerts   []Alert   `json:"alerts,omitempty"`
	Overlaps []Overlap `json:"overlaps,omitempty"`
	// Notes say what else needs the user's attention.
	Notes []string `json:"notes,omitempty"`
}

// FileChange is one path that differs from the base. Path is relative to the
// workspace, unless it is in a repository elsewhere in the sandbox.
type FileChange struct {
	Path string     `json:"path"`
	Kind ChangeKind `json:"kind"`
	// From is the old path of a rename.
	From string `json:"from,omitempty"`
	// Added and Removed count lines.
	Added   int  `json:"added"`
	Removed int  `json:"removed"`
	Binary  bool `json:"binary,omitempty"`
	// Uncommitted says that some of the change is in no commit.
	Uncommitted bool `json:"uncommitted,omitempty"`
}

// Commit is one commit.
type Commit struct {
	SHA     string `json:"sha"`
	Subject string `json:"subject"`
	// Repository is the path of the one that has it, unless that is the workspace.
	Repository string `json:"repository,omitempty"`
}

// PathsParams names a sandbox, and files or directories in it as changes/list does. None means all.
type PathsParams struct {
	Sandbox string   `json:"sandbox"`
	Paths   []string `json:"paths,omitempty"`
}

// DiffParams is PathsParams for a patch, which may be of only a part of the work.
type DiffParams struct {
	Sandbox string   `json:"sandbox"`
	Paths   []string `json:"paths,omitempty"`
	// From is a checkpoint, for what has changed since. Run is a run's id, for what changed during that.
	From string `json:"from,omitempty"`
	Run  string `json:"run,omitempty"`
}

// DiffResult is a patch that `git apply` takes.
type DiffResult struct {
	Diff string `json:"diff"`
	// Raw holds the exact bytes, if they are not UTF-8.
	Raw       []byte `json:"raw,omitempty"`
	Truncated bool   `json:"truncated,omitempty"`
}

// FetchResult lists the host's refs that now hold the sandbox's commits.
type FetchResult struct {
	Refs []FetchedRef `json:"refs"`
}

// FetchedRef is a ref in a repository on the host.
type FetchedRef struct {
	Ref string `json:"ref"`
	SHA string `json:"sha"`
	// Repository is the path inside that it came from, unless that is the workspace.
	Repository string `json:"repository,omitempty"`
}

// MergeParams merges the sandbox's HEAD into a branch on the host.
type MergeParams struct {
	Sandbox string `json:"sandbox"`
	// Into is the branch. The default is the one recorded at creation.
	Into   string `json:"into,omitempty"`
	Squash bool   `json:"squash,omitempty"`
	// Commit first commits what is uncommitted inside, and LeaveUncommitted goes
	// ahead without it. With neither, uncommitted files are an error.
	Commit           bool `json:"commit,omitempty"`
	LeaveUncommitted bool `json:"leaveUncommitted,omitempty"`
	// Message is for each commit that the merge makes.
	Message string `json:"message,omitempty"`
	// Unattended refuses the merge if there would be alerts.
	Unattended bool `json:"unattended,omitempty"`
	// Remove removes the sandbox afterwards, as sandbox/remove does.
	Remove bool `json:"remove,omitempty"`
}

// MergeOutcome is how a merge went.
type MergeOutcome string

// The outcomes.
const (
	UpToDate    MergeOutcome = "upToDate"
	FastForward MergeOutcome = "fastForward"
	Merged      MergeOutcome = "merged"
	Squashed    MergeOutcome = "squashed"
)

// MergeResult says where the branch now stands.
type MergeResult struct {
	Into    string        `json:"into"`
	SHA     string        `json:"sha"`
	Outcome MergeOutcome  `json:"outcome"`
	Removal *RemoveResult `json:"removal,omitempty"`
	Alerts  []Alert       `json:"alerts,omitempty"`
}

// ApplyResult lists the paths that changed in the user's tree.
type ApplyResult struct {
	Paths  []string `json:"paths"`
	Alerts []Alert  `json:"alerts,omitempty"`
}

// UpdateParams brings the target branch's new commits into the sandbox, by merge or by rebase.
type UpdateParams struct {
	Sandbox string `json:"sandbox"`
	Rebase  bool   `json:"rebase,omitempty"`
}

// UpdateResult says what came in. Conflicts are left in the sandbox, to be solved there.
type UpdateResult struct {
	From      string   `json:"from"`
	SHA       string   `json:"sha"`
	Conflicts []string `json:"conflicts"`
}

// Alert points out a file that the host would run, or a guard that no longer holds.
type Alert struct {
	// Sandbox is its name.
	Sandbox string `json:"sandbox"`
	// Path is relative to the workspace if it lies in it.
	Path   string `json:"path"`
	Reason string `json:"reason"`
}
