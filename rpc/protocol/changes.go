package protocol

// ChangesResult is a sandbox's revision: what landing its committed, uncommitted and untracked work would do to the target as it is now.
type ChangesResult struct {
	// Revision differs whenever the changes or the commits do.
	Revision string `json:"revision"`
	// Target is the branch that it was worked out against, if there is one.
	Target  string       `json:"target,omitempty"`
	Changes []FileChange `json:"changes"`
	// Commits are newest first.
	Commits []Commit `json:"commits"`
	// Truncated says that there is more than is listed.
	Truncated bool       `json:"truncated,omitempty"`
	Operation *Operation `json:"operation,omitempty"`
	// Problems keep the work from landing. Each is the error that a merge would give.
	Problems []Error `json:"problems,omitempty"`
	// Alerts are the files that the host would run and that are new or changed, and the guards that are lost.
	Alerts   []Alert   `json:"alerts,omitempty"`
	Overlaps []Overlap `json:"overlaps,omitempty"`
	// Checks are how the checks have gone on this revision, without their output. Unchecked has the commands if they have not run on it.
	Checks    []CheckResult `json:"checks,omitempty"`
	Unchecked []string      `json:"unchecked,omitempty"`
	// Notes say what else needs the user's attention.
	Notes []string `json:"notes,omitempty"`
}

// Operation is a git command that has stopped halfway in a sandbox.
type Operation struct {
	// Kind is merge, rebase, cherry-pick, revert, am, bisect or stash.
	Kind string `json:"kind"`
	// Conflicts are the files that are still to be solved.
	Conflicts []string `json:"conflicts"`
}

// FileChange is one path that landing would change. Path is relative to the
// workspace, unless it is in a repository elsewhere in the sandbox.
type FileChange struct {
	Path string     `json:"path"`
	Kind ChangeKind `json:"kind"`
	// From is the old path of a rename.
	From string `json:"from,omitempty"`
	// Added and Removed count lines, unless the file is Binary or Uncounted. Uncounted marks one that is too large to read for that.
	Added     int  `json:"added"`
	Removed   int  `json:"removed"`
	Binary    bool `json:"binary,omitempty"`
	Uncounted bool `json:"uncounted,omitempty"`
	// Uncommitted says that the file differs from what the commits alone would land.
	Uncommitted bool `json:"uncommitted,omitempty"`
	// Conflicted says that it conflicts with the target, or that a conflict in it is not solved.
	Conflicted bool `json:"conflicted,omitempty"`
}

// Commit is one commit.
type Commit struct {
	SHA     string `json:"sha"`
	Subject string `json:"subject"`
	// Repository is the path of the one that has it, unless that is the workspace.
	Repository string `json:"repository,omitempty"`
}

// DiffParams asks for a sandbox's revision, or a part of it, as a patch.
type DiffParams struct {
	Sandbox string `json:"sandbox"`
	// Paths are files or directories, as changes/list names them. None means all.
	Paths []string `json:"paths,omitempty"`
	// From is a checkpoint, for what has changed since. Run is a run's id, for what changed during that.
	From string `json:"from,omitempty"`
	Run  string `json:"run,omitempty"`
	// Against is another sandbox, for how the two results differ, or else a branch or commit to take in place of the target.
	Against string `json:"against,omitempty"`
	// Stat gives Changes in place of a patch.
	Stat bool `json:"stat,omitempty"`
	// Output is the absolute path of a new file on the host. The patch then goes there, and has no limit.
	Output string `json:"output,omitempty"`
}

