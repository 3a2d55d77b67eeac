package docker

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
)

// installedGuest says which guest a container will run at its next start.
type installedGuest struct{ container, program string }

func guestOf(spec backends.Spec) installedGuest {
	return installedGuest{containerName(spec), spec.Guest}
}

// installGuest makes a stopped container run spec.Guest. Create has either mounted a guest or copied one in.
func (b *Backend) installGuest(ctx context.Context, e *engine, spec backends.Spec) error {
	if known, _ := b.guests.Load(spec.ID); known == guestOf(spec) {
		return nil
	}
	info, err := e.ContainerInspect(ctx, containerName(spec))
	if cerrdefs.IsNotFound(err) {
		return backends.ErrMissing
	}
	if err != nil || info.State.Running {
		return e.failed("inspect the container", err)
	}
	if i := slices.IndexFunc(info.Mounts, func(m container.MountPoint) bool { return m.Destination == guest.Path }); i >= 0 {
		// A container's mounts cannot be changed, but the engine looks up their sources at each start.
		err = guest.Redirect(path.Base(info.Mounts[i].Source), spec.Guest)
	} else if !e.hasCopyOfGuest(ctx, spec) {
		err = e.failed("take the guest program", e.copyGuest(ctx, spec))
	}
	if err != nil {
		return fmt.Errorf("install the present guest: %w", err)
	}
	b.guests.Store(spec.ID, guestOf(spec))
	return nil
}

// hasCopyOfGuest goes by the size and the time that copyGuest gives the file. A copy that was cut short has neither.
func (e *engine) hasCopyOfGuest(ctx context.Context, spec backends.Spec) bool {
	want, err := os.Stat(spec.Guest)
	if err != nil {
		return false
	}
	got, err := e.ContainerStatPath(ctx, containerName(spec), guest.Path)
	return err == nil && got.Size == want.Size() && got.Mtime.Unix() == want.ModTime().Unix()
}

func (e *engine) copyGuest(ctx context.Context, spec backends.Spec) error {
	program, err := os.Open(spec.Guest)
	if err != nil {
		return err
	}
	defer program.Close()
	info, err := program.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: guest.Path[1:], Mode: 0o555, Size: info.Size(), ModTime: info.ModTime().Truncate(time.Second)}
	level := gzip.NoCompression
	if e.at.isRemote() {
		level = gzip.BestSpeed // over a network, a third of the bytes is worth the time
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		packed, _ := gzip.NewWriterLevel(w, level) // it fails only for an unknown level
		archive := tar.NewWriter(packed)
		headerErr := archive.WriteHeader(header)
		_, copyErr := io.Copy(archive, program)
		w.CloseWithError(errors.Join(headerErr, copyErr, archive.Close(), packed.Close()))
	}()
	return e.CopyToContainer(ctx, containerName(spec), "/", r, container.CopyToContainerOptions{})
}
