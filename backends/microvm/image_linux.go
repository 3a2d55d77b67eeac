package microvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/onhost"
	"github.com/berth/berth/rpc/protocol"
)

// image is one that has been made a disk. Source is its placement with the engine that it came from.
type image struct {
	ID     string          `json:"id"`
	Env    protocol.Env    `json:"env"`
	Source json.RawMessage `json:"source"`
}

// unpackPatience is for a large image under emulation.
const unpackPatience = time.Hour

var _ backends.ImageStore = (*Backend)(nil)

func (b *Backend) imageDir(id string) string {
	return filepath.Join(b.dir, "images", strings.NewReplacer(":", "-", "/", "-").Replace("id-"+id))
}

// sourceOf is nil where the caller's engine is to be asked.
func sourceOf(previous json.RawMessage) json.RawMessage {
	if p, _ := readPlacement(previous); p.Image != nil {
		return p.Image.Source
	}
	return nil
}

func (b *Backend) resolveImage(ctx context.Context, caller backends.Caller, req backends.Request, m machine) (backends.Resolved, *image, error) {
	req.Previous = sourceOf(req.Previous)
	resolved, err := b.source.Resolve(ctx, caller, req)
	if err != nil {
		return resolved, nil, err
	}
	if resolved.Arch != runtime.GOARCH {
		return resolved, nil, protocol.Errorf(protocol.KindUnsupported, "the image %s is for %s, and a microvm runs %s", req.Image, resolved.Arch, runtime.GOARCH)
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
	if err := l.boot(ctx, in, m, backends.Spec{Guest: program, Limits: protocol.Limits{CPUs: 1, Memory: 2 * minMemory}}, unpackPatience); err != nil {
		return err
	}
	return errors.Join(in.Stop(stopPatience), os.Remove(in.Path(archiveDisk)))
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
	return protocol.Errorf(protocol.KindImageMissing, "the disk of the sandbox's image has been deleted").WithHint("`berth recreate` makes it again")
}

// FindImage implements backends.ImageStore.
func (b *Backend) FindImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, name string) (string, error) {
	return b.source.FindImage(ctx, caller, sourceOf(previous), name)
}

// BuildImage implements backends.ImageStore.
func (b *Backend) BuildImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, build backends.Build) (string, error) {
	return b.source.BuildImage(ctx, caller, sourceOf(previous), build)
}

// PullImage implements backends.ImageStore.
func (b *Backend) PullImage(ctx context.Context, caller backends.Caller, name string) (string, error) {
	return b.source.PullImage(ctx, caller, name)
}

// RemoveImage implements backends.ImageStore.
func (b *Backend) RemoveImage(ctx context.Context, caller backends.Caller, name string) error {
	return b.source.RemoveImage(ctx, caller, name)
}
