package hostrepo

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// Pins is the prefix of the refs that keep every tip which a sandbox was given or gave back.
// Without them, a `git gc` on the host could take what the sandbox builds on.
type Pins string

// PinsOf returns the pins of the sandbox with that id.
func PinsOf(id string) Pins { return Pins("refs/berth/keep/" + id + "/") }

// Synced is the ref for the commit at which the host and the sandbox's i-th repository last stood.
func (p Pins) Synced(i int) string { return string(p) + "synced-" + strconv.Itoa(i) }

// SyncedHead is the ref for the commit at which the sandbox and its worktree last stood, once that is detached.
func (p Pins) SyncedHead() string { return string(p) + "synced-head" }

// Seeded is the ref that marks a tip as one that came from the host, and so holds no work of the sandbox's.
func (p Pins) Seeded(id string) string { return string(p) + "lent-" + id }

// IsSeeded reports whether a tip has that mark. It is false if git fails.
func (p Pins) IsSeeded(ctx context.Context, h *git.Host, id string) bool {
	pin, _ := h.Commit(ctx, p.Seeded(id))
	return pin != ""
}

// Seed returns the updates that give tips that mark.
func (p Pins) Seed(tips ...string) *git.Updates {
	var u git.Updates
	for _, id := range tips {
		u.Set(p.Seeded(id), id)
	}
	return &u
}

// Keep pins objects.
func (p Pins) Keep(ctx context.Context, h *git.Host, ids ...string) error {
	var u git.Updates
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		u.Set(string(p)+id, id)
	}
	return u.Apply(ctx, h.Repo, "keep")
}

// Remote is how the user's repository knows a sandbox's branches. A remote with that name is the sandbox's only if it has that URL.
type Remote struct{ Name, URL string }

// Prefix is that of the remote-tracking refs.
func (r Remote) Prefix() string { return "refs/remotes/" + r.Name + "/" }

func (r Remote) isAdded(h *git.Host) bool { return h.Config.Get("remote."+r.Name+".url") == r.URL }

// CheckFree refuses a name that the user has given to a remote of their own.
func (r Remote) CheckFree(h *git.Host) error {
	if slices.Contains(h.Config.Subsections("remote"), r.Name) && !r.isAdded(h) {
		return protocol.Errorf(protocol.KindAlreadyExists, "the repository has a remote named %s already", r.Name).
			WithHint("choose another name for the sandbox, or remove that remote")
	}
	return nil
}

// Add lets a plain `git fetch` reach a sandbox. The URL is a path, so git needs
// no helper and no protocol setting; it hands that path to the command uploadPack.
func (r Remote) Add(ctx context.Context, h *git.Host, uploadPack []string) error {
	if err := r.CheckFree(h); err != nil || r.isAdded(h) {
		return err
	}
	var command []string
	for _, word := range uploadPack {
		command = append(command, backends.ShellQuote(word))
	}
	key := "remote." + r.Name + "."
	return h.AddSection(ctx, git.Config{
		{key + "url", r.URL}, {key + "uploadpack", strings.Join(command, " ")}, {key + "fetch", "+" + git.Heads + "*:" + r.Prefix() + "*"},
		// `git fetch --all` should not start every stopped sandbox.
		{key + "tagOpt", "--no-tags"}, {key + "skipDefaultUpdate", "true"},
	})
}

// Remove undoes Add and Track.
func (r Remote) Remove(ctx context.Context, h *git.Host) error {
	if r.isAdded(h) {
		if err := h.RemoveSection(ctx, "remote."+r.Name); err != nil {
			return err
		}
	}
	return DeleteRefs(ctx, h, r.Prefix())
}

// Track makes the remote-tracking refs exactly these.
func (r Remote) Track(ctx context.Context, h *git.Host, refs []protocol.FetchedRef) error {
	if err := r.CheckFree(h); err != nil {
		return err
	}
	var fresh git.Updates
	var names []string
	for _, ref := range refs {
		fresh.Set(ref.Ref, ref.SHA)
		names = append(names, ref.Ref)
	}
	if err := DeleteRefs(ctx, h, r.Prefix(), names...); err != nil {
		return err
	}
	return fresh.Apply(ctx, h.Repo, "fetch")
}

// DeleteRefs deletes the refs below a prefix, apart from those named.
func DeleteRefs(ctx context.Context, h *git.Host, prefix string, except ...string) error {
	refs, err := h.Refs(ctx, prefix)
	if err != nil {
		return err
	}
	var u git.Updates
	for _, ref := range refs {
		if !slices.Contains(except, ref.Name) {
			u.Delete(ref)
		}
	}
	return u.Apply(ctx, h.Repo, "remove")
}
