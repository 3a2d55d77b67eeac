package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

// minCommitPrefix is the shortest start of an id that names a commit, as for git.
const minCommitPrefix = 4

// discarder is one discard.
type discarder struct {
	*Review
	rejections []rejection
}

// rejection is what one repository is to become.
type rejection struct {
	revision.Rejection
	part *part
}

// Discard takes a part of the work out of the sandbox, after a checkpoint. Every repository's part is worked out before any is written.
func (c *Live) Discard(ctx context.Context, params protocol.DiscardParams) (result protocol.DiscardResult, err error) {
	patch := cmp.Or(string(params.RawPatch), params.Patch)
	if min(len(params.Paths), 1)+min(len(patch), 1)+min(len(params.Commit), 1) != 1 {
		return result, protocol.Errorf(protocol.KindInvalidParams, "a discard takes paths, hunks or a commit, and only one of those")
	}
	d := &discarder{}
	if d.Review, err = c.Review(ctx, ReviewOptions{fresh: true}); err != nil {
		return result, err
	}
	if err := d.checkShown(params.IfRevision); err != nil {
		return result, err
	}
	if d.main == nil || d.main.host == nil {
		return result, d.noTarget
	}
	for _, p := range d.landingParts() {
		if p.State.Operation != "" {
			unsolved, err := p.Unsolved(ctx)
			return result, errors.Join(err, d.errOperation(p, unsolved))
		}
	}
	switch {
	case params.Commit != "":
		err = d.planCommit(ctx, params.Commit)
	case patch != "":
		err = d.planHunks(ctx, patch)
	default:
		err = d.planFiles(ctx, params.Paths)
	}
	if err != nil {
		return result, err
	}
	return d.write(ctx)
}

func (d *discarder) add(p *part, r revision.Rejection) {
	d.rejections = append(d.rejections, rejection{r, p})
}

// writable are the repositories whose work can be rejected.
func (d *discarder) writable() []*part {
	return slices.DeleteFunc(d.landingParts(), func(p *part) bool { return p.host == nil })
}

func (d *discarder) planFiles(ctx context.Context, paths []string) error {
	paths, err := d.changedPaths(paths, d.writable(), (*part).changedNames)
	if err != nil {
		return err
	}
	for _, p := range d.writable() {
		names := p.chosen(p.changedNames(), paths)
		if len(names) == 0 {
			continue
		}
		// A rename is one change, under either of its names.
		changes, err := p.Changes(ctx, p.Whole)
		if err != nil {
			return err
		}
		chosen := slices.Clone(names)
		for _, change := range changes {
			_, byNew := slices.BinarySearch(chosen, change.Path)
			if _, byOld := slices.BinarySearch(chosen, change.From); change.From != "" && (byNew || byOld) {
				names = append(names, change.From, change.Path)
			}
		}
		rejection, err := p.WithoutFiles(ctx, names, "Discard the changes to "+namesOf(chosen, ""))
		if err != nil {
			return err
		}
		// Only its old commit lets a whole submodule be as it was.
		if inner, _ := p.choose(paths); p.Submodule && len(inner) == 0 && p.Target != "" && !p.Unrelated {
			rejection.Head = p.Fork
		}
		d.add(p, rejection)
	}
	return nil
}

func (d *discarder) planHunks(ctx context.Context, patch string) error {
	for _, p := range d.writable() {
		own := d.sectionsOf(p, patch)
		if own == "" {
			continue
		}
		strip := 1
		if p.Path != "." {
			strip += len(strings.Split(strings.TrimPrefix(p.Path, "/"), "/"))
		}
		differences, err := p.Reversed(ctx, own, fmt.Sprint("-p", strip))
		if errors.As(err, new(*git.Failure)) {
			return protocol.Errorf(protocol.KindConflict, "those are not hunks of the work of %s: %v", d.live.Name, err)
		}
		if err != nil {
			return err
		}
		files, _ := git.Sides(differences)
		rejection, err := p.WithoutHunks(ctx, differences, "Discard a part of the changes to "+namesOf(files.Paths(), ""))
		if err != nil {
			return err
		}
		d.add(p, rejection)
	}
	return nil
}

// sectionsOf returns the files of a patch that belong to one repository, and not to another that lies in it.
func (d *discarder) sectionsOf(p *part, patch string) string {
	var own strings.Builder
	owner := d.main
	for line := range strings.Lines(patch) {
		if names, begins := strings.CutPrefix(line, "diff --git "); begins {
			if quoted, err := strconv.QuotedPrefix(names); err == nil {
				names, _ = strconv.Unquote(quoted) // git quotes as C does
			}
			owner = d.main
			for _, other := range d.writable() {
				if strings.HasPrefix(names, path.Join("a", other.Path)+"/") {
					owner = other // one that lies deeper comes later
				}
			}
		}
		if owner == p {
			own.WriteString(line)
		}
	}
	return own.String()
}

