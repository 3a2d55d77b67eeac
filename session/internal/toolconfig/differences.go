package toolconfig

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
)

// Difference is a finding of the kind that `berth doctor` prints for a sandbox.
func Difference(name, hint, format string, args ...any) protocol.Check {
	return protocol.Check{Name: name, Status: protocol.CheckWarning, Detail: fmt.Sprintf(format, args...), Hint: hint}
}

// Uses reports whether the files at the top of a tree show that it needs a manager.
func Uses(tree, manager string) bool {
	m := toolchain.Named(manager)
	markers := m.UsedBy + " " + m.Manifests
	for _, project := range m.Projects {
		markers += " " + project.Markers
	}
	entries, _ := os.ReadDir(tree) // a sandbox without a tree uses nothing that is known
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return toolchain.Matches(markers, entry.Name()) })
}

// usesLanguageOf is Uses for any manager of the same packages, since they read each other's settings.
func usesLanguageOf(tree, manager string) bool {
	own := toolchain.Named(manager).Projects
	return slices.ContainsFunc(toolchain.Table, func(m toolchain.Manager) bool {
		isAkin := m.Name == manager || len(own) > 0 && len(m.Projects) > 0 && m.Projects[0].Language == own[0].Language
		return isAkin && Uses(tree, m.Name)
	})
}

// Unlent lists the registries of a tree's managers for which the user has a credential that the sandbox cannot use.
// A token for a public registry is mostly for publishing, so it counts only withPublic.
func Unlent(registries []Registry, tree string, withPublic bool) (checks []protocol.Check) {
	for _, r := range registries {
		if r.HasCredential && !r.Lent && usesLanguageOf(tree, r.Manager) && (withPublic || !egress.IsPublicRegistry(r.Host)) {
			checks = append(checks, Difference("registry", fmt.Sprintf("registry_credentials = [%q] lends it for downloads", r.Host),
				"your credential for %s stays on the host", r.Host))
		}
	}
	return checks
}

// outsidePath matches a path that climbs, or an absolute one where a manifest says that a dependency is.
var outsidePath = lazy.Regexp(`(?:^|[\s"'>=:(\[])(?:\./)?((?:\.\./)+[^\s"'<>,;()\[\]]*)|` +
	`(?:file:|link:|portal:|=> |path ?[=:] ?["']|-e )/*(/[^\s"'<>,;()\[\]]+)`)

// A deep search looks at mostEntries of a tree.
const mostEntries = 50_000

// MissingPaths finds what a tree's manifests and links refer to outside it, and a sandbox does not have. Unless deep, it looks at the top.
func MissingPaths(ctx context.Context, client *guest.Client, tree, workspace string, deep bool) (checks []protocol.Check) {
	manifests := strings.Join(toolchain.All(func(m toolchain.Manager) string { return m.Manifests }), " ")
	skipped := strings.Join(toolchain.All(func(m toolchain.Manager) string { return m.Dependencies }), " ") + " .git target vendor"
	left, seen := mostEntries, map[string]bool{}
	_ = fs.WalkDir(os.DirFS(tree), ".", func(name string, entry fs.DirEntry, err error) error {
		left--
		var written []string
		switch {
		case err != nil || left < 0:
			return fs.SkipDir
		case entry.IsDir() && name != "." && (!deep || toolchain.Matches(skipped, entry.Name()) || isVenv(filepath.Join(tree, name))):
			return fs.SkipDir
		case entry.Type() == fs.ModeSymlink && deep:
			// One that git does not track is not in the sandbox.
			if _, err := client.Stat(ctx, path.Join(workspace, name)); err == nil {
				target, _ := os.Readlink(filepath.Join(tree, name)) // "" leads nowhere outside
				written = []string{target}
			}
		case entry.Type().IsRegular() && toolchain.Matches(manifests, entry.Name()):
			written = pathsIn(tree, name)
		}
		for _, text := range written {
			onHost, inside, mount := text, text, text
			if !path.IsAbs(text) {
				mount = path.Join(path.Dir(name), text)
				onHost, inside = filepath.Join(tree, mount), path.Join(workspace, mount)
			}
			info, err := os.Stat(onHost)
			if err != nil || seen[onHost] || backends.Within(onHost, tree) || backends.Within(tree, onHost) || info.Mode()&fs.ModeDevice != 0 {
				continue
			}
			seen[onHost] = true
			if _, err := client.Stat(ctx, inside); protocol.IsKind(err, protocol.KindNotFound) {
				checks = append(checks, Difference("paths", fmt.Sprintf("mounts = [%q] shows it", mount+":ro"),
					"%s refers to %s, which is outside the project", name, text))
			}
		}
		return ctx.Err()
	})
	return checks
}

func isVenv(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, "pyvenv.cfg"))
	return err == nil
}

func pathsIn(tree, manifest string) (paths []string) {
	text, _ := readBelow(tree, manifest) // one that cannot be read refers to nothing
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimSpace(line); strings.HasPrefix(line, "#") || strings.HasPrefix(line, "//") {
			continue
		}
		for _, found := range outsidePath().FindAllStringSubmatch(line, -1) {
			paths = append(paths, found[1]+found[2])
		}
	}
	return paths
}
