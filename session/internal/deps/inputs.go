package deps

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// maxInput bounds what is read of one input.
const maxInput = 256 << 20

// Digest stands for values, which must print the same whenever they are equal.
func Digest(values ...any) string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%#v", values)
	return fmt.Sprintf("%x", sum.Sum(nil)[:16])
}

func digestOf(content io.Reader) (string, error) {
	sum := sha256.New()
	size, err := io.Copy(sum, io.LimitReader(content, maxInput+1))
	if size > maxInput {
		return "", fmt.Errorf("it is larger than %d MiB", maxInput>>20)
	}
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}

// digests takes those of the files that a guest reads, and lists the links among them.
type digests struct {
	names, links []string
	of           map[string]string
}

func (d *digests) Receive(i int, entry snapshot.Entry, content io.Reader) (err error) {
	if content == nil {
		return nil
	}
	if entry.Mode.Type() == snapshot.Link {
		d.links = append(d.links, d.names[i])
	}
	if d.of[d.names[i]], err = digestOf(content); err != nil {
		return fmt.Errorf("read %s: %w", d.names[i], err)
	}
	return nil
}

func (d *digests) Torn(i int) { d.of[d.names[i]] += " and changing" }

// digestFiles returns the digest of each of the named files that the workspace has. For a link, that is of the file which it leads to.
func (s Sandbox) digestFiles(ctx context.Context, names []string) (map[string]string, error) {
	read := &digests{names: names, of: map[string]string{}}
	var paths []string
	for _, name := range names {
		paths = append(paths, path.Join(s.Workspace, name))
	}
	if err := s.Guest.ReadFiles(ctx, paths, read); err != nil {
		return nil, err
	}
	for _, name := range read.links {
		if file, err := s.Guest.ReadHashed(ctx, path.Join(s.Workspace, name), 0, 0); err == nil {
			read.of[name] = file.Hash
		}
	}
	return read.of, ctx.Err()
}

// digestInputs is digestFiles for globs. A name counts if git ignores it too, but a pattern or a directory only has what git tracks.
func (s Sandbox) digestInputs(ctx context.Context, globs []string) (map[string]string, error) {
	entries, err := s.scan(ctx, nil, workspaceRoot)
	if err != nil {
		return nil, err
	}
	var names []string
	for key, entry := range entries {
		name := strings.TrimPrefix(key, workspaceRoot+"/")
		isTracked := entry.Flags&snapshot.Tracked != 0 || len(s.Repos) == 0
		if entry.Mode.HasContent() && (slices.Contains(globs, name) || isTracked && fileset.Covers(globs, name)) {
			names = append(names, name)
		}
	}
	return s.digestFiles(ctx, names)
}

// versionFiles choose the tools that an install runs.
var versionFiles = func() (names []string) {
	for _, m := range toolchain.Table {
		for _, file := range m.VersionFiles {
			if file.Name != "package.json" {
				names = append(names, file.Name)
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}()

// inputGlobs are the config's, or else those that the table has for the project.
func (j *Job) inputGlobs() []string {
	globs := slices.Clone(j.plan().Inputs)
	if len(globs) == 0 {
		for _, kind := range j.Kinds {
			globs = append(globs, strings.Fields(kind.Inputs)...)
		}
	}
	return globs
}

// inputs returns the digest of the files that decide the install. isKnown is false if the workspace has none.
func (j *Job) inputs(ctx context.Context) (digest string, isKnown bool, err error) {
	globs := j.inputGlobs()
	files, err := j.digestInputs(ctx, slices.Concat(globs, versionFiles))
	isKnown = slices.ContainsFunc(slices.Collect(maps.Keys(files)), func(name string) bool { return fileset.Covers(globs, name) })
	return Digest(files), isKnown, err
}

// Watched returns a digest of the files whose change calls for an install, or "" if no change would.
// An install that the config does not ask for follows only a lock file, or the manifest of a project that has none.
func (j *Job) Watched(ctx context.Context) (string, error) {
	var locks []string
	for _, kind := range j.Kinds {
		if CanReuse(kind) && !j.SharesUserTree() {
			locks = append(locks, strings.Fields(toolchain.Named(kind.Manager).Locks+" "+kind.Markers)...)
		}
	}
	if len(locks)+len(j.plan().Install) == 0 {
		return "", nil
	}
	if len(j.plan().Install) > 0 {
		digest, _, err := j.inputs(ctx)
		return digest, err
	}
	files, err := j.digestFiles(ctx, locks)
	return Digest(files), err
}
