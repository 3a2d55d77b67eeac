package landing

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/session/internal/git"
)

// disk is a work tree of the user's, seen through a copy of its index. So git treats each file as it would for the user,
// and does not read one that it knows to be unchanged.
type disk struct {
	root *os.Root
	// git uses the copy. anyID is that of any object, which tells git the format.
	git   git.Repo
	anyID string
	// ignoreCase says that two names which differ only in case are one file.
	ignoreCase bool

	// staged is what the index had at the paths that were read, and files what is on disk there. The copy now has the latter.
	staged, files git.Files
	// letters are git's for how the index had each. flagged says that it was told not to look at one of the files that are there.
	letters map[string]string
	flagged bool
	// unmerged says that the index has conflicts.
	unmerged bool
}

// copyIndex copies the index within a git directory. The copy keeps its time, by which git tells which entries it can trust.
func copyIndex(gitDir *os.Root, to string) error {
	from, err := gitDir.OpenFile("index", os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // git takes a missing index for an empty one
	}
	if err != nil {
		return err
	}
	defer from.Close()
	info, err := from.Stat()
	if err != nil {
		return err
	}
	copied, err := gitDir.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(copied, from)
	if err := errors.Join(err, copied.Close()); err != nil {
		return err
	}
	return gitDir.Chtimes(to, info.ModTime(), info.ModTime())
}

// list returns what the copy has at the paths of wanted. A letter other than H says that git was told not to look at the file.
func (d *disk) list(ctx context.Context, wanted git.Files) (files git.Files, letters map[string]string, err error) {
	files, letters = make(git.Files, len(wanted)), map[string]string{}
	for name := range wanted {
		files[name] = git.Entry{}
	}
	return files, letters, d.git.EachField(ctx, func(field string) error {
		about, name, _ := strings.Cut(field, "\t")
		d.unmerged = d.unmerged || !strings.HasSuffix(about, " 0")
		if _, isWanted := wanted[name]; isWanted {
			if parts := strings.Fields(about); len(parts) == 4 && git.IsID(parts[2]) {
				files[name], letters[name] = git.Entry{Mode: parts[1], ID: parts[2]}, parts[0]
			}
		}
		return nil
	}, "ls-files", "--stage", "-v", "-z")
}

// read reads the files at the paths of wanted, ignored or not.
func (d *disk) read(ctx context.Context, wanted git.Files) (err error) {
	var letters map[string]string
	if d.staged, letters, err = d.list(ctx, wanted); err != nil || d.unmerged {
		return err
	}
	d.letters = letters
	tracked := map[string]bool{}
	for name, entry := range d.staged {
		if entry.Exists() && d.ignoreCase {
			tracked[strings.ToLower(name)] = true
		}
	}
	var present []string
	reset := git.Files{}
	for name, entry := range d.staged {
		found, info := obstacle(d.root, name)
		isFile := found == name && info != nil && !info.IsDir() && (entry.Exists() || !tracked[strings.ToLower(name)])
		switch {
		case isFile && letters[name] != "H" && entry.Exists():
			reset[name], present, d.flagged = entry, append(present, name), true
		case isFile:
			present = append(present, name)
		case !entry.IsGitlink() && !strings.EqualFold(letters[name], "S"):
			reset[name] = git.Entry{} // what a sparse checkout leaves out has not been deleted
		}
	}
	if err := d.git.SetIndex(ctx, reset, d.anyID); err != nil {
		return err
	}
	if err := d.git.WithInput(strings.Join(present, "\x00")).Run(ctx, "update-index", "--add", "--replace", "-z", "--stdin"); err != nil {
		return err
	}
	d.files, _, err = d.list(ctx, wanted)
	return err
}

// restoreFlags gives the files in an index the flags that the user's had.
func (d *disk) restoreFlags(ctx context.Context, repo git.Repo, files git.Files) error {
	for option, letters := range map[string]string{"--skip-worktree": "Ss", "--assume-unchanged": "hs"} {
		names := slices.DeleteFunc(files.Paths(), func(name string) bool {
			return !files[name].Exists() || !strings.ContainsAny(d.letters[name], letters)
		})
		if err := repo.WithInput(strings.Join(names, "\x00")).Run(ctx, "update-index", option, "-z", "--stdin"); err != nil {
			return err
		}
	}
	return nil
}

// obstacle returns what is at a path, or the first thing above it that is not a directory.
func obstacle(root *os.Root, name string) (string, fs.FileInfo) {
	if parent := path.Dir(name); parent != "." {
		if above, info := obstacle(root, parent); info == nil || !info.IsDir() {
			return above, info
		}
	}
	info, _ := root.Lstat(name) // nil if nothing is there
	return name, info
}

// inTheWay returns a file that would have to go for a new one, because one of the two is a directory of the other, or "".
func (d *disk) inTheWay(name string, wanted git.Files) (other string) {
	stays := func(file string) bool {
		entry, covered := wanted[file]
		return !covered || entry.Exists()
	}
	found, info := obstacle(d.root, name)
	switch {
	case info == nil:
	case found != name && stays(found):
		return found
	case found == name && info.IsDir() && !wanted[name].IsGitlink():
		_ = fs.WalkDir(d.root.FS(), name, func(file string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.IsDir() && stays(file) {
				other = file
				return fs.SkipAll
			}
			return nil
		})
	}
	return other
}
