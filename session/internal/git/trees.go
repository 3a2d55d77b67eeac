package git

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Modes of a tree's entries.
const (
	ModeTree    = "040000"
	ModeLink    = "120000"
	ModeGitlink = "160000"
)

// Entry is what a tree has at a path. It is zero if there is nothing.
type Entry struct{ Mode, ID string }

func entryOf(mode, id string) Entry {
	if mode == "000000" {
		return Entry{}
	}
	return Entry{mode, id}
}

// Exists reports whether there is anything.
func (e Entry) Exists() bool { return e != Entry{} }

// IsFile reports whether it is a regular file.
func (e Entry) IsFile() bool { return strings.HasPrefix(e.Mode, "100") }

// IsGitlink reports whether it points to a commit of another repository.
func (e Entry) IsGitlink() bool { return e.Mode == ModeGitlink }

// Files are some paths of a tree. A zero entry says that the path is not there.
type Files map[string]Entry

// Has reports whether the path is among them, there or not.
func (f Files) Has(name string) bool {
	_, has := f[name]
	return has
}

// Paths lists them in order.
func (f Files) Paths() []string { return slices.Sorted(maps.Keys(f)) }

// Difference is a path at which two trees differ.
type Difference struct {
	Path     string
	Old, New Entry
}

// AddsGitlink reports whether the path becomes a pointer to another repository.
func (d Difference) AddsGitlink() bool { return d.New.IsGitlink() && !d.Old.IsGitlink() }

// Sides returns the old and the new files of differences.
func Sides(differences []Difference) (before, after Files) {
	before, after = make(Files, len(differences)), make(Files, len(differences))
	for _, d := range differences {
		before[d.Path], after[d.Path] = d.Old, d.New
	}
	return before, after
}

var rawDiff = []string{"diff-tree", "-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none"}

// maxDifferences bounds a list of them, since the git that makes it may be a sandbox's.
const maxDifferences = 1_000_000

// Differences compares two trees.
func (r Repo) Differences(ctx context.Context, from, to string) (all []Difference, err error) {
	if from == to {
		return nil, nil
	}
	err = r.eachDifference(ctx, func(_ string, d Difference) { all = append(all, d) }, from, to, "--")
	return all, err
}

// EachChange gives what each commit changed, in their order. A commit may be followed by a space and another to compare it with.
// Of a merge it gives only the files that differ from every parent.
func (r Repo) EachChange(ctx context.Context, commits []string, visit func(commit string, d Difference)) error {
	if len(commits) == 0 {
		return nil
	}
	return r.WithInput(strings.Join(commits, "\n")+"\n").eachDifference(ctx, visit, "--stdin", "--root", "-c")
}

func (r Repo) eachDifference(ctx context.Context, visit func(commit string, d Difference), args ...string) error {
	var commit, header string
	count := 0
	return r.EachField(ctx, func(field string) error {
		switch {
		case header == "" && strings.HasPrefix(field, ":"):
			header = field
			return nil
		case header == "":
			commit = field
			return nil
		}
		// There is a colon for each parent. The modes of all sides follow, then their ids, and then a status.
		raw := strings.Fields(strings.TrimLeft(header, ":"))
		sides := len(raw) / 2
		count++
		if sides < 2 || !IsID(raw[sides]) || !IsID(raw[2*sides-1]) || field == "" {
			return fmt.Errorf("git diff-tree printed %.80q", header)
		}
		if count > maxDifferences {
			return fmt.Errorf("more than %d files have changed", maxDifferences)
		}
		visit(commit, Difference{field, entryOf(raw[0], raw[sides]), entryOf(raw[sides-1], raw[2*sides-1])})
		header = ""
		return nil
	}, slices.Concat(rawDiff, args)...)
}

// FilesAt returns what a tree has at exactly these paths.
func (r Repo) FilesAt(ctx context.Context, tree string, paths []string) (Files, error) {
	files := make(Files, len(paths))
	for _, name := range paths {
		files[name] = Entry{}
	}
	if len(paths) == 0 {
		return files, nil
	}
	args := []string{"ls-tree", "-r", "-z", "--full-tree", tree, "--"}
	// Git compares each file with each path that it is given.
	if len(paths) <= 50 {
		args = append(args, paths...)
	}
	return files, r.Literal().EachField(ctx, func(field string) error {
		about, name, _ := strings.Cut(field, "\t")
		if _, wanted := files[name]; wanted {
			mode, about, _ := strings.Cut(about, " ")
			_, id, _ := strings.Cut(about, " ")
			files[name] = Entry{mode, id}
		}
		return nil
	}, args...)
}

// EmptyTree returns its id, which depends on the object format.
func (r Repo) EmptyTree(ctx context.Context) (string, error) {
	return r.WithInput("").ID(ctx, "hash-object", "-t", "tree", "--stdin")
}

// SetIndex puts files in the index, or takes them out. anyID is that of any object, which tells git the format.
func (r Repo) SetIndex(ctx context.Context, files Files, anyID string) error {
	if len(files) == 0 {
		return nil
	}
	// What goes comes first, since a file may take the place of a directory.
	var removed, added strings.Builder
	for _, name := range files.Paths() {
		if entry := files[name]; entry.Exists() {
			added.WriteString(entry.Mode + " " + entry.ID + "\t" + name + "\x00")
		} else {
			removed.WriteString("0 " + anyID + "\t" + name + "\x00")
		}
	}
	return r.WithInput(removed.String()+added.String()).Run(ctx, "update-index", "--add", "--replace", "-z", "--index-info")
}
