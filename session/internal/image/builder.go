package image

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/hostguard"
)

// Job is an image to be built.
type Job struct {
	Recipe
	Store backends.ImageStore
	// Placement is that of the sandbox whose engine is meant, or nil for the caller's.
	Placement json.RawMessage
	// Tag is the one that berth gives the recipe, and Tree the top of the user's own tree.
	Tag, Tree string
}

// Builder builds images, and remembers for a moment which image each name stands for. It is safe for concurrent use.
type Builder struct {
	Guard   hostguard.Guard
	Workers *async.Group
	// building has an async.Lock for each tag.
	building sync.Map

	mu      sync.Mutex
	lookups map[string]*lookup
}

// lookup has its id once done is closed.
type lookup struct {
	at   time.Time
	done chan struct{}
	id   string
}

// LookupTimeout bounds the wait for an engine in a request that could do without it.
const LookupTimeout = 2 * time.Second

// ForgetIDs is called when a name may have come to stand for another image.
func (b *Builder) ForgetIDs() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lookups = nil
}

// ID returns the id that a name has on an engine, looked up no earlier than since. It is "" if that cannot be told.
func (b *Builder) ID(ctx context.Context, images backends.ImageStore, placement json.RawMessage, name string, since time.Time) string {
	key := name + string(placement)
	b.mu.Lock()
	l := b.lookups[key]
	if l == nil || l.at.Before(since) {
		if b.lookups == nil || len(b.lookups) > 1000 {
			b.lookups = map[string]*lookup{}
		}
		l = &lookup{at: time.Now(), done: make(chan struct{})}
		b.lookups[key] = l
		b.Workers.Go(func() {
			defer close(l.done)
			ctx, cancel := context.WithTimeout(b.Workers.Ctx, LookupTimeout)
			defer cancel()
			l.id, _ = images.FindImage(ctx, backends.Caller{}, placement, name)
		})
	}
	b.mu.Unlock()
	select {
	case <-l.done:
		return l.id
	case <-ctx.Done():
		return ""
	}
}

// Ensure builds an image unless the engine has its tag. Callers that want the same one share a build.
func (b *Builder) Ensure(ctx context.Context, caller hostguard.Caller, job Job) (id string, err error) {
	stored, _ := b.building.LoadOrStore(job.Tag, async.NewLock())
	lock := stored.(async.Lock)
	if lock.Held() {
		caller.Progress("waiting for " + job.Tag)
	}
	if err := lock.Lock(ctx); err != nil {
		return "", err
	}
	defer lock.Unlock()
	if id, err := job.Store.FindImage(ctx, b.Guard.Host(caller), job.Placement, job.Tag); id != "" || err != nil {
		return id, err
	}
	return b.Build(ctx, caller, job, protocol.BuildImageParams{})
}

// Build builds an image, with what params change about it.
func (b *Builder) Build(ctx context.Context, caller hostguard.Caller, job Job, params protocol.BuildImageParams) (id string, err error) {
	defer b.ForgetIDs()
	args, err := caller.ResolveEnv(job.Args.With(params.Args...), nil)
	if params.Context != "" {
		job.Context = caller.Absolute(params.Context)
	}
	if err == nil && job.Context != "" {
		job.Context, err = b.checkContext(caller, job.Context)
	}
	if err != nil {
		return "", err
	}
	packed, packing := io.Pipe()
	failure := make(chan error, 1)
	go func() {
		err := job.Pack(packing, job.Tree)
		failure <- err
		packing.CloseWithError(err)
	}()
	defer packed.Close()
	id, err = job.Store.BuildImage(ctx, b.Guard.Host(caller), job.Placement, backends.Build{
		Context: io.NopCloser(packed), Dockerfile: DockerfileName, Bases: job.Bases(args),
		Tag: cmp.Or(params.Tag, job.Tag), Target: job.Target, Args: args, NoCache: params.NoCache, Replaceable: params.Tag == "",
	})
	if err != nil && len(failure) > 0 {
		err = cmp.Or(<-failure, err)
	}
	switch {
	case !protocol.IsKind(err, protocol.KindImageMissing):
		return id, err
	case job.Path == "":
		return id, protocol.AsError(err).WithHint("name an image with --image, or another base with BASE in build.args")
	default:
		return id, protocol.AsError(err).WithHint("see %s", job.Path)
	}
}

// checkContext holds a build to the rules of a mount, since its steps read that directory.
func (b *Builder) checkContext(caller hostguard.Caller, dir string) (string, error) {
	mounts, err := b.Guard.ResolveMounts([]string{dir + ":/context"})
	if err == nil {
		err = hostguard.CheckMounts(mounts, b.Guard.Protected(caller))
	}
	if err != nil {
		flat := protocol.AsError(err)
		return "", protocol.Errorf(flat.Kind, "%s", strings.Replace(flat.Message, "mount", "build from", 1)).
			WithHint("name another directory as the build's context")
	}
	return mounts[0].Source, nil
}
