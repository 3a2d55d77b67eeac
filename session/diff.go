package session

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
)

// Diff returns the sandbox's revision, or another part of its work, as a patch. other is the sandbox that params.Against names, or nil.
func (l *Lease) Diff(ctx context.Context, params protocol.DiffParams, other *Sandbox) (result protocol.DiffResult, err error) {
	switch {
	case params.From != "" && params.Run != "" || params.From+params.Run != "" && params.Against != "":
		return result, protocol.Errorf(protocol.KindInvalidParams, "a diff is from a checkpoint, of a run or against another, not two of those")
	case params.From+params.Run != "":
		return l.diffSince(ctx, params)
	case l.isClosedTask():
		return l.emptyDiff(params)
	case other != nil:
		return l.diffAgainst(ctx, params, other)
	}
	return onCheckout(ctx, l, func(c *checkout.Live) (protocol.DiffResult, error) {
		review, err := c.Review(ctx, checkout.ReviewOptions{Into: params.Against, AnyCommit: true})
		if err != nil {
			return result, err
		}
		if params.Against != "" && !review.HasTarget() {
			return result, protocol.Errorf(protocol.KindNotFound, "there is no sandbox and no branch %q", params.Against)
		}
		view, err := review.View(ctx, params.Paths)
		if err != nil {
			return result, err
		}
		return l.render(ctx, c, view, params)
	})
}

func (l *Lease) emptyDiff(params protocol.DiffParams) (none protocol.DiffResult, err error) {
	if params.Output != "" && !params.Stat {
		err = l.writeHostFile(params.Output, func(io.Writer) error { return nil })
	}
	return none, err
}

// diffSince is Diff between two moments of the sandbox's own.
func (l *Lease) diffSince(ctx context.Context, params protocol.DiffParams) (result protocol.DiffResult, err error) {
	var from, to checkpoint.Entry
	if params.From != "" {
		from, err = l.Sandbox.History.Find(params.From)
	} else {
		from, to, err = l.Sandbox.History.OfRun(params.Run)
	}
	if err != nil {
		return result, err
	}
	err = l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		return l.Sandbox.checkpoints(l.Caller, c).Diff(ctx, c, from, to, l.absolute(params.Paths), func(view checkout.View) (err error) {
			result, err = l.render(ctx, c, view, params)
			return err
		})
	})
	return result, err
}

// diffAgainst takes the two checkouts one after the other, so that two such requests cannot wait for each other.
func (l *Lease) diffAgainst(ctx context.Context, params protocol.DiffParams, other *Sandbox) (none protocol.DiffResult, err error) {
	// What a killed host leaves there goes with the sandbox's revisions.
	dir, err := l.Sandbox.record.Checkout().TempDir()
	if err != nil {
		return none, err
	}
	defer os.RemoveAll(dir)
	theirs := other.Acquire(ctx, l.Caller, "a diff")
	defer theirs.Release()
	exported, err := onReview(ctx, theirs, func(r *checkout.Review) (checkout.Exported, error) { return r.Export(ctx, dir) })
	if err != nil {
		return none, err
	}
	return onCheckout(ctx, l, func(c *checkout.Live) (protocol.DiffResult, error) {
		review, err := c.Review(ctx, checkout.ReviewOptions{})
		if err != nil {
			return none, err
		}
		view, err := review.Against(ctx, exported, params.Paths)
		if err != nil {
			return none, err
		}
		return l.render(ctx, c, view, params)
	})
}

// render gives a view in the form that was asked for.
func (l *Lease) render(ctx context.Context, c *checkout.Live, view checkout.View, params protocol.DiffParams) (protocol.DiffResult, error) {
	var result protocol.DiffResult
	var err error
	switch {
	case params.Stat:
		result.Changes, err = view.Changes(ctx)
	case params.Output != "":
		err = l.writeHostFile(params.Output, func(out io.Writer) error { return view.Patch(ctx, out) })
		result.Pager = c.Pager(ctx)
	default:
		patch := stream.NewCapped(checkout.MaxDiff)
		err = view.Patch(ctx, patch)
		result = checkout.PatchResult(patch)
	}
	result.Revision = view.Revision
	return result, err
}

// writeHostFile makes a new file for the caller.
func (l *Lease) writeHostFile(name string, write func(io.Writer) error) error {
	if !filepath.IsAbs(name) {
		return protocol.Errorf(protocol.KindInvalidParams, "the output %q is not an absolute path", name)
	}
	place, err := l.Sandbox.registry.Guard.Confine(name, false)
	if err != nil {
		return err
	}
	defer place.Root.Close()
	file, err := place.Root.OpenFile(place.Path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(file, 256<<10)
	return errors.Join(write(out), out.Flush(), file.Close())
}
