package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/usergit"
)

const (
	maxIgnores       = 4 << 20
	maxIgnoredCopies = 200
)

// readOnHost are berth's own files in a project, which count whether or not they are committed.
var readOnHost = []string{".berth/config.toml", ".berth/*.md", ".berth/Dockerfile"}

// Survey starts to look for uncommitted changes in the user's own tree, for Populate, and returns what waits for the result.
func (c *Host) Survey(ctx context.Context) func() (git.Status, error) {
	if !c.HasOwnBranch() || c.Tree == c.CommonDir {
		return func() (git.Status, error) { return git.Status{}, nil }
	}
	tree, err := c.userTree(ctx)
	if err != nil {
		return func() (git.Status, error) { return git.Status{}, err }
	}
	result := sync.OnceValues(func() (git.Status, error) { return tree.Status(ctx) })
	go result() //nolint:errcheck // the caller gets the same outcome
	return result
}

// Populate does the inside part of a new checkout, once the sandbox runs.
func (c *Live) Populate(ctx context.Context, source protocol.Source, o protocol.Options, survey func() (git.Status, error)) error {
	if err := c.configureGit(ctx); err != nil {
		return err
	}
	for i, r := range c.Repos {
		var err error
		if r.CommonDir == "" {
			err = c.cloneURL(ctx, i, source.Repos)
		} else if !c.FilesOnHost() {
			err = c.cloneIn(ctx, i)
		}
		if err != nil {
			return err
		}
	}
	if c.SharesUserTree() {
		return nil
	}
	for _, r := range c.Repos {
		// At its first use git-lfs writes hooks and a setting, which would then pass for the sandbox's work.
		if r.LFS {
			_ = c.inside(r).Run(ctx, "lfs", "update") // it may not be installed
		}
	}
	if err := c.smudge(ctx); err != nil {
		return err
	}
	c.Populated = time.Now().Add(-clockTick)
	switch status, err := survey(); {
	case err != nil && (protocol.On(source.IncludeDirty) || ctx.Err() != nil):
		return err
	case err != nil:
		c.warn("could not look for uncommitted changes in %s: %v", c.Tree, err)
	case protocol.On(source.IncludeDirty):
		if err := c.copyUncommitted(ctx, withoutHidden(status.Paths(), o)); err != nil {
			return err
		}
		if err := c.recordGiven(ctx, withoutHidden(status.Paths(), o)); err != nil {
			c.warn("your uncommitted changes may conflict with the work of %s on them: %v", c.Name, err)
		}
	default:
		missed := slices.DeleteFunc(withoutHidden(status.Paths(), o), func(name string) bool { return fileset.Matches(readOnHost, name) })
		if len(missed) > 0 {
			c.warn("your uncommitted changes are not in the sandbox (%s); --include-dirty brings them", fileset.Summary(missed))
		}
	}
	copies, err := c.filesToCopy(ctx, o.Copy)
	if err != nil {
		return err
	}
	copies = withoutHidden(copies, o)
	if err := c.copyUntracked(ctx, copies); err != nil {
		return err
	}
	if err := c.checkCopiedLinks(ctx, copies, o); err != nil || !c.HasRemote() {
		return err
	}
	return c.addRemote(ctx)
}

// configureGit gives git inside the user's name, and has it read what InstallUserGit writes.
func (c *Live) configureGit(ctx context.Context) error {
	// Any directory will do to read the user's own config.
	h, err := c.open(ctx, cmp.Or(c.CommonDir, c.Dir))
	if protocol.IsKind(err, protocol.KindUnavailable) {
		_, err = c.Guest.Write(ctx, guest.Home+"/.gitconfig", strings.NewReader(usergit.Preamble.String()))
		return err
	}
	if err != nil {
		return err
	}
	settings, err := c.setUpLFS(ctx)
	if err != nil {
		return err
	}
	if len(c.Repos) > 0 {
		settings = append(settings, usergit.RefusingFilters(h.Config)...)
	}
	variables := map[string]string{"user.name": "GIT_AUTHOR_NAME", "user.email": "GIT_AUTHOR_EMAIL", "init.defaultbranch": ""}
	for key, variable := range variables {
		if value := cmp.Or(h.Config.Get(key), c.Caller.Env.Get(variable)); value != "" {
			settings = append(settings, [2]string{key, value})
		}
	}
	slices.SortFunc(settings, func(a, b [2]string) int { return cmp.Compare(a[0], b[0]) })
	settings = slices.Concat(usergit.Preamble, settings)
	if _, err := c.Guest.Write(ctx, guest.Home+"/.gitconfig", strings.NewReader(settings.String())); err != nil {
		return err
	}
	c.HooksDir, c.HookScripts = c.hooksDir(h), c.hookScripts(h)
	return nil
}

