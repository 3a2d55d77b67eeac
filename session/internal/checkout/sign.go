package checkout

import (
	"context"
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
	return signing.New(c.Caller, l.userTree, settings, func() error { return c.CheckConfig(false) })
}

// signedHead returns the sandbox's last commit as it is to land, which the user's repository then has. except are arguments
// of `git rev-list` for commits that must stay as they are, beside those of the target, the tags and the remotes.
func (l *lander) signedHead(ctx context.Context, signer *signing.Signer, except ...string) (string, error) {
	c, p := l.live, l.main
	if signer == nil {
		return p.Head, nil
	}
	// The sandbox may have fetched other people's commits, which the host has not seen on a remote.
	own, err := c.inside(p.Repo).Output(ctx, "rev-list", "--ignore-missing", p.Head,
		"--not", p.Fork, "--exclude=host/*", "--exclude=berth-*", "--remotes", "--")
	if err != nil {
		return "", err
	}
	history := signing.History{Head: p.Head, Earlier: c.Signed, Unpublished: map[string]bool{}}
	history.Except = slices.Concat(except, strings.Fields(p.Target), []string{"--tags", "--exclude=berth-*", "--remotes"})
	for id := range strings.FieldsSeq(own) {
		history.Unpublished[id] = true
	}
	if history.Scratch, err = c.TempDir(); err != nil {
		return "", err
	}
	defer os.RemoveAll(history.Scratch)
	c.Caller.Progress("signing", 0)
	head, err := signer.Sign(ctx, p.Git, history)
	if err != nil || head == p.Head {
		return head, err
	}
	return head, p.host.Keep(ctx, *p.Overlay, []string{head}, p.Target, p.Head)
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
