package onhost

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
)

const prompt = `PS1='\u@\h:\w\$ '` + "\n"

// Root describes a jail that shows the host's system as it is now, with the tools and an /etc of its own.
// mounts are those that the caller is going to add.
func (t Tools) Root(hostname string, mounts ...backends.Mount) jail.Config {
	host := systemView(t.Secret)
	host.add(t.view)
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
			"/etc/profile":     `[ -z "$BASH_VERSION" ] || [ -z "$PS1" ] || ` + prompt + guest.ReadBashrc,
			"/etc/bash.bashrc": `[ -z "$PS1" ] || ` + prompt,
		},
		Links: append(slices.Clone(host.Links), backends.Link{Path: "/etc/mtab", Target: "/proc/self/mounts"}),
		Masks: host.Masks,
		Env:   append(slices.Clone(host.Env), "HOME="+guest.Home),
	}
	for _, path := range host.Paths {
		config.Binds = append(config.Binds, hostBind(path))
	}
	t.screenTools(&config, mounts)
	return config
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
	config := withProgram(program, Tools{}.Root("probe"), dir, []string{guest.Verb, guest.RoleOnce})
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

// view is a read-only part of the host, shown inside at the same paths.
type view struct {
	// Paths have no links in them; Links are those that lead to them on the host.
	Paths []string        `json:"paths,omitempty"`
	Links []backends.Link `json:"links,omitempty"`
	// Masks are the parts of Paths that stay hidden.
	Masks []string `json:"-"`
	Env   []string `json:"env,omitempty"`
}

// show adds a host path, if it exists and mayShow accepts all that it leads through.
// It returns the path without links, or "".
func (v *view) show(path string, mayShow func(path string) bool) string {
	resolved, links, err := backends.Trace(path)
	if err != nil || !mayShow(resolved) || slices.ContainsFunc(links, func(l backends.Link) bool { return !mayShow(l.Path) }) {
		return ""
	}
	v.add(view{Paths: []string{resolved}, Links: links})
	return resolved
}

func (v *view) add(more view) {
	for _, path := range more.Paths {
		if !backends.WithinAny(path, v.Paths) {
			v.Paths = append(slices.DeleteFunc(v.Paths, func(old string) bool { return backends.Within(old, path) }), path)
		}
	}
	for _, link := range more.Links {
		if !backends.WithinAny(link.Path, v.Paths) && !slices.Contains(v.Links, link) {
			v.Links = append(v.Links, link)
		}
	}
	v.Env = append(v.Env, more.Env...)
}

var systemDirs = []string{
	"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store", "/gnu/store",
	"/sys/devices/system/cpu", "/sys/kernel/mm/transparent_hugepage",
}

// etcAllowed is what programs need of /etc and what holds no secret. The rest
// stays out, because a sandbox started by root could read all of it.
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

// systemView is taken afresh at every start, without those of the secret paths that lie in it.
func systemView(secret []string) *view {
	v := &view{}
	mayShow := func(path string) bool { return !backends.WithinAny(path, secret) }
	for _, dir := range systemDirs {
		v.show(dir, mayShow)
	}
	for _, pattern := range etcAllowed {
		matches, _ := filepath.Glob("/etc/" + pattern) // the patterns are well-formed
		for _, path := range matches {
			v.show(path, mayShow)
		}
	}
	for _, path := range slices.Concat(systemSecrets, secret) {
		if backends.WithinAny(path, v.Paths) {
			v.Masks = append(v.Masks, path)
		}
	}
	return v
}
