package native_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/native"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == "syscalls" {
		printSyscalls()
		return
	}
	rig.Main(m)
}

func suite(t *testing.T) backendtest.Suite {
	program := rig.Guest(t)
	return backendtest.Suite{New: func(state string) backends.Backend {
		return native.New(filepath.Join(state, "a directory whose name is too long for the address of a socket in it"),
			guest.NewBinaries(filepath.Join(state, "guests"), program))
	}}
}

func TestNativeSuite(t *testing.T) { suite(t).Run(t) }

// Root hides faults of ownership, and an ordinary user hides what a mapped root may still do.
func TestAsOrdinaryUserToo(t *testing.T) { rig.AsOrdinaryUser(t, "^TestNative") }

func TestNativeSystemIsReadOnlyAndTheUserIsNotRoot(t *testing.T) {
	b := suite(t).Box(t)
	b.Up()
	b.Want("id -u; id -un", "1000\nagent")
	// These ask for permission and change nothing.
	for _, path := range []string{
		"/", "/usr", "/usr/bin/env", "/etc", "/etc/passwd", "/dev", "/home", "/proc/sys/kernel/core_pattern", "/proc/irq",
	} {
		b.Fails(`test -w "$1"`, path)
	}
	for _, path := range []string{
		"/etc/shadow", "/etc/ssl/private", "/etc/gitconfig", "/etc/sudoers", "/run/systemd", "/var/lib/dpkg", "/root/.", "/sys/firmware",
	} {
		b.Fails(`test -e "$1"`, path)
	}
	b.Want("ls -A /etc/ssh; cat /etc/ssh/ssh_config", "ssh_config\n"+strings.TrimSpace(guest.SSHConfig))
	b.Want("cat /proc/keys /proc/kpagecount /proc/vmallocinfo 2>/dev/null | wc -c", "0")
	b.Want("grep -E ' /(dev/null|proc/cpuinfo) ' /proc/self/mounts | cut -d' ' -f4 | cut -d, -f1", "ro\nro")
	b.Want("cat /proc/sys/user/max_user_namespaces; echo x > /dev/null", "0")
}

func printSyscalls() {
	report := func(name string, trap uintptr, args ...uintptr) {
		args = append(args, 0, 0, 0)
		_, _, errno := unix.Syscall(trap, args[0], args[1], args[2])
		fmt.Printf("%s=%s ", name, unix.ErrnoName(errno))
	}
	// Without the filter, each of these would fail for its arguments, with another error.
	report("unshare", unix.SYS_UNSHARE, unix.CLONE_NEWUSER|1)
	report("clone", unix.SYS_CLONE, unix.CLONE_NEWUSER|unix.CLONE_FS)
	report("clone3", unix.SYS_CLONE3)
	report("setns", unix.SYS_SETNS, 999)
	report("keyctl", unix.SYS_KEYCTL, 999)
	report("io_uring", unix.SYS_IO_URING_SETUP)
	report("tiocsti", unix.SYS_IOCTL, 999, unix.TIOCSTI|1<<32)
	report("packet", unix.SYS_SOCKET, unix.AF_PACKET, 0xff)
	report("ioctl", unix.SYS_IOCTL, 999, unix.TCGETS)
	report("inet", unix.SYS_SOCKET, unix.AF_INET, 0xff)
}

func TestNativeSeccompFilter(t *testing.T) {
	b := suite(t).Box(t)
	self, err := os.Executable()
	rig.Must(t, err)
	b.Spec.Mounts = []backends.Mount{{Source: self, Target: "/probe", ReadOnly: true}}
	b.Up()
	b.Want("/probe syscalls", "unshare=EPERM clone=EPERM clone3=ENOSYS setns=EPERM keyctl=ENOSYS io_uring=ENOSYS "+
		"tiocsti=EPERM packet=EAFNOSUPPORT ioctl=EBADF inet=EINVAL")
}

func TestNativeGitAndTarWorkWithSetIDBits(t *testing.T) {
	b := suite(t).Box(t)
	b.Mount("/work", false)
	b.Up()
	b.Want(`set -e; cd /work; git init -q --shared=group repo; cd repo; echo a > a; git add a
		git -c user.name=a -c user.email=a@example.com commit -qm a; git gc -q
		tar c --mode=6755 a | tar xp --transform s/a/b/; tar c .git | tar xp --transform s/.git/copy/
		stat -c %a b .git/objects/pack copy/objects/pack`, "755\n2775\n2775")
}

func TestNativeRefusesAMountThroughAPlantedLink(t *testing.T) {
	b := suite(t).Box(t)
	work := b.Mount("/work", false)
	b.Mount("/work/sub/inner", false)
	elsewhere := rig.TempDir(t)
	rig.Must(t, os.Symlink(elsewhere, filepath.Join(work, "sub")))
	rig.Must(t, b.Backend.Create(t.Context(), b.Caller, b.Spec))
	if err := b.Backend.Start(t.Context(), b.Spec); err == nil || !strings.Contains(err.Error(), "symbolic link") {
		t.Errorf("Start: %v", err)
	}
	if rig.Exists(filepath.Join(elsewhere, "inner")) {
		t.Error("a mount point was made where the link leads")
	}
}

