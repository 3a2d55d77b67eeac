package session

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// reserved are the places inside that a mount must not cover or enter.
var reserved = []string{path.Dir(guest.Path), "/proc", "/sys", "/dev"}

// parseMount reads PATH[:TARGET][:ro]. Target is "" if it is left out.
func parseMount(spec string) (backends.Mount, error) {
	var m backends.Mount
	rest, readOnly := strings.CutSuffix(spec, ":ro")
	if m.ReadOnly = readOnly; !readOnly {
		rest = strings.TrimSuffix(rest, ":rw")
	}
	m.Source = rest
	if i := max(strings.LastIndex(rest, ":/"), strings.LastIndex(rest, ":~/")); i >= 0 {
		m.Source, m.Target = rest[:i], rest[i+1:]
		if m.Target[0] == '~' {
			m.Target = guest.Home + m.Target[1:]
		}
		m.Target = path.Clean(m.Target)
	}
	if m.Source == "" {
		return m, errMountSpec(spec)
	}
	return m, nil
}

func errMountSpec(spec string) error {
	return protocol.Errorf(protocol.KindInvalidParams, "%q is not a mount", spec).WithHint("write PATH[:TARGET][:ro], with an absolute TARGET")
}

// absolute makes a path that the user typed in dir absolute. What follows it is kept as it is.
func (c Caller) absolute(name, dir string) string {
	switch {
	case name == "~" || strings.HasPrefix(name, "~/") || strings.HasPrefix(name, "~:"):
		return c.env.Get("HOME") + name[1:]
	case filepath.IsAbs(name):
		return name
	default:
		return dir + "/" + name
	}
}

// absoluteMounts returns specs that mean the same from any directory.
func absoluteMounts(specs []string, dir string, caller Caller) ([]string, error) {
	var absolute []string
	for _, spec := range specs {
		meant, err := parseMount(spec)
		if err != nil {
			return nil, err
		}
		// A colon in the directory's own name could pass for the start of a target, and leave a directory above as the source.
		whole := caller.absolute(spec, dir)
		meant.Source = caller.absolute(meant.Source, dir)
		if read, _ := parseMount(whole); read != meant {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "cannot mount %s: a colon in that path reads as the end of it", meant.Source).
				WithHint("add a target, as in PATH:/TARGET")
		}
		absolute = append(absolute, whole)
	}
	return absolute, nil
}

// absoluteRepos makes those addresses that git would take for host paths absolute paths.
func absoluteRepos(addresses []string, caller Caller) []string {
	var absolute []string
	for _, address := range addresses {
		address = strings.TrimPrefix(address, "file://")
		if before, _, hasColon := strings.Cut(address, ":"); address != "" && address[0] != '-' && (!hasColon || strings.Contains(before, "/")) {
			address = filepath.Clean(caller.absolute(address, caller.dir))
		}
		absolute = append(absolute, address)
	}
	return absolute
}

// resolveMounts finds what absolute specs stand for. Of two with one target, the later counts.
func (r *Registry) resolveMounts(specs []string) ([]backends.Mount, error) {
	var mounts []backends.Mount
	untrusted := r.writableBySandboxes()
	for _, spec := range specs {
		m, err := parseMount(spec)
		if err != nil {
			return nil, err
		}
		named := filepath.Clean(m.Source)
		source, links, err := backends.Trace(m.Source)
		if err != nil {
			return nil, protocol.Errorf(protocol.KindNotFound, "cannot mount %s: it does not exist or cannot be reached", named).
				WithHint("write PATH[:TARGET][:ro], with an absolute TARGET")
		}
		for _, link := range links {
			if backends.WithinAny(link.Path, untrusted) && !backends.WithinAny(source, untrusted) {
				return nil, protocol.Errorf(protocol.KindRefused, "refusing to mount %s: a sandbox could have made the link %s", named, link.Path).
					WithHint("if you mean %s, name that", source)
			}
		}
		if info, err := os.Stat(source); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
			return nil, protocol.Errorf(protocol.KindRefused, "refusing to mount %s: it is a socket, a pipe or a device, and would lead out of the sandbox", named)
		}
		if m.Source = source; m.Target == "" {
			m.Target = named
		} else if backends.WithinAny(m.Target, reserved) || backends.Within(guest.Home, m.Target) || m.Target == "/etc" {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "cannot mount anything at %s, which the sandbox needs", m.Target)
		}
		mounts = append(slices.DeleteFunc(mounts, func(old backends.Mount) bool { return old.Target == m.Target }), m)
	}
	return mounts, nil
}