func (d *discarder) planCommit(ctx context.Context, prefix string) error {
	c := d.live
	var holder *part
	var matches []string
	for _, p := range d.writable() {
		for _, commit := range p.Lacking() {
			if len(prefix) >= minCommitPrefix && strings.HasPrefix(commit, strings.ToLower(prefix)) {
				holder, matches = p, append(matches, commit)
			}
		}
	}
	if len(matches) > 1 {
		return protocol.Errorf(protocol.KindInvalidParams, "%s is the start of more than one commit's id", prefix)
	}
	if len(matches) == 0 {
		return protocol.Errorf(protocol.KindNotFound, "%s would land no commit %q", c.Name, prefix).
			WithHint("`berth status %s` lists those that it would", c.Name)
	}
	parents, err := holder.Git.Output(ctx, "rev-parse", matches[0]+"^@")
	if err != nil {
		return err
	}
	if len(strings.Fields(parents)) != 1 {
		return protocol.Errorf(protocol.KindUnsupported, "%.12s is a merge or a first commit, which cannot be taken out", matches[0]).
			WithHint("discard its files instead")
	}
	rejection, err := holder.WithoutCommit(ctx, matches[0], strings.TrimSpace(parents))
	d.add(holder, rejection)
	return err
}

func (d *discarder) write(ctx context.Context) (result protocol.DiscardResult, err error) {
	c := d.live
	result.Paths = []string{}
	var files []string
	for _, rejection := range d.rejections {
		p := rejection.part
		if len(rejection.Conflicts) > 0 {
			const format = "other work in %s builds on that, and nothing was changed: %s"
			names := p.allShown(rejection.Conflicts)
			return result, fileset.Errorf(protocol.KindConflict, names, format, c.Name).
				WithHint("discard the later work first, or the whole files with `berth discard %s %s`", c.Name, pathWords(names))
		}
		for _, name := range rejection.Files.Paths() {
			result.Paths, files = append(result.Paths, p.shown(name)), append(files, path.Join(c.TreeOf(p.Repo), name))
		}
	}
	if !slices.ContainsFunc(d.rejections, func(r rejection) bool { return r.Head != r.part.Head }) && len(files) == 0 {
		return result, protocol.Errorf(protocol.KindConflict, "%s does not have that work under that name, and nothing was changed", c.Name).
			WithHint("the target may have renamed the file; `berth update %s` brings that in", c.Name)
	}
	if result.Undo, err = c.BeforeOverwrite(ctx, c, "discard "+namesOf(result.Paths, "a commit"), files...); err != nil {
		return result, err
	}
	// A half-done discard would leave files that no commit explains.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	for _, r := range d.rejections {
		if err := d.writePart(ctx, r.part, r.Rejection); err != nil {
			return result, protocol.AsError(err).WithHint("`berth rewind %s %s` puts everything back", c.Name, result.Undo)
		}
	}
	return result, nil
}

func (d *discarder) writePart(ctx context.Context, p *part, rejection revision.Rejection) error {
	tree := d.live.tree(p.Repo)
	before, err := p.Git.FilesAt(ctx, p.Work, rejection.Files.Paths())
	if err != nil {
		return err
	}
	after, err := p.Overlay.EditTree(ctx, "", rejection.Files)
	if err != nil {
		return err
	}
	if after, err = p.Git.Scaffold(ctx, after, rejection.Head); err != nil {
		return err
	}
	if err := p.Overlay.Send(ctx, tree.Git(), []string{after}, p.State.Parents); err != nil {
		return err
	}
	// The index follows HEAD at every path that changes on either side.
	touched := rejection.Files.Paths()
	if rejection.Head != p.Head {
		differences, err := p.Git.Differences(ctx, p.Head, rejection.Head)
		if err != nil {
			return err
		}
		files, _ := git.Sides(differences)
		touched = append(touched, files.Paths()...)
	}
	staged, err := p.Git.FilesAt(ctx, cmp.Or(rejection.Head, p.Fork), touched)
	if err != nil {
		return err
	}
	if err := tree.Git().SetIndex(ctx, staged, after); err != nil {
		return err
	}
	if rejection.Head != p.Head {
		if err := tree.Git().UpdateRefs(ctx, "discard", git.Move("HEAD", p.Head, rejection.Head)); err != nil {
			return err
		}
	}
	return tree.ReplaceFiles(ctx, before, after)
}
