package checkpoint

import (
	"cmp"
	"context"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint/objects"
	"github.com/berth/berth/session/internal/store"
)

// History is the checkpoints of one sandbox. It is safe for concurrent use.
type History struct {
	host   *Host
	record *store.Handle
}

// History returns that of a sandbox.
func (h *Host) History(record *store.Handle) *History { return &History{h, record} }

func (h *History) store() *projectStore { return h.host.store(StoreName(h.record.Get())) }

func (h *History) load() (list, error) { return h.store().load(h.record.ID) }

// List describes the checkpoints, oldest first.
func (h *History) List() (protocol.Checkpoints, error) {
	l, err := h.load()
	all := protocol.Checkpoints{Checkpoints: []protocol.Checkpoint{}}
	for _, entry := range l.Checkpoints {
		all.Checkpoints = append(all.Checkpoints, entry.Checkpoint)
	}
	return all, err
}

// Find returns the checkpoint with that id, or else the latest that the user gave that label, or else the one before that run.
func (h *History) Find(ref string) (Entry, error) {
	l, err := h.load()
	if entry, found := l.latest(func(e Entry) bool { return e.ID == ref }); found || err != nil {
		return entry, err
	}
	if entry, found := l.latest(func(e Entry) bool { return e.Label == ref && e.Reason == protocol.CheckpointManual }); found {
		return entry, nil
	}
	if before, _, err := h.OfRun(ref); err == nil && ref != "" {
		return before, nil
	}
	name := h.record.Get().Name
	return Entry{}, protocol.Errorf(protocol.KindNotFound, "%s has no checkpoint %q", name, ref).
		WithHint("`berth history %s` lists them", name)
}

// Last returns the latest checkpoint.
func (h *History) Last() (Entry, error) {
	l, err := h.load()
	return l.last(), cmp.Or(err, h.errIfNone(l))
}

func (h *History) errIfNone(l list) error {
	if len(l.Checkpoints) > 0 {
		return nil
	}
	return protocol.Errorf(protocol.KindNotFound, "%s has no checkpoint yet", h.record.Get().Name)
}

// BeforeLatestTurn returns where a rewind goes by default. If no agent has worked, that is the user's latest checkpoint.
func (h *History) BeforeLatestTurn() (Entry, error) {
	l, err := h.load()
	if err := cmp.Or(err, h.errIfNone(l)); err != nil {
		return Entry{}, err
	}
	if entry, found := l.beforeLatestTurn(); found {
		return entry, nil
	}
	if entry, found := l.latest(func(e Entry) bool { return e.Reason == protocol.CheckpointManual }); found {
		return entry, nil
	}
	name := h.record.Get().Name
	return Entry{}, protocol.Errorf(protocol.KindInvalidParams, "no agent has had a turn in %s, so there is none to undo", name).
		WithHint("name one of the checkpoints that `berth history %s` lists", name)
}

// beforeLatestTurn takes each burst of edits on an agent's own interface for a turn, and those with one prompt together.
func (l list) beforeLatestTurn() (Entry, bool) {
	for i, entry := range slices.Backward(l.Checkpoints) {
		if entry.Reason == protocol.CheckpointBeforeTurn {
			return entry, true
		}
		ofInterface := entry.Reason == protocol.CheckpointPause || entry.Reason == protocol.CheckpointAfterTurn && entry.Run == ""
		if ofInterface && entry.Changed > 0 && i > 0 {
			for i > 1 && entry.Prompt != "" && l.Checkpoints[i-1].Reason == protocol.CheckpointPause && l.Checkpoints[i-1].Prompt == entry.Prompt {
				i--
			}
			return l.Checkpoints[i-1], true
		}
	}
	return Entry{}, false
}

// OfRun returns the checkpoints before a run's first turn and after its last. after is zero while a turn is under way.
func (h *History) OfRun(run string) (before, after Entry, err error) {
	l, err := h.load()
	if err != nil {
		return before, after, err
	}
	first := slices.IndexFunc(l.Checkpoints, func(e Entry) bool { return e.Run == run && e.Reason == protocol.CheckpointBeforeTurn })
	if first < 0 {
		return before, after, protocol.Errorf(protocol.KindNotFound, "%s has no checkpoint from before %s", h.record.Get().Name, run)
	}
	if last, _ := l.latest(func(e Entry) bool { return e.Run == run }); last.Reason == protocol.CheckpointAfterTurn {
		after = last
	}
	return l.Checkpoints[first], after, nil
}

