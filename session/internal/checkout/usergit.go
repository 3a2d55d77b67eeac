package checkout

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/usergit"
)

// UserGit works out what git in the sandbox is to have of the user's own. It is nil if the host has no git.
// A repository of the user's that has gone, or cannot be read, is left out.
func (c *Live) UserGit(ctx context.Context, access usergit.Access) (*usergit.Setup, error) {
	h, err := c.open(ctx, cmp.Or(c.CommonDir, c.Dir))
	if err != nil {
		h, err = c.open(ctx, c.Dir) // any directory will do to read the user's own config
	}
	if protocol.IsKind(err, protocol.KindUnavailable) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	b := &usergit.Sandbox{Access: access, Name: c.Name, Caller: c.Caller, Guest: c.Guest, Shared: c.SharesUserTree(), Given: c.GitCopies}
	b.Personal = h.Settings.Personal()
	for _, r := range c.Repos {
		if r.CommonDir == "" {
			b.URLs = append(b.URLs, r.URL)
		} else if own, err := c.userRepo(ctx, r); err == nil {
			b.Repos = append(b.Repos, own)
		}
	}
	return b.Plan(ctx), nil
}

func (c *Live) userRepo(ctx context.Context, r Repo) (own usergit.Repo, err error) {
	own = usergit.Repo{Tree: r.Tree, GitDir: r.CommonDir, InsideTree: c.TreeOf(r), InsideGitDir: r.GitDir}
	if at := project.At(r.Tree); at.CommonDir == r.CommonDir {
		own.GitDir = at.GitDir
	}
	own.CheckConfig = func() error {
		if r.CommonDir != c.CommonDir {
			return errors.New("only the project's config is followed")
		}
		return c.CheckConfig(false)
	}
	if own.Host, err = c.open(ctx, r.CommonDir); err == nil {
		own.Settings, err = own.Host.SettingsAt(ctx, own.GitDir)
	}
	return own, err
}

// InstallUserGit gives a new instance the user's git settings. That comes before it gets any file.
// isNew says that the sandbox has no commits of its own yet.
func (c *Live) InstallUserGit(ctx context.Context, setup *usergit.Setup, isNew bool) error {
	if err := setup.Install(ctx); err != nil {
		return err
	}
	c.smudging = setup.Smudging
	filters := slices.Compact(slices.Sorted(slices.Values(setup.Filters)))
	filters = slices.DeleteFunc(filters, func(name string) bool { return !isNew && !slices.Contains(c.Filters, name) })
	if slices.Equal(filters, c.Filters) {
		return nil
	}
	c.Filters = filters
	return c.Save(c.State)
}

// NoteUserGit records what the sandbox has been given.
func (c *Live) NoteUserGit(setup *usergit.Setup, given usergit.Digests) error {
	isSame := maps.EqualFunc(given, c.GitCopies, slices.Equal) && c.IgnoreFile == setup.HostIgnoreFile()
	c.GitCopies, c.IgnoreFile = given, setup.HostIgnoreFile()
	// A new sandbox's state is saved as its creation ends.
	if isSame || c.Unmade {
		return nil
	}
	return c.Save(c.State)
}

// smudge runs the user's filters on the files of a new checkout, which were written without them or before their scripts.
func (c *Live) smudge(ctx context.Context) error {
	for _, r := range c.Repos {
		if r.CommonDir == "" {
			continue
		}
		if err := usergit.Smudge(ctx, c.inside(r), c.smudging); err != nil {
			return err
		}
	}
	return nil
}

// warnOfUnsmudged names the files that a landing has written as git stores them, with the command that runs the user's filter.
// berth cannot run that itself, since it may call a script that has just landed.
func (c *Live) warnOfUnsmudged(ctx context.Context, p *part, tree string, edits []git.Difference) {
	_, files := git.Sides(edits)
	written := slices.DeleteFunc(files.Paths(), func(name string) bool { return !files[name].IsFile() })
	found, _ := usergit.NeedSmudging(ctx, p.Overlay.Merger, p.host.Config, c.Filters, written) // the landing is over either way
	for _, filter := range slices.Sorted(maps.Keys(found)) {
		names := shellWords(found[filter]...)
		c.warn("berth runs no filter on your machine, so %s is as git stores it; to run %s: "+
			"`(cd %s && git -c %s add -- %s && rm -- %[5]s && git checkout -- %[5]s)`",
			fileset.Summary(found[filter]), filter, shellWords(tree), shellWords("filter."+filter+".clean=cat"), names)
	}
}
