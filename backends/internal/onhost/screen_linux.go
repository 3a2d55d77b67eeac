package onhost

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/toolchain"
)

const (
	// mostSingleFiles bounds the files of subdirectories that get a mount each when there is nothing to hide beside them.
	mostSingleFiles = 256
	// mostPackageEntries bounds what a start reads of each tree of packages, which may have a hundred thousand files.
	mostPackageEntries = 1000
)

// screen keeps private files out of what a jail shows of the tools, at every start.
//
// A directory on the PATH is where people also leave their own files. The jail gets an empty one in its place, with a mount
// of each file that may be shown, so that nothing which the host later creates or replaces there can appear. A tree of
// packages is too large for that. It is shown whole, with a mask over each private file.
type screen struct {
	*jail.Config
	programDirs []string
	singleFiles int
	// isMounted is true for what the user has asked for, which is left alone.
	isMounted func(path string) bool
}

func (s *screen) screenTools(tools toolchain.Tools) {
	for _, dir := range tools.ProgramDirs {
		if !s.isMounted(dir) {
			s.screenPrograms(dir)
		}
	}
	for _, path := range tools.Paths {
		if !s.isMounted(path) && !toolchain.IsDistributions(path) {
			s.screenPackages(path)
		}
	}
	s.maskPrivateFiles(tools.Prefixes)
}

func (s *screen) screenPrograms(dir string) {
	info, err := os.Lstat(dir)
	if err != nil || !info.IsDir() {
		return // it has been uninstalled
	}
	if isUsers(info) {
		s.Empty(dir)
		s.show(s.list(dir))
		return
	}
	entries, _ := os.ReadDir(dir) // what cannot be listed cannot be read inside either
	for _, entry := range entries {
		if isPrivate(dir, entry) || isNamedLikeCredential(dir, entry) {
			s.Masks = append(s.Masks, filepath.Join(dir, entry.Name()))
		}
	}
}

// listing is what may be shown of a directory.
type listing struct {
	dir          string
	files, links []string
	below        []listing
	// size counts the files and links here and below. partial says that something here or below is left out.
	size    int
	partial bool
}

func (s *screen) list(dir string) listing {
	entries, err := os.ReadDir(dir)
	l, onPath := listing{dir: dir, partial: err != nil}, slices.Contains(s.programDirs, dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch {
		case isPrivate(dir, entry) || onPath && isNamedLikeCredential(dir, entry):
			l.partial = true
		case entry.Type() == fs.ModeSymlink:
			l.links = append(l.links, path)
		case entry.IsDir() && entry.Name() == "node_modules":
			l.files = append(l.files, path)
			s.screenPackages(path)
		case entry.IsDir():
			below := s.list(path)
			l.below, l.size, l.partial = append(l.below, below), l.size+below.size, l.partial || below.partial
		default:
			l.files = append(l.files, path)
		}
	}
	l.size += len(l.files) + len(l.links)
	return l
}

func (s *screen) show(l listing) {
	for _, path := range l.files {
		s.Binds = append(s.Binds, hostBind(path))
	}
	for _, path := range l.links {
		if target, err := os.Readlink(path); err == nil {
			s.Links = append(s.Links, backends.Link{Path: path, Target: target})
		}
	}
	for _, below := range l.below {
		if !below.partial && s.singleFiles+below.size > mostSingleFiles {
			s.Binds = append(s.Binds, hostBind(below.dir))
			continue
		}
		s.singleFiles += len(below.files)
		s.show(below)
	}
}

// screenPackages goes from the top down, where people put their own files.
func (s *screen) screenPackages(tops ...string) {
	left := mostPackageEntries
	for queue := slices.Clone(tops); len(queue) > 0 && left > 0; queue = queue[1:] {
		dir := queue[0]
		info, err := os.Lstat(dir)
		if err != nil || !info.IsDir() || !isUsers(info) || slices.Contains(s.programDirs, dir) {
			continue
		}
		// A package that was installed under umask 077 is closed throughout, and needs its data.
		modesTell := info.Mode()&0o001 != 0 || toolchain.IsPlainPrefixPart(dir)
		entries, _ := os.ReadDir(dir) // what cannot be listed cannot be read inside either
		left -= len(entries)
		for _, entry := range entries {
			if entry.IsDir() {
				queue = append(queue, filepath.Join(dir, entry.Name()))
			} else if (modesTell || !entry.Type().IsRegular()) && isPrivate(dir, entry) {
				s.Masks = append(s.Masks, filepath.Join(dir, entry.Name()))
			}
		}
	}
}
