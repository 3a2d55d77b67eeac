package docker

import (
	"context"
	"encoding/json"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/versions"
	"github.com/docker/docker/api/types/volume"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/oom"
	"github.com/berth/berth/rpc/protocol"
)

// rootCapabilities are what package managers need, with KILL to end their
// helpers and SETPCAP for the guest to give all of them up. Only root commands
// keep them: the sandbox's own processes have none, even in the bounding set.
var rootCapabilities = []string{"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETUID", "SETGID", "KILL", "SETPCAP"}

// missingSource is how an engine says that it cannot see a path; the path follows.
const missingSource = "bind source path does not exist: "

// Create implements backends.Backend.
func (b *Backend) Create(ctx context.Context, caller backends.Caller, spec backends.Spec) error {
	e, p, err := b.place(ctx, spec)
	if err != nil {
		return err
	}
	if e.at.isRemote() && len(spec.Mounts) > 0 {
		return protocol.Errorf(protocol.KindUnsupported, "the Docker engine at %s is on another machine, and so cannot mount %s",
			e.at.Engine, spec.Mounts[0].Source).
			WithHint("use --checkout clone or mountless, with no --mount")
	}
	if err := e.checkLimits(ctx, spec.Limits); err != nil {
		return err
	}
	spec.Volumes = slices.Concat(lastingImageVolumes(spec, p), spec.Volumes)
	labels := map[string]string{labelOwner: b.owner, labelSandbox: spec.ID}
	for key, value := range spec.Labels {
		labels[labelPrefix+key] = value
	}
	for _, v := range spec.Volumes {
		if err := e.ensureVolume(ctx, caller, spec, v, labels); err != nil {
			return err
		}
	}
	config, err := containerConfig(spec, p, labels)
	if err != nil {
		return err
	}
	create := func(extra ...backends.Mount) error {
		_, err := e.ContainerCreate(ctx, config, e.hostConfig(spec, p, extra), nil, nil, containerName(spec))
		return err
	}
	// Mounting the guest is quicker and shares its memory. Copying works for any engine, and needs no exception from SELinux.
	copied := e.at.isRemote() || p.SELinux
	if !copied {
		err = create(backends.Mount{Source: spec.Guest, Target: guest.Path, ReadOnly: true})
	}
	if copied || unseen(err) == spec.Guest {
		if err = create(); err == nil {
			if err := e.copyGuest(ctx, spec); err != nil {
				return e.failed("take the guest program", err)
			}
		}
	}
	switch {
	case err == nil:
		b.guests.Store(spec.ID, guestOf(spec))
		return e.checkRuntime(ctx, spec, p.Runtime)
	case unseen(err) != "":
		return backends.ErrUnseen(unseen(err))
	case cerrdefs.IsNotFound(err):
		return protocol.Errorf(protocol.KindImageMissing, "the engine no longer has the image %s", p.Image)
	}
	return e.failed("create the container", err)
}

