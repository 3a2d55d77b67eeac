//go:build linux

package upgrade_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"syscall"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/volume"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// Part of a docker sandbox is in its engine. A fixture keeps that part in engineDir: the image, how the container and
// its volumes were made, the volumes' files and the container's /tmp.
const (
	engineDir    = fixtureRoot + "/engine"
	engineSocket = fixtureRoot + "/engine.sock"
	// fixtureImage has no programs, which would be large. Its sandbox mounts the machine's.
	fixtureImage = "berth-test/fixture:1"
)

type savedContainer struct {
	Name       string
	Config     *container.Config
	HostConfig *container.HostConfig
	Volumes    []volume.CreateOptions
}

// writeImage writes fixtureImage as `docker save` would. Loading keeps an image's id, which a sandbox's record holds.
func writeImage(w *e2e.World) {
	var layer, image bytes.Buffer
	files := tar.NewWriter(&layer)
	for _, name := range []string{"bin", "lib", "lib64"} {
		rig.Must(w, files.WriteHeader(&tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: "usr/" + name}))
	}
	rig.Must(w, files.Close())
	config := `{"architecture":"amd64","os":"linux","config":{},"rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`
	files = tar.NewWriter(&image)
	for _, file := range [][2]string{
		{"layer.tar", layer.String()},
		{"config.json", fmt.Sprintf(config, sha256.Sum256(layer.Bytes()))},
		{"manifest.json", `[{"Config":"config.json","RepoTags":["` + fixtureImage + `"],"Layers":["layer.tar"]}]`},
	} {
		rig.Must(w, files.WriteHeader(&tar.Header{Name: file[0], Mode: 0o644, Size: int64(len(file[1]))}))
		_, err := io.WriteString(files, file[1])
		rig.Must(w, err)
	}
	rig.Must(w, files.Close())
	rig.WriteFile(w, engineDir+"/image.tar", image.String())
}

// startEngine serves an engine at engineSocket, with the image of engineDir.
func startEngine(w *e2e.World) *rig.Engine {
	engine := rig.Docker(w)
	if !rig.Exists(engineSocket) {
		// With a link, records would hold the path that it leads to.
		rig.WriteFile(w, engineSocket, "")
		rig.Must(w, syscall.Mount(strings.TrimPrefix(engine.Host, "unix://"), engineSocket, "", syscall.MS_BIND, ""))
	}
	loaded, err := engine.ImageLoad(w.Context(), strings.NewReader(rig.ReadFile(w, engineDir+"/image.tar")))
	rig.Must(w, rig.Finished(loaded.Body, err))
	return engine
}

// saveEngine moves the engine's one container and its volumes to engineDir.
func saveEngine(root *e2e.World) {
	ctx, engine := root.Context(), rig.Docker(root)
	containers, err := engine.ContainerList(ctx, container.ListOptions{All: true})
	if err != nil || len(containers) != 1 {
		root.Fatalf("the containers: %+v, %v", containers, err)
	}
	info, err := engine.ContainerInspect(ctx, containers[0].ID)
	rig.Must(root, err)
	tmp, _, err := engine.CopyFromContainer(ctx, info.ID, "/tmp")
	rig.Must(root, err)
	defer tmp.Close()
	files, err := io.ReadAll(tmp)
	rig.Must(root, err)
	rig.WriteFile(root, engineDir+"/tmp.tar", string(files))
	rig.Must(root, engine.ContainerRemove(ctx, info.ID, container.RemoveOptions{}))

	saved := savedContainer{Name: info.Name, Config: info.Config, HostConfig: info.HostConfig}
	volumes, err := engine.VolumeList(ctx, volume.ListOptions{})
	rig.Must(root, err)
	for _, v := range volumes.Volumes {
		saved.Volumes = append(saved.Volumes, volume.CreateOptions{Name: v.Name, Labels: v.Labels})
		root.Must(root.Program("cp", "-aT", v.Mountpoint, engineDir+"/"+v.Name))
		rig.Must(root, engine.VolumeRemove(ctx, v.Name, false))
	}
	text, err := json.MarshalIndent(saved, "", "  ")
	rig.Must(root, err)
	rig.WriteFile(root, engineDir+"/container.json", string(text))
}

// restoreEngine undoes saveEngine.
func restoreEngine(root *e2e.World) {
	ctx, engine := root.Context(), startEngine(root)
	saved := e2e.Decode[savedContainer](root, rig.ReadFile(root, engineDir+"/container.json"))
	for _, options := range saved.Volumes {
		v, err := engine.VolumeCreate(ctx, options)
		rig.Must(root, err)
		root.Must(root.Program("cp", "-aT", engineDir+"/"+v.Name, v.Mountpoint))
	}
	created, err := engine.ContainerCreate(ctx, saved.Config, saved.HostConfig, nil, nil, saved.Name)
	rig.Must(root, err)
	tmp := strings.NewReader(rig.ReadFile(root, engineDir+"/tmp.tar"))
	rig.Must(root, engine.CopyToContainer(ctx, created.ID, "/", tmp, container.CopyToContainerOptions{}))
}