// Settle notes that the work up to a checkpoint has landed.
func (h *History) Settle(entry Entry) error {
	return h.store().update(h.record.ID, func(l *list) { l.Settled = entry.Tree })
}

// Verify is Find that also checks that the store and the pools have all that the checkpoint needs.
func (h *History) Verify(ctx context.Context, c *checkout.Host, id string) (Entry, error) {
	entry, err := h.Find(id)
	if err != nil {
		return entry, err
	}
	r, err := h.open(c)
	if err != nil {
		return entry, err
	}
	defer r.objects.Close()
	_, err = r.tree(ctx, entry.Tree)
	return entry, err
}

// KeepOnly deletes every checkpoint but one, and those that NoteEarlierWork has found.
func (h *History) KeepOnly(caller backends.Caller, id string) error {
	defer h.host.collectSoon(h.store(), caller)
	return h.store().update(h.record.ID, func(l *list) {
		l.Checkpoints = slices.DeleteFunc(l.Checkpoints, func(e Entry) bool { return e.ID != id && !slices.Contains(l.Held, e.ID) })
		l.Settled = ""
	})
}

// Delete deletes the whole history.
func (h *History) Delete(ctx context.Context, caller backends.Caller) error {
	return h.host.forget(ctx, h.store(), h.record.ID, caller)
}

// Thin brings the project's store within a bound at once, if it is over that.
func (h *History) Thin(ctx context.Context, caller backends.Caller, maxSize int64) error {
	if !h.store().needsCollection(maxSize) && !h.store().collecting.Held() {
		return nil
	}
	return h.store().collect(ctx, caller, maxSize)
}

// reader reads the checkpoints of one sandbox, during one operation.
type reader struct {
	history  *History
	checkout *checkout.Host
	objects  *objects.Session
	list     list
}

// open begins an operation. The caller closes the reader's objects.
func (h *History) open(c *checkout.Host) (*reader, error) {
	session, err := h.store().Open(c.Caller)
	if protocol.IsKind(err, protocol.KindUnavailable) {
		return nil, ErrNoGit
	}
	if err != nil {
		return nil, err
	}
	l, err := h.load()
	if err != nil {
		session.Close()
		return nil, err
	}
	return &reader{h, c, session, l}, nil
}

// sibling reads another sandbox of the same project, within the same operation.
func (r *reader) sibling(h *History, c *checkout.Host) (*reader, error) {
	l, err := h.load()
	return &reader{h, c, r.objects, l}, err
}

// forgetDamaged drops the checkpoints whose trees are no longer in the store, and reports whether there were any.
func (r *reader) forgetDamaged(ctx context.Context) bool {
	present, err := r.objects.Has(ctx, append(treesOf(r.list.Checkpoints), r.list.Settled))
	isLost := func(e Entry) bool { return !slices.Contains(present, e.Tree) }
	if err != nil || !slices.ContainsFunc(r.list.Checkpoints, isLost) {
		return false
	}
	r.checkout.Caller.Warn("some checkpoints of " + r.checkout.Name + " have been deleted outside berth")
	return r.history.store().update(r.history.record.ID, func(l *list) {
		l.Checkpoints = slices.DeleteFunc(l.Checkpoints, isLost)
		if !slices.Contains(present, l.Settled) {
			l.Settled = ""
		}
		r.list = *l
	}) == nil
}

// ErrNoGit is the error of every operation on a machine that cannot keep checkpoints.
var ErrNoGit error = protocol.Errorf(protocol.KindUnavailable, "checkpoints need git on the host").WithHint("install git")

// base returns the files that the sandbox's deltas are measured against.
func (r *reader) base(ctx context.Context) (tree, error) {
	b, err := r.history.host.bases.get(ctx, r.checkout, r.list.Origins)
	if err != nil {
		return nil, err
	}
	return b.withUmask(r.list.Umask), nil
}

func (r *reader) delta(ctx context.Context, id string, base tree) (delta, error) {
	if id == "" {
		return delta{}, nil
	}
	entries, err := r.objects.ListTree(ctx, id)
	if err != nil {
		return nil, err
	}
	return decode(entries, base)
}

// tree reads the state that a git tree stands for.
func (r *reader) tree(ctx context.Context, id string) (tree, error) {
	base, err := r.base(ctx)
	if err != nil {
		return nil, err
	}
	d, err := r.delta(ctx, id, base)
	return base.plus(d), err
}
