package archive

import (
	"archive/tar"
	"io"
	"path"
	"time"
)

// File is one that is in memory, or a link if it has a Link. Name is a clean relative path.
type File struct {
	Name, Text, Link string
	Program          bool
}

// PackFiles writes a tree that has those files, as Pack would.
func PackFiles(w io.Writer, files []File) error {
	out, written := tar.NewWriter(w), map[string]bool{}
	var writeDir func(name string) error
	writeDir = func(name string) error {
		if written[name] {
			return nil
		}
		written[name] = true
		if err := writeDir(path.Dir(name)); err != nil {
			return err
		}
		return out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755})
	}
	for _, file := range files {
		header := &tar.Header{Typeflag: tar.TypeReg, Name: file.Name, Mode: 0o644, Size: int64(len(file.Text)), ModTime: time.Now()}
		if file.Link != "" {
			header.Typeflag, header.Linkname = tar.TypeSymlink, file.Link
		} else if file.Program {
			header.Mode = 0o755
		}
		if err := writeDir(path.Dir(file.Name)); err != nil {
			return err
		}
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.WriteString(out, file.Text); err != nil {
			return err
		}
	}
	return out.Close()
}
