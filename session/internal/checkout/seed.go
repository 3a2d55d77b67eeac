package checkout

import (
	"context"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// maxLent bounds the host's refs that a sandbox starts with, since each costs a pin. The newest are taken.
const maxLent = 500

// seed is the start of a git directory that has the shape of one of the user's, and none of its secrets or programs.
type seed struct {
	files map[string]string
	// tips are the objects that its refs need.
	tips []string
	// sparse holds the settings of a sparse checkout, if it is one.
	sparse git.Config
}

// mirrored lists the settings that say how to read a repository and where it came from. "*" is any subsection.
var mirrored = []string{
	"extensions.objectformat", "extensions.partialclone", "core.filemode", "core.symlinks", "core.ignorecase", "core.autocrlf",
	"core.eol", "core.precomposeunicode", "user.name", "user.email", "lfs.url", "submodule.active",
	"remote.*.url", "remote.*.pushurl", "remote.*.fetch", "remote.*.promisor", "remote.*.partialclonefilter", "remote.*.lfsurl",
	"branch.*.remote", "branch.*.merge", "submodule.*.url", "submodule.*.active", "url.*.insteadof",
}

func (c *Host) seed(ctx context.Context, h *git.Host, r Repo, branch string) (seed, error) {
	s, err := c.shape(ctx, h, r)
	if err != nil {
		return s, err
	}
	return c.addRefs(ctx, h, r, s, branch)
}

// shape is a seed without refs.
func (c *Host) shape(ctx context.Context, h *git.Host, r Repo) (seed, error) {
	at := project.At(r.Tree)
	_, config, err := h.Worktree(ctx, at.GitDir, "")
	if err != nil {
		return seed{}, err
	}
	s := seed{files: map[string]string{"HEAD": r.Base + "\n"}, sparse: sparseSettings(config)}
	for _, name := range []string{"shallow", "info/exclude", "info/attributes"} {
		if text := project.Read(filepath.Join(r.CommonDir, name)); text != "" {
			s.files[name] = text
		}
	}
	if s.sparse != nil {
		s.files["info/sparse-checkout"] = project.Read(filepath.Join(at.GitDir, "info", "sparse-checkout"))
	}
	s.files["config"] = slices.Concat(mirror(config), s.sparse).String()
	return s, nil
}

func (c *Host) addRefs(ctx context.Context, h *git.Host, r Repo, s seed, branch string) (seed, error) {
	refs, err := c.seedRefs(ctx, h)
	if branch != "" {
		s.files["HEAD"], s.files[git.Heads+branch] = "ref: "+git.Heads+branch+"\n", r.Base+"\n"
		delete(refs, git.Heads+branch)
	}
	s.tips = []string{r.Base}
	var packed strings.Builder
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		packed.WriteString(refs[name] + " " + name + "\n")
		s.tips = append(s.tips, refs[name])
	}
	slices.Sort(s.tips)
	s.files["packed-refs"], s.tips = packed.String(), slices.Compact(s.tips)
	return s, err
}

func sparseSettings(config git.Config) git.Config {
	if !config.Bool("core.sparsecheckout") {
		return nil
	}
	return git.Config{{"core.sparsecheckout", "true"}, {"core.sparsecheckoutcone", strconv.FormatBool(config.Bool("core.sparsecheckoutcone"))}}
}

// seedRefs returns the host's branches and tags by name, without the work of other sandboxes.
func (c *Host) seedRefs(ctx context.Context, h *git.Host) (map[string]string, error) {
	refs, err := h.Refs(ctx, "--sort=-creatordate", git.Heads, "refs/remotes/", "refs/tags/")
	lent := map[string]string{}
	for _, ref := range refs {
		others := strings.HasPrefix(ref.Name, git.Heads+"berth/") || strings.HasPrefix(ref.Name, "refs/remotes/berth-")
		if ref.Name == git.Heads+c.Target || !others && len(lent) < maxLent {
			lent[ref.Name] = ref.ID
		}
	}
	return lent, err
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
			setting[0] = "url." + withoutCredentials(sub) + "." + name
		}
		if strings.HasSuffix(name, "url") || name == "insteadof" || name == "remote" {
			value = withoutCredentials(value)
		}
		mirror = append(mirror, [2]string{setting[0], value})
	}
	return mirror
}

// withoutCredentials drops a URL's password and query, and its user name too
// unless that is an SSH login: over HTTP it is often a token.
func withoutCredentials(address string) string {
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

// pinSeeded marks the tips that the sandbox starts with, so that a fetch can tell them from work.
func (c *Host) pinSeeded(u *git.Updates, tips []string) {
	for _, id := range tips {
		u.Set(c.pinPrefix()+"lent-"+id, id)
	}
}

// branchOf is the branch that a repository starts on inside. A submodule has none.
func (c *Host) branchOf(r Repo) string {
	if r.Submodule || !c.ComesFromProject() {
		return ""
	}
	return c.InsideBranch
}
