package onhost

import (
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
)

// view is a read-only part of the host, shown inside at the same paths.
type view struct {
	// Paths have no links in them; Links are those that lead to them on the host.
	Paths []string        `json:"paths,omitempty"`
	Links []backends.Link `json:"links,omitempty"`
	// Masks are the parts of Paths that stay hidden.
	Masks []string `json:"-"`
	Env   []string `json:"env,omitempty"`
}

// show adds a host path, if it exists and admit accepts all that it leads through.
// It returns the path without links, or "".
func (v *view) show(path string, admit func(path string) bool) string {
	resolved, links, err := backends.Trace(path)
	if err != nil || !admit(resolved) || slices.ContainsFunc(links, func(l backends.Link) bool { return !admit(l.Path) }) {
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
	admit := func(path string) bool { return !backends.WithinAny(path, secret) }
	for _, dir := range systemDirs {
		v.show(dir, admit)
	}
	for _, pattern := range etcAllowed {
		matches, _ := filepath.Glob("/etc/" + pattern) // the patterns are well-formed
		for _, path := range matches {
			v.show(path, admit)
		}
	}
	for _, path := range slices.Concat(systemSecrets, secret) {
		if backends.WithinAny(path, v.Paths) {
			v.Masks = append(v.Masks, path)
		}
	}
	return v
}