// The layouts are those that nvm, pyenv, rustup, npm and pipx make, with scripts for programs.
func TestNativeToolsUnderTheHome(t *testing.T) {
	b := suite(t).Box(t)
	at := func(name string) string { return filepath.Join(b.Home, name) }
	const sh = "#!/bin/sh\n"
	for name, content := range map[string]string{
		".nvm/versions/node/v22/bin/node":                    sh + `exec sh "$@"`,
		".nvm/versions/node/v22/lib/node_modules/npm/cli.js": "#!/usr/bin/env node\necho npm",
		".npm-global/lib/node_modules/@x/agent/bin/cli.js":   "#!/usr/bin/env node\ncat \"$(dirname \"$(readlink -f \"$0\")\")/../data\"",
		".npm-global/lib/node_modules/@x/agent/data":         "agent\n",
		".pyenv/shims/python":                                sh + `exec "$PYENV_ROOT/libexec/pyenv"`,
		".pyenv/libexec/pyenv":                               sh + `exec "$PYENV_ROOT/versions/$(cat "$PYENV_ROOT/version")/bin/python"`,
		".pyenv/version":                                     "3.12",
		".pyenv/versions/3.12/bin/python":                    sh + "echo python",
		".cargo/bin/rustup": sh +
			`test -f "$RUSTUP_HOME/settings.toml" && exec "$RUSTUP_HOME/toolchains/stable/bin/cargo"`,
		".rustup/settings.toml":                   "",
		".rustup/toolchains/stable/bin/cargo":     sh + "echo cargo",
		".local/share/pipx/venvs/black/bin/black": sh + `cat "$(dirname "$(readlink -f "$0")")/../lib/black"`,
		".local/share/pipx/venvs/black/lib/black": "black\n",
	} {
		rig.WriteFile(t, at(name), content)
	}
	secrets := []string{
		".npmrc", ".nvm/.npmrc", ".nvm/versions/node/v22/etc/npmrc", ".npm-global/etc/npmrc", ".cargo/credentials.toml",
		".cargo/config.toml", ".pyenv/.pypirc", ".local/share/opencode/auth.json", ".local/bin/.env", ".local/bin/api_token", "notes.txt",
	}
	for _, name := range secrets {
		rig.WriteFile(t, at(name), "top secret")
	}
	for link, target := range map[string]string{
		".nvm/current":                   "versions/node/v22",
		".nvm/versions/node/v22/bin/npm": "../lib/node_modules/npm/cli.js",
		".npm-global/bin/agent":          "../lib/node_modules/@x/agent/bin/cli.js",
		".cargo/bin/cargo":               "rustup",
		".local/bin/black":               at(".local/share/pipx/venvs/black/bin/black"),
		".local/bin/notes":               at("notes.txt"),
	} {
		rig.Must(t, os.MkdirAll(filepath.Dir(at(link)), 0o755))
		rig.Must(t, os.Symlink(target, at(link)))
	}
	path := []string{b.Home, ".", at("gone"), b.State}
	for _, dir := range []string{".nvm/current/bin", ".npm-global/bin", ".pyenv/shims", ".cargo/bin", ".local/bin"} {
		path = append(path, at(dir))
	}
	b.Caller.Env = b.Caller.Env.With("PATH=" + strings.Join(path, ":"))
	b.Resolve()
	b.Up()

	b.Want("sh -lc 'npm; agent; python; cargo; black'", "npm\nagent\npython\ncargo\nblack")
	if found := b.Try(`grep -rl 'top secret' "$1"; ls "$2"`, b.Home, b.State).Stdout; found != "" {
		t.Errorf("these show inside:\n%s", found)
	}
	b.Fails(`touch "$1"`, at(".cargo/bin/planted"))

	// A tool that has been uninstalled does not keep the sandbox from starting.
	rig.Must(t, b.Backend.Stop(t.Context(), b.Spec))
	rig.Must(t, os.RemoveAll(at(".pyenv")))
	rig.WriteFile(t, at(".local/bin/.added-later"), "top secret")
	socket, err := net.Listen("unix", at(".local/bin/control"))
	rig.Must(t, err)
	defer socket.Close()
	b.Up()
	b.Want("npm", "npm")
	b.Fails(`test -s "$1" || test -S "$2"`, at(".local/bin/.added-later"), at(".local/bin/control"))
}

