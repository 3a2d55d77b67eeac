package git

import (
	"context"
	"slices"
	"strings"
)

// Status is what git status says of a work tree.
type Status struct {
	// Head is the commit that is checked out, and Branch its branch. Either may be "".
	Head, Branch string
	// Changed is tracked, and Untracked is not. A repository among those ends in "/".
	Changed, Untracked []string
	// Gitlinks are those of Changed that the index has as a pointer to another repository, and HEAD has not.
	Gitlinks []string
	// Deleted are those of Changed that are not in the work tree, or have been taken out of the index.
	Deleted  []string
	Unmerged []Unmerged
	// Raw is all that git said.
	Raw string
}

// Unmerged is a path that the index has as a conflict.
type Unmerged struct {
	Path string
	// Ours and Theirs are the two sides, of which one may be absent.
	Ours, Theirs Entry
}

// ToAdd lists the files to add for the index to match the work tree. One that was
// taken out of the index stays out if it is ignored.
func (s Status) ToAdd() []string {
	deleted := make(map[string]bool, len(s.Deleted))
	for _, name := range s.Deleted {
		deleted[name] = true
	}
	changed := slices.DeleteFunc(slices.Clone(s.Changed), func(name string) bool { return deleted[name] })
	return slices.DeleteFunc(append(changed, s.Untracked...), func(name string) bool { return strings.HasSuffix(name, "/") })
}

// Paths lists every file that is changed or untracked.
func (s Status) Paths() []string { return slices.Concat(s.Changed, s.Untracked) }

// Status scans the work tree. It never enters a submodule.
func (r Repo) Status(ctx context.Context) (Status, error) {
	out, err := r.Output(ctx, "status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--untracked-files=all", "--no-renames",
		"--ignore-submodules=dirty")
	status := Status{Raw: out}
	for entry := range strings.SplitSeq(out, "\x00") {
		status.add(entry)
	}
	return status, err
}

func (s *Status) add(entry string) {
	switch kind, rest, _ := strings.Cut(entry, " "); kind {
	case "#":
		if id, ok := strings.CutPrefix(rest, "branch.oid "); ok && IsID(id) {
			s.Head = id
		} else if name, ok := strings.CutPrefix(rest, "branch.head "); ok && name != "(detached)" {
			s.Branch = name
		}
	case "?":
		if rest != "" {
			s.Untracked = append(s.Untracked, rest)
		}
	case "1":
		// The fields are the state, that of a submodule, three modes, two ids and the path.
		if fields := strings.SplitN(rest, " ", 8); len(fields) == 8 && fields[7] != "" {
			s.addChanged(fields[7], fields[4])
			if fields[3] == ModeGitlink && fields[2] != ModeGitlink {
				s.Gitlinks = append(s.Gitlinks, fields[7])
			}
		}
	case "u":
		// Here there are four modes and three ids.
		if fields := strings.SplitN(rest, " ", 10); len(fields) == 10 && fields[9] != "" {
			s.addChanged(fields[9], fields[5])
			s.Unmerged = append(s.Unmerged, Unmerged{fields[9], entryOf(fields[3], fields[7]), entryOf(fields[4], fields[8])})
		}
	}
}

func (s *Status) addChanged(name, modeOnDisk string) {
	s.Changed = append(s.Changed, name)
	if !entryOf(modeOnDisk, "").Exists() {
		s.Deleted = append(s.Deleted, name)
	}
}
