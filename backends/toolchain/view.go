package toolchain

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// View is a read-only part of the host, shown inside at the same paths.
type View struct {
	// Paths have no links in them; Links are those that lead to them on the host.
	Paths []string        `json:"paths,omitempty"`
	Links []backends.Link `json:"links,omitempty"`
	Env   protocol.Env    `json:"env,omitempty"`
}

// Show adds a host path, if it exists and mayShow accepts all that it leads through.
// It returns the path without links, or "".
func (v *View) Show(path string, mayShow func(path string) bool) string {
	resolved := v.follow(path, mayShow)
	if resolved != "" {
		v.Add(View{Paths: []string{resolved}})
	}
	return resolved
}

// follow is Show for the links on the way alone.
func (v *View) follow(path string, mayShow func(path string) bool) string {
	resolved, links, err := backends.Trace(path)
	if err != nil || !mayShow(resolved) || slices.ContainsFunc(links, func(l backends.Link) bool { return !mayShow(l.Path) }) {
		return ""
	}
	v.Add(View{Links: links})
	return resolved
}

// Add adds another view.
func (v *View) Add(more View) {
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

// SystemDirs are shown whole.
func SystemDirs() []string {
	return append(strings.Fields("/usr /bin /sbin /lib /lib32 /lib64 /libx32 /opt"), All(func(m Manager) string { return m.System })...)
}

// ShownRoot is the Root of a manager that the user has.
type ShownRoot struct {
	// Path has no links in it.
	Path    string `json:"path"`
	Manager string `json:"manager"`
}

// Parts lists what the root has to show now, relative to it.
func (r ShownRoot) Parts() (parts []string) {
	row := Named(r.Manager).Root
	for _, pattern := range strings.Fields(row.Parts) {
		for _, part := range glob(r.Path, pattern) {
			if !r.isOpen(part) && !Matches(row.Except, filepath.Base(part)) {
				parts = append(parts, part)
			}
		}
	}
	return parts
}

// isOpen reports whether a directory is not shown as a whole, because parts lie in it. It is relative to the root.
func (r ShownRoot) isOpen(dir string) bool {
	depth := strings.Count(dir, "/") + 1
	return dir == "." || slices.ContainsFunc(strings.Fields(Named(r.Manager).Root.Parts), func(pattern string) bool {
		names := strings.Split(pattern, "/")
		return len(names) > depth && Matches(strings.Join(names[:depth], "/"), dir) && isDir(filepath.Join(r.Path, dir))
	})
}

// glob lists the paths below dir that match a pattern, relative to dir. It goes through no link.
func glob(dir, pattern string) (found []string) {
	first, rest, more := strings.Cut(pattern, "/")
	names := []string{first}
	if strings.Contains(first, "*") {
		entries, _ := os.ReadDir(dir) // what cannot be listed cannot be read inside either
		names = nil
		for _, entry := range entries {
			if Matches(first, entry.Name()) {
				names = append(names, entry.Name())
			}
		}
	} else if !has(dir, first) {
		return nil
	}
	if !more {
		return names
	}
	for _, name := range names {
		if isDir(filepath.Join(dir, name)) {
			for _, below := range glob(filepath.Join(dir, name), rest) {
				found = append(found, name+"/"+below)
			}
		}
	}
	return found
}

func has(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}

// isDir is false for a link to a directory.
func isDir(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir()
}

// IsProgram reports whether a path leads to a file that can be run.
func IsProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}

// IsDistributions reports whether dir is a directory of programs that is large, and that only the system's packages write.
func IsDistributions(dir string) bool {
	return dir == "/usr/bin" || dir == "/usr/sbin" || dir == "/bin" || dir == "/sbin"
}

// codeExtensions mark what programs load. Under umask 077 nothing else tells those files from private ones.
var codeExtensions = strings.Fields(`.so .a .o .la .pc .cmake .h .hpp .c .go .rs .rlib .dll .node .wasm .jar .class
	.js .cjs .mjs .ts .py .pyc .pyi .pyz .rb .pl .pm .php .phar .lua .tcl .awk`)

// IsCode leaves out the shell's scripts, since a file that is only sourced is the usual place for a key.
func IsCode(name string) bool {
	return slices.Contains(codeExtensions, filepath.Ext(name)) || strings.Contains(name, ".so.")
}

// prefixParts are what a program in PREFIX/bin may need of any prefix.
var prefixParts = []string{"lib", "lib64", "libexec", "include"}

// IsPlainPrefixPart reports whether dir is one such as ~/.local/lib, in which packages keep their data in directories of their own.
func IsPlainPrefixPart(dir string) bool {
	prefix := filepath.Dir(dir)
	return slices.Contains(prefixParts, filepath.Base(dir)) && has(prefix, "bin") && !has(prefix, "bin/node") && partsOf(prefix) == nil
}

// partsOf returns the patterns for what is shown of a prefix whose layout the table knows, or nil.
func partsOf(prefix string) (parts []string) {
	for _, m := range Table {
		for _, in := range m.Installations {
			if has(prefix, in.Marker) {
				parts = append(parts, strings.Fields(in.Parts)...)
			}
		}
	}
	return parts
}
