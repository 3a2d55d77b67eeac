package checkout

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/lazy"
)

// scope says what of a revision is to land.
type scope struct {
	side side
	// paths narrow it, as the user sees them.
	paths []string
	// commits says that it lands as commits, and so misses the user's filters. conflicts says that it must fit the target.
	commits, conflicts bool
	// history says that the sandbox's own commits land, and not one in their place.
	history bool
}

// landingParts are the project's repository and its submodules, each before those in it.
func (r *Review) landingParts() []*part {
	return slices.DeleteFunc(slices.Clone(r.parts), func(p *part) bool { return !r.lands(p.found) })
}

// problems lists what keeps work from landing, the most basic first. Each says what to do.
func (r *Review) problems(ctx context.Context, s scope) (problems []*protocol.Error, err error) {
	c := r.live
	if r.astray != nil {
		problems = append(problems, protocol.AsError(r.astray))
	}
	if protocol.IsKind(r.noTarget, protocol.KindNotFound) && r.main != nil && r.main.Base != "" && s.commits && s.conflicts {
		problems = append(problems, protocol.AsError(r.noTarget))
	}
	for _, p := range r.landingParts() {
		if p.Unrelated {
			problems = append(problems, protocol.Errorf(protocol.KindConflict, "%s%s has no history in common with its target", c.Name, p.where()).
				WithHint("`berth fetch %s` brings its commits", c.Name).
				WithActions(protocol.ChangesFetch.Action("Fetch its commits", protocol.SandboxParams{Sandbox: c.ref()})))
		}
		unfinished, err := r.unfinished(ctx, p)
		if err != nil {
			return nil, err
		}
		if unfinished != nil {
			problems = append(problems, unfinished)
			continue
		}
		flaws, err := r.flawsOf(ctx, p, s)
		if err != nil {
			return nil, err
		}
		problems = append(problems, flaws...)
	}
	return problems, nil
}

// unfinished is nil if there is no operation, or one that a commit would finish. Work that is stashed meanwhile would be missing.
func (r *Review) unfinished(ctx context.Context, p *part) (*protocol.Error, error) {
	unsolved, err := p.Unsolved(ctx)
	kind := p.State.Operation
	if err != nil || kind == "" || len(unsolved) == 0 && !p.State.Stashed && (kind == review.Merge || kind == review.Stash) {
		return nil, err
	}
	return r.errOperation(p, unsolved), nil
}

func (r *Review) errOperation(p *part, unsolved []string) *protocol.Error {
	c, kind := r.live, p.State.Operation
	what := fmt.Sprintf("%s%s is in the middle of git %s", c.Name, p.where(), kind)
	if kind == review.Stash {
		what = fmt.Sprintf("%s%s is in the middle of putting back stashed work", c.Name, p.where())
	}
	abort := protocol.ChangesUpdate.Action("Abort the "+kind, protocol.UpdateParams{Sandbox: c.ref(), Abort: true})
	switch {
	case len(unsolved) > 0:
		return fileset.Errorf(protocol.KindConflict, p.allShown(unsolved), "%s, with conflicts that are not solved: %s", what).
			WithHint("remove the markers there, or stage the side to keep, and update again; `berth update %s --abort` goes back", c.Name).
			WithActions(abort)
	case kind == "bisect":
		return protocol.Errorf(protocol.KindConflict, "%s", what).WithHint("`berth update %s --abort` ends it", c.Name).WithActions(abort)
	}
	return protocol.Errorf(protocol.KindConflict, "%s", what).
		WithHint("`berth update %s` finishes it, and `berth update %[1]s --abort` goes back", c.Name).
		WithActions(protocol.ChangesUpdate.Action("Finish the "+kind, protocol.UpdateParams{Sandbox: c.ref()}), abort)
}

func (r *Review) flawsOf(ctx context.Context, p *part, s scope) (problems []*protocol.Error, err error) {
	c := r.live
	flaws, err := p.Flaws(ctx, s.side(p), c.SharesUserTree(), c.Filters)
	if err != nil {
		return nil, err
	}
	if names := p.shownAmong(flaws.Markers, s.paths); len(names) > 0 {
		problems = append(problems, fileset.Errorf(protocol.KindConflict, names, "%s has left the markers of a conflict in %s", c.Name).
			WithHint("remove them there, or reject the files with `berth discard %s %s`; "+
				"a file that is meant to have such lines needs the attribute conflict-marker-size=32", c.Name, pathWords(names)).
			WithActions(r.discardAction("Discard these files", protocol.DiscardParams{Paths: names})))
	}
	// The commits of a submodule that came from the host are kept in the user's copy of it.
	pointers := slices.DeleteFunc(p.Pointers(ctx, s.side(p)), func(name string) bool { return r.isSubmodule(p.shown(name)) })
	if names := p.shownAmong(pointers, s.paths); len(names) > 0 {
		problems = append(problems, r.errPointers(p, s, pointers, names))
	}
	if names := p.shownAmong(flaws.Clear, s.paths); len(names) > 0 && s.commits {
		problems = append(problems, r.errClear(ctx, p, flaws.Clear, names))
	}
	if names := p.shownAmong(s.side(p).Conflicts, s.paths); len(names) > 0 && s.conflicts {
		conflict := r.errConflict(names)
		if s.commits && p == r.main {
			conflict.Paths = s.side(p).Conflicts[:len(conflict.Paths)] // a merge names them as the project has them
		}
		problems = append(problems, conflict)
	}
	return problems, nil
}

