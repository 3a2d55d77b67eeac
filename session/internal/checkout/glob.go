package checkout

import (
	"context"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// CleanGlobs checks globs, and returns them as paths from the top of the project.
func CleanGlobs(globs []string) ([]string, error) {
	var clean []string
	for _, glob := range globs {
		if !filepath.IsLocal(glob) || path.Clean(glob) == "." || !doublestar.ValidatePattern(glob) || strings.HasPrefix(glob, "~/") {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "%q is not a glob of paths in the project", glob).
				WithHint("write it from the top of the project, as in .env or **/node_modules")
		}
		clean = append(clean, path.Clean(glob))
	}
	return clean, nil
}

func matches(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool { return doublestar.MatchUnvalidated(glob, name) })
}

// covers reports whether a glob matches a path or a directory above it.
func covers(globs []string, name string) bool {
	for name = path.Clean(name); name != "." && name != "/"; name = path.Dir(name) {
		if matches(globs, name) {
			return true
		}
	}
	return false
}

// listMatching returns the files of `git ls-files` that a glob covers.
func listMatching(ctx context.Context, tree git.Repo, glob string, flags ...string) ([]string, error) {
	// Git's globs have no braces, so it only narrows the search to the fixed start.
	start := "."
	if end := strings.IndexAny(glob, `*?[{\`); end < 0 {
		start = glob
	} else if slash := strings.LastIndex(glob[:end], "/"); slash > 0 {
		start = glob[:slash]
	}
	names, err := tree.WithEnv("GIT_LITERAL_PATHSPECS=1").Fields(ctx, slices.Concat([]string{"ls-files", "-z"}, flags, []string{"--", start})...)
	return slices.DeleteFunc(names, func(name string) bool { return !covers([]string{glob}, name) }), err
}

// walkGlobs visits each path below dir that one of globs could match or lead to.
// It follows no link, and enters neither .git nor what visit reports as done.
func walkGlobs(dir string, globs []string, visit func(name string, entry fs.DirEntry) (done bool)) error {
	depth := 0
	for _, glob := range globs {
		if depth = max(depth, strings.Count(glob, "/")+1); strings.Contains(glob, "**") {
			depth = 1 << 20
		}
	}
	if depth == 0 {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	// What cannot be read here cannot be read inside either.
	return fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && name != "." && (entry.Name() == ".git" || visit(name, entry) || strings.Count(name, "/")+1 >= depth) && entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
}

// findGlobs returns the paths below dir that globs match, outside those that skip matches.
func findGlobs(dir string, globs, skip []string) (found []string, err error) {
	err = walkGlobs(dir, globs, func(name string, _ fs.DirEntry) bool {
		if matches(skip, name) {
			return true
		}
		matched := matches(globs, name)
		if matched {
			found = append(found, name)
		}
		return matched
	})
	return found, err
}

// manifests are the files that make a directory a package, by the dependency folder that it may get.
var manifests = map[string][]string{
	"node_modules": {"package.json"}, "target": {"Cargo.toml", "pom.xml"}, "vendor": {"go.mod", "composer.json", "Gemfile"},
	".venv": {"pyproject.toml", "requirements.txt", "setup.py"}, "venv": {"pyproject.toml", "requirements.txt", "setup.py"},
}

// findPrivate is findGlobs for directories, with those that are not made yet:
// wherever the glob's last name could go or, under **, in every package.
func findPrivate(dir string, globs []string) ([]string, error) {
	var found []string
	consider := func(parent string) {
		for _, glob := range globs {
			name := path.Join(parent, path.Base(glob))
			if strings.ContainsAny(path.Base(glob), `*?[{\`) || !matches([]string{glob}, name) {
				continue
			}
			if !strings.Contains(glob, "**") || isPackage(filepath.Join(dir, parent), path.Base(glob)) || parent == "." {
				found = append(found, name)
			}
		}
	}
	consider(".")
	err := walkGlobs(dir, globs, func(name string, entry fs.DirEntry) bool {
		matched := matches(globs, name)
		if matched && entry.IsDir() {
			found = append(found, name)
		} else if entry.IsDir() {
			consider(name)
		}
		return matched
	})
	for _, glob := range globs {
		if !strings.ContainsAny(glob, `*?[{\`) && !covers(globs, path.Dir(glob)) {
			found = append(found, glob)
		}
	}
	slices.Sort(found)
	return slices.Compact(found), err
}

func isPackage(dir, folder string) bool {
	for kind, files := range manifests {
		if (kind == folder || manifests[folder] == nil) && slices.ContainsFunc(files, func(file string) bool { return exists(filepath.Join(dir, file)) }) {
			return true
		}
	}
	return false
}
