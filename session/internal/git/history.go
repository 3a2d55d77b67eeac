package git

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

// Heads is the prefix of a branch's ref.
const Heads = "refs/heads/"

// Ref is a ref and its value.
type Ref struct {
	Name string `json:"name"`
	ID   string `json:"id"`
}

// Refs lists the refs that args choose, without symbolic ones.
func (r Repo) Refs(ctx context.Context, args ...string) ([]Ref, error) {
	out, err := r.Output(ctx, append([]string{"for-each-ref", "--format=%(objectname) %(refname) %(symref)"}, args...)...)
	var refs []Ref
	for line := range strings.Lines(out) {
		if fields := strings.Split(strings.TrimSuffix(line, " \n"), " "); len(fields) == 2 && IsID(fields[0]) {
			refs = append(refs, Ref{fields[1], fields[0]})
		}
	}
	return refs, err
}

// Commit returns the commit that a revision names, or "" if it names none.
func (r Repo) Commit(ctx context.Context, revision string) (string, error) {
	id, err := r.ID(ctx, "rev-parse", "--quiet", "--verify", "--end-of-options", revision+"^{commit}")
	if Exited(err, 1) {
		return "", nil
	}
	return id, err
}

// Branch returns the branch that HEAD is on, or "".
func (r Repo) Branch(ctx context.Context) (string, error) {
	ref, err := r.Line(ctx, "symbolic-ref", "--quiet", "HEAD")
	if branch, ok := strings.CutPrefix(ref, Heads); ok && err == nil {
		return branch, nil
	}
	if Exited(err, 1) {
		err = nil
	}
	return "", err
}

// IsAncestor reports whether the history of descendant holds ancestor. Both are ids.
func (r Repo) IsAncestor(ctx context.Context, ancestor, descendant string) (bool, error) {
	err := r.Run(ctx, "merge-base", "--is-ancestor", ancestor, descendant)
	if Exited(err, 1) {
		return false, nil
	}
	return err == nil, err
}

// Update is one change to a ref, for UpdateRefs.
type Update = string

func update(verb string, fields ...string) Update {
	// A name from a sandbox cannot end its field early; git refuses it instead.
	for i, field := range fields {
		fields[i] = strings.ReplaceAll(field, "\x00", " ")
	}
	return verb + " " + strings.Join(fields, "\x00") + "\x00"
}

// Set sets a ref, whatever it was.
func Set(ref, id string) Update { return update("update", ref, id, "") }

// Move sets a ref that must still be at old, or must not exist if old is "".
func Move(ref, old, id string) Update {
	if old == "" {
		return update("create", ref, id)
	}
	return update("update", ref, id, old)
}

// Delete deletes a ref that must still be as it was listed.
func Delete(ref Ref) Update { return update("delete", ref.Name, ref.ID) }

// UpdateRefs makes all of the changes, or none. reason goes in the reflog.
func (r Repo) UpdateRefs(ctx context.Context, reason string, updates ...Update) error {
	if len(updates) == 0 {
		return nil
	}
	return r.WithInput(strings.Join(updates, "")).Run(ctx, "update-ref", "-m", "berth: "+reason, "-z", "--stdin")
}

// anonymous is the identity of the commits that Scaffold makes.
var anonymous = []string{
	"GIT_AUTHOR_NAME=berth", "GIT_AUTHOR_EMAIL=berth@localhost", "GIT_COMMITTER_NAME=berth", "GIT_COMMITTER_EMAIL=berth@localhost",
}

// NewCommit makes an unsigned commit of a tree. Parents that are "" are left out.
func (r Repo) NewCommit(ctx context.Context, tree, message string, parents ...string) (string, error) {
	args := []string{"commit-tree", "--no-gpg-sign", tree}
	for _, parent := range parents {
		if parent != "" {
			args = append(args, "-p", parent)
		}
	}
	return r.WithInput(message+"\n").ID(ctx, args...)
}

// Scaffold is NewCommit for a commit that no branch will hold.
func (r Repo) Scaffold(ctx context.Context, tree string, parents ...string) (string, error) {
	return r.WithEnv(anonymous...).NewCommit(ctx, tree, "berth: scratch", parents...)
}

// MergeTree merges two commits without touching any work tree. It returns the tree, or the paths that conflict.
func (r Repo) MergeTree(ctx context.Context, ours, theirs string) (tree string, conflicts []string, err error) {
	fields, err := r.Fields(ctx, "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
	switch {
	case Exited(err, 129):
		return "", nil, protocol.Errorf(protocol.KindUnavailable, "this needs git 2.38 or later on the host").
			WithHint("upgrade git, or use `berth fetch`")
	case Exited(err, 1) && len(fields) > 0:
		if conflicts = slices.Compact(fields[1:]); len(conflicts) == 0 {
			conflicts = []string{"(a renamed directory)"}
		}
		return "", conflicts, nil
	case err != nil:
		return "", nil, err
	case len(fields) != 1:
		return "", nil, errors.New("git merge-tree printed no tree")
	}
	return fields[0], nil, nil
}

// Modes of a tree's entries.
const (
	ModeAbsent  = "000000"
	ModeTree    = "040000"
	ModeGitlink = "160000"
)

// Entry is what a tree has at a path.
type Entry struct{ Mode, ID string }

// Difference is a path at which two trees differ.
type Difference struct {
	Path     string
	Old, New Entry
}

// Differences compares two trees, at paths or else everywhere.
func (r Repo) Differences(ctx context.Context, from, to string, paths ...string) ([]Difference, error) {
	args := append([]string{"diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", from, to, "--"}, paths...)
	fields, err := r.Literal().Fields(ctx, args...)
	var all []Difference
	for pair := range slices.Chunk(fields, 2) {
		raw := strings.Fields(strings.TrimPrefix(pair[0], ":"))
		if len(pair) != 2 || len(raw) != 5 {
			return nil, fmt.Errorf("git diff-tree printed %.80q", pair[0])
		}
		all = append(all, Difference{pair[1], Entry{raw[0], raw[2]}, Entry{raw[1], raw[3]}})
	}
	return all, err
}

// Status is what git status says of a work tree.
type Status struct {
	// Changed is tracked, and Untracked is not. A repository among them ends in "/".
	Changed, Untracked []string
	// dropped holds those of Changed that are no longer in the index.
	dropped map[string]bool
}

// ToStage lists the files to add for the index to match the work tree. One that was
// taken out of the index stays out if it is ignored.
func (s Status) ToStage() []string {
	changed := slices.DeleteFunc(slices.Clone(s.Changed), func(name string) bool { return s.dropped[name] })
	return slices.DeleteFunc(append(changed, s.Untracked...), func(name string) bool { return strings.HasSuffix(name, "/") })
}

// Paths lists every file that is changed or untracked.
func (s Status) Paths() []string { return slices.Concat(s.Changed, s.Untracked) }

// Status scans the work tree. It never enters a submodule.
func (r Repo) Status(ctx context.Context) (Status, error) {
	entries, err := r.Fields(ctx, "status", "--porcelain=v1", "-z", "--untracked-files=all", "--no-renames", "--ignore-submodules=dirty")
	status := Status{dropped: map[string]bool{}}
	for _, entry := range entries {
		if path, ok := strings.CutPrefix(entry, "?? "); ok {
			status.Untracked = append(status.Untracked, path)
		} else if len(entry) > 3 {
			status.Changed = append(status.Changed, entry[3:])
			status.dropped[entry[3:]] = strings.HasPrefix(entry, "D ")
		}
	}
	return status, err
}
