package microvm

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestKVMNeedsTheProcessorAndTheDevice(t *testing.T) {
	dir := t.TempDir()
	rig.WriteFile(t, dir+"/kvm", "")
	for _, c := range []struct{ flags, device, want string }{
		{"fpu vmx sse", "kvm", ""}, {"svm", "kvm", ""}, {"fpu hypervisor", "kvm", "does not offer KVM"},
		{"vmx", "none", "KVM cannot be used"},
	} {
		rig.WriteFile(t, dir+"/cpuinfo", "processor\t: 0\nflags\t\t: "+c.flags+"\n")
		if err := checkKVM(dir+"/"+c.device, dir+"/cpuinfo"); (err == nil) != (c.want == "") ||
			err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestCompressedModules(t *testing.T) {
	k, err := examineKernel(rig.MicroVM(t).Kernel, "")
	rig.Must(t, err)
	plain, err := os.ReadFile(k.Modules + "/kernel/fs/fuse/virtiofs.ko")
	rig.Must(t, err)
	for extension, pack := range map[string]func(io.Writer) (io.WriteCloser, error){
		".gz":  func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil },
		".xz":  func(w io.Writer) (io.WriteCloser, error) { return xz.NewWriter(w) },
		".zst": func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) },
	} {
		var packed bytes.Buffer
		w, err := pack(&packed)
		rig.Must(t, err)
		_, err = w.Write(plain)
		rig.Must(t, err)
		rig.Must(t, w.Close())
		name := filepath.Join(t.TempDir(), "virtiofs.ko"+extension)
		rig.WriteFile(t, name, packed.String())
		if module, needs, err := readModule(name); err != nil || !bytes.Equal(module, plain) || !slices.Contains(needs, "fuse") {
			t.Errorf("%s: it needs %v: %v", extension, needs, err)
		}
	}
}