func TestNativeShowsToolsAndNoPrivateFile(t *testing.T) {
	for _, umask := range []os.FileMode{0o022, 0o077} {
		t.Run(fmt.Sprintf("umask %03o", umask), func(t *testing.T) {
			b := suite(t).Box(t)
			prefix := filepath.Join(b.Home, "tools")
			write := func(name, content string, mode os.FileMode) {
				path := filepath.Join(prefix, name)
				rig.Must(t, os.MkdirAll(filepath.Dir(path), 0o777&^umask))
				rig.Must(t, os.WriteFile(path+".new", []byte(content), mode&^umask))
				rig.Must(t, os.Rename(path+".new", path))
			}
			write("bin/tool", "#!/bin/sh\ncd ${0%/*}; cat helpers/code.py ../lib/libtool.so.1 ../lib/tool/data.json", 0o777)
			for _, name := range []string{"bin/helpers/code.py", "bin/parts/code.py", "lib/libtool.so.1", "lib/tool/data.json"} {
				write(name, "needed ", 0o666)
			}
			for i := range 300 {
				write(fmt.Sprint("bin/large/code", i, ".py"), "needed", 0o666)
			}
			for _, name := range []string{"bin/service-account.json", "bin/prod", "bin/helpers/deep/prod.yaml", "lib/prod.json"} {
				write(name, "top secret", 0o600)
			}
			write("bin/executable.json", "top secret", 0o700)
			if umask == 0o022 {
				write("lib/tool/deep/prod.json", "top secret", 0o600)
			}
			b.Caller.Env = b.Caller.Env.With("PATH=" + prefix + "/bin")
			b.Resolve()
			b.Up()
			// The host saves one of them again, and adds others, while the sandbox runs.
			for _, name := range []string{"bin/service-account.json", "bin/later.json", "bin/parts/later.json", "bin/new/later.json"} {
				write(name, "top secret", 0o600)
			}
			b.Want("tool; cat "+prefix+"/bin/large/code7.py", "needed needed needed needed")
			if found := b.Try(`grep -rl 'top secret' "$1"`, prefix).Stdout; found != "" {
				t.Errorf("these show inside:\n%s", found)
			}
			b.Fails(`touch "$1"`, prefix+"/bin/planted")

			write("bin/installed-later", "#!/bin/sh\necho new", 0o777)
			rig.Must(t, b.Backend.Stop(t.Context(), b.Spec))
			b.Start()
			b.Want("installed-later", "new")
		})
	}
}

func TestNativeShowsAllOfAPathDirectoryThatIsMounted(t *testing.T) {
	b := suite(t).Box(t)
	bin := filepath.Join(b.Home, "bin")
	rig.WriteFile(t, bin+"/tool", "#!/bin/sh")
	rig.Must(t, os.WriteFile(bin+"/data", []byte("asked for"), 0o600))
	b.Caller.Env = b.Caller.Env.With("PATH=" + bin)
	b.Spec.Mounts = []backends.Mount{{Source: bin, Target: bin}}
	b.Resolve()
	b.Up()
	b.Want("cd "+bin+" && echo >> tool && touch new && cat data", "asked for")
}

func TestNativeDoesNotFollowToolsThatASandboxCouldRedirect(t *testing.T) {
	b := suite(t).Box(t)
	writable, private := rig.TempDir(t), filepath.Join(b.Home, "documents")
	rig.WriteFile(t, filepath.Join(private, "diary"), "private")
	rig.Must(t, os.Symlink(private, filepath.Join(writable, "bin")))
	b.Caller.Env, b.Caller.Untrusted = b.Caller.Env.With("PATH="+writable+"/bin"), []string{writable}
	b.Resolve()
	b.Up()
	b.Fails(`test -e "$1"`, private)
}

// These are the real thing, wherever this machine installed them.
func TestThisMachinesToolsWorkInside(t *testing.T) {
	for tool, args := range map[string]string{
		"git": "--version", "go": "env GOOS", "node": "--version", "python3": "-c 'import ssl; print(1)'", "rustc": "--version",
	} {
		t.Run(tool, func(t *testing.T) {
			b := suite(t).Box(t)
			b.Caller.Env = nil
			for _, name := range []string{"PATH", "HOME", "RUSTUP_HOME", "PYENV_VERSION"} {
				b.Caller.Env = b.Caller.Env.With(name + "=" + os.Getenv(name))
			}
			if _, err := exec.LookPath(tool); err != nil && tool == "node" {
				b.Caller.Env = b.Caller.Env.With("PATH=" + os.Getenv("PATH") + ":" + rig.Installed(t, "node") + "/bin")
			}
			onHost := exec.Command("sh", "-c", tool+" "+args)
			onHost.Dir, onHost.Env = "/", b.Caller.Env
			want, err := onHost.Output()
			if err != nil {
				rig.Missing(t, tool)
			}
			b.Resolve()
			b.Up()
			b.Want(tool+" "+args, strings.TrimSpace(string(want)))
		})
	}
}
