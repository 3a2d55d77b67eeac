package onhost

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/toolchain"
)

// machineSettings describe the machine, its accounts and its networks. No project needs them, and many hold secrets.
// An agent gets a copy of its own, since the original would go before the settings that lead it to the broker.
const machineSettings = `NetworkManager PackageKit apparmor* apt cloud cni containerd containers cron* dbus-1 default dhcp dnf docker dpkg
	environment* fwupd grub* init* iproute2 kernel ldap libvirt logrotate* maven modprobe* modules* netplan network* nix openvpn pam* pki
	polkit-1 ppp profile* rancher security selinux skel snap* ssh ssl sudo* sysctl* systemd* tmpfiles* udev wireguard wpa* yum* zypp
	claude-code codex gemini-cli opencode`

// Settings past these bounds are data, and are not shown.
const mostSettingsFiles, maxSettingsFile = 400, 256 << 10

// chromiumFlags is read by Debian's launcher. Nothing in a jail can make the namespaces of Chromium's own sandbox.
const chromiumFlags = "/etc/chromium.d/berth"

// addProgramSettings shows the directories in /etc that are named after an installed program, less each file
// that other users may not read or that has something like a password in it.
func (s *screen) addProgramSettings(secret []string) {
	entries, _ := os.ReadDir("/etc") // what cannot be listed has nothing to show
	for _, entry := range entries {
		dir, program := "/etc/"+entry.Name(), strings.TrimSuffix(entry.Name(), ".d")
		isShown := slices.ContainsFunc(s.Binds, func(b jail.Bind) bool { return backends.Within(b.Target, dir) })
		holdsSecret := slices.ContainsFunc(secret, func(path string) bool { return backends.Within(path, dir) })
		if !entry.IsDir() || isShown || holdsSecret || toolchain.Matches(machineSettings, entry.Name()) || !isInstalled(program) {
			continue
		}
		left := mostSettingsFiles
		l := listSettings(dir, &left)
		switch {
		case dir == filepath.Dir(chromiumFlags):
			s.Files[chromiumFlags] = `export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox"` + "\n"
			s.showSettings(l, false)
		case left >= 0:
			s.showSettings(l, true)
		}
	}
}

func isInstalled(program string) bool {
	return slices.ContainsFunc([]string{"/usr/share/", "/usr/lib/", "/usr/lib64/", "/usr/bin/"}, func(dir string) bool {
		_, err := os.Lstat(dir + program)
		return err == nil
	})
}

func listSettings(dir string, left *int) listing {
	info, statErr := os.Lstat(dir)
	entries, err := os.ReadDir(dir)
	l := listing{dir: dir}
	*left -= len(entries)
	if statErr != nil || err != nil || info.Mode()&0o005 != 0o005 || *left < 0 {
		l.partial = true
		return l
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch {
		case entry.Type() == fs.ModeSymlink:
			l.links = append(l.links, path)
		case entry.IsDir():
			below := listSettings(path, left)
			l.below, l.partial = append(l.below, below), l.partial || below.partial
		case isHarmless(path, entry):
			l.files = append(l.files, path)
		default:
			l.partial = true
		}
	}
	return l
}

// showSettings takes one mount for a directory of which nothing is left out, if whole allows that.
func (s *screen) showSettings(l listing, whole bool) {
	if whole && !l.partial {
		s.Binds = append(s.Binds, hostBind(l.dir))
		return
	}
	s.show(listing{files: l.files, links: l.links})
	for _, below := range l.below {
		s.showSettings(below, true)
	}
}

// secretSetting matches, in a line that is no comment, a value for a key with a secret's name, a password in an address, or a key.
var secretSetting = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?im)^[^#;\n]*((passw(or)?d|pass|pwd?|secret|token|credentials?|psk|authorization|` +
		`(api|access|private|license|auth)[_-]?key)["']?[ \t]*[=:> \t][ \t]*["']?[^\s"'=:]|://[^/\s]+@|PRIVATE KEY)`)
})

// verdicts has, by path, what isHarmless has found, so that a start reads no file twice.
var verdicts sync.Map

type verdict struct {
	modified, size int64
	harmless       bool
}

func isHarmless(path string, entry fs.DirEntry) bool {
	info, err := entry.Info()
	if err != nil || !info.Mode().IsRegular() || info.Mode()&0o004 == 0 || info.Size() > maxSettingsFile || isCredentialName(entry.Name()) {
		return false
	}
	now := verdict{modified: info.ModTime().UnixNano(), size: info.Size()}
	if known, ok := verdicts.Load(path); ok && known.(verdict).modified == now.modified && known.(verdict).size == now.size {
		return known.(verdict).harmless
	}
	text, err := os.ReadFile(path)
	now.harmless = err == nil && !secretSetting().Match(text)
	verdicts.Store(path, now)
	return now.harmless
}

// runDirs lists the directories that the host makes in /run at each boot for its installed programs, as tmpfiles.d(5) names them.
func runDirs() []string {
	dirs := []string{"/run/lock"}
	files, _ := filepath.Glob("/usr/lib/tmpfiles.d/*.conf") // the pattern is well-formed
	for _, file := range files {
		if toolchain.Matches(machineSettings+" debian* legacy* podman*", filepath.Base(file)) {
			continue
		}
		text, _ := os.ReadFile(file) // its program goes without
		for line := range strings.Lines(string(text)) {
			fields := strings.Fields(line)
			if len(fields) < 2 || !strings.EqualFold(fields[0][:1], "d") || strings.Contains(fields[1], "%") {
				continue
			}
			if dir := filepath.Clean(strings.TrimPrefix(fields[1], "/var")); strings.HasPrefix(dir, "/run/") {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}
