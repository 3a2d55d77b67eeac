package docker

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/build"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"
	"github.com/docker/docker/client"
	"github.com/docker/docker/pkg/ioutils"
	"github.com/docker/docker/pkg/jsonmessage"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

var _ backends.ImageSource = (*Backend)(nil)

func checkImageName(name string) error {
	if _, err := reference.ParseAnyReference(name); err != nil {
		return protocol.Errorf(protocol.KindInvalidParams, "%q is not an image name: %v", name, err)
	}
	return nil
}

// ensureImage pulls only an image that the engine lacks, so a local one needs no network.
func (e *engine) ensureImage(ctx context.Context, caller backends.Caller, name string) (info image.InspectResponse, err error) {
	if err := checkImageName(name); err != nil {
		return info, err
	}
	info, err = e.ImageInspect(ctx, name)
	if cerrdefs.IsNotFound(err) {
		if err := e.pull(ctx, caller, name, "is not here and could not be pulled"); err != nil {
			return info, err
		}
		info, err = e.ImageInspect(ctx, name)
	}
	if err != nil {
		return info, e.failed("inspect the image "+name, err)
	}
	if info.Os != "linux" {
		return info, protocol.Errorf(protocol.KindUnsupported, "the image %s is for %s, not Linux", name, info.Os)
	}
	return info, nil
}

// FindImage implements backends.ImageStore.
func (b *Backend) FindImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, name string) (string, error) {
	e, err := b.engineFor(ctx, caller, previous)
	if err := cmp.Or(checkImageName(name), err); err != nil {
		return "", err
	}
	return e.findImage(ctx, name)
}

func (e *engine) findImage(ctx context.Context, name string) (string, error) {
	info, err := e.ImageInspect(ctx, name)
	return info.ID, e.failed("inspect the image "+name, unlessGone(err))
}

// PullImage implements backends.ImageStore.
func (b *Backend) PullImage(ctx context.Context, caller backends.Caller, name string) (string, error) {
	e, err := b.callersEngine(ctx, caller)
	if err = cmp.Or(checkImageName(name), err); err == nil {
		err = e.pull(ctx, caller, name, "could not be pulled")
	}
	if err != nil {
		return "", err
	}
	return e.findImage(ctx, name)
}

// RemoveImage implements backends.ImageStore.
func (b *Backend) RemoveImage(ctx context.Context, caller backends.Caller, name string) error {
	e, err := b.callersEngine(ctx, caller)
	if err := cmp.Or(checkImageName(name), err); err != nil {
		return err
	}
	return e.removeImage(ctx, name)
}

func (e *engine) removeImage(ctx context.Context, name string) error {
	_, err := e.ImageRemove(ctx, name, image.RemoveOptions{PruneChildren: true})
	if cerrdefs.IsConflict(err) {
		return protocol.Errorf(protocol.KindBusy, "the image %s is in use: %s", name, reason(err))
	}
	return e.failed("remove the image "+name, unlessGone(err))
}

// pull fetches an image. If that fails, the message says "the image NAME", and then failing.
func (e *engine) pull(ctx context.Context, caller backends.Caller, name, failing string) error {
	var options image.PullOptions
	if auth := registryAuth(ctx, caller, name); auth != (registry.AuthConfig{ServerAddress: auth.ServerAddress}) {
		options.RegistryAuth, _ = registry.EncodeAuthConfig(auth) // it is only strings
	}
	layers := pullProgress{caller: caller, step: "pulling " + name}
	caller.Progress(layers.step, 0)
	body, err := e.ImagePull(ctx, name, options)
	if err == nil {
		err = follow(body, layers.update)
	}
	if err == nil || ctx.Err() != nil || client.IsErrConnectionFailed(err) {
		return e.failed("pull "+name, cmp.Or(ctx.Err(), err))
	}
	return protocol.Errorf(protocol.KindImageMissing, "the image %s %s: %s", name, failing, reason(err)).
		WithHint("check its name, and `docker login` if it is private")
}

// follow reads an engine's stream of progress, and closes it. A failure comes as a message there, after a status of success.
func follow(body io.ReadCloser, take func(jsonmessage.JSONMessage)) error {
	defer body.Close()
	for messages := json.NewDecoder(body); ; {
		var m jsonmessage.JSONMessage
		switch err := messages.Decode(&m); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case m.Error != nil:
			return m.Error
		}
		take(m)
	}
}

// pullProgress reports how far a pull has come.
type pullProgress struct {
	caller backends.Caller
	step   string
	// layers go from 0 to 1. Downloading is the first half of the way, and extracting the second.
	layers   map[string]float64
	reported int
}

