package microvm

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
)

// kernel is a Linux kernel on the host. Stamp changes with its file and its modules.
type kernel struct {
	Path  string `json:"path"`
	Stamp string `json:"stamp"`
	// Modules is "" for one that has all it needs built in.
	Modules string `json:"modules,omitempty"`
}

const kernelHint = "install a kernel package, or name a readable kernel with `kernel` under [microvm] in the config"

// findKernel prefers the one that is running, whose modules are sure to be there.
func findKernel(caller backends.Caller) (k kernel, err error) {
	settings := caller.Settings.MicroVM
	candidates := []string{settings.Kernel}
	if settings.Kernel == "" {
		var running unix.Utsname
		_ = unix.Uname(&running) // it cannot fail
		release := unix.ByteSliceToString(running.Release[:])
		inBoot, _ := filepath.Glob("/boot/vmlinuz-*") // the patterns are well formed
		withModules, _ := filepath.Glob("/lib/modules/*/vmlinuz")
		candidates = slices.Concat(inBoot, withModules)
		slices.Reverse(candidates)
		candidates = append([]string{"/boot/vmlinuz-" + release, "/lib/modules/" + release + "/vmlinuz"}, candidates...)
	}
	err = unavailable(kernelHint, "there is no kernel in /boot or /lib/modules")
	for _, path := range candidates {
		found, failure := examineKernel(path, settings.Modules)
		if failure == nil && (!caller.Trusts(found.Path) || found.Modules != "" && !caller.Trusts(found.Modules)) {
			failure = fmt.Errorf("a sandbox can write %s or its modules", path)
		}
		if failure == nil {
			return found.stamped()
		} else if settings.Kernel != "" || !os.IsNotExist(failure) {
			err = unavailable(kernelHint, "the kernel cannot be used: %v", failure)
		}
	}
	return k, err
}

func examineKernel(path, modules string) (k kernel, err error) {
	file, err := os.Open(path)
	if err != nil {
		return k, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return k, err
	}
	k = kernel{Path: path, Stamp: fmt.Sprint(info.Size(), info.ModTime().UnixNano()), Modules: modules}
	release, known := releaseOf(file)
	if !known {
		return k, fmt.Errorf("%s is not a Linux kernel for amd64", path)
	}
	if modules != "" {
		_, err = os.Stat(modules)
		return k, err
	}
	// A package that has only been unpacked has its modules beside its boot directory.
	top := filepath.Dir(filepath.Dir(path))
	for _, dir := range []string{top + "/lib/modules/", top + "/usr/lib/modules/", "/lib/modules/"} {
		if _, err := os.Stat(dir + release); err == nil && release != "" {
			k.Modules = cmp.Or(k.Modules, filepath.Clean(dir+release))
		}
	}
	return k, nil
}

// releaseOf reads a bzImage's header. An uncompressed kernel does not say its release there.
func releaseOf(file io.ReaderAt) (release string, isKernel bool) {
	const magicAt, pointerAt, pointerBase = 0x202, 0x20e, 0x200
	header := make([]byte, 64<<10)
	_, _ = file.ReadAt(header, 0) // a short file has no magic
	if string(header[magicAt:magicAt+4]) != "HdrS" {
		return "", string(header[:4]) == elf.ELFMAG
	}
	at := min(pointerBase+int(binary.LittleEndian.Uint16(header[pointerAt:])), len(header))
	release, _, _ = strings.Cut(string(header[at:]), " ")
	return release, true
}

// neededModules are loaded unless the kernel has them built in. ext4 asks for a checksum by name, and depends on none.
var neededModules = strings.Fields("virtio_mmio virtio_console virtio_blk virtiofs overlay crc32c_generic ext4")

var (
	moduleFile   = regexp.MustCompile(`^(.*)\.ko(\.(xz|zst|gz))?$`)
	dependencies = regexp.MustCompile(`(?:^|\x00)depends=([^\x00]+)`)
)

// modulePaths has the files of the kernel's modules, by name.
func (k kernel) modulePaths() (map[string]string, error) {
	paths := map[string]string{}
	if k.Modules == "" {
		return paths, nil
	}
	if err := fs.WalkDir(os.DirFS(k.Modules), ".", func(path string, _ fs.DirEntry, err error) error {
		if match := moduleFile.FindStringSubmatch(filepath.Base(path)); match != nil {
			paths[strings.ReplaceAll(match[1], "-", "_")] = filepath.Join(k.Modules, path)
		}
		return err
	}); err != nil {
		return nil, fmt.Errorf("read the kernel's modules in %s: %w", k.Modules, err)
	}
	return paths, nil
}

// stamped adds the modules to the stamp, so that one which is installed later makes another initramfs.
func (k kernel) stamped() (kernel, error) {
	paths, err := k.modulePaths()
	k.Stamp += fmt.Sprint(" ", len(paths))
	for _, name := range neededModules {
		if info, err := os.Stat(paths[name]); err == nil {
			k.Stamp += fmt.Sprint(" ", info.ModTime().UnixNano())
		}
	}
	return k, err
}

// loadModules returns the needed ones, uncompressed and each after those it depends on. It reads
// that from the modules themselves, since modules.dep is made only when a package is installed.
func (k kernel) loadModules() (modules [][]byte, err error) {
	paths, err := k.modulePaths()
	if err != nil {
		return nil, err
	}
	var add func(names []string) error
	add = func(names []string) error {
		for _, name := range names {
			name = strings.ReplaceAll(name, "-", "_")
			path := paths[name]
			delete(paths, name)
			if path == "" {
				continue
			}
			module, needs, err := readModule(path)
			if err != nil {
				return fmt.Errorf("read the module %s: %w", path, err)
			}
			if err := add(needs); err != nil {
				return err
			}
			modules = append(modules, module)
		}
		return nil
	}
	err = add(neededModules)
	return modules, err
}

func readModule(path string) (module []byte, needs []string, err error) {
	module, err = os.ReadFile(path)
	var reader io.Reader = bytes.NewReader(module)
	switch extension := filepath.Ext(path); {
	case err != nil:
	case extension == ".xz":
		reader, err = xz.NewReader(reader)
	case extension == ".gz":
		reader, err = gzip.NewReader(reader)
	case extension == ".zst":
		// With one decoder it starts no goroutine, and so needs no closing.
		reader, err = zstd.NewReader(reader, zstd.WithDecoderConcurrency(1))
	}
	if err == nil {
		module, err = io.ReadAll(reader)
	}
	if err != nil {
		return nil, nil, err
	}
	object, err := elf.NewFile(bytes.NewReader(module))
	if err != nil || object.Section(".modinfo") == nil {
		return module, nil, err
	}
	info, err := object.Section(".modinfo").Data()
	if match := dependencies.FindSubmatch(info); match != nil {
		needs = strings.Split(string(match[1]), ",")
	}
	return module, needs, err
}
