package microvm

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/cavaliergopher/cpio"
)

const (
	kernelFile, initramfsFile = "kernel", "initramfs"
	// modulesDir, in the initramfs, has them under names that sort in the order of loading.
	modulesDir = "/modules"
)

// bootFiles is the directory for one kernel and one guest. It has a copy of the kernel, since an upgrade of the host removes that.
func (b *Backend) bootFiles(k kernel, program string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", k, program))
	return filepath.Join(b.dir, "boot", fmt.Sprintf("%x", sum[:12]))
}

func (b *Backend) ensureBootFiles(ctx context.Context, k kernel, program string) (string, error) {
	dir := b.bootFiles(k, program)
	err := b.ensure(ctx, dir, func(scratch string) error {
		image, err := os.ReadFile(k.Path)
		if err != nil {
			return unavailable("`berth recreate` takes the kernel that is there now", "the sandbox's kernel cannot be read: %v", err)
		}
		file, err := os.Create(filepath.Join(scratch, initramfsFile))
		if err != nil {
			return err
		}
		return errors.Join(writeInitramfs(file, k, program), file.Sync(), file.Close(), writeSynced(filepath.Join(scratch, kernelFile), image))
	})
	return dir, err
}

// ensure has fill make a directory's files, unless it is there. It appears whole or not at all, and its time says when it was last wanted.
func (b *Backend) ensure(ctx context.Context, dir string, fill func(scratch string) error) error {
	found, _ := b.making.LoadOrStore(dir, make(chan struct{}, 1))
	turn := found.(chan struct{})
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if os.Chtimes(dir, time.Now(), time.Now()) == nil {
		return nil
	}
	scratch := dir + scratchSuffix
	if err := errors.Join(removeScratch(scratch), os.MkdirAll(scratch, 0o700)); err != nil {
		return err
	}
	if err := fill(scratch); err != nil {
		return errors.Join(err, removeScratch(scratch))
	}
	return os.Rename(scratch, dir)
}

const scratchSuffix = ".part"

func writeSynced(name string, data []byte) error {
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}

// writeInitramfs does not compress, since unpacking would take longer than loading.
func writeInitramfs(w io.Writer, k kernel, program string) error {
	modules, err := k.loadModules()
	if err != nil {
		return err
	}
	init, err := os.ReadFile(program)
	archive := cpio.NewWriter(w)
	add := func(name string, mode cpio.FileMode, data []byte) {
		if err == nil {
			err = archive.WriteHeader(&cpio.Header{Name: name[1:], Mode: mode, Size: int64(len(data))})
		}
		if err == nil && len(data) > 0 {
			_, err = archive.Write(data)
		}
	}
	add(path.Dir(guestPath), cpio.TypeDir|0o755, nil)
	add(guestPath, cpio.TypeReg|0o555, init)
	add(modulesDir, cpio.TypeDir|0o755, nil)
	for i, module := range modules {
		add(fmt.Sprintf("%s/%03d", modulesDir, i), cpio.TypeReg|0o444, module)
	}
	return errors.Join(err, archive.Close())
}