func (p *pullProgress) update(m jsonmessage.JSONMessage) {
	part := 0.0
	if m.Progress != nil && m.Progress.Total > 0 {
		part = min(1, float64(m.Progress.Current)/float64(m.Progress.Total))
	}
	if p.layers == nil {
		p.layers = map[string]float64{}
	}
	switch m.Status {
	case "Pulling fs layer", "Downloading":
		p.layers[m.ID] = part / 2
	case "Extracting":
		p.layers[m.ID] = 0.5 + part/2
	case "Pull complete":
		p.layers[m.ID] = 1
	}
	sum := 0.0
	for _, done := range p.layers {
		sum += done
	}
	if percent := int(100 * sum / float64(max(1, len(p.layers)))); percent > p.reported {
		p.reported = percent
		p.caller.Progress(p.step, percent)
	}
}

// ExportImage implements backends.ImageSource. The engine exports only containers, so it makes one that never runs.
func (b *Backend) ExportImage(ctx context.Context, raw json.RawMessage) (io.ReadCloser, error) {
	e, p, err := b.place(ctx, backends.Spec{Placement: raw})
	if err != nil {
		return nil, err
	}
	// If the host dies meanwhile, a prune takes it for a sandbox's that has no record.
	spec := backends.Spec{ID: "export" + strings.ToLower(rand.Text()[:8])}
	config := &container.Config{
		Image: p.ImageID, Entrypoint: []string{"/none"}, Labels: map[string]string{labelOwner: b.owner, labelSandbox: spec.ID},
	}
	if _, err := e.ContainerCreate(ctx, config, &container.HostConfig{NetworkMode: "none"}, nil, nil, containerName(spec)); err != nil {
		return nil, e.failed("open the image", err)
	}
	remove := func() error { return e.removeContainer(context.WithoutCancel(ctx), containerName(spec)) }
	archive, err := e.ContainerExport(ctx, containerName(spec))
	if err != nil {
		return nil, errors.Join(e.failed("export the image", err), remove())
	}
	return ioutils.NewReadCloserWrapper(archive, func() error { return errors.Join(archive.Close(), remove()) }), nil
}

// BuildImage implements backends.ImageStore with the engine's classic builder, which needs no session with its client.
func (b *Backend) BuildImage(
	ctx context.Context, caller backends.Caller, previous json.RawMessage, request backends.Build,
) (string, error) {
	if named, err := reference.ParseNormalizedNamed(request.Tag); err != nil || strings.Contains(named.String(), "@") {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%q is not a tag for an image", request.Tag).
			WithHint("write NAME[:TAG], with the name in lower case")
	}
	e, err := b.engineFor(ctx, caller, previous)
	if err != nil {
		return "", err
	}
	options, err := b.buildOptions(ctx, caller, e, request)
	if err != nil {
		return "", err
	}
	output := &backends.Transcript{Caller: caller, Step: "building " + request.Tag}
	caller.Progress(output.Step, 0)
	response, err := e.ImageBuild(ctx, request.Context, options)
	if err != nil {
		return "", e.failed("build "+request.Tag, err)
	}
	layers := pullProgress{caller: caller, step: "pulling the base of " + request.Tag}
	err = follow(response.Body, func(m jsonmessage.JSONMessage) {
		layers.update(m)
		_, _ = fmt.Fprint(output, m.Stream) // a transcript takes all
	})
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	if err != nil {
		return "", output.Failure(protocol.KindImageMissing, "the image %s could not be built: %s", request.Tag, reason(err))
	}
	return e.findImage(ctx, request.Tag)
}

func (b *Backend) buildOptions(
	ctx context.Context, caller backends.Caller, e *engine, request backends.Build,
) (build.ImageBuildOptions, error) {
	options := build.ImageBuildOptions{
		Version: build.BuilderV1, Dockerfile: request.Dockerfile, Tags: []string{request.Tag},
		Target: request.Target, NoCache: request.NoCache,
		Remove: true, ForceRemove: true, AuthConfigs: map[string]registry.AuthConfig{},
	}
	if request.Replaceable {
		options.Labels = map[string]string{labelBuilder: b.owner, labelTag: request.Tag}
	}
	settings, err := loadSettings(caller)
	if err != nil {
		return options, err
	}
	args := map[string]*string{}
	for _, entry := range request.Args {
		name, value, _ := strings.Cut(entry, "=")
		args[name] = &value
	}
	options.BuildArgs = settings.ParseProxyConfig(e.at.Engine, args)
	for _, base := range request.Bases {
		if _, notAName := reference.ParseNormalizedNamed(base); notAName == nil {
			auth := registryAuth(ctx, caller, base)
			options.AuthConfigs[auth.ServerAddress] = auth
		}
	}
	return options, nil
}
