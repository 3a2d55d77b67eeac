package docker

import (
	"encoding/json"
	"os"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/versions"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
)

func containerConfig(spec backends.Spec, p placement, labels map[string]string) (*container.Config, error) {
	setup := guest.ContainerSetup{UID: os.Geteuid(), GID: os.Getegid()}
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
