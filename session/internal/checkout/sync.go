package checkout

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// refFiles lists the host files of which one changes whenever a tip moves on either side, or a released branch becomes free.
func (c *Host) refFiles() (files []string) {
	if c.followsBranch() {
		files = append(files, filesIn(c.CommonDir, "packed-refs", "reftable/tables.list", git.Heads+c.Branch)...)
	}
	if c.isReleased() {
		for _, dir := range hostrepo.GitDirs(c.CommonDir) {
			files = append(files, filesIn(dir, "HEAD", "reftable/tables.list", "rebase-merge", "rebase-apply", "BISECT_START")...)
		}
	}
	for i, r := range c.Repos {
		if c.HasWorktree() {
			files = append(files, filesIn(c.ownPath("git", i), "HEAD", "logs/HEAD", "packed-refs", git.Heads+c.InsideBranch)...)
			files = append(files, filesIn(r.entry(), "HEAD", "reftable/tables.list")...)
		}
	}
	return files
}

func filesIn(dir string, names ...string) []string {
	for i, name := range names {
		names[i] = filepath.Join(dir, name)
	}
	return names
}

// followsBranch reports whether Sync keeps Branch on the host and InsideBranch at one commit.
func (s State) followsBranch() bool { return s.HasWorktree() || s.isReleased() }

// Stamp differs from its last value whenever Sync may have work, and is "" if it never has. It runs no git.
// The host cannot see a clone's refs, so the stamp of one with a released branch differs at every call.
func (c *Host) Stamp() string {
	if c.isReleased() && !c.FilesOnHost() {
		return rand.Text()
	}
	return stamp(c.refFiles())
}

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
		// Sync itself writes in a reftable. With a stamp that always differs, each pass would cause the next.
		dir := filepath.Dir(file)
		selfTriggering := !c.FilesOnHost() && filepath.Base(dir) == "reftable"
		if !selfTriggering && fileset.IsDir(dir) && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// Sync carries commits to whichever side does not have them, and returns notes on what it had to leave for the user.
// Unless the user asked for it, a commit that adds a gitlink is held back: once that is in the
// host's index, a plain `git status` there obeys the nested repository's config.
func (c *Live) Sync(ctx context.Context, asked bool) (notes []string, err error) {
	s := syncer{Live: c, asked: asked}
	err = s.syncAll(ctx)
	return s.notes, err
}

// syncer is one pass of Sync.
type syncer struct {
	*Live
	asked bool
	notes []string
	// conflict is set if the sandbox does not hold what the user has committed.
	conflict error
	// wroteFiles says that the sandbox has followed the released branch.
	wroteFiles bool
}

// refPair is a ref on the host and one in the sandbox that are kept at the same commit.
type refPair struct {
	repo    Repo
	host    *git.Host
	outside git.Repo
	// marker is the host's ref for the commit at which both last stood.
	marker, hostRef, insideRef string
	// ownFiles says that the sandbox's files do not move with hostRef. Otherwise the two sides share their files.
	ownFiles bool
	// last, ours and theirs are the commits of marker, hostRef and insideRef.
	last, ours, theirs string
}

// syncAll keeps a worktree in step with the sandbox, and the sandbox with a released branch.
func (s *syncer) syncAll(ctx context.Context) error {
	if err := s.rejoinHost(ctx); err != nil {
		return err
	}
	if err := s.syncWorktrees(ctx); err != nil || !s.isReleased() {
		return err
	}
	h, err := s.open(ctx, s.CommonDir)
	if err != nil {
		return err
	}
	err = s.syncPair(ctx, refPair{
		repo: s.Repos[0], host: h, outside: h.Repo, ownFiles: true,
		marker: s.pins().Synced(0), hostRef: git.Heads + s.Branch, insideRef: git.Heads + s.InsideBranch,
	})
	if err != nil || !s.wroteFiles {
		return err
	}
	return s.syncWorktrees(ctx)
}

