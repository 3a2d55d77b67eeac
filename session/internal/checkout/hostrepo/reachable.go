package hostrepo

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// A pool passes its files on to the next, which adds to them. Past these bounds the next starts afresh.
const maxInheritedPacks, maxInheritedFiles, maxInheritedTips = 100, 30_000, 20_000

// contents says what FillReachable has put in a pool.
type contents struct {
	// Tips are the commits and tags whose history it has, and nothing else. Files is the number of its object files.
	Tips  []string `json:"tips"`
	Files int      `json:"files"`
}

func (p Pool) contentsFile() string { return filepath.Join(string(p), "contents.json") }

// FillReachable is Fill for a pool that a sandbox reads. It gets the history of tips, and none of the stashes, amended commits
// and files that were once staged, which are in the repository's object files too.
//
// Finding that history takes a walk through all of it, unless a sibling has a part of it and nothing else.
func (p Pool) FillReachable(ctx context.Context, h *git.Host, source PoolSource, tips []string) error {
	if err := p.initialize(source); err != nil {
		return err
	}
	inherited, err := p.inherit(ctx, h, source, tips)
	if err != nil {
		return err
	}
	wanted, err := listObjects(ctx, h, tips, inherited)
	if err == nil {
		err = p.linkWanted(ctx, h, source, wanted)
	}
	if err == nil {
		err = h.CopyAsPacked(ctx, string(p), source.Stores, slices.Collect(maps.Keys(wanted)))
	}
	if err != nil {
		return fmt.Errorf("keep the history of %s: %w", source.Dir, err)
	}
	// Where the history has holes, what a tip leads to differs from one day to the next.
	if h.IsPartial() || fileset.Exists(filepath.Join(source.Dir, "shallow")) {
		return nil
	}
	files, err := objectFiles(p.Objects())
	if err != nil {
		return err
	}
	text, err := json.Marshal(contents{slices.Compact(slices.Sorted(slices.Values(slices.Concat(tips, inherited)))), len(files)})
	if err != nil {
		return err
	}
	return os.WriteFile(p.contentsFile(), text, 0o644)
}

// inherit links the files of the latest sibling that FillReachable has filled, and returns the tips whose history that is.
func (p Pool) inherit(ctx context.Context, h *git.Host, source PoolSource, tips []string) ([]string, error) {
	for _, sibling := range slices.Backward(source.Siblings) {
		var theirs contents
		if json.Unmarshal([]byte(project.Read(sibling.contentsFile())), &theirs) != nil || len(theirs.Tips) > maxInheritedTips {
			continue
		}
		// Mostly no ref has moved since, and then git need not be asked.
		moved := without(theirs.Tips, tips)
		// A submodule's pool has other commits.
		has, err := h.Has(ctx, moved)
		if err != nil {
			return nil, err
		}
		if len(theirs.Tips) == 0 || len(has) < len(moved) {
			continue
		}
		// A sibling that is being deleted has fewer files.
		files, err := objectFiles(sibling.Objects())
		if err != nil || len(files) != theirs.Files || len(files) > maxInheritedFiles || count(files, isPack) > maxInheritedPacks {
			return nil, nil // the repository has all that it had
		}
		// The user may have dropped a commit to be rid of a secret.
		if len(moved) > 0 {
			if dropped, err := h.WithInput(revisions(moved, tips)).Line(ctx, "rev-list", "-1", "--stdin"); err != nil || dropped != "" {
				return nil, err
			}
		}
		if p.addAll(sibling.AsSource(), sibling.Objects(), files) != nil {
			return nil, nil
		}
		return theirs.Tips, nil
	}
	return nil, nil
}

// without returns the ids that are not among the others.
func without(ids, others []string) []string {
	others = slices.Sorted(slices.Values(others))
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool {
		_, found := slices.BinarySearch(others, id)
		return found
	})
}

func revisions(wanted, known []string) string {
	var text strings.Builder
	for _, id := range wanted {
		text.WriteString(id + "\n")
	}
	for _, id := range known {
		text.WriteString("^" + id + "\n")
	}
	return text.String()
}

func listObjects(ctx context.Context, h *git.Host, tips, known []string) (map[string]bool, error) {
	if len(without(tips, known)) == 0 {
		return map[string]bool{}, nil
	}
	args := []string{"rev-list", "--objects", "--no-object-names", "--ignore-missing", "--stdin"}
	if h.IsPartial() {
		args = append(args, "--missing=allow-any")
	}
	var out bytes.Buffer
	err := h.WithEnv("GIT_NO_REPLACE_OBJECTS=1").WithInput(revisions(tips, known)).Stream(ctx, &out, args...)
	ids := map[string]bool{}
	for id := range strings.FieldsSeq(out.String()) {
		ids[id] = true
	}
	return ids, err
}

// linkWanted adds the repository's files that hold only wanted objects, and takes those objects off the list.
func (p Pool) linkWanted(ctx context.Context, h *git.Host, source PoolSource, wanted map[string]bool) error {
	var linked []string
	for _, store := range source.Stores {
		names, err := objectFiles(store)
		if err != nil {
			return err
		}
		for _, name := range names {
			files, ids := []string{name}, []string{strings.Replace(name, "/", "", 1)}
			if pack, isIndex := strings.CutSuffix(name, ".idx"); isIndex {
				files = slices.DeleteFunc([]string{pack + ".pack", pack + ".promisor", pack + ".rev", name}, func(file string) bool {
					_, present := slices.BinarySearch(names, file)
					return !present && file != pack+".pack"
				})
				ids = h.PackedObjects(ctx, filepath.Join(store, name), len(wanted))
			}
			if len(ids) == 0 || slices.ContainsFunc(ids, func(id string) bool { return !wanted[id] }) {
				continue
			}
			// A file that has gone has been packed anew, and git still finds its objects.
			if err := p.addAll(source, store, files); err == nil {
				linked = append(linked, ids...)
			} else if !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	for _, id := range linked {
		delete(wanted, id)
	}
	return nil
}

func (p Pool) addAll(source PoolSource, store string, names []string) error {
	for _, name := range names {
		if err := p.add(source, store, name); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}
