package git

import (
	"context"
	"strings"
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

// Head returns what Commit does for HEAD, and what Branch does. That mostly takes one process.
func (r Repo) Head(ctx context.Context) (commit, branch string, err error) {
	out, err := r.Output(ctx, "rev-parse", "HEAD^{commit}", "--symbolic-full-name", "HEAD", "--")
	if lines := strings.Split(out, "\n"); err == nil && len(lines) > 2 && IsID(lines[0]) {
		if branch, ok := strings.CutPrefix(lines[1], Heads); ok {
			return lines[0], branch, nil
		}
	}
	// HEAD is detached, or has no commit yet.
	if branch, err = r.Branch(ctx); err != nil {
		return "", "", err
	}
	commit, err = r.Commit(ctx, "HEAD")
	return commit, branch, err
}

// IsAncestor reports whether the history of descendant holds ancestor. Both are ids.
func (r Repo) IsAncestor(ctx context.Context, ancestor, descendant string) (bool, error) {
	err := r.Run(ctx, "merge-base", "--is-ancestor", ancestor, descendant)
	if Exited(err, 1) {
		return false, nil
	}
	return err == nil, err
}

// MergeBase returns the last commit that one history has in common with any of the others, or "".
func (r Repo) MergeBase(ctx context.Context, one string, others ...string) (string, error) {
	id, err := r.ID(ctx, append([]string{"merge-base", one}, others...)...)
	if Exited(err, 1) {
		return "", nil
	}
	return id, err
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
	// In a sandbox git has the user's hooks, which must not stand between the two sides.
	r = r.WithInput(strings.Join(updates, ""))
	return r.Run(ctx, "-c", "core.hooksPath=/dev/null", "update-ref", "-m", "berth: "+reason, "-z", "--stdin")
}

// anonymous is the identity of the commits that Scaffold makes. The date is fixed, so that one input gives one commit. It lies
// in the future, since git walks a whole history to place a commit that is older than its parent.
var anonymous = []string{
	"GIT_AUTHOR_NAME=berth", "GIT_AUTHOR_EMAIL=berth@localhost", "GIT_AUTHOR_DATE=@4000000000 +0000",
	"GIT_COMMITTER_NAME=berth", "GIT_COMMITTER_EMAIL=berth@localhost", "GIT_COMMITTER_DATE=@4000000000 +0000",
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
