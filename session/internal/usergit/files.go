package usergit

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/project"
)

// maxFile bounds a file that is copied. A hook may be a compiled program.
const maxFile = 32 << 20

// File is a regular file, or a link if Link is set.
type File struct {
	Content    []byte
	Executable bool
	Link       string
}

func textFile(text string) File { return File{Content: []byte(text)} }

// Files are to be written in a sandbox, by their paths there.
type Files map[string]File

// Write writes them one by one, and leaves the directories that are there as they are.
func (files Files) Write(ctx context.Context, client *guest.Client) (err error) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		switch file := files[name]; {
		case file.Link != "":
			err = Files{name: file}.writeBelow(ctx, client, path.Dir(name))
		case file.Executable:
			_, err = client.WriteWith(ctx, name, bytes.NewReader(file.Content), guest.WriteOptions{Mode: 0o755})
		default:
			_, err = client.WriteWith(ctx, name, bytes.NewReader(file.Content), guest.WriteOptions{Mode: 0o644})
		}
		if err != nil {
			return fmt.Errorf("write %s: %w", name, err)
		}
	}
	return nil
}

// writeBelow writes files that all lie in one directory with one request.
func (files Files) writeBelow(ctx context.Context, client *guest.Client, dir string) error {
	var tree []archive.File
	for _, name := range slices.Sorted(maps.Keys(files)) {
		file := files[name]
		tree = append(tree, archive.File{Name: name[len(dir)+1:], Text: string(file.Content), Link: file.Link, Program: file.Executable})
	}
	return client.WriteTree(ctx, dir, tree)
}

// resolve follows the links in a host path. It is "" if that leads nowhere, to a secret, through what is hidden, or out of a
// sandbox's reach by a link which the sandbox could have made.
func (b *Sandbox) resolve(name string) string {
	source, links, err := backends.Trace(name)
	untrusted := b.Caller.Untrusted
	planted := slices.ContainsFunc(links, func(link backends.Link) bool { return backends.WithinAny(link.Path, untrusted) })
	if err != nil || planted && !backends.WithinAny(source, untrusted) {
		return ""
	}
	secret := b.Secret
	for _, r := range b.Repos {
		below, inTree := r.below(source)
		passesHidden := slices.ContainsFunc(links, func(link backends.Link) bool {
			name, inTree := r.below(link.Path)
			return inTree && b.IsHidden(name)
		})
		if inTree && b.IsHidden(below) || passesHidden {
			return ""
		}
		// The user may be in another sandbox's worktree, all of which is secret otherwise.
		secret = slices.DeleteFunc(slices.Clone(secret), func(dir string) bool { return inTree && backends.Within(r.Tree, dir) })
	}
	if backends.WithinAny(source, secret) {
		return ""
	}
	return source
}

// linkInTree returns the first link on the way to a host path that lies in a work tree of the project, or "".
// Anyone whose commit is checked out can have chosen where such a link leads.
func (b *Sandbox) linkInTree(name string) string {
	_, links, _ := backends.Trace(name) // there are none for a path that leads nowhere
	for _, link := range links {
		for _, r := range b.Repos {
			main := Repo{Host: r.Host, Tree: project.MainTree(r.Host.Dir)}
			if _, inMain := main.below(link.Path); inMain || b.isInTree(link.Path) {
				return link.Path
			}
		}
	}
	return ""
}

// isInTree reports whether a host path lies in a work tree that the sandbox has, or has a copy of.
func (b *Sandbox) isInTree(name string) bool {
	return slices.ContainsFunc(b.Repos, func(r Repo) bool { _, inTree := r.below(name); return inTree })
}

// read returns the regular file at a path that resolve has returned.
func (b *Sandbox) read(source string) (_ File, ok bool) {
	top := filepath.Dir(source)
	if i := slices.IndexFunc(b.Caller.Untrusted, func(dir string) bool { return backends.Within(top, dir) }); i >= 0 {
		top = b.Caller.Untrusted[i]
	}
	root, err := os.OpenRoot(top)
	if err != nil || source == "" {
		return File{}, false
	}
	defer root.Close()
	file, err := root.OpenFile(path.Join(".", source[len(top):]), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return File{}, false
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxFile {
		return File{}, false
	}
	content, err := io.ReadAll(io.LimitReader(file, maxFile))
	return File{Content: content, Executable: info.Mode()&0o111 != 0}, err == nil
}

// below returns a host path relative to the work tree, if it lies in that and not in the git directory.
func (r Repo) below(name string) (string, bool) {
	if !backends.Within(name, r.Tree) || backends.Within(name, r.Host.Dir) || backends.Within(name, r.Tree+"/.git") {
		return "", false
	}
	return path.Join(".", name[len(r.Tree):]), true
}

// endsPath matches what may follow a path in a script, where more of a file's name does not.
var endsPath = lazy.Regexp(`^($|[/\s"';:)])`)

// relocate makes a script or a command name the sandbox's copy of a repository where it names the user's, as those do that
// pre-commit, lefthook and nbstripout install. It goes by a link in Dir, whose path needs no quoting and is the same in a fork.
func (s *Setup) relocate(text string) string {
	if s.Shared || strings.ContainsRune(text, 0) {
		return text
	}
	// A submodule comes after what holds it.
	for i, r := range slices.Backward(s.Repos) {
		for _, place := range [][3]string{{r.Host.Dir, "git-dir", r.InsideGitDir}, {r.Tree, "tree", r.InsideTree}} {
			link := fmt.Sprint(Dir, "/repo-", i, "/", place[1])
			parts := strings.Split(text, place[0])
			text = parts[0]
			for _, rest := range parts[1:] {
				if endsPath().MatchString(rest) && !endsInName(text) {
					text, s.linked[link] = text+link+rest, place[2]
				} else {
					text += place[0] + rest
				}
			}
		}
	}
	return text
}

var nameEnd = lazy.Regexp(`[\w.]$`)

func endsInName(text string) bool { return nameEnd().MatchString(text[max(0, len(text)-1):]) }
