package rig

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/pkg/jsonmessage"

	"github.com/berth/berth/backends"
)

// The test images are made from this machine's own programs, since none can be pulled.
const (
	// ToolsImage has a shell, common tools, git and, on Debian, apt. Its only users are root and _apt.
	ToolsImage = "berth-test/tools:1"
	// BusyboxImage has one static program: no libc, no /etc, no /tmp. It declares ~/cache as a volume.
	BusyboxImage = "berth-test/busybox:1"
)

var (
	toolNames = strings.Fields(`sh bash cat chmod cp cut date dd diff dirname basename env false find grep head hostname id ln ls
		mkdir mkfifo mktemp mv nohup printf readlink rm rmdir sed seq setsid sha256sum sleep sort stat stty tail tar tee test touch tr
		true tty uname wc xargs yes git git-upload-pack git-receive-pack git-lfs scp expr rsync socat gzip gunzip base64 ssh ssh-add curl
		ssh-keygen apt-get dpkg dpkg-deb dpkg-split ldconfig start-stop-daemon`)
	toolTrees = []string{
		"/usr/lib/git-core", "/usr/libexec/git-core", "/usr/share/git-core", "/usr/share/dpkg", "/usr/lib/locale/C.utf8",
		"/usr/lib/apt/methods/copy", "/usr/lib/apt/methods/file", "/usr/lib/apt/methods/store", "/usr/lib/apt/methods/http",
		"/usr/lib/apt/methods/https",
	}
	toolDirs = strings.Fields(`tmp root etc/profile.d etc/apt/apt.conf.d etc/apt/preferences.d var/lib/apt/lists/partial var/log/apt
		var/cache/apt/archives/partial var/lib/dpkg/info var/lib/dpkg/updates`)
	library = regexp.MustCompile(`(/\S+) \(0x`)
)

// rootfs is an image's files. The first failure is kept in err.
type rootfs struct {
	bytes.Buffer
	tar  *tar.Writer
	seen map[string]bool
	err  error
}

func newRootfs() *rootfs {
	r := &rootfs{seen: map[string]bool{}}
	r.tar = tar.NewWriter(r)
	return r
}

func (r *rootfs) add(header tar.Header, content []byte) {
	header.Name, header.Size = strings.TrimPrefix(header.Name, "/"), int64(len(content))
	if r.err == nil && !r.seen[header.Name] {
		r.seen[header.Name] = true
		if r.err = r.tar.WriteHeader(&header); r.err == nil {
			_, r.err = r.tar.Write(content)
		}
	}
}

func (r *rootfs) link(name, target string) {
	r.add(tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}, nil)
}

// copy adds a host file with the links that lead to it and the libraries that it needs.
func (r *rootfs) copy(path string) {
	resolved, links, err := backends.Trace(path)
	if err != nil {
		return
	}
	content, err := os.ReadFile(resolved)
	fresh := err == nil && !r.seen[resolved[1:]]
	if fresh {
		r.add(tar.Header{Name: resolved, Mode: 0o755}, content)
	}
	for _, link := range links {
		r.link(link.Path, link.Target)
	}
	if fresh && bytes.HasPrefix(content, []byte("\x7fELF")) && !strings.Contains(resolved, ".so") {
		needed, _ := exec.Command("ldd", resolved).Output() // fails for a static program
		for _, match := range library.FindAllSubmatch(needed, -1) {
			r.copy(string(match[1]))
		}
	}
}

func (e *Engine) importImages() error {
	tools := newRootfs()
	for _, name := range toolNames {
		if path := findTool(name); path != "" {
			tools.copy(path)
		}
	}
	tools.copy("/bin/sh")
	tools.copy("/bin/bash")
	// An agent that is mounted in needs these.
	libraries, _ := filepath.Glob("/lib/*-linux-gnu/lib*.so.[0-9]")
	for _, path := range libraries {
		if name, _, _ := strings.Cut(filepath.Base(path), "."); slices.Contains([]string{"librt", "libpthread", "libdl", "libm"}, name) {
			tools.copy(path)
		}
	}
	for _, tree := range toolTrees {
		_ = filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				tools.copy(path)
			}
			return nil
		})
	}
	for _, name := range toolDirs {
		tools.add(tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: map[bool]int64{true: 0o1777, false: 0o755}[name == "tmp"]}, nil)
	}
	for name, content := range map[string]string{
		"etc/passwd": "root:x:0:0:root:/root:/bin/bash\n_apt:x:42:65534::/nonexistent:/bin/false\n",
		"etc/group":  "root:x:0:\nnogroup:x:65534:\n", "var/lib/dpkg/status": "",
		"etc/profile": "PATH=/usr/bin:/bin\nfor script in /etc/profile.d/*.sh; do . $script; done\n",
	} {
		tools.add(tar.Header{Name: name, Mode: 0o644}, []byte(content))
	}

	busybox := newRootfs()
	program, err := os.ReadFile(findTool("busybox"))
	busybox.add(tar.Header{Name: "bin/busybox", Mode: 0o755}, program)
	applets, listErr := exec.Command(findTool("busybox"), "--list").Output()
	for _, name := range strings.Fields(string(applets)) {
		busybox.link("bin/"+name, "busybox")
	}
	return errors.Join(err, listErr,
		e.importImage(ToolsImage, tools, "ENV FROM_IMAGE=yes PATH=/from/image:/usr/sbin:/usr/bin:/sbin:/bin", `ENTRYPOINT ["false"]`),
		e.importImage(BusyboxImage, busybox, "VOLUME /home/agent/cache"))
}

func (e *Engine) importImage(name string, files *rootfs, changes ...string) error {
	if err := errors.Join(files.err, files.tar.Close()); err != nil {
		return err
	}
	return Finished(e.ImageImport(context.Background(), image.ImportSource{Source: files, SourceName: "-"}, name,
		image.ImportOptions{Changes: changes}))
}

// Finished reads an engine's stream of progress to its end, and returns the failure in it.
func Finished(body io.ReadCloser, err error) error {
	if err != nil {
		return err
	}
	defer body.Close()
	return jsonmessage.DisplayJSONMessagesStream(body, io.Discard, 0, false, nil)
}
