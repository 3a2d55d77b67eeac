package backends

import (
	"context"
	"encoding/json"
	"io"

	"github.com/berth/berth/rpc/protocol"
)

// ImageSource is a backend that hands its images to another.
type ImageSource interface {
	Backend
	ImageStore
	// ExportImage returns the files of the image that Resolve found, as a tar archive.
	ExportImage(ctx context.Context, placement json.RawMessage) (io.ReadCloser, error)
}

// ImageStore is implemented by a backend whose images berth can build. An id changes whenever the content does.
// Where previous is a sandbox's Placement, the images are those that it would get; if it is nil, the caller's.
type ImageStore interface {
	// FindImage returns the id of a local image, or "" if there is none. It fetches nothing.
	FindImage(ctx context.Context, caller Caller, previous json.RawMessage, name string) (string, error)
	// PullImage fetches an image, even one that is there.
	PullImage(ctx context.Context, caller Caller, name string) (id string, err error)
	// BuildImage leaves an image that had the tag as it is if it fails.
	BuildImage(ctx context.Context, caller Caller, previous json.RawMessage, build Build) (id string, err error)
	// RemoveImage takes the name away, and the image with its last name. It refuses one that an instance has.
	RemoveImage(ctx context.Context, caller Caller, name string) error
}

// Build is an image to be made.
type Build struct {
	// Context is a tar archive, and Dockerfile a name in it.
	Context    io.Reader
	Dockerfile string
	// Bases may be pulled, and so get the user's credentials.
	Bases       []string
	Tag, Target string
	Args        protocol.Env
	NoCache     bool
	// Replaceable says that berth chose the tag, and that a later one of the same repository takes its place.
	Replaceable bool
}
