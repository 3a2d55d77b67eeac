package checkout

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/session/internal/git"
)

// refFiles lists the host files, the private ones among them, of which one changes whenever a tip moves on either side.
func (c *Host) refFiles() (files []string) {
	if !c.HasWorktree() {
		return nil
	}
	for i, r := range c.Repos {
		for dir, names := range map[string][]string{
			c.own("git", i): {"HEAD", "logs/HEAD", "packed-refs", git.Heads + c.InsideBranch},
			r.GitDir:        {"HEAD", "reftable/tables.list"},
			r.CommonDir:     {"packed-refs", "reftable/tables.list", git.Heads + c.Branch},
		} {
			for _, name := range names {
				files = append(files, filepath.Join(dir, name))
			}
		}
	}
	slices.Sort(files)
	return files
}

// Stamp differs from its last value whenever Sync may have work. It runs no git.
func (c *Host) Stamp() string { return stamp(c.refFiles()) }

func stamp(files []string) string {
	var stamp strings.Builder
	for _, file := range files {
		if info, err := os.Lstat(file); err == nil {
			fmt.Fprint(&stamp, info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano())
		}
		stamp.WriteByte(';')
	}
	return stamp.String()
}

// RefDirs lists the directories in which something is made or removed when Stamp changes.
func (c *Host) RefDirs() (dirs []string) {
	for _, file := range c.refFiles() {
		if dir := filepath.Dir(file); isDir(dir) && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// Sync carries a worktree's commits to whichever side lacks them, and returns
// what it had to leave for the user. The two sides share their files, so only a
// ref and an index move. Unless the user asked for it, a new gitlink is held back:
// once that is in the host's index, a plain `git status` there obeys the nested repository's config.
func (c *Live) Sync(ctx context.Context, asked bool) (notes []string, err error) {
	if !c.HasWorktree() {
		return nil, nil
	}
	// A commit in a submodule arrives before the one that points to it.
	for i, r := range slices.Backward(c.Repos) {
		h, err := c.host(ctx, r.CommonDir)
		if err != nil {
			return notes, err
		}
		s := syncing{Live: c, repo: r, host: h, outside: h.At(r.GitDir, ""), marker: c.synced(i), hostRef: "HEAD", insideRef: "HEAD"}
		if !r.Submodule {
			s.hostRef, s.insideRef = git.Heads+c.Branch, git.Heads+c.InsideBranch
		}
		note, err := s.run(ctx, asked)
		if err != nil {
			return notes, err
		}
		if note != "" {
			notes = append(notes, note)
		}
	}
	return notes, nil
}

type syncing struct {
	*Live
	repo    Repo
	host    *git.Host
	outside git.Repo
	// marker is the host's ref for where both last stood.
	marker, hostRef, insideRef string
}

func (s syncing) run(ctx context.Context, asked bool) (note string, err error) {
	last, lastErr := s.outside.Commit(ctx, s.marker)
	ours, oursErr := s.outside.Commit(ctx, s.hostRef)
	theirs, theirsErr := s.inside(s.repo).Commit(ctx, s.insideRef)
	if errors.Is(theirsErr, git.ErrNotInside) {
		return "", nil
	}
	// A branch that one side has deleted has nothing to follow.
	if err := errors.Join(lastErr, oursErr, theirsErr); err != nil || ours == "" || theirs == "" || ours == last && theirs == last {
		return "", err
	}
	if theirs != last {
		if err := s.take(ctx, s.host, s.repo, []string{theirs}, []string{last, ours}); err != nil {
			return "", err
		}
	}
	var u git.Updates
	if s.pin(&u, ours); ours == theirs {
		u.Set(s.marker, ours)
	}
	if err := u.Apply(ctx, s.host.Repo, "sync"); err != nil || ours == theirs {
		return "", err
	}
	outward, inward := ours == last, theirs == last
	if !outward && !inward {
		if outward, err = s.host.IsAncestor(ctx, ours, theirs); err == nil && !outward {
			inward, err = s.host.IsAncestor(ctx, theirs, ours)
		}
	}
	switch {
	case err != nil:
		return "", err
	case outward:
		return s.moveHost(ctx, ours, theirs, asked)
	case inward:
		return "", s.moveInside(ctx, theirs, ours)
	default:
		return s.keepBoth(ctx, ours, theirs)
	}
}

func (s syncing) moveHost(ctx context.Context, from, to string, asked bool) (string, error) {
	if busy := checkMovable(s.host, s.Branch); busy != nil && !s.repo.Submodule {
		return busy.Error() + ", so the commits of " + s.Name + " wait", nil
	}
	differences, err := s.host.Differences(ctx, from, to)
	if err != nil {
		return "", err
	}
	for _, d := range differences {
		if d.New.Mode == git.ModeGitlink && d.Old.Mode != git.ModeGitlink && !asked {
			return fmt.Sprintf("a commit in %s adds the nested repository %s, whose config your git would obey; "+
				"look at it, then `berth fetch %s` brings the commit", s.Name, d.Path, s.Name), nil
		}
	}
	var u git.Updates
	u.Set(s.marker, to)
	return "", s.move(ctx, s.outside, &u, s.hostRef, from, to)
}

func (s syncing) moveInside(ctx context.Context, from, to string) error {
	if err := s.move(ctx, s.inside(s.repo), &git.Updates{}, s.insideRef, from, to); err != nil {
		return err
	}
	var u git.Updates
	u.Set(s.marker, to)
	return u.Apply(ctx, s.host.Repo, "sync")
}

// move moves a ref, and the index if that ref is checked out. The index goes
// first, because doing that twice is harmless. What is staged stays, if it can.
func (s syncing) move(ctx context.Context, side git.Repo, u *git.Updates, ref, from, to string) error {
	branch, err := side.Branch(ctx)
	if err == nil && (ref == "HEAD" || ref == git.Heads+branch) {
		if err = side.Run(ctx, "read-tree", "-i", "-m", from, to); err != nil && !strings.Contains(err.Error(), "index.lock") {
			err = side.Run(ctx, "read-tree", "-i", "--reset", to)
		}
	}
	if err != nil {
		return err
	}
	u.Move(ref, from, to)
	return u.Apply(ctx, side, "sync with "+s.Name)
}

func (s syncing) keepBoth(ctx context.Context, ours, theirs string) (string, error) {
	name := strings.TrimPrefix(s.hostRef, git.Heads)
	if s.repo.Submodule {
		name = "detached"
	}
	var outside, inside git.Updates
	outside.Set(s.tracking()+name, theirs)
	inside.Set("refs/remotes/host/"+name, ours)
	note := fmt.Sprintf("%s has moved both on the host and in %s, and both tips are kept; merge %s/%s on the host, or host/%[4]s inside",
		filepath.Join(s.repo.Path, name), s.Name, s.Remote, name)
	if err := s.checkRemoteFree(s.host); err != nil {
		return "", err
	}
	return note, errors.Join(outside.Apply(ctx, s.host.Repo, "sync"), inside.Apply(ctx, s.inside(s.repo), "sync"))
}

// take copies commits out of the sandbox, with their large files, and pins them.
func (c *Live) take(ctx context.Context, h *git.Host, r Repo, wants, known []string) error {
	if c.SharesUserTree() || len(wants) == 0 {
		return nil
	}
	known = slices.DeleteFunc(append(known, r.Base), func(id string) bool { return id == "" })
	if err := h.Receive(ctx, c.inside(r), wants, known); err != nil {
		return fmt.Errorf("fetch from %s: %w", c.Name, err)
	}
	var u git.Updates
	for _, id := range slices.Compact(slices.Sorted(slices.Values(wants))) {
		c.pin(&u, id)
	}
	return errors.Join(u.Apply(ctx, h.Repo, "fetch"), c.receiveLFS(ctx, h, r))
}
