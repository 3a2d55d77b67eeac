package session

import (
	"cmp"
	"context"
	"encoding/json"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// imageJob is for settings that have a recipe. placement is that of the sandbox whose engine is meant, or nil.
func imageJob(o settings.Settings, placement json.RawMessage) image.Job {
	return image.Job{Recipe: *o.Recipe, Store: o.Provider.(backends.ImageStore), Placement: placement, Tag: o.Image, Tree: o.Tree()}
}

// BuildImage builds a Dockerfile: the one that is named, the config's, or the built-in one.
func (r *Registry) BuildImage(ctx context.Context, caller Caller, params protocol.BuildImageParams) (protocol.Image, error) {
	var flags protocol.Options
	if params.Dockerfile != "" {
		flags.Dockerfile = caller.Absolute(params.Dockerfile)
	}
	o, err := r.Settings.ForImage(caller, flags, true)
	if err != nil {
		return protocol.Image{}, err
	}
	id, err := r.images.Build(ctx, caller, imageJob(o, nil), params)
	return protocol.Image{Image: cmp.Or(params.Tag, o.Image), ID: id}, err
}

// PullImage pulls an image, or builds the project's if it has a recipe and is not there.
func (r *Registry) PullImage(ctx context.Context, caller Caller, params protocol.ImageParams) (result protocol.Image, err error) {
	defer r.images.ForgetIDs()
	o, err := r.Settings.ForImage(caller, protocol.Options{Image: params.Image}, false)
	result.Image = o.Image
	if err == nil && o.Recipe != nil {
		result.ID, err = r.images.Ensure(ctx, caller, imageJob(o, nil))
	} else if err == nil {
		result.ID, err = o.Provider.(backends.ImageStore).PullImage(ctx, r.Guard.Host(caller), o.Image)
	}
	return result, err
}

// RemoveImage removes an image that no sandbox has.
func (r *Registry) RemoveImage(ctx context.Context, caller Caller, params protocol.ImageParams) (result protocol.Image, err error) {
	defer r.images.ForgetIDs()
	o, err := r.Settings.ForImage(caller, protocol.Options{Image: params.Image}, false)
	if err != nil {
		return result, err
	}
	images := o.Provider.(backends.ImageStore)
	result.Image = o.Image
	if result.ID, err = images.FindImage(ctx, r.Guard.Host(caller), nil, o.Image); result.ID == "" {
		return result, err
	}
	for _, record := range r.records() {
		if record.Phase != store.Removed && record.ImageID == result.ID && record.Image == o.Image {
			return result, protocol.Errorf(protocol.KindBusy, "the sandbox %s in %s has the image %s", record.Name, record.Project, o.Image).
				WithHint("remove it first")
		}
	}
	return result, images.RemoveImage(ctx, r.Guard.Host(caller), o.Image)
}
