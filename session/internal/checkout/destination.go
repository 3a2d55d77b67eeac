package checkout

import (
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
)

func (c *Host) landingIn(h *git.Host) landing.Destination {
	to := landing.Destination{Host: h, Sandbox: c.Name, ID: c.ID, OwnDir: c.Dir, IsSandboxTree: c.IsSandboxTree, Sharing: c.Sharing}
	if h.Dir == c.CommonDir {
		to.Tree = c.Tree
	}
	to.Save = func(intent landing.Intent, done bool) error {
		return c.editWhole(func(s *State) {
			s.Landings = slices.DeleteFunc(slices.Clone(s.Landings), func(other landing.Intent) bool { return other.Tree == intent.Tree })
			if !done {
				s.Landings = append(s.Landings, intent)
			} else if intent.Record != "" {
				s.setApplied(intent.Repo, intent.Record)
			}
		})
	}
	return to
}

// intentPath names a repository in a landing's intent. That of a task has its absolute path, since any view may finish the landing.
func (c *Host) intentPath(r Repo) string {
	if c.task == nil {
		return r.Path
	}
	return c.TreeOf(r)
}

// setApplied gives the repository with an intentPath a new record of applies.
func (s *State) setApplied(repo, record string) {
	within := func(dir string, repos []Repo) []Repo {
		repos = slices.Clone(repos)
		for i, r := range repos {
			if path.Join(dir, r.Path) == repo {
				repos[i].Applied = record
			}
		}
		return repos
	}
	s.Repos, s.Tasks = within("", s.Repos), slices.Clone(s.Tasks)
	for i, t := range s.Tasks {
		s.Tasks[i].Repos = within(t.Dir, t.Repos)
	}
}

// RecoverLandings ends those that were cut short. One that has not finished by itself is undone.
func (c *Host) RecoverLandings(ctx context.Context) error {
	for _, intent := range c.Landings {
		if !fileset.Exists(intent.CommonDir) {
			continue
		}
		h, err := c.open(ctx, intent.CommonDir)
		if err != nil {
			return err
		}
		undone, err := c.landingIn(h).Recover(ctx, intent)
		if err != nil {
			return fmt.Errorf("undo the landing in %s that was cut short: %w", intent.Tree, err)
		}
		if undone {
			c.warn("the landing of %s in %s was cut short, and has been undone", c.Name, intent.Tree)
		}
	}
	return nil
}
