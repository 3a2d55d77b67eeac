package microvm

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/internal/onhost"
	"github.com/berth/berth/rpc/protocol"
)

// image describes a container image that has been made into a disk. Source is its placement with the engine that it came from.
type image struct {
	ID     string          `json:"id"`
	Env    protocol.Env    `json:"env"`
	Source json.RawMessage `json:"source"`
}

// unpackTimeout leaves room for a large image under emulation.
const unpackTimeout = time.Hour

var _ backends.ImageStore = (*Backend)(nil)

func (b *Backend) imageDir(id string) string {
	return filepath.Join(b.dir, "images", strings.NewReplacer(":", "-", "/", "-").Replace("id-"+id))
}

// sourceOf returns the engine's part of a placement, or nil if the caller's engine is to be asked.
func sourceOf(previous json.RawMessage) json.RawMessage {
	if p, _ := readPlacement(previous); p.Image != nil {
		return p.Image.Source
	}
	return nil
}

func (b *Backend) resolveImage(
	ctx context.Context, caller backends.Caller, req backends.Request, m machine,
) (backends.Resolved, *image, error) {
	req.Previous = sourceOf(req.Previous)
	resolved, err := b.source.Resolve(ctx, caller, req)
	if err != nil {
		return resolved, nil, err
	}
	if resolved.Arch != runtime.GOARCH {
		return resolved, nil, protocol.Errorf(protocol.KindUnsupported, "the image %s is for %s, and a microvm runs %s",
			req.Image, resolved.Arch, runtime.GOARCH)
	}
	made := &image{ID: resolved.ImageID, Env: resolved.ImageEnv, Source: resolved.Placement}
	err = b.ensure(ctx, b.imageDir(made.ID), func(scratch string) error {
		caller.Progress("making a disk of "+req.Image, 0)
		return b.makeImageDisk(ctx, m, made, onhost.Instance(scratch))
	})
	return resolved, made, err
}

// makeImageDisk has a machine unpack the image. There root can give files their owners, and a hostile archive reaches nothing.
func (b *Backend) makeImageDisk(ctx context.Context, m machine, made *image, in onhost.Instance) error {
	length, err := b.export(ctx, made, in.Path(archiveDisk))
	program, guestErr := b.guests.Install(runtime.GOARCH)
	if err := errors.Join(err, guestErr); err != nil {
		return err
	}
	bootFiles, err := b.ensureBootFiles(ctx, m.Kernel, program)
	// The smallest file has one block of 512 bytes in the archive, and needs 16 KiB of disk for its inode.
	if err := errors.Join(err, makeDisk(ctx, m, in.Path(imageDisk), 32*length+1<<30), os.Mkdir(in.Scratch(), 0o700)); err != nil {
		return err
	}
	l := newLayout(m, bootFiles)
	l.Unpack = true
	l.addDisk(imageDisk, in.Path(imageDisk), false)
	l.addDisk(archiveDisk, in.Path(archiveDisk), true)
	spec := backends.Spec{Guest: program, Limits: protocol.Limits{CPUs: 1, Memory: 2 * minMemory}}
	if err := l.boot(ctx, in, m, spec, unpackTimeout); err != nil {
		return err
	}
	return errors.Join(in.Stop(stopTimeout), os.Remove(in.Path(archiveDisk)))
}

func (b *Backend) export(ctx context.Context, made *image, name string) (length int64, err error) {
	file, err := os.Create(name)
	if err != nil {
		return 0, err
	}
	archive, err := b.source.ExportImage(ctx, made.Source)
	if err == nil {
		length, err = io.Copy(file, archive)
		err = errors.Join(err, archive.Close())
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return 0, fmt.Errorf("take the image from its engine: %w", err)
	}
	return length, nil
}

func (b *Backend) checkImage(made *image) error {
	if made == nil || os.Chtimes(b.imageDir(made.ID), time.Now(), time.Now()) == nil {
		return nil
	}
	return protocol.Errorf(protocol.KindImageMissing, "the disk of the sandbox's image has been deleted").
		WithHint("`berth recreate` makes it again")
}

// FindImage implements backends.ImageStore.
func (b *Backend) FindImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, name string) (string, error) {
	return b.source.FindImage(ctx, caller, sourceOf(previous), name)
}

// BuildImage implements backends.ImageStore.
func (b *Backend) BuildImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, build backends.Build) (string, error) {
	return b.source.BuildImage(ctx, caller, sourceOf(previous), build)
}

// unpack fills the image's disk from its archive, and leaves the file system clean. It runs in the init of a machine
// that does nothing else.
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
	return jail.InOrder(
		mountDisk(imageDisk, 0),
		// After the chroot, an absolute link in the image resolves as it will in the sandbox.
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
	return errors.Join(err, os.Chown(name, header.Uid, header.Gid), unix.Chmod(name, uint32(header.Mode&0o7777)),
		os.Chtimes(name, header.ModTime, header.ModTime))
}
