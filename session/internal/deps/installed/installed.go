// Package installed finds out whether the user's own tree has dependencies installed that fit its lock file, and what
// it takes to copy them. It goes by the content of files, never by their times, and runs no program.
package installed

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/rpc/protocol"
)

// ErrNone says that nothing is installed, or that this kind cannot be copied. No message is due.
var ErrNone = errors.New("no installed dependencies to copy")

// nodeCaches are those that tools keep in a node_modules.
var nodeCaches = []string{".cache", ".vite", ".vite-temp", ".tmp"}

// CacheNames are the names of the directories that tools write among the dependencies as they run.
var CacheNames = append([]string{"__pycache__"}, nodeCaches...)

// Found describes installed dependencies. Its paths and globs are relative to the tree.
type Found struct {
	// Dirs are to be copied. They are real directories, and no link leads to them.
	Dirs []string
	// Basis are the files that a sandbox must have with the same content for Dirs to fit it.
	Basis []string
	// Omit are globs for what is not copied: tools' caches, and what may hold the user's secrets.
	Omit []string
	// Volatile are the base names of directories that are copied, but change with use.
	Volatile []string
	// Files are added to the copy, also where Omit has their names. They hold the tree's path.
	Files []archive.File
	// Moves are those besides that of the tree to the workspace.
	Moves []relocate.Move
	// Partial says why a real install would do more than the copy holds, or is "".
	Partial string
}

var finders = map[string]func(*project) error{
	"npm": findNpm, "pnpm": findPnpm, "Yarn": findYarn, "Bun": findBun, "uv": findUv, "Poetry": findPoetry, "pip": findPip,
}

// Find checks what a tree has installed for one of its kinds. env is the user's.
// An error other than ErrNone completes a sentence such as "your node_modules is not copied: ".
func Find(tree string, kind toolchain.Kind, env protocol.Env) (Found, error) {
	find := finders[kind.Manager]
	if find == nil || kind.Dirs == "" {
		return Found{}, ErrNone
	}
	root, err := os.OpenRoot(tree)
	if err != nil {
		return Found{}, err
	}
	defer root.Close()
	p := &project{root: root, tree: tree, env: env, budget: maxRead}
	if err := find(p); err != nil {
		return Found{}, err
	}
	return p.Found, nil
}

// maxRead bounds all the files that one check reads, together.
const maxRead = 64 << 20

// project is a tree that is being checked, with what has been found in it so far.
type project struct {
	Found
	root   *os.Root
	tree   string
	env    protocol.Env
	budget int64
}

// read returns a file as UTF-8 with Unix line ends.
func (p *project) read(name string) ([]byte, error) {
	file, err := p.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, unreadable(name, err)
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, unreadable(name, err)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a file", name)
	case info.Size() > p.budget:
		return nil, fmt.Errorf("%s is too large to check", name)
	}
	p.budget -= info.Size()
	data := make([]byte, info.Size())
	if _, err := io.ReadFull(file, data); err != nil {
		return nil, unreadable(name, err)
	}
	return bytes.ReplaceAll(protocol.DecodeText(data), []byte("\r\n"), []byte("\n")), nil
}

func unreadable(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s cannot be read: %w", name, err)
}

func (p *project) decode(name string, unmarshal func([]byte, any) error, value any) error {
	data, err := p.read(name)
	if err != nil {
		return err
	}
	if err := unmarshal(data, value); err != nil {
		return unreadable(name, err)
	}
	return nil
}

func (p *project) decodeJSON(name string, value any) error {
	return p.decode(name, json.Unmarshal, value)
}

// has does not follow a final link.
func (p *project) has(name string) bool {
	_, err := p.root.Lstat(name)
	return err == nil
}

// list returns the sorted names in a directory, or none if it cannot be read.
func (p *project) list(dir string) []string {
	file, err := p.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	const mostNames = 100_000
	names, _ := file.Readdirnames(mostNames) // a package that is not listed counts as missing
	slices.Sort(names)
	return names
}

// addDir notes a directory to copy, if it exists.
func (p *project) addDir(dir string) error {
	var walked string
	for part := range strings.SplitSeq(dir, "/") {
		walked += part
		info, err := p.root.Lstat(walked)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return unreadable(walked, err)
		case info.Mode().Type() == fs.ModeSymlink:
			return fmt.Errorf("%s is a link", walked)
		case !info.IsDir():
			return fmt.Errorf("%s is not a directory", walked)
		}
		walked += "/"
	}
	p.Dirs = append(p.Dirs, dir)
	return nil
}

// sorted makes an error name the same package every time.
func sorted[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func errLacks(dir, name, file string) error {
	return fmt.Errorf("%s lacks %s, which %s asks for", dir, name, file)
}

func errExtra(dir, name, file string) error {
	return fmt.Errorf("%s has %s, which is not in %s", dir, name, file)
}

func errVersion(dir, name, has, file, wanted string) error {
	return fmt.Errorf("%s has %s %s, but %s asks for %s", dir, name, has, file, wanted)
}

func errOtherCopy(dir, name, file string) error {
	return fmt.Errorf("%s has another copy of %s than %s asks for", dir, name, file)
}
