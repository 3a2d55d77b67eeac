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
	"github.com/moby/sys/atomicwriter"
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
		image, modules, err := b.readKernel(k, program)
		if err != nil {
			return err
		}
		file, err := os.Create(filepath.Join(scratch, initramfsFile))
		if err != nil {
			return err
		}
		err = errors.Join(writeInitramfs(file, modules, program), file.Sync(), file.Close())
		return errors.Join(err, atomicwriter.WriteFile(filepath.Join(scratch, kernelFile), image, 0o644))
	})
	return dir, err
}

// readKernel returns a kernel and its modules. It prefers the copies that were made for an earlier guest, so that a
// sandbox can get a new guest after its kernel has gone from the host.
func (b *Backend) readKernel(k kernel, program string) (image []byte, modules [][]byte, err error) {
	guests, _ := os.ReadDir(filepath.Dir(program)) // without them, the host's kernel is read
	for _, earlier := range guests {
		dir := b.bootFiles(k, filepath.Join(filepath.Dir(program), earlier.Name()))
		if image, err := os.ReadFile(filepath.Join(dir, kernelFile)); err == nil {
			modules, err := readModulesOf(filepath.Join(dir, initramfsFile))
			return image, modules, err
		}
	}
	if image, err = os.ReadFile(k.Path); err != nil {
		return nil, nil, unavailable("`berth recreate` takes the kernel that is there now", "the sandbox's kernel cannot be read: %v", err)
	}
	modules, err = k.loadModules()
	return image, modules, err
}

// readModulesOf returns the modules that writeInitramfs has put into a file.
func readModulesOf(initramfs string) (modules [][]byte, err error) {
	file, err := os.Open(initramfs)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for archive := cpio.NewReader(file); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return modules, nil
		}
		if err == nil && path.Dir("/"+header.Name) == modulesDir {
			modules = append(modules, make([]byte, header.Size))
			_, err = io.ReadFull(archive, modules[len(modules)-1])
		}
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", initramfs, err)
		}
	}
}

// ensure calls fill to make a directory's files, unless the directory exists. It appears whole or not at all, and its
// modification time says when it was last needed.
func (b *Backend) ensure(ctx context.Context, dir string, fill func(scratch string) error) error {
	found, _ := b.making.LoadOrStore(dir, make(chan struct{}, 1))
	lock := found.(chan struct{})
	select {
	case lock <- struct{}{}:
		defer func() { <-lock }()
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

// writeInitramfs does not compress, since unpacking would take longer than loading.
func writeInitramfs(w io.Writer, modules [][]byte, program string) error {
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
