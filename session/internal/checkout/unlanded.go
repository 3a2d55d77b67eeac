package checkout

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
)

// Pending is what is known of a sandbox's work without starting it.
type Pending struct {
	// Since is when the work that has not landed was first seen. It is zero if there is none.
	Since time.Time `json:"since,omitzero"`
	// Head is the last commit of that work, if it is all committed.
	Head string `json:"head,omitempty"`
	// MergedAt is when the target was last found to have gained such commits, by whatever means.
	MergedAt time.Time `json:"mergedAt,omitzero"`
}

// Pending returns what follows from the last value and this review. Commits that have been pushed count as landed.
func (r *Review) Pending(last Pending, now time.Time) Pending {
	next := Pending{MergedAt: last.MergedAt}
	isPushed := func(p *part) bool {
		hasHead := func(pushed landing.Pushed) bool { return slices.Contains(pushed.Tips, p.Head) }
		return len(p.Uncommitted()) == 0 && slices.ContainsFunc(r.live.Pushed, hasHead)
	}
	head := ""
	if r.main != nil {
		head = r.main.Head
	}
	if !slices.ContainsFunc(r.parts, func(p *part) bool { return len(p.Whole.Differences) > 0 && !isPushed(p) }) {
		if head != "" && head == last.Head {
			next.MergedAt = now
		}
		return next
	}
	if next.Since = last.Since; next.Since.IsZero() {
		next.Since = now
	}
	if !r.HasUncommitted() {
		next.Head = head
	}
	return next
}

// IgnoredAmong returns those of some paths in the workspace that git ignores. Without a repository there are none.
func (c *Live) IgnoredAmong(ctx context.Context, names []string) []string {
	if len(names) == 0 {
		return nil
	}
	repo := git.Inside(c.Guest, c.Workspace).WithInput(strings.Join(names, "\x00"))
	ignored, _ := repo.Fields(ctx, "check-ignore", "-z", "--stdin") // it fails if there are none
	return ignored
}

// TargetHas reports whether the target holds the work up to a commit that the host has.
func (c *Host) TargetHas(ctx context.Context, commit string) bool {
	h, err := c.open(ctx, c.CommonDir)
	return err == nil && c.inTarget(ctx, h, commit)
}
