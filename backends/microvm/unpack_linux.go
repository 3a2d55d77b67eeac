package microvm

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// unpack is the init's, in a machine that has nothing else. It leaves the image's disk clean.
func unpack() error {
	const disk = privateDir + "/" + imageDisk
	device, err := findDisk(archiveDisk)
	if err != nil {
		return err
	}
	archive, err := os.Open(device)
	if err != nil {
		return err
	}
	defer archive.Close()
	return inTurn(
		mountDisk(imageDisk, 0),
		// Absolute links in the image then lead where they will.
		func() error {
			return errors.Join(os.Mkdir(disk+rootDir, 0o755), unix.Chdir(disk), unix.Chroot(disk+rootDir))
		},
		func() error { return extract(tar.NewReader(bufio.NewReaderSize(archive, 1<<20))) },
		func() error { return unix.Mount("", ".", "", unix.MS_REMOUNT|unix.MS_RDONLY, "") },
	)
}

func extract(archive *tar.Reader) error {
	for buffer := make([]byte, 1<<20); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := extractEntry(header, archive, buffer); err != nil {
			return fmt.Errorf("%s: %w", header.Name, err)
		}
	}
}

// extractEntry leaves out devices and pipes, and the capabilities of files, which no_new_privs would ignore.
func extractEntry(header *tar.Header, content io.Reader, buffer []byte) error {
	name := path.Join("/", header.Name)
	err := os.MkdirAll(path.Dir(name), 0o755)
	switch {
	case err != nil:
		return err
	case header.Typeflag == tar.TypeLink:
		return os.Link(path.Join("/", header.Linkname), name)
	case header.Typeflag == tar.TypeSymlink:
		return errors.Join(os.Symlink(header.Linkname, name), os.Lchown(name, header.Uid, header.Gid))
	case header.Typeflag == tar.TypeDir:
		err = os.MkdirAll(name, 0o755)
	case header.Typeflag == tar.TypeReg:
		var file *os.File
		if file, err = os.Create(name); err == nil {
			_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, buffer)
			err = errors.Join(err, file.Close())
		}
	default:
		return nil
	}
	// A change of owner clears the set-uid bit.
	return errors.Join(err, os.Chown(name, header.Uid, header.Gid), unix.Chmod(name, uint32(header.Mode&0o7777)), os.Chtimes(name, header.ModTime, header.ModTime))
}