// DiffResult is a patch that `git apply` takes.
type DiffResult struct {
	Diff string `json:"diff"`
	// Raw holds the exact bytes, if they are not UTF-8.
	Raw       []byte       `json:"raw,omitempty"`
	Truncated bool         `json:"truncated,omitempty"`
	Changes   []FileChange `json:"changes,omitempty"`
	// Revision is the one that the patch shows, as in changes/list.
	Revision string `json:"revision,omitempty"`
	// Pager comes with Output. It is the command that runs the user's pager, if they have one.
	Pager []string `json:"pager,omitempty"`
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

// Landing is what merge, apply and push have in common.
type Landing struct {
	// DryRun gives the result or the error, and changes nothing. Conflicts and alerts are then part of the result.
	DryRun bool `json:"dryRun,omitempty"`
	// IfRevision makes it a conflict if the revision is no longer this one.
	IfRevision string `json:"ifRevision,omitempty"`
	// AcceptAlerts lands risky files. Without it they are an error.
	AcceptAlerts bool `json:"acceptAlerts,omitempty"`
	// NoCheck lands a revision that has not passed the checks.
	NoCheck bool `json:"noCheck,omitempty"`
}

// Landed is what their results have in common.
type Landed struct {
	// Revision is the one that has landed or, in a dry run, would.
	Revision string `json:"revision,omitempty"`
	DryRun   bool   `json:"dryRun,omitempty"`
	// Changes, Commits and Conflicts come only with a dry run. With any conflict, nothing would land.
	Changes   []FileChange `json:"changes,omitempty"`
	Commits   []Commit     `json:"commits,omitempty"`
	Conflicts []string     `json:"conflicts,omitempty"`
	Alerts    []Alert      `json:"alerts,omitempty"`
	// Checks are those that the revision has passed, now or earlier.
	Checks []CheckResult `json:"checks,omitempty"`
}

// MergeParams merges the sandbox's HEAD into a branch on the host.
type MergeParams struct {
	Sandbox string `json:"sandbox"`
	Landing
	// Into is the branch. The default is the one recorded at creation.
	Into   string `json:"into,omitempty"`
	Squash bool   `json:"squash,omitempty"`
	// Commit first commits what is uncommitted inside, and LeaveUncommitted goes
	// ahead without it. With neither, uncommitted files are an error.
	Commit           bool `json:"commit,omitempty"`
	LeaveUncommitted bool `json:"leaveUncommitted,omitempty"`
	// Message is for each commit that the merge makes.
	Message string `json:"message,omitempty"`
	// Unattended also refuses the merge for an alert about a file that would not land, and for a commit that the target has dropped.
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
	// Conflicted is only that of a dry run.
	Conflicted MergeOutcome = "conflicted"
)

// MergeResult says where the branch now stands. After a dry run, that is where it stood.
type MergeResult struct {
	Into    string        `json:"into"`
	SHA     string        `json:"sha"`
	Outcome MergeOutcome  `json:"outcome"`
	Removal *RemoveResult `json:"removal,omitempty"`
	Landed
}

// ApplyParams puts the work in the user's tree, uncommitted.
type ApplyParams struct {
	Sandbox string `json:"sandbox"`
	// Paths are as for a diff.
	Paths []string `json:"paths,omitempty"`
	Landing
}

// ApplyResult lists the paths that changed in the user's tree.
type ApplyResult struct {
	Paths []string `json:"paths"`
	Landed
}

// PushParams sends the sandbox's commits to a remote of the project's, from the host.
type PushParams struct {
	Sandbox string `json:"sandbox"`
	Landing
	// Remote is by default where the target would be pushed. Branch is the name there: by default that of the last push, or the sandbox's.
	Remote string `json:"remote,omitempty"`
	Branch string `json:"branch,omitempty"`
	// Commit, LeaveUncommitted and Message are as for a merge.
	Commit           bool   `json:"commit,omitempty"`
	LeaveUncommitted bool   `json:"leaveUncommitted,omitempty"`
	Message          string `json:"message,omitempty"`
	// PullRequest opens one, or updates the one that is open. Draft opens it as a draft.
	PullRequest bool `json:"pullRequest,omitempty"`
	Draft       bool `json:"draft,omitempty"`
	// AcceptConfig accepts for good the changes to git's config that a sandbox could have made. Without it they are an error.
	AcceptConfig bool `json:"acceptConfig,omitempty"`
}

// PushResult says where the remote's branch now stands.
type PushResult struct {
	Remote string `json:"remote"`
	Branch string `json:"branch"`
	SHA    string `json:"sha"`
	// Previous is where it stood, if it was there.
	Previous string `json:"previous,omitempty"`
	// URL is the pull request's.
	URL string `json:"url,omitempty"`
	Landed
}

// DiscardParams rejects a part of the work. It takes one of Paths, Patch and Commit.
type DiscardParams struct {
	Sandbox string   `json:"sandbox"`
	Paths   []string `json:"paths,omitempty"`
	// Patch has hunks of changes/diff, each below its file's header. RawPatch is the same for bytes that are not UTF-8.
	Patch    string `json:"patch,omitempty"`
	RawPatch []byte `json:"rawPatch,omitempty"`
	// Commit is the start of the id of one that changes/list gives.
	Commit     string `json:"commit,omitempty"`
	IfRevision string `json:"ifRevision,omitempty"`
}

// DiscardResult lists the files that changed in the sandbox. A rewind to the checkpoint Undo brings them back.
type DiscardResult struct {
	Paths []string `json:"paths"`
	Undo  string   `json:"undo"`
}

// UpdateParams brings the target branch's new commits into the sandbox, by merge or by rebase.
type UpdateParams struct {
	Sandbox string `json:"sandbox"`
	Rebase  bool   `json:"rebase,omitempty"`
	// Abort leaves the operation that has stopped halfway instead, and puts the sandbox back as it was before that.
	Abort bool `json:"abort,omitempty"`
}

// UpdateResult says what came in. Conflicts are left in the sandbox, to be solved there.
type UpdateResult struct {
	From      string   `json:"from"`
	SHA       string   `json:"sha"`
	Conflicts []string `json:"conflicts"`
	// Aborted is the kind of operation that was left.
	Aborted string `json:"aborted,omitempty"`
	// Undo is the checkpoint from before it, if any file may have changed.
	Undo string `json:"undo,omitempty"`
}

// Alert points out a file that the host would run, or a guard that no longer holds.
type Alert struct {
	// Sandbox is its name.
	Sandbox string `json:"sandbox"`
	// Path is relative to the workspace if it lies in it.
	Path   string `json:"path"`
	Reason string `json:"reason"`
}
