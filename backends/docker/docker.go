// Package docker runs a sandbox as a container, through the Engine API. It knows
// nothing of git, agents or editors.
package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/volume"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// Every container and volume has these labels, besides those of its spec.
const (
	labelPrefix  = "dev.berth."
	labelOwner   = labelPrefix + "owner"
	labelSandbox = labelPrefix + "sandbox"
	// The package cache of a sandbox that was stored in format 1 has its name in place of a sandbox.
	labelShared = labelPrefix + "shared"
	// An image under a tag of berth's choosing has these two, which differ from a container's since it inherits them.
	labelBuilder = labelPrefix + "builder"
	labelTag     = labelPrefix + "tag"
)

// stopSeconds exceeds the grace that the guest gives its processes.
const stopSeconds = 5

// Backend talks to any number of engines: each sandbox stays with the one that made it.
type Backend struct {
	backends.ProgramChecker
	owner string
	// agent is the socket of the latest client's SSH agent.
	agent atomic.Value
	// guests has, by sandbox id, the installedGuest that this process last installed, so that most starts need not check.
	guests sync.Map

	mu      sync.Mutex
	engines map[endpoint]*engine
}

var _ backends.Backend = (*Backend)(nil)

// New returns a backend that labels what it makes with owner, which stands for one state directory.
func New(owner string) *Backend { return &Backend{owner: owner, engines: map[endpoint]*engine{}} }

// placement is what Resolve decides.
type placement struct {
	endpoint
	traits
	Image   string `json:"image"`
	ImageID string `json:"imageId"`
	Runtime string `json:"runtime,omitempty"`
	// ImageVolumes are the paths that the image declares as volumes.
	ImageVolumes []string `json:"imageVolumes,omitempty"`
}

// Properties implements backends.Backend.
func (*Backend) Properties() backends.Properties {
	return backends.Properties{Name: "docker", Images: true, Runtimes: true, Root: true, DirectNetwork: true}
}

// ObserveClient implements backends.ClientObserver.
func (b *Backend) ObserveClient(env protocol.Env) {
	if socket := env.Get("SSH_AUTH_SOCK"); socket != "" {
		b.agent.Store(socket)
	}
}

// Close implements backends.Backend.
func (b *Backend) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	var errs []error
	for _, e := range b.engines {
		errs = append(errs, e.Close())
	}
	return errors.Join(errs...)
}

// Check implements backends.Backend.
func (b *Backend) Check(ctx context.Context, caller backends.Caller) protocol.Check {
	e, err := b.callersEngine(ctx, caller)
	if err != nil {
		return backends.Checked("docker", "", err)
	}
	version, err := e.ServerVersion(ctx)
	detail := fmt.Sprintf("engine %s at %s, API %s", version.Version, e.at.Engine, e.ClientVersion())
	return backends.Checked("docker", detail, e.failed("ask for its version", err))
}

// Resolve implements backends.Backend.
func (b *Backend) Resolve(ctx context.Context, caller backends.Caller, req backends.Request) (backends.Resolved, error) {
	e, err := b.engineFor(ctx, caller, req.Previous)
	if err != nil {
		return backends.Resolved{}, err
	}
	image, err := e.ensureImage(ctx, caller, req.Image)
	if err != nil {
		return backends.Resolved{}, err
	}
	traits, err := e.askTraits(ctx)
	if err != nil {
		return backends.Resolved{}, err
	}
	p := placement{endpoint: e.at, traits: traits, Image: req.Image, ImageID: image.ID, Runtime: caller.Settings.Runtime}
	resolved := backends.Resolved{Arch: image.Architecture, ImageID: image.ID}
	if image.Config != nil {
		p.ImageVolumes, resolved.ImageEnv = slices.Sorted(maps.Keys(image.Config.Volumes)), image.Config.Env
	}
	resolved.Placement, err = json.Marshal(p)
	if socket, ok := strings.CutPrefix(e.at.Engine, "unix://"); ok {
		resolved.Sockets = []string{socket}
	}
	return resolved, err
}

func (b *Backend) place(ctx context.Context, spec backends.Spec) (*engine, placement, error) {
	p, err := readPlacement(spec.Placement)
	if err != nil {
		return nil, p, err
	}
	e, err := b.engine(ctx, p.endpoint)
	return e, p, err
}

