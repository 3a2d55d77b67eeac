package checkout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/project"
)

// cloneIn makes a repository inside from one on the host. History is streamed
// through the guest, so the sandbox owns its objects and needs no mount.
func (c *Live) cloneIn(ctx context.Context, r Repo) error {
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
	s, err := c.seed(ctx, h, r, branch)
	if err != nil {
		return err
	}
	var u git.Updates
	c.pinSeeded(&u, s.tips)
	if err := u.Apply(ctx, h.Repo, "create "+c.Name); err != nil {
		return err
	}
	if _, err := c.runTool(ctx, "mkdir", "-p", r.GitDir+"/objects/info", r.GitDir+"/refs/heads", r.GitDir+"/hooks"); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		if _, err := c.Guest.Write(ctx, path.Join(r.GitDir, name), strings.NewReader(s.files[name])); err != nil {
			return err
		}
	}
	if err := h.Send(ctx, c.inside(r), s.tips, nil); err != nil {
		return err
	}
	if err := c.sendLFS(ctx, h, r, r.Base); err != nil {
		return err
	}
	return c.inside(r).Run(ctx, "-c", "checkout.workers=0", "read-tree", "--reset", "-u", r.Base)
}

// addRemote lets a plain `git fetch` reach a clone. The URL is a path, so git
// needs no helper and no protocol setting; it hands that path to berth's command.
func (c *Host) addRemote(ctx context.Context) error {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	if err := c.checkRemoteFree(h); err != nil || c.ownsRemote(h) {
		return err
	}
	var command []string
	for _, word := range append(slices.Clone(c.UploadPack), c.ID) {
		command = append(command, backends.ShellQuote(word))
	}
	key := "remote." + c.Remote + "."
	return h.AddSection(ctx, git.Config{
		{key + "url", c.Dir}, {key + "uploadpack", strings.Join(command, " ")}, {key + "fetch", "+" + git.Heads + "*:" + c.trackingPrefix() + "*"},
		// `git fetch --all` should not start every stopped sandbox.
		{key + "tagOpt", "--no-tags"}, {key + "skipDefaultUpdate", "true"},
	})
}

func (c *Host) ownsRemote(h *git.Host) bool {
	return h.Config.Get("remote."+c.Remote+".url") == c.Dir
}

func (c *Host) checkRemoteFree(h *git.Host) error {
	if slices.Contains(h.Config.Subsections("remote"), c.Remote) && !c.ownsRemote(h) {
		return protocol.Errorf(protocol.KindAlreadyExists, "the repository has a remote named %s already", c.Remote).
			WithHint("choose another name for the sandbox, or remove that remote")
	}
	return nil
}

// planRepos plans the repositories of a mountless sandbox, each in a directory of its name.
func (c *Host) planRepos(ctx context.Context, addresses []string) error {
	for _, address := range addresses {
		r := Repo{Path: repoName(address)}
		switch {
		case withoutCredentials(address) != address:
			return protocol.Errorf(protocol.KindRefused, "the URL of %s holds a credential, which the sandbox would keep", withoutCredentials(address))
		case !filepath.IsLocal(r.Path) || r.Path == "." || r.Path == ".git" || address[0] == '-':
			return protocol.Errorf(protocol.KindInvalidParams, "%q is not the URL or path of a repository", address)
		case slices.ContainsFunc(c.Repos, func(other Repo) bool { return other.Path == r.Path }):
			return protocol.Errorf(protocol.KindInvalidParams, "two repositories are named %s", r.Path).WithHint("clone one of them yourself, inside")
		case filepath.IsAbs(address):
			if err := c.planLocalRepo(ctx, r, address); err != nil {
				return err
			}
		default:
			r.GitDir = path.Join(c.dir(r), ".git")
			c.Repos = append(c.Repos, r)
		}
	}
	return nil
}

func repoName(address string) string {
	address = strings.TrimSuffix(strings.TrimRight(address, "/"), "/.git")
	return strings.TrimSuffix(address[strings.LastIndexAny(address, "/:")+1:], ".git")
}

func (c *Host) planLocalRepo(ctx context.Context, r Repo, dir string) error {
	resolved, err := filepath.EvalSymlinks(strings.TrimSuffix(dir, "/.git"))
	at := project.At(resolved)
	if err != nil || at.GitDir == "" {
		return protocol.Errorf(protocol.KindNotFound, "%s is not a git repository", dir)
	}
	h, err := c.open(ctx, at.CommonDir)
	if err := errors.Join(err, c.checkOwned(at)); err != nil {
		return err
	}
	if r.Base, err = h.At(at.GitDir, "").Commit(ctx, "HEAD"); err != nil || r.Base == "" {
		return errors.Join(err, protocol.Errorf(protocol.KindNotFound, "%s has no commit at its HEAD", dir))
	}
	return c.planRepo(ctx, r, at)
}

// cloneURL clones the i-th repository from inside, through the sandbox's own network.
func (c *Live) cloneURL(ctx context.Context, i int, addresses []string) error {
	r := &c.Repos[i]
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

// allowAdvice is the proxy's, which names a sandbox that a failed create does not leave.
var allowAdvice = lazy.Regexp("; the user can allow it with `berth net allow \\S+ (\\S+)`")

func cloneError(address string, err error) error {
	failure := protocol.Errorf(protocol.KindFailed, "clone %s: %v", address, err)
	advice := allowAdvice().FindStringSubmatch(err.Error())
	switch parsed, parseErr := url.Parse(address); {
	case advice != nil:
		return protocol.Errorf(protocol.KindFailed, "clone %s: %s", address, strings.Replace(err.Error(), advice[0], ";", 1)).WithHint("`--allow %s` opens it", advice[1])
	case strings.Contains(failure.Error(), "could not read Username") && parseErr == nil && parsed.Scheme == "https":
		return failure.WithHint("`--git-credential %s` lends your credential", parsed.Host)
	case strings.Contains(failure.Error(), "Permission denied (publickey"):
		return failure.WithHint("`--ssh-agent` lends your SSH agent")
	}
	return fmt.Errorf("clone %s: %w", address, err)
}
