package session

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/store"
)

func builds(backend backends.Backend) bool {
	_, ok := backend.(backends.ImageStore)
	return ok
}

func showsHostTools(backend backends.Backend, image string) bool {
	return backend.Properties().HostRoot && image == ""
}

// imageAgents are those for the built-in image: the config's list, or else its agent and those that are wanted.
func imageAgents(file config.File, wanted []string) (names []string) {
	if file.Build.Agents != nil {
		return file.Build.Agents
	}
	for _, name := range append(slices.Clone(wanted), file.Agent) {
		if name = cmp.Or(file.Agents[name].Adapter, name); agent.Find(name) != nil {
			names = union(names, []string{name})
		}
	}
	if names == nil {
		return []string{agent.BuiltIn[0].Name}
	}
	return names
}

// settleImage finds the recipe, unless an image is named.
func (o *settings) settleImage(agents func() []string) (err error) {
	if o.Image != "" {
		return nil
	}
	at, build := o.configs.caller, o.file.Build
	o.recipe = &image.Recipe{Name: "berth-base", Args: protocol.Env{}.With(build.Args...)}
	if o.Dockerfile == "" {
		o.agents = imageAgents(o.file.File, agents())
		o.recipe.Text = image.BuiltIn(o.agents)
	} else {
		o.recipe.Name, o.recipe.Path = strings.TrimSuffix("berth-project-"+hostLabel(filepath.Base(at.Project()), 40), "-"), at.absolute(o.Dockerfile, at.dir)
		o.recipe.Target, o.recipe.Hide = build.Target, o.Hide
		o.recipe.Text, err = o.configs.dockerfile(o.recipe.Path)
		// Sending a whole project takes long.
		if image.Copies(o.recipe.Text) || build.Context != "" {
			o.recipe.Context = at.absolute(cmp.Or(build.Context, "."), at.dir)
		}
	}
	o.Image = o.recipe.Tag(at.Project() + "\x00" + build.Context)
	return err
}

// imageWork lets one build of a tag go at a time, and remembers for a moment which image each name stands for.
type imageWork struct {
	turns sync.Map // a chan struct{} for each tag

	mu    sync.Mutex
	found map[string]*lookup
}

// lookup has its id once done is closed.
type lookup struct {
	at   time.Time
	done chan struct{}
	id   string
}

func (b *imageWork) forget() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.found = nil
}

// lookupPatience bounds the wait for an engine in a request that could do without it.
const lookupPatience = 2 * time.Second

// currentImage is the id that a name has on a sandbox's engine, as of since. It is "" if that cannot be told.
func (s *Sandbox) currentImage(ctx context.Context, name string, since time.Time) string {
	images, ok := s.backend.(backends.ImageStore)
	if !ok || name == "" || s.snapshot().ImageID == "" {
		return ""
	}
	r, placement := s.registry, s.snapshot().Spec.Placement
	key := name + string(placement)
	r.builds.mu.Lock()
	l := r.builds.found[key]
	if l == nil || l.at.Before(since) {
		if l = (&lookup{at: time.Now(), done: make(chan struct{})}); r.builds.found == nil || len(r.builds.found) > 1000 {
			r.builds.found = map[string]*lookup{}
		}
		r.builds.found[key] = l
		r.workers.Go(func() {
			defer close(l.done)
			ctx, cancel := context.WithTimeout(r.ctx, lookupPatience)
			defer cancel()
			l.id, _ = images.FindImage(ctx, backends.Caller{}, placement, name)
		})
	}
	r.builds.mu.Unlock()
	select {
	case <-l.done:
		return l.id
	case <-ctx.Done():
		return ""
	}
}

