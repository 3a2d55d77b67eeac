package checkout

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/signing"
)

// maxSigned bounds the signed copies that a sandbox's state remembers.
const maxSigned = 100

// signer is nil if the user does not sign commits in the tree that they are in.
func (l *lander) signer(ctx context.Context) (*signing.Signer, error) {
	c := l.live
	settings, err := l.main.host.SettingsAt(ctx, project.At(l.userTree).GitDir)
	if err != nil {
		return nil, err
	}
	signer, err := signing.New(c.Caller, l.userTree, settings, func() error { return c.CheckConfig(false) })
	l.signs = signer != nil
	return signer, err
}

// signedHead returns the sandbox's last commit as it is to land, which the user's repository then has. except are arguments
// of `git rev-list` for commits that must stay as they are, beside those of the target and of the host's other refs.
// The refs in a sandbox have no say, or it could choose what gets signed.
func (l *lander) signedHead(ctx context.Context, signer *signing.Signer, except ...string) (string, error) {
	c, p := l.live, l.main
	if signer == nil {
		return p.Head, nil
	}
	history := signing.History{Head: p.Head, Earlier: c.Signed, Landed: p.Target}
	history.Except = slices.Concat(except, strings.Fields(p.Target), l.otherRefs())
	// A branch that a sandbox has taken over may have come with other people's commits, and they can commit in a shared tree at any time.
	history.Mixed = append(strings.Fields(p.Origin), c.allSeeds(ctx)...)
	if c.SharesUserTree() {
		history.Mixed = []string{p.Head}
	}
	if l.onTarget {
		history.Landed = p.Base // Target follows the upstream, which a shared sandbox can move
	}
	var err error
	if history.Scratch, err = c.TempDir(); err != nil {
		return "", err
	}
	defer os.RemoveAll(history.Scratch)
	c.Caller.Progress("signing", 0)
	l.signing, err = signer.Sign(ctx, p.Git, history)
	head := l.signing.Head
	if err != nil || head == p.Head {
		return head, err
	}
	return head, p.host.Keep(ctx, *p.Overlay, []string{head}, p.Target, p.Head)
}

// otherRefs returns arguments of `git rev-list` for the host's tags, remotes and branches, without those of sandboxes.
func (l *lander) otherRefs() []string {
	c := l.live
	own := append([]string{"berth/*", c.Kept.Name}, c.Branches...)
	if c.SharesUserTree() {
		own = append(own, l.main.State.Branch)
	} else if c.followsBranch() {
		own = append(own, c.Branch)
	}
	args := []string{"--tags", "--exclude=berth-*", "--remotes"}
	for _, branch := range own {
		if branch != "" {
			args = append(args, "--exclude="+strings.TrimPrefix(branch, git.Heads))
		}
	}
	return append(args, "--branches")
}

// reportSigning tells a user who signs which commits a landing has replaced, and which it has left without their signature.
func (l *lander) reportSigning() {
	if !l.signs {
		return
	}
	c := l.live
	if n := l.signing.Replaced; n > 0 {
		c.warn("signing replaced %s of %s, so the ids have changed", countCommits(n), c.Name)
	}
	if n := l.signing.Unsigned; n > 0 {
		c.warn("berth left %s without your signature, since it rewrites nothing that another branch, a tag, a remote "+
			"or someone else's commit holds", countCommits(n))
	}
	for _, p := range l.landingParts() {
		if p != l.main && len(p.Commits) > 0 {
			c.warn("berth does not sign in submodules, and left %s in %s unchanged", countCommits(len(p.Commits)), p.Path)
		}
	}
}

func countCommits(n int) string {
	if n == 1 {
		return "1 commit"
	}
	return fmt.Sprint(n, " commits")
}

// adoptSigned puts the sandbox's branch on the signed copy of its last commit, so that both sides have one history. No file changes.
// It fails if the sandbox has committed meanwhile, and the next landing then builds on the copy.
func (l *lander) adoptSigned(ctx context.Context, head string) error {
	c, p := l.live, l.main
	if head == p.Head || head == "" {
		return nil
	}
	c.Signed = append(slices.Clone(c.Signed[max(0, len(c.Signed)-maxSigned+1):]), signing.Copy{Of: p.Head, Signed: head})
	if err := c.Save(c.State); err != nil {
		return err
	}
	if !c.SharesUserTree() {
		if err := c.send(ctx, p.host, p.Repo, head); err != nil {
			return err
		}
	}
	if err := c.inside(p.Repo).UpdateRefs(ctx, "sign", git.Move("HEAD", p.Head, head)); err != nil {
		return err
	}
	_, err := c.fetch(ctx, false, l.lands)
	return err
}

// adoptLanded is adoptSigned once the work has landed, when nothing can fail any more.
func (l *lander) adoptLanded(ctx context.Context, head string) {
	if err := l.adoptSigned(ctx, head); err != nil {
		l.live.warn("what landed is signed, and %s keeps its unsigned commits: %v", l.live.Name, err)
	}
}

// replacedBySigned lists the commits whose signed copies have taken their place, as `git rev-list --stdin` leaves them out.
func (s State) replacedBySigned() (lines string) {
	for _, replaced := range s.Signed {
		lines += "^" + replaced.Of + "\n"
	}
	return lines
}
