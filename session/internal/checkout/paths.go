package checkout

import (
	"context"
	"io/fs"
	"path"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

// changedNames lists the files of a repository that have work, in order.
func (p *part) changedNames() []string {
	files, _ := git.Sides(p.Whole.Differences)
	names := slices.Concat(files.Paths(), p.Whole.Conflicts, p.Uncommitted())
	slices.Sort(names)
	return slices.Compact(names)
}

// selector returns a test for whether paths, as the user sees them, choose a file of this repository. No paths choose all.
func (f found) selector(paths []string) func(name string) bool {
	chosen, wanted := f.choose(paths)
	if !wanted {
		return func(string) bool { return false }
	}
	return revision.Selector(chosen)
}

// chosen returns those of a repository's names that paths choose.
func (f found) chosen(names, paths []string) []string {
	selects := f.selector(paths)
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !selects(name) })
}

// matchPaths returns paths as they name the files that list gives for each of parts, and those of them that name none.
// JSON cannot carry a name that is not UTF-8, so such a file is also matched by the name that clients are shown.
func matchPaths(paths []string, parts []*part, list func(*part) []string) (matched, unmatched []string, err error) {
	if len(paths) == 0 {
		return nil, nil, nil
	}
	known := map[string][]string{}
	for _, p := range parts {
		for _, name := range p.allShown(list(p)) {
			for ; !slices.Contains(known[string([]rune(name))], name); name = path.Dir(name) {
				known[string([]rune(name))] = append(known[string([]rune(name))], name)
			}
		}
	}
	for _, typed := range paths {
		switch names := known[path.Clean(typed)]; len(names) {
		case 0:
			matched, unmatched = append(matched, typed), append(unmatched, typed)
		case 1:
			matched = append(matched, names[0])
		default:
			return nil, nil, protocol.Errorf(protocol.KindInvalidParams, "%s stands for several names that are not UTF-8", typed).
				WithHint("name their directory, or rename them in the sandbox")
		}
	}
	return matched, unmatched, nil
}

// changedPaths is matchPaths for a command that needs a change at each path.
func (r *Review) changedPaths(paths []string, parts []*part, list func(*part) []string) ([]string, error) {
	matched, unmatched, err := matchPaths(paths, parts, list)
	if len(unmatched) > 0 {
		return nil, fileset.Errorf(protocol.KindNotFound, unmatched, "%s has no change to %s", r.live.Name).
			WithHint("`berth status %s` lists those that it has", r.live.Name)
	}
	return matched, err
}

func (r *Review) checkExist(ctx context.Context, paths []string) error {
	c := r.live
	missing := slices.DeleteFunc(paths, func(name string) bool {
		if name != "" && !path.IsAbs(name) && (fs.ValidPath(path.Clean(name)) || !c.ComesFromProject()) {
			name = path.Join(c.Workspace, name)
		}
		_, err := c.Guest.Stat(ctx, name)
		return err == nil && c.holderOf(r.all(), name+"/") >= 0 || name == c.Workspace
	})
	if len(missing) > 0 {
		return fileset.Errorf(protocol.KindNotFound, missing, "%s has no file and no change at %s", c.Name)
	}
	return nil
}

func (r *Review) all() (all []found) {
	for _, p := range r.parts {
		all = append(all, p.found)
	}
	return all
}