func (s *syncer) syncWorktrees(ctx context.Context) error {
	if !s.HasWorktree() {
		return nil
	}
	// A commit in a submodule arrives before the one that points to it.
	for i, r := range slices.Backward(s.Repos) {
		h, err := s.open(ctx, r.CommonDir)
		if err != nil {
			return err
		}
		p := refPair{repo: r, host: h, outside: h.At(r.entry(), ""), marker: s.pins().Synced(i), hostRef: "HEAD", insideRef: "HEAD"}
		switch {
		case r.Submodule:
		case !s.isReleased():
			p.hostRef, p.insideRef = git.Heads+s.Branch, git.Heads+s.InsideBranch
		case s.worktreeIsElsewhere(ctx, h):
			continue
		default:
			p.marker, p.insideRef = s.pins().SyncedHead(), git.Heads+s.InsideBranch
		}
		if err := s.syncPair(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

func (s *syncer) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(s.notes, note) {
		s.notes = append(s.notes, note)
	}
}

func (s *syncer) noteConflict(conflict *protocol.Error) {
	s.conflict = conflict
	s.note("%s; %s", conflict.Message, conflict.Hint)
}

func (s *syncer) syncPair(ctx context.Context, p refPair) (err error) {
	var lastErr, oursErr error
	p.last, lastErr = p.outside.Commit(ctx, p.marker)
	p.ours, oursErr = p.outside.Commit(ctx, p.hostRef)
	p.theirs, err = s.inside(p.repo).Commit(ctx, p.insideRef)
	if errors.Is(err, git.ErrNotInside) {
		return nil
	}
	if err := errors.Join(lastErr, oursErr, err); err != nil {
		return err
	}
	if p.ours == "" && p.last != "" && p.hostRef == git.Heads+s.Branch {
		if err := s.followRename(ctx, &p); err != nil {
			return err
		}
	}
	// A branch that one side has deleted has nothing to follow, but a released one is made again for new commits.
	hostMoved, insideMoved := p.ours != p.last && p.ours != "", p.theirs != p.last
	if p.theirs == "" || p.ours == "" && !p.ownFiles || !hostMoved && !insideMoved {
		return nil
	}
	if insideMoved {
		if err := s.receive(ctx, p.host, p.repo, []string{p.theirs}, []string{p.last, p.ours}); err != nil {
			return err
		}
	}
	if p.ours == p.theirs {
		return setRef(ctx, p.outside, p.marker, p.ours)
	}
	outward, inward := !hostMoved, !insideMoved
	if hostMoved && insideMoved {
		if outward, inward, err = p.direction(ctx); err != nil {
			return err
		}
	}
	if outward {
		return s.moveHost(ctx, p)
	}
	if err := s.send(ctx, p.host, p.repo, p.ours); err != nil {
		return err
	}
	if inward {
		return s.moveInside(ctx, p)
	}
	return s.keepBoth(ctx, p)
}

// followRename is for a branch that the host no longer has.
func (s *syncer) followRename(ctx context.Context, p *refPair) (err error) {
	renamed := hostrepo.RenamedTo(ctx, p.host, s.Branch)
	if renamed == "" || renamed == s.Target || slices.Contains(s.Branches, git.Heads+renamed) {
		if !p.ownFiles {
			s.note("your repository has lost the branch %s, so the commits of %s stay inside; `git branch %s %.12s` brings it back",
				s.Branch, s.Name, shellWords(s.Branch), p.last)
		}
		return nil
	}
	// The user has chosen the name, so the branch is no longer berth's to delete.
	s.Branch, s.OwnBranch, p.hostRef = renamed, false, git.Heads+renamed
	if err := s.Save(s.State); err != nil {
		return err
	}
	p.ours, err = p.outside.Commit(ctx, p.hostRef)
	return err
}

// direction tells which side has taken in the other's commits, when both have moved. It may be neither.
func (p refPair) direction(ctx context.Context) (outward, inward bool, err error) {
	inward, err = p.host.IsAncestor(ctx, p.theirs, p.ours)
	if inward || err != nil {
		return false, inward, err
	}
	outward, err = p.host.IsAncestor(ctx, p.ours, p.theirs)
	if !outward || !p.ownFiles || p.last == "" {
		return outward, false, err
	}
	// If the user took commits off the end of the branch, a sandbox that built on those must not bring them back.
	if rewound, err := p.host.IsAncestor(ctx, p.ours, p.last); !rewound {
		return err == nil, false, err
	}
	fork, err := p.host.ID(ctx, "merge-base", p.last, p.theirs)
	return fork == p.ours, false, err
}

func (s *syncer) moveHost(ctx context.Context, p refPair) error {
	var busy error
	if p.ownFiles {
		busy = hostrepo.CheckFree(ctx, p.host, s.Branch, s.Tree)
	} else if p.hostRef != "HEAD" {
		busy = hostrepo.CheckMovable(p.host, s.Branch)
	}
	if protocol.IsKind(busy, protocol.KindBusy) {
		s.note("%v, so the commits of %s wait", busy, s.Name)
		return nil
	}
	if busy != nil {
		return busy
	}
	if s.HasWorktree() && !s.asked {
		differences, err := p.host.Differences(ctx, cmp.Or(p.ours, p.last), p.theirs)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(differences, git.Difference.AddsGitlink); i >= 0 {
			s.note("a commit in %s adds the nested repository %s, whose config your git would obey; "+
				"look at it, then `berth fetch %[1]s` brings the commit", s.Name, differences[i].Path)
			return nil
		}
	}
	if !p.ownFiles {
		if err := moveIndex(ctx, p.outside, p.hostRef, p.ours, p.theirs); err != nil {
			return err
		}
	}
	return p.outside.UpdateRefs(ctx, "sync with "+s.Name, git.Set(p.marker, p.theirs), git.Move(p.hostRef, p.ours, p.theirs))
}

// moveInside moves the index and files before the ref, because doing that twice is harmless.
func (s *syncer) moveInside(ctx context.Context, p refPair) (err error) {
	inside := s.inside(p.repo)
	if p.ownFiles {
		err = s.moveFiles(ctx, p)
	} else {
		err = moveIndex(ctx, inside, p.insideRef, p.theirs, p.ours)
	}
	if protocol.IsKind(err, protocol.KindConflict) {
		s.noteConflict(protocol.AsError(err))
		return nil
	}
	if err != nil {
		return err
	}
	if err := inside.UpdateRefs(ctx, "sync with "+s.Name, git.Move(p.insideRef, p.theirs, p.ours)); err != nil {
		return err
	}
	s.wroteFiles = s.wroteFiles || p.ownFiles
	return setRef(ctx, p.outside, p.marker, p.ours)
}

// moveIndex moves the index from one commit to another, if ref is checked out. What is staged at other paths stays.
func moveIndex(ctx context.Context, side git.Repo, ref, from, to string) error {
	branch, err := side.Branch(ctx)
	if err != nil || ref != "HEAD" && ref != git.Heads+branch {
		return err
	}
	err = side.Run(ctx, "read-tree", "-i", "-m", from, to)
	if err == nil || isLocked(err) {
		return err
	}
	// Git refuses if a path that the commits change is staged too. The commit was made from the same file, and is the later word.
	differences, err := side.Differences(ctx, from, to)
	if err != nil {
		return err
	}
	_, files := git.Sides(differences)
	return side.SetIndex(ctx, files, to)
}

// LockedFile returns the lock file of git's that an error is about, or "".
func LockedFile(err error) string {
	if match := lockedFile().FindStringSubmatch(err.Error()); match != nil {
		return match[1]
	}
	return ""
}

var lockedFile = lazy.Regexp(`Unable to create '(/.*\.lock)': File exists`)

func isLocked(err error) bool { return strings.Contains(err.Error(), "index.lock") }

// keepBoth gives each side a ref for the other's tip.
func (s *syncer) keepBoth(ctx context.Context, p refPair) error {
	if err := s.remote().CheckFree(p.host); err != nil {
		return err
	}
	name, isBranch := strings.CutPrefix(p.hostRef, git.Heads)
	if !isBranch {
		name = "detached"
	}
	if err := setRef(ctx, p.outside, s.remote().Prefix()+name, p.theirs); err != nil {
		return err
	}
	if err := setRef(ctx, s.inside(p.repo), "refs/remotes/host/"+name, p.ours); err != nil {
		return err
	}
	other := "host/" + name + " inside"
	if p.ownFiles {
		other = fmt.Sprintf("drop the sandbox's new commits with `berth exec %s -- git reset --keep host/%s`", s.Name, name)
	}
	s.noteConflict(protocol.Errorf(protocol.KindConflict, "%s has moved both on the host and in %s, and both tips are kept",
		filepath.Join(p.repo.Path, name), s.Name).WithHint("merge %s/%s on the host, or %s", s.Remote, name, other))
	return nil
}

func setRef(ctx context.Context, repo git.Repo, ref, id string) error {
	return repo.UpdateRefs(ctx, "sync", git.Set(ref, id))
}