// IgnorePaths keeps paths in the workspace out of every diff and every `git add`.
func (c *Live) IgnorePaths(ctx context.Context, paths []string) error {
	var rules []string
	for _, name := range paths {
		rules = append(rules, ignoreRule(name))
	}
	return c.ignore(ctx, rules)
}

var ignoreEscapes = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, " ", `\ `, "\n", "?")

// ignoreRule matches just one path, from the top of a work tree.
func ignoreRule(name string) string { return "/" + ignoreEscapes.Replace(name) }

// IgnoreGlobs is IgnorePaths for whatever globs will match.
func (c *Live) IgnoreGlobs(ctx context.Context, globs []string) error {
	var rules []string
	for _, glob := range globs {
		for _, plain := range fileset.ExpandBraces(glob) {
			rules = append(rules, "/"+strings.ReplaceAll(plain, "\n", "?"))
		}
	}
	return c.ignore(ctx, rules)
}

func (c *Live) ignore(ctx context.Context, rules []string) error {
	if len(rules) == 0 {
		return nil
	}
	file := path.Join(guest.Home, usergit.IgnoreFile)
	old, err := c.Guest.Read(ctx, file, 0, maxIgnores)
	if err != nil && !protocol.IsKind(err, protocol.KindNotFound) {
		return err
	}
	text := string(old.Data)
	present := map[string]bool{}
	parts := strings.Split(text, usergit.EndOfUsersRules)
	for line := range strings.SplitSeq(parts[len(parts)-1], "\n") {
		present[line] = true
	}
	var more strings.Builder
	for _, rule := range rules {
		if !present[rule] {
			more.WriteString(rule + "\n")
		}
	}
	if text != "" && !strings.HasSuffix(text, "\n") {
		text += "\n"
	}
	_, err = c.Guest.Write(ctx, file, strings.NewReader(text+more.String()))
	return err
}

// copyUncommitted makes the user's changed files the same inside, all unstaged.
func (c *Live) copyUncommitted(ctx context.Context, names []string) error {
	root, err := os.OpenRoot(c.Tree)
	if err != nil {
		return err
	}
	defer root.Close()
	var files []string
	for _, name := range names {
		info, err := root.Lstat(name)
		if strings.HasSuffix(name, "/") || slices.ContainsFunc(c.Repos, func(r Repo) bool { return r.Path == name }) {
			c.warn("%s is a repository of its own, so its changes are not brought along", name)
			continue
		}
		if err == nil && !info.IsDir() {
			files = append(files, name)
		}
		// What was there goes first, since a file may have become a directory or the reverse.
		if _, err := c.Guest.Stat(ctx, path.Join(c.Workspace, name)); err == nil {
			if err := c.Guest.Remove(ctx, path.Join(c.Workspace, name), true); err != nil {
				return err
			}
		}
	}
	return c.Guest.CopySome(ctx, root, files, c.Workspace)
}

// copyUntracked copies the files that git does not bring but the work needs.
func (c *Live) copyUntracked(ctx context.Context, names []string) error {
	if len(names) == 0 {
		return nil
	}
	root, err := os.OpenRoot(c.Tree)
	if err != nil {
		return err
	}
	defer root.Close()
	c.Copied, c.Untracked = true, names
	if err := c.Guest.CopySome(ctx, root, names, c.Workspace); err != nil {
		return err
	}
	// A risky file that was copied must be older than Populated, and whatever the sandbox writes must be newer.
	if spec := c.WatchSpec(); slices.ContainsFunc(names, func(name string) bool { return spec.Reason(name, false) != "" }) {
		c.Populated = time.Now()
		time.Sleep(clockTick)
	}
	if !c.ComesFromProject() {
		return nil
	}
	status, err := c.inside(c.Repos[0]).Status(ctx)
	if errors.Is(err, git.ErrNotInside) {
		return nil
	}
	if err != nil {
		return err
	}
	showing := slices.DeleteFunc(status.Untracked, func(name string) bool {
		_, copied := slices.BinarySearch(names, name)
		return !copied
	})
	// The others are ignored by the project's rules, which the sandbox may drop. Git tries every rule on every file, hence the bound.
	nearest := slices.SortedStableFunc(slices.Values(names), func(a, b string) int { return strings.Count(a, "/") - strings.Count(b, "/") })
	return c.IgnorePaths(ctx, slices.Compact(slices.Sorted(slices.Values(append(showing, nearest[:min(len(nearest), maxIgnoredCopies)]...)))))
}