func readPlacement(raw json.RawMessage) (p placement, err error) {
	if err := json.Unmarshal(raw, &p); err != nil {
		return p, fmt.Errorf("read which engine the sandbox is on: %w", err)
	}
	return p, nil
}

// engineFor is that of a sandbox's placement or, if that is nil, the caller's.
func (b *Backend) engineFor(ctx context.Context, caller backends.Caller, previous json.RawMessage) (*engine, error) {
	if previous == nil {
		return b.callersEngine(ctx, caller)
	}
	e, _, err := b.place(ctx, backends.Spec{Placement: previous})
	return e, err
}

func containerName(spec backends.Spec) string {
	return fmt.Sprintf("berth-%s-%d", spec.ID, spec.Instance)
}

// Start implements backends.Backend.
func (b *Backend) Start(ctx context.Context, spec backends.Spec) error {
	e, _, err := b.place(ctx, spec)
	if err != nil {
		return err
	}
	if err := b.installGuest(ctx, e, spec); err != nil {
		return err
	}
	err = e.ContainerStart(ctx, containerName(spec), container.StartOptions{})
	if cerrdefs.IsNotFound(err) {
		return backends.ErrMissing
	}
	if err != nil {
		return e.explainExit(ctx, spec, e.failed("start the container", err))
	}
	return nil
}

// Status implements backends.Backend.
func (b *Backend) Status(ctx context.Context, spec backends.Spec) (backends.Status, error) {
	e, _, err := b.place(ctx, spec)
	if err != nil {
		return 0, err
	}
	info, err := e.ContainerInspect(ctx, containerName(spec))
	switch {
	case cerrdefs.IsNotFound(err):
		return backends.Missing, nil
	case err != nil:
		return 0, e.failed("inspect the container", err)
	case info.State.Running:
		return backends.Running, nil
	default:
		return backends.Stopped, nil
	}
}

// Stop implements backends.Backend.
func (b *Backend) Stop(ctx context.Context, spec backends.Spec) error {
	e, _, err := b.place(ctx, spec)
	if err != nil {
		return err
	}
	err = e.ContainerStop(ctx, containerName(spec), container.StopOptions{Timeout: new(stopSeconds)})
	return e.failed("stop the container", unlessGone(err))
}

// Discard implements backends.Backend.
func (b *Backend) Discard(ctx context.Context, spec backends.Spec) error {
	e, _, err := b.place(ctx, spec)
	if err != nil {
		return err
	}
	// Podman keeps a container for as long as another shares its processes.
	if err := e.removeContainer(ctx, coverContainerName(spec)); err != nil {
		return err
	}
	return e.removeContainer(ctx, containerName(spec))
}

func (e *engine) removeContainer(ctx context.Context, name string) error {
	// RemoveVolumes concerns only the nameless volumes that an image declares.
	err := e.ContainerRemove(ctx, name, container.RemoveOptions{Force: true, RemoveVolumes: true})
	return e.failed("remove the container", unlessGone(err))
}

// Purge implements backends.Backend.
func (b *Backend) Purge(ctx context.Context, spec backends.Spec) error {
	e, _, err := b.place(ctx, spec)
	if err != nil {
		return err
	}
	b.guests.Delete(spec.ID)
	ours := filters.NewArgs(filters.Arg("label", labelSandbox+"="+spec.ID))
	containers, err := e.ContainerList(ctx, container.ListOptions{All: true, Filters: ours})
	if err != nil {
		return e.failed("list the sandbox's containers", err)
	}
	for _, c := range containers {
		if err := e.removeContainer(ctx, c.ID); err != nil {
			return err
		}
	}
	volumes, err := e.VolumeList(ctx, volume.ListOptions{Filters: ours})
	if err != nil {
		return e.failed("list the sandbox's volumes", err)
	}
	for _, v := range volumes.Volumes {
		if err := unlessGone(e.VolumeRemove(ctx, v.Name, false)); err != nil {
			return e.failed("remove the volume "+v.Name, err)
		}
	}
	return nil
}

func unlessGone(err error) error {
	if cerrdefs.IsNotFound(err) {
		return nil
	}
	return err
}