// ensureBuilt builds the settings' recipe, unless the engine has its tag.
func (r *Registry) ensureBuilt(ctx context.Context, caller Caller, o settings, previous json.RawMessage) (string, error) {
	turn, _ := r.builds.turns.LoadOrStore(o.Image, make(chan struct{}, 1))
	if len(turn.(chan struct{})) > 0 {
		r.onHost(caller).Progress("waiting for "+o.Image, 0)
	}
	select {
	case turn.(chan struct{}) <- struct{}{}:
		defer func() { <-turn.(chan struct{}) }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if id, err := o.backend.(backends.ImageStore).FindImage(ctx, r.onHost(caller), previous, o.Image); id != "" || err != nil {
		return id, err
	}
	return r.buildRecipe(ctx, caller, o, previous, protocol.BuildImageParams{})
}

func (r *Registry) buildRecipe(ctx context.Context, caller Caller, o settings, previous json.RawMessage, params protocol.BuildImageParams) (string, error) {
	defer r.builds.forget()
	recipe := *o.recipe
	args, err := caller.resolveEnv(recipe.Args.With(params.Args...), nil)
	if params.Context != "" {
		recipe.Context = caller.absolute(params.Context, caller.dir)
	}
	if err == nil && recipe.Context != "" {
		recipe.Context, err = r.checkContext(caller, recipe.Context)
	}
	if err != nil {
		return "", err
	}
	packed, packing := io.Pipe()
	failure := make(chan error, 1)
	go func() {
		err := recipe.Pack(packing, o.configs.caller.dir)
		failure <- err
		packing.CloseWithError(err)
	}()
	defer packed.Close()
	id, err := o.backend.(backends.ImageStore).BuildImage(ctx, r.onHost(caller), previous, backends.Build{
		Context: io.NopCloser(packed), Dockerfile: image.DockerfileName, Bases: recipe.Bases(args),
		Tag: cmp.Or(params.Tag, o.Image), Target: recipe.Target, Args: args, NoCache: params.NoCache, Replaceable: params.Tag == "",
	})
	if err != nil && len(failure) > 0 {
		err = cmp.Or(<-failure, err)
	}
	if protocol.IsKind(err, protocol.KindImageMissing) {
		err = protocol.AsError(err).WithHint("%s", map[bool]string{
			true: "name an image with --image, or another base with BASE in build.args", false: "see " + recipe.Path,
		}[recipe.Path == ""])
	}
	return id, err
}

// checkContext holds a build to the rules of a mount, since its steps read that directory.
func (r *Registry) checkContext(caller Caller, dir string) (string, error) {
	mounts, err := r.resolveMounts([]string{dir + ":/context"})
	if err == nil {
		err = checkMounts(mounts, r.guarded(caller))
	}
	if err != nil {
		flat := protocol.AsError(err)
		return "", protocol.Errorf(flat.Kind, "%s", strings.Replace(flat.Message, "mount", "build from", 1)).WithHint("name another directory as the build's context")
	}
	return mounts[0].Source, nil
}

// imageSettings are those of a sandbox on a backend that has images. Only the keys of the image need be trusted.
func (r *Registry) imageSettings(caller Caller, flags protocol.Options, toBuild bool) (o settings, err error) {
	c, err := r.readConfigs(caller)
	if err != nil {
		return o, err
	}
	for _, backend := range r.config.Backends {
		if name := backend.Properties().Name; builds(backend) && (flags.Backend == "" || name == config.Merge(c.user, c.own.Layer).Backend) {
			flags.Backend = name
		}
	}
	agents := func() []string { return r.installedAgents(caller) }
	if o, err = c.settings(flags, agents); err == nil && (toBuild || o.Image == "") && o.recipe == nil {
		r.onHost(caller).Warn("the config gives sandboxes " + cmp.Or(o.Image, "the host's own root") + ", so they get this image only by its tag")
		o.Image = ""
		err = o.settleImage(agents)
	}
	return o, cmp.Or(o.file.untrusted("image", "dockerfile", "build", "hide"), err)
}

// BuildImage builds a Dockerfile: the one that is named, the config's, or the built-in one.
func (r *Registry) BuildImage(ctx context.Context, caller Caller, params protocol.BuildImageParams) (protocol.Image, error) {
	create, _ := caller.anchor(protocol.CreateParams{Options: protocol.Options{Dockerfile: params.Dockerfile}}) // it has no mounts
	o, err := r.imageSettings(caller, create.Options, true)
	if err != nil {
		return protocol.Image{}, err
	}
	id, err := r.buildRecipe(ctx, caller, o, nil, params)
	return protocol.Image{Image: cmp.Or(params.Tag, o.Image), ID: id}, err
}

// PullImage pulls an image, or builds the project's if it has a recipe and is not there.
func (r *Registry) PullImage(ctx context.Context, caller Caller, params protocol.ImageParams) (result protocol.Image, err error) {
	defer r.builds.forget()
	o, err := r.imageSettings(caller, protocol.Options{Image: params.Image}, false)
	if result.Image = o.Image; err == nil && o.recipe != nil {
		result.ID, err = r.ensureBuilt(ctx, caller, o, nil)
	} else if err == nil {
		result.ID, err = o.backend.(backends.ImageStore).PullImage(ctx, r.onHost(caller), o.Image)
	}
	return result, err
}

// RemoveImage removes an image that no sandbox has.
func (r *Registry) RemoveImage(ctx context.Context, caller Caller, params protocol.ImageParams) (result protocol.Image, err error) {
	defer r.builds.forget()
	o, err := r.imageSettings(caller, protocol.Options{Image: params.Image}, false)
	if err != nil {
		return result, err
	}
	images := o.backend.(backends.ImageStore)
	result.Image = o.Image
	if result.ID, err = images.FindImage(ctx, r.onHost(caller), nil, o.Image); result.ID == "" {
		return result, err
	}
	for _, s := range r.all() {
		if record := s.snapshot(); record.Phase != store.Removed && record.ImageID == result.ID && record.Image == o.Image {
			return result, protocol.Errorf(protocol.KindBusy, "the sandbox %s in %s has the image %s", record.Name, record.Project, o.Image).WithHint("remove it first")
		}
	}
	return result, images.RemoveImage(ctx, r.onHost(caller), o.Image)
}