// filesToCopy returns what the globs and .worktreeinclude name, sorted.
func (c *Host) filesToCopy(ctx context.Context, globs []string) ([]string, error) {
	if !c.ComesFromProject() {
		return fileset.Find(c.Tree, globs, nil)
	}
	includes, err := c.includeRules()
	if err != nil {
		return nil, err
	}
	if len(globs) == 0 && len(includes) == 0 {
		return nil, nil
	}
	tree, err := c.userTree(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	if len(includes) > 0 {
		if names, err = tree.Fields(ctx, append([]string{"ls-files", "-z", "--others", "--ignored"}, includes...)...); err != nil {
			return nil, fmt.Errorf("read %s: %w", includeFile, err)
		}
	}
	for _, glob := range globs {
		found, err := fileset.FindUntracked(ctx, tree, glob)
		if err != nil {
			return nil, err
		}
		if len(found) == 0 {
			c.warn("no untracked file matches %s, so none is copied", glob)
		}
		names = append(names, found...)
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return strings.HasSuffix(name, "/") }), nil
}

// UsersFiles lists the untracked files in a shared tree that a sandbox with another checkout would have been given.
func (c *Host) UsersFiles(ctx context.Context, o protocol.Options) ([]string, error) {
	names, err := c.filesToCopy(ctx, o.Copy)
	return withoutHidden(names, o), err
}

// withoutHidden returns names without what is hidden or private.
func withoutHidden(names []string, o protocol.Options) []string {
	globs := slices.Concat(o.Hide, o.Private)
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return fileset.Covers(globs, name) })
}

// cloneIn makes a repository inside from one on the host. History is streamed
// through the guest, so the sandbox owns its objects and needs no mount.
func (c *Live) cloneIn(ctx context.Context, i int) error {
	r := c.Repos[i]
	c.Caller.Progress("copying the history of "+filepath.Base(r.Tree), 0)
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return err
	}
	branch := c.branchOf(r)
	if !c.ComesFromProject() && !r.Submodule {
		if branch, err = h.At(project.At(r.Tree).GitDir, "").Branch(ctx); err != nil {
			return err
		}
	}
	seed, err := hostrepo.NewSeed(ctx, h, r.Tree, r.Base)
	if err != nil {
		return err
	}
	if err := seed.AddRefs(ctx, h, r.Base, branch, c.Target); err != nil {
		return err
	}
	if err := c.seedPool(ctx, h, i, seed); err != nil {
		return err
	}
	_, err = review.RunTool(ctx, c.Guest, "mkdir", "-p", r.GitDir+"/objects/info", r.GitDir+"/refs/heads", r.GitDir+"/hooks")
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(seed.Files)) {
		if _, err := c.Guest.Write(ctx, path.Join(r.GitDir, name), strings.NewReader(seed.Files[name])); err != nil {
			return err
		}
	}
	if err := h.Send(ctx, c.inside(r), seed.Tips, nil); err != nil {
		return err
	}
	if err := c.sendLFS(ctx, h, r, r.Base); err != nil {
		return err
	}
	return c.inside(r).Run(ctx, "-c", "checkout.workers=0", "read-tree", "--reset", "-u", r.Base)
}

// cloneURL clones the i-th repository from inside, through the sandbox's own network.
func (c *Live) cloneURL(ctx context.Context, i int, addresses []string) error {
	r := &c.Repos[i]
	c.Copied = true
	address := addresses[slices.IndexFunc(addresses, func(address string) bool { return repoName(address) == r.Path })]
	c.Caller.Progress("cloning "+address, 0)
	err := git.Inside(c.Guest, c.Workspace).Run(ctx, "clone", "--quiet", "--recurse-submodules", "--", address, r.Path)
	if err != nil {
		return cloneError(address, err)
	}
	if r.Base, err = c.inside(*r).Commit(ctx, "HEAD"); err != nil {
		return err
	}
	return c.Save(c.State)
}

// allowAdvice matches the proxy's advice. It has to be replaced, because it names a sandbox that is gone after a failed create.
var allowAdvice = lazy.Regexp("; the user can allow it with `berth net allow \\S+ (\\S+)`")

func cloneError(address string, err error) error {
	failure := protocol.Errorf(protocol.KindFailed, "clone %s: %v", address, err)
	advice := allowAdvice().FindStringSubmatch(err.Error())
	switch parsed, parseErr := url.Parse(address); {
	case advice != nil:
		return protocol.Errorf(protocol.KindFailed, "clone %s: %s", address, strings.Replace(err.Error(), advice[0], ";", 1)).
			WithHint("`--allow %s` opens it", advice[1])
	case strings.Contains(failure.Error(), "could not read Username") && parseErr == nil && parsed.Scheme == "https":
		return failure.WithHint("`--git-credential %s` lends your credential", parsed.Host)
	case strings.Contains(failure.Error(), "Permission denied (publickey"):
		return failure.WithHint("`--ssh-agent` lends your SSH agent")
	}
	return fmt.Errorf("clone %s: %w", address, err)
}

func (c *Host) addRemote(ctx context.Context) error {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	return c.remote().Add(ctx, h, append(slices.Clone(c.UploadPack), c.ID))
}
