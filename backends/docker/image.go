package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/client"
	"github.com/docker/docker/pkg/jsonmessage"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// ensureImage pulls only an image that the engine lacks, so a local one needs no network.
func (e *engine) ensureImage(ctx context.Context, caller backends.Caller, name string) (image.InspectResponse, error) {
	var info image.InspectResponse
	if name == "" {
		return info, protocol.Errorf(protocol.KindImageMissing, "the docker backend needs an image").
			WithHint("name any Linux image with --image, or with `image` in the config")
	}
	if _, err := reference.ParseAnyReference(name); err != nil {
		return info, protocol.Errorf(protocol.KindInvalidParams, "%q is not an image name: %v", name, err)
	}
	info, err := e.ImageInspect(ctx, name)
	if cerrdefs.IsNotFound(err) {
		if err = e.pull(ctx, caller, name); err != nil && ctx.Err() == nil && !client.IsErrConnectionFailed(err) {
			return info, protocol.Errorf(protocol.KindImageMissing, "the image %s is not here and could not be pulled: %s", name, reason(err)).
				WithHint("check its name, and `docker login` if it is private")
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

func (e *engine) pull(ctx context.Context, caller backends.Caller, name string) error {
	auth, err := registryAuth(ctx, caller, name)
	if err != nil {
		// A public image needs none, and a private one fails below with this beside it.
		caller.Warn(fmt.Sprintf("pulling %s without credentials: %v", name, err))
	}
	step := "pulling " + name
	caller.Progress(step, 0)
	body, err := e.ImagePull(ctx, name, image.PullOptions{RegistryAuth: auth})
	if err != nil {
		return err
	}
	defer body.Close()
	layers := pullProgress{}
	reported := 0
	// A failure comes as a message in the body, after a status of success.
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
		if percent := layers.update(m); percent > reported {
			reported = percent
			caller.Progress(step, percent)
		}
	}
}

// pullProgress holds how far each layer has come, from 0 to 1. Downloading is
// the first half of the way, and extracting the second.
type pullProgress map[string]float64

func (p pullProgress) update(m jsonmessage.JSONMessage) (percent int) {
	part := 0.0
	if m.Progress != nil && m.Progress.Total > 0 {
		part = min(1, float64(m.Progress.Current)/float64(m.Progress.Total))
	}
	switch m.Status {
	case "Pulling fs layer", "Downloading":
		p[m.ID] = part / 2
	case "Extracting":
		p[m.ID] = 0.5 + part/2
	case "Pull complete":
		p[m.ID] = 1
	}
	sum := 0.0
	for _, done := range p {
		sum += done
	}
	return int(100 * sum / float64(max(1, len(p))))
}
