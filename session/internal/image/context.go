package image

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/berth/berth/session/internal/project"
)

const (
	// DockerfileName is where Pack puts the text that was read, and perhaps trusted, whatever the file holds by now.
	DockerfileName = ".berth-dockerfile"
	ignoreName     = ".dockerignore"
)

// Pack writes the build's context as a tar archive. It follows no link. top is the directory that Hide starts at.
func (r Recipe) Pack(w io.Writer, top string) error {
	archive := tar.NewWriter(w)
	// The engine reads the Dockerfile and then deletes these two, since they are listed.
	for name, text := range map[string]string{DockerfileName: r.Text, ignoreName: DockerfileName + "\n" + ignoreName + "\n"} {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(text))}); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, text); err != nil {
			return err
		}
	}
	if r.Context != "" {
		if err := r.packTree(archive, top); err != nil {
			return fmt.Errorf("read the build's context %s: %w", r.Context, err)
		}
	}
	return archive.Close()
}

// Ignores is the text of the .dockerignore that counts: the Dockerfile's own, or else the context's.
func (r Recipe) Ignores() string {
	return cmp.Or(project.Read(r.Path+ignoreName), project.Read(filepath.Join(r.Context, ignoreName)))
}

func (r Recipe) packTree(archive *tar.Writer, top string) error {
	patterns, err := ignorefile.ReadAll(strings.NewReader(r.Ignores()))
	ignored, matcherErr := patternmatcher.New(patterns)
	if err := cmp.Or(err, matcherErr); err != nil {
		return fmt.Errorf("%s: %w", ignoreName, err)
	}
	root, err := os.OpenRoot(r.Context)
	if err != nil {
		return err
	}
	defer root.Close()
	return fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, walkErr error) error {
		if name == "." || name == DockerfileName || name == ignoreName {
			return walkErr
		}
		inProject, _ := filepath.Rel(top, filepath.Join(r.Context, name)) // both are absolute
		hidden := slices.ContainsFunc(r.Hide, func(glob string) bool { return doublestar.MatchUnvalidated(glob, inProject) })
		switch skipped, err := ignored.MatchesOrParentMatches(name); {
		case err != nil:
			return fmt.Errorf("%s: %w", ignoreName, err)
		case entry.IsDir() && (hidden || skipped && !ignored.Exclusions()):
			return fs.SkipDir
		case hidden || skipped:
			return nil
		}
		return cmp.Or(walkErr, packEntry(archive, root, name, entry))
	})
}

// packEntry leaves out sockets, pipes and devices.
func packEntry(archive *tar.Writer, root *os.Root, name string, entry fs.DirEntry) error {
	info, err := entry.Info()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch {
	case info.IsDir():
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		return archive.WriteHeader(header)
	case info.Mode()&fs.ModeSymlink != 0:
		header.Typeflag = tar.TypeSymlink
		header.Linkname, err = root.Readlink(name)
		return errors.Join(err, archive.WriteHeader(header))
	case !info.Mode().IsRegular():
		return nil
	}
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	header.Size = info.Size()
	if err = archive.WriteHeader(header); err == nil {
		_, err = io.CopyN(archive, file, header.Size)
	}
	return err
}