// AwaitCreate implements backends.AsyncCreator. An engine reserves a container's name long before it lists the
// container. So this waits until the container is listed, or until it can take the name itself.
func (b *Backend) AwaitCreate(ctx context.Context, spec backends.Spec) {
	e, p, err := b.place(ctx, spec)
	if err != nil {
		return // the Discard or Purge that follows reports it
	}
	placeholder := &container.Config{
		Image: p.ImageID, Entrypoint: []string{guest.Path}, Labels: map[string]string{labelOwner: b.owner, labelSandbox: spec.ID},
	}
	for {
		if _, err := e.ContainerInspect(ctx, containerName(spec)); !cerrdefs.IsNotFound(err) {
			return
		}
		if _, err := e.ContainerCreate(ctx, placeholder, nil, nil, nil, containerName(spec)); !cerrdefs.IsConflict(err) {
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// checkRuntime is needed because Podman takes the name and then uses its own default.
func (e *engine) checkRuntime(ctx context.Context, spec backends.Spec, runtime string) error {
	if runtime == "" {
		return nil
	}
	info, err := e.ContainerInspect(ctx, containerName(spec))
	if err == nil && info.HostConfig.Runtime != runtime {
		return protocol.Errorf(protocol.KindUnsupported, "the engine at %s does not let a container choose the runtime %s",
			e.at.Engine, runtime).
			WithHint("make that the engine's default, and leave `runtime` out")
	}
	return e.failed("inspect the container", err)
}

// lastingImageVolumes names the volumes that an image declares where files must
// last. The engine would make nameless ones, which go with the container.
func lastingImageVolumes(spec backends.Spec, p placement) (volumes []backends.Volume) {
	var targets []string
	for _, v := range spec.Volumes {
		targets = append(targets, v.Target)
	}
	for _, m := range spec.Mounts {
		targets = append(targets, m.Target)
	}
	for _, declared := range p.ImageVolumes {
		declared = path.Join("/", declared)
		if backends.WithinAny(declared, targets) && !slices.Contains(targets, declared) {
			volumes = append(volumes, backends.VolumeFor(declared))
		}
	}
	return volumes
}

// unseen returns the host path that err says the engine cannot see, or "".
func unseen(err error) string {
	if err == nil {
		return ""
	}
	_, source, _ := strings.Cut(err.Error(), missingSource)
	// Docker Desktop names the place where its VM would have the path.
	return strings.TrimPrefix(source, "/host_mnt")
}

// checkLimits is needed because an engine drops a limit that it cannot enforce.
func (e *engine) checkLimits(ctx context.Context, limits protocol.Limits) error {
	if limits == (protocol.Limits{}) {
		return nil
	}
	info, err := e.Info(ctx)
	if err != nil {
		return e.failed("say which limits it has", err)
	}
	for name, lacking := range map[string]bool{
		"cpu":    limits.CPUs > 0 && !info.CPUCfsQuota,
		"memory": limits.Memory > 0 && !info.MemoryLimit,
		"pid":    limits.Pids > 0 && !info.PidsLimit,
	} {
		if lacking {
			return protocol.Errorf(protocol.KindUnsupported, "the Docker engine at %s cannot enforce a %s limit", e.at.Engine, name).
				WithHint("give it that cgroup controller, or leave the limit out")
		}
	}
	return nil
}

func volumeName(spec backends.Spec, v backends.Volume) string {
	return "berth-" + spec.ID + "-" + v.Name
}

func (e *engine) ensureVolume(
	ctx context.Context, caller backends.Caller, spec backends.Spec, v backends.Volume, labels map[string]string,
) error {
	_, err := e.VolumeInspect(ctx, volumeName(spec, v))
	if cerrdefs.IsNotFound(err) {
		backends.WarnLostVolume(caller, spec, v)
		_, err = e.VolumeCreate(ctx, volume.CreateOptions{Name: volumeName(spec, v), Labels: labels})
	}
	return e.failed("make the volume for "+v.Target, err)
}

// guestArgs spares a sandbox that has only volumes the filter of set-id bits. An engine keeps its volumes from other users.
func guestArgs(spec backends.Spec) []string {
	if slices.ContainsFunc(spec.Mounts, func(m backends.Mount) bool { return !m.ReadOnly }) {
		return nil
	}
	return []string{guest.KeepSetID}
}

func containerConfig(spec backends.Spec, p placement, labels map[string]string) (*container.Config, error) {
	setup := guest.ContainerSetup{UID: os.Geteuid(), GID: os.Getegid(), Args: guestArgs(spec)}
	if p.Rootless {
		setup.UID, setup.GID = 0, 0
	}
	for _, v := range spec.Volumes {
		setup.Volumes = append(setup.Volumes, v.Target)
	}
	argument, err := json.Marshal(setup)
	return &container.Config{
		Image:    p.ImageID,
		Hostname: spec.Hostname,
		Labels:   labels,
		// With the mode "none" alone, Docker still runs itself as a hook, which is a third of a start.
		NetworkDisabled: !spec.DirectNetwork,
		// The guest starts as root to add the user to the image, then becomes that user.
		User:        "0:0",
		Entrypoint:  []string{guest.Path, guest.Verb, guest.RoleContainer},
		Cmd:         []string{string(argument)},
		WorkingDir:  "/",
		StopSignal:  guest.StopSignal,
		StopTimeout: new(stopSeconds),
		Healthcheck: &container.HealthConfig{Test: []string{"NONE"}},
	}, err
}

func (e *engine) hostConfig(spec backends.Spec, p placement, extra []backends.Mount) *container.HostConfig {
	config := &container.HostConfig{
		Runtime:     p.Runtime,
		NetworkMode: "none",
		ExtraHosts:  []string{spec.Hostname + ":127.0.0.1"},
		CapDrop:     []string{"ALL"},
		CapAdd:      rootCapabilities,
		SecurityOpt: []string{"no-new-privileges"},
		Sysctls:     map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"}, // Docker's default, and not Podman's
		Init:        new(false),
		OomScoreAdj: oom.Guest,
		LogConfig:   container.LogConfig{Type: "json-file", Config: map[string]string{"max-size": "1m"}},
		Resources: container.Resources{
			NanoCPUs:   int64(spec.Limits.CPUs * 1e9),
			Memory:     int64(spec.Limits.Memory),
			MemorySwap: int64(spec.Limits.Memory), // the total, so no swap on top
		},
	}
	// The other way is to relabel the user's files, which changes them for good and for every other program.
	if p.SELinux && len(spec.Mounts) > 0 {
		config.SecurityOpt = append(config.SecurityOpt, "label=disable")
	}
	if spec.DirectNetwork {
		config.NetworkMode, config.ExtraHosts = "default", nil
	}
	if spec.Limits.Pids > 0 {
		config.PidsLimit = &spec.Limits.Pids
	}
	for _, v := range spec.Volumes {
		config.Mounts = append(config.Mounts, mount.Mount{
			Type: mount.TypeVolume, Source: volumeName(spec, v), Target: v.Target, VolumeOptions: &mount.VolumeOptions{NoCopy: true},
		})
	}
	for _, m := range append(extra, spec.Mounts...) {
		bind := mount.Mount{Type: mount.TypeBind, Source: m.Source, Target: m.Target, ReadOnly: m.ReadOnly}
		// Older engines leave the submounts of a read-only mount writable, so those are left out.
		if m.ReadOnly && versions.LessThan(e.ClientVersion(), "1.44") {
			bind.BindOptions = &mount.BindOptions{NonRecursive: true}
		}
		config.Mounts = append(config.Mounts, bind)
	}
	return config
}
