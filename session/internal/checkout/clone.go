package checkout

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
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
	seed, err := hostrepo.NewSeed(ctx, h, r.Tree, r.Base)
	if err != nil {
		return err
	}
	if err := seed.AddRefs(ctx, h, r.Base, branch, c.Target); err != nil {
		return err
	}
	if err := c.pins().Seed(seed.Tips...).Apply(ctx, h.Repo, "create "+c.Name); err != nil {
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
