package guest

import (
	"cmp"
	"crypto/sha256"
	"debug/elf"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
)

// Binaries keeps guest programs in a directory under their content hash, so that
// an upgrade of berth never changes the program of a sandbox while it runs.
type Binaries struct {
	dir, executable string
	// identity is the executable as it was when the host started.
	identity os.FileInfo

	mu        sync.Mutex
	installed map[string]string // by architecture
}

// NewBinaries keeps guests in dir. They come from the berth at executable, or from beside it.
func NewBinaries(dir, executable string) *Binaries {
	identity, _ := os.Stat(executable) // if it is gone, Install says so
	return &Binaries{dir: dir, executable: executable, identity: identity, installed: map[string]string{}}
}

// Install returns the path of a guest for Linux on arch, named as GOARCH names it.
func (b *Binaries) Install(arch string) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if path, ok := b.installed[arch]; ok {
		return path, nil
	}
	source, err := b.source(arch)
	if err != nil {
		return "", err
	}
	path, err := b.store(source)
	if err != nil {
		return "", fmt.Errorf("install the guest program from %s: %w", source, err)
	}
	b.installed[arch] = path
	return path, nil
}

// Present returns the guest that takes the place of an installed one: this berth's, for the same architecture.
func (b *Binaries) Present(installed string) (string, error) {
	b.mu.Lock()
	current := slices.Contains(slices.Collect(maps.Values(b.installed)), installed)
	b.mu.Unlock()
	if current {
		return installed, nil
	}
	arch := runtime.GOARCH
	if file, err := elf.Open(installed); err == nil {
		defer file.Close()
		arch = cmp.Or(map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}[file.Machine], arch)
	}
	return b.Install(arch)
}

// CheckBootable fails if the guest for this machine cannot be a kernel's first program, which has no libraries to load.
func (b *Binaries) CheckBootable() error {
	source, err := b.source(runtime.GOARCH)
	if err == nil && IsDynamic(source) {
		err = protocol.Errorf(protocol.KindUnsupported, "%s is dynamically linked, and a virtual machine cannot boot it", source).
			WithHint("install it static, from a release's archive or with " +
				"`CGO_ENABLED=0 go install github.com/berth/berth/cmd/berth@latest`, then run `berth host stop`")
	}
	return err
}

// replacedSuffix ends the name under which Redirect keeps a guest, which a running sandbox may still need.
const replacedSuffix = ".replaced"

// redirecting keeps two starts from setting the same guest aside, in which case the second would move the first one's link.
var redirecting sync.Mutex

// Redirect makes the name of an earlier guest a link to the present one in the same directory. It is for an instance
// that mounts that name and cannot be given another. Instances that are running keep the file that they have mounted.
func Redirect(name, present string) error {
	redirecting.Lock()
	defer redirecting.Unlock()
	path, target := filepath.Join(filepath.Dir(present), name), filepath.Base(present)
	if linked, _ := os.Readlink(path); name == target || linked == target {
		return nil
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
		if err := os.Rename(path, path+replacedSuffix); err != nil {
			return err
		}
	}
	_ = os.Remove(path) // if an earlier link is still there, the next step fails
	return os.Symlink(target, path)
}

// Unused lists the guests of earlier versions that used does not name. The links of Redirect take no room, and stay.
func (b *Binaries) Unused(used []string) (paths []string) {
	current, err := b.Install(runtime.GOARCH)
	entries, _ := os.ReadDir(b.dir) // there may be none
	b.mu.Lock()
	defer b.mu.Unlock()
	used = slices.AppendSeq(append(slices.Clone(used), current), maps.Values(b.installed))
	for _, entry := range entries {
		path := filepath.Join(b.dir, entry.Name())
		if err == nil && entry.Type() != fs.ModeSymlink && !slices.Contains(used, strings.TrimSuffix(path, replacedSuffix)) {
			paths = append(paths, path)
		}
	}
	return paths
}

// source prefers this executable, but a static companion to a dynamic executable.
func (b *Binaries) source(arch string) (string, error) {
	suitable := runtime.GOOS == "linux" && runtime.GOARCH == arch
	if suitable && !IsDynamic(b.executable) {
		return b.executable, nil
	}
	// On macOS a program is told the name that it was started by, which may be a link on the PATH.
	unlinked, err := filepath.EvalSymlinks(b.executable)
	if err != nil {
		unlinked = b.executable
	}
	companion := filepath.Join(filepath.Dir(unlinked), "berth-guest-linux-"+arch)
	if _, err := os.Stat(companion); err == nil {
		return companion, nil
	}
	if suitable {
		return b.executable, nil
	}
	return "", protocol.Errorf(protocol.KindUnavailable, "there is no guest program for linux/%s at %s", arch, companion).
		WithHint("install berth from a release's archive, which has it, or in berth's source run: "+
			"CGO_ENABLED=0 GOOS=linux GOARCH=%s go build -o %q ./cmd/berth", arch, companion)
}

func (b *Binaries) store(source string) (string, error) {
	file, err := os.Open(source)
	if err != nil {
		return "", err
	}
	defer file.Close()
	now, err := file.Stat()
	if source == b.executable && (err != nil || !os.SameFile(now, b.identity) || !now.ModTime().Equal(b.identity.ModTime())) {
		return "", protocol.Errorf(protocol.KindUnavailable, "it has changed since the host started").
			WithHint("run `berth host stop`, and try again")
	}
	hash := sha256.New()
	size, err := io.Copy(hash, file)
	if err != nil {
		return "", err
	}
	name := "berth-" + hex.EncodeToString(hash.Sum(nil)[:12])
	path := filepath.Join(b.dir, name)
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Size() == size {
		return path, nil
	}
	if err := os.MkdirAll(b.dir, 0o700); err != nil {
		return "", err
	}
	root, err := os.OpenRoot(b.dir)
	if err != nil {
		return "", err
	}
	// A process that is forked while the file is open would keep it open for writing, and it could not be run (ETXTBSY).
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	err = archive.Replace(archive.Place{Root: root, Path: name}, 0o555, io.NewSectionReader(file, 0, size))
	return path, errors.Join(err, root.Close())
}

// IsDynamic reports whether path is a Linux program that needs a dynamic loader.
func IsDynamic(path string) bool {
	file, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}
