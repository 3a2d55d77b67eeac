package onhost

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/toolchain"
)

const prompt = `PS1='\u@\h:\w\$ '` + "\n"

var systemLinks = []backends.Link{
	{Path: "/etc/mtab", Target: "/proc/self/mounts"}, {Path: "/var/run", Target: "../run"}, {Path: "/var/lock", Target: "../run/lock"},
}

// Root describes a jail that shows the host's system as it is now, with the tools and an /etc of its own.
func Root(tools toolchain.Tools, hostname string) jail.Config {
	config, _ := RootWithOwn(tools, hostname, "") // only a directory of its own can fail
	return config
}

// RootWithOwn is Root for a sandbox that keeps what its managers install in the host directory own.
// mounts are those that the caller is going to add.
func RootWithOwn(tools toolchain.Tools, hostname, own string, mounts ...backends.Mount) (jail.Config, error) {
	host := systemView(tools.Secret)
	isUnseen := func(path string) bool { return !backends.WithinAny(path, host.Paths) }
	hidden := slices.DeleteFunc(slices.Concat(systemSecrets, tools.Secret), isUnseen)
	host.Add(tools.View)
	shell := "/bin/sh"
	if _, _, err := backends.Trace("/bin/bash"); err == nil {
		shell = "/bin/bash"
	}
	config := jail.Config{
		Hostname: hostname,
		Files: map[string]string{
			"/etc/passwd": fmt.Sprintf("root:x:0:0:root:/root:/bin/sh\n%s:x:%d:%[2]d::%s:%s\nnobody:x:65534:65534::/:/bin/false\n",
				guest.UserName, jail.ID, guest.Home, shell),
			"/etc/group":          fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", guest.UserName, jail.ID),
			"/etc/hostname":       hostname + "\n",
			"/etc/hosts":          guest.Hosts(hostname),
			"/etc/nsswitch.conf":  "passwd: files\ngroup: files\nhosts: files\n",
			"/etc/resolv.conf":    "",
			"/etc/ssh/ssh_config": guest.SSHConfig,
			// The host's own would reset PATH, and may export secrets.
			"/etc/profile":     `[ -z "$BASH_VERSION" ] || [ -z "$PS1" ] || . /etc/bash.bashrc` + "\n" + guest.ReadBashrc,
			"/etc/bash.bashrc": `[ -z "$PS1" ] || ` + prompt + tools.Shell,
			guest.NodePreload:  guest.NodePreloadText,
		},
		Links: slices.Concat(host.Links, systemLinks),
		Dirs:  runDirs(),
		Env:   append(slices.Clone(host.Env), "HOME="+guest.Home),
	}
	maps.Copy(config.Files, tools.Files)
	for _, path := range host.Paths {
		config.Binds = append(config.Binds, hostBind(path))
	}
	// The user has asked for what lies in a mount, such as a project below /opt.
	isMounted := func(path string) bool {
		return slices.ContainsFunc(mounts, func(m backends.Mount) bool { return backends.Within(path, m.Target) })
	}
	config.Masks = slices.DeleteFunc(hidden, isMounted)
	s := &screen{Config: &config, programDirs: tools.ProgramDirs, isMounted: isMounted}
	s.addProgramSettings(tools.Secret)
	for _, root := range tools.Roots {
		if err := s.addManagerRoot(root, own); err != nil {
			return config, fmt.Errorf("prepare the sandbox's own %s: %w", root.Path, err)
		}
	}
	s.screenTools(tools)
	return config, nil
}

func hostBind(path string) jail.Bind {
	return jail.Bind{Mount: backends.Mount{Source: path, Target: path, ReadOnly: true}, Optional: true}
}

func withProgram(berth string, config jail.Config, scratch string, args []string) jail.Config {
	config.Scratch, config.Args = scratch, append([]string{guest.Path}, args...)
	config.Bind(backends.Mount{Source: berth, Target: guest.Path, ReadOnly: true})
	return config
}

// Probe runs a guest in a jail over dir, which it makes if need be.
func Probe(dir string, guests *guest.Binaries) error {
	program, err := guests.Install(runtime.GOARCH)
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	config := withProgram(program, Root(toolchain.Tools{}, "probe"), dir, []string{guest.Verb, guest.RoleOnce})
	process, err := jail.Start(config, jail.Launch{Berth: program, Log: null, File: null, Record: func(int) error { return nil }})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("the guest does not run in a jail: %s", state)
	}
	return err
}

// systemData is what programs read of the system outside the directories of the toolchain table.
var systemData = strings.Fields("/sys/devices/system/cpu /sys/kernel/mm/transparent_hugepage /var/cache/fontconfig")

// etcAllowed is what the system's libraries need of /etc and what holds no secret. Of the rest a sandbox sees only
// the settings of installed programs, because one that root has started could read all of it.
var etcAllowed = []string{
	"alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*",
	"ssl/certs", "ssl/cert.pem", "ssl/ca-bundle.pem", "ssl/openssl.cnf", "ca-certificates", "ca-certificates.conf",
	"pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "crypto-policies",
	"os-release", "debian_version", "lsb-release", "localtime", "timezone", "locale.alias", "locale.conf",
	"protocols", "services", "mime.types", "magic", "shells", "inputrc", "terminfo", "fonts", "vim", "groff",
	"manpath.config", "java", "java-*", "maven/m2.conf", "maven/logging", "perl", "python3*", "R", "mono", "ImageMagick-*",
}

// systemSecrets are where a system-wide npm keeps its tokens.
var systemSecrets = []string{"/usr/etc/npmrc", "/usr/local/etc/npmrc"}

// systemView is taken afresh at every start.
func systemView(secret []string) *toolchain.View {
	v := &toolchain.View{}
	mayShow := func(path string) bool { return !backends.WithinAny(path, secret) }
	for _, dir := range append(toolchain.SystemDirs(), systemData...) {
		v.Show(dir, mayShow)
	}
	for _, pattern := range etcAllowed {
		matches, _ := filepath.Glob("/etc/" + pattern) // the patterns are well-formed
		for _, path := range matches {
			v.Show(path, mayShow)
		}
	}
	return v
}