func (r *Review) isSubmodule(shown string) bool {
	return slices.ContainsFunc(r.parts, func(p *part) bool { return p.Submodule && p.Path == shown })
}

// shownAmong returns those of names that paths choose, as the user sees them.
func (p *part) shownAmong(names, paths []string) []string {
	return p.allShown(p.chosen(names, paths))
}

func (r *Review) errConflict(names []string) *protocol.Error {
	c := r.live
	problem := fileset.Errorf(protocol.KindConflict, names, "%s conflicts with %s: %s", c.Name, r.target)
	if r.target != c.Target {
		return problem.WithHint("merge %s in the sandbox, or merge into another branch", r.target)
	}
	return problem.WithHint("`berth update %s` puts the conflicts in the sandbox, to be solved there", c.Name).
		WithActions(protocol.ChangesUpdate.Action("Update the sandbox", protocol.UpdateParams{Sandbox: c.ref()}))
}

func (r *Review) errPointers(p *part, s scope, pointers, names []string) *protocol.Error {
	c := r.live
	problem := fileset.Errorf(protocol.KindRefused, names, "%s has only a pointer to a nested repository, whose files would not arrive: %s",
		c.Name)
	if s.side(p) != p.Whole && slices.Contains(p.Dirty.Nested, pointers[0]) {
		return problem.WithHint("`berth merge %s --commit` commits its files", c.Name).
			WithActions(protocol.ChangesMerge.Action("Commit its files, and merge", protocol.MergeParams{Sandbox: c.ref(), Commit: true}))
	}
	command, action := c.gitInside(p, "Take its files instead", append([]string{"update-index", "--force-remove", "--"}, pointers...)...)
	return problem.WithHint("push its commits if it is a submodule, or drop the pointer with `%s`", command).WithActions(action)
}

func (r *Review) errClear(ctx context.Context, p *part, inClear, names []string) *protocol.Error {
	c := r.live
	reject, words := protocol.DiscardParams{Paths: names}, pathWords(names)
	if commit := p.CommitThatWrites(ctx, inClear); commit != "" {
		reject, words = protocol.DiscardParams{Commit: commit}, "--commit "+commit[:12]
	}
	problem := fileset.Errorf(protocol.KindRefused, names, "%s has files in clear that your repository encrypts: %s", c.Name).
		WithHint("`berth discard %s %s` rejects them", c.Name, words)
	if len(p.chosen(p.changedNames(), names)) > 0 && !c.SharesUserTree() {
		problem = problem.WithHint("`berth apply %s %s` puts them in your tree, for your own git to encrypt; then %s",
			c.Name, pathWords(names), problem.Hint).
			WithActions(protocol.ChangesApply.Action("Apply them, uncommitted", protocol.ApplyParams{Sandbox: c.ref(), Paths: names}))
	}
	return problem.WithActions(r.discardAction("Discard them", reject))
}

// discardAction is a remedy that rejects only the work which this review has seen.
func (r *Review) discardAction(title string, params protocol.DiscardParams) protocol.Action {
	params.Sandbox = r.live.ref()
	if r.target == r.live.Target {
		params.IfRevision = r.ID
	}
	return protocol.ChangesDiscard.Action(title, params)
}

// gitInside returns a git command in a repository of the sandbox as a remedy, for a shell and as data.
func (c *Host) gitInside(p *part, title string, args ...string) (string, protocol.Action) {
	args = append([]string{"git", "--literal-pathspecs", "-C", c.TreeOf(p.Repo)}, args...)
	return "berth exec " + c.Name + " -- " + shellWords(args...),
		protocol.ExecRun.Action(title, protocol.RunParams{Command: protocol.Command{Sandbox: c.ref(), Command: args}})
}

var plainWord = lazy.Regexp(`^[A-Za-z0-9_./:=@+,-]+$`)

// shellWords writes words as a shell reads them, and quotes only those that need it.
func shellWords(words ...string) string {
	quoted := slices.Clone(words)
	for i, word := range quoted {
		if !plainWord().MatchString(word) {
			quoted[i] = backends.ShellQuote(word)
		}
	}
	return strings.Join(quoted, " ")
}

// maxPathWords bounds the paths in a command that a hint prints. The next hint has the rest.
const maxPathWords = 10

// pathWords writes paths for a command line. As for git, ":/" makes them start at the top, wherever the user is.
func pathWords(paths []string) string {
	var words []string
	for _, name := range paths[:min(len(paths), maxPathWords)] {
		words = append(words, ":/"+name)
	}
	return shellWords(words...)
}
