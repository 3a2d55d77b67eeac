package hostrepo

import (
	"context"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// maxSeedRefs bounds the host's refs that a sandbox starts with, since each costs a pin. The newest are taken.
const maxSeedRefs = 500

// Seed is the start of a git directory that has the shape of one of the user's, and none of its secrets or programs.
type Seed struct {
	// Files has the text of each file, by its path in the git directory.
	Files map[string]string
	// Tips are the objects that its refs need.
	Tips   []string
	Sparse Sparse
}

// Sparse describes a sparse checkout. It is zero for a full one.
type Sparse struct {
	settings git.Config
	patterns string
}

// mirrored lists the settings that say how to read a repository and where it came from. "*" is any subsection.
var mirrored = []string{
	"extensions.objectformat", "extensions.partialclone", "core.filemode", "core.symlinks", "core.ignorecase", "core.autocrlf",
	"core.eol", "core.precomposeunicode", "user.name", "user.email", "lfs.url", "submodule.active",
	"remote.*.url", "remote.*.pushurl", "remote.*.fetch", "remote.*.promisor", "remote.*.partialclonefilter", "remote.*.lfsurl",
	"branch.*.remote", "branch.*.merge", "submodule.*.url", "submodule.*.active", "url.*.insteadof",
}

// NewSeed copies the shape of the user's work tree. Its HEAD is detached at base, and it has no refs yet.
func NewSeed(ctx context.Context, h *git.Host, tree, base string) (*Seed, error) {
	at := project.At(tree)
	_, config, err := h.Worktree(ctx, at.GitDir, "")
	if err != nil {
		return nil, err
	}
	s := &Seed{Files: map[string]string{"HEAD": base + "\n"}, Tips: []string{base}}
	for _, name := range []string{"shallow", "info/exclude", "info/attributes"} {
		if text := project.Read(filepath.Join(h.Dir, name)); text != "" {
			s.Files[name] = text
		}
	}
	if config.Bool("core.sparsecheckout") {
		cone := strconv.FormatBool(config.Bool("core.sparsecheckoutcone"))
		s.Sparse.settings = git.Config{{"core.sparsecheckout", "true"}, {"core.sparsecheckoutcone", cone}}
		s.Sparse.patterns = project.Read(filepath.Join(at.GitDir, "info", "sparse-checkout"))
		s.Files["info/sparse-checkout"] = s.Sparse.patterns
	}
	s.Files["config"] = slices.Concat(mirror(config), s.Sparse.settings).String()
	return s, nil
}

// AddRefs adds the host's branches and tags, always with target and never with the work of other sandboxes.
// Unless branch is "", it puts HEAD on that branch, at base.
func (s *Seed) AddRefs(ctx context.Context, h *git.Host, base, branch, target string) error {
	all, err := h.Refs(ctx, "--sort=-creatordate", git.Heads, "refs/remotes/", "refs/tags/")
	refs := map[string]string{}
	for _, ref := range all {
		others := strings.HasPrefix(ref.Name, git.Heads+"berth/") || strings.HasPrefix(ref.Name, "refs/remotes/berth-")
		if ref.Name == git.Heads+target || !others && len(refs) < maxSeedRefs {
			refs[ref.Name] = ref.ID
		}
	}
	if branch != "" {
		s.Files["HEAD"], s.Files[git.Heads+branch] = "ref: "+git.Heads+branch+"\n", base+"\n"
		delete(refs, git.Heads+branch)
	}
	var packed strings.Builder
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		packed.WriteString(refs[name] + " " + name + "\n")
		s.Tips = append(s.Tips, refs[name])
	}
	slices.Sort(s.Tips)
	s.Files["packed-refs"], s.Tips = packed.String(), slices.Compact(s.Tips)
	return err
}

// Write puts the seed in a host directory, as a git directory that borrows the objects of stores.
func (s *Seed) Write(dir string, stores []string) error {
	s.Files["objects/info/alternates"] = strings.Join(stores, "\n") + "\n"
	for _, name := range []string{git.Heads, "hooks"} {
		if err := os.MkdirAll(filepath.Join(dir, name), 0o777); err != nil {
			return err
		}
	}
	return writeFiles(dir, s.Files)
}

func mirror(config git.Config) git.Config {
	mirror := git.Config{{"core.repositoryformatversion", "1"}, {"core.bare", "false"}, {"core.logallrefupdates", "true"}}
	for _, setting := range config {
		section, sub, name := git.SplitKey(setting[0])
		key, value := setting[0], setting[1]
		if sub != "" {
			key = section + ".*." + name
		}
		if !slices.Contains(mirrored, key) || section == "remote" && strings.HasPrefix(sub, "berth-") {
			continue
		}
		if section == "url" {
			setting[0] = "url." + WithoutCredentials(sub) + "." + name
		}
		if strings.HasSuffix(name, "url") || name == "insteadof" || name == "remote" {
			value = WithoutCredentials(value)
		}
		mirror = append(mirror, [2]string{setting[0], value})
	}
	return mirror
}

// WithoutCredentials drops a URL's password and query, and its user name too
// unless that is an SSH login: over HTTP it is often a token.
func WithoutCredentials(address string) string {
	scheme, rest, isURL := strings.Cut(address, "://")
	if !isURL {
		return address
	}
	rest, _, _ = strings.Cut(rest, "?")
	// A password with a slash in it is not legal, but does occur.
	end := len(rest)
	if parsed, err := url.Parse(address); err == nil && parsed.Host != "" || scheme == "file" {
		end = strings.Index(rest+"/", "/")
	}
	at := strings.LastIndex(rest[:end], "@")
	if user, _, _ := strings.Cut(rest[:at+1], ":"); at >= 0 && strings.Contains(scheme, "ssh") {
		return scheme + "://" + strings.TrimSuffix(user, "@") + rest[at:]
	}
	return scheme + "://" + rest[at+1:]
}

// Stores adds an object directory to found, and those that it borrows from. It refuses one that allowed rejects.
func Stores(h *git.Host, dir string, found []string, allowed func(dir string) bool) ([]string, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	if os.IsNotExist(err) && len(found) > 0 || slices.Contains(found, resolved) {
		return found, nil // git passes over these too
	}
	if err != nil {
		return nil, err
	}
	if !allowed(resolved) {
		return nil, protocol.Errorf(protocol.KindRefused, "the repository %s has been redirected: it borrows objects from %s",
			h.Dir, resolved).
			WithHint("a sandbox may have done that; look at objects/info/alternates")
	}
	found = append(found, resolved)
	for line := range strings.Lines(project.Read(filepath.Join(resolved, "info", "alternates"))) {
		line = strings.TrimSuffix(line, "\n")
		if line == "" || line[0] == '#' {
			continue
		}
		if unquoted, err := strconv.Unquote(line); err == nil {
			line = unquoted
		}
		if !filepath.IsAbs(line) {
			line = filepath.Join(resolved, line)
		}
		if found, err = Stores(h, line, found, allowed); err != nil {
			return nil, err
		}
	}
	return found, nil
}
