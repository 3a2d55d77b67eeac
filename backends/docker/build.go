package docker

import (
	"context"
	"fmt"
	"strings"

	"encoding/json"

	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/build"
	"github.com/docker/docker/api/types/registry"
	"github.com/docker/docker/pkg/jsonmessage"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// BuildImage implements backends.ImageStore with the engine's classic builder, which needs no session with its client.
func (b *Backend) BuildImage(ctx context.Context, caller backends.Caller, previous json.RawMessage, request backends.Build) (string, error) {
	if named, err := reference.ParseNormalizedNamed(request.Tag); err != nil || strings.Contains(named.String(), "@") {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%q is not a tag for an image", request.Tag).WithHint("write NAME[:TAG], with the name in lower case")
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

func (b *Backend) buildOptions(ctx context.Context, caller backends.Caller, e *engine, request backends.Build) (build.ImageBuildOptions, error) {
	options := build.ImageBuildOptions{
		Version: build.BuilderV1, Dockerfile: request.Dockerfile, Tags: []string{request.Tag}, Target: request.Target, NoCache: request.NoCache,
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
