// Package hostdirs keeps sandboxes in directories of the host: ID/volumes/NAME,
// ID/instance-N and shared-NAME. It knows nothing of how an instance runs.
package hostdirs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/berth/berth/backends"
)

const sharedPrefix, instancePrefix = "shared-", "instance-"

// Dirs is a backend's directory. Its path has no links in it.
type Dirs string

// End ends an instance for good, given its ID and number, before its directory goes.
type End func(context.Context, backends.Spec) error

// InstanceDir returns the directory in which the backend keeps an instance's files.
func (d Dirs) InstanceDir(spec backends.Spec) string {
	return filepath.Join(string(d), spec.ID, instancePrefix+strconv.Itoa(spec.Instance))
}

// Volume is the mount that stands for a volume.
func (d Dirs) Volume(spec backends.Spec, volume backends.Volume) backends.Mount {
	if volume.Shared {
		return backends.Mount{Source: filepath.Join(string(d), sharedPrefix+volume.Name), Target: volume.Target}
	}
	return backends.Mount{Source: filepath.Join(string(d), spec.ID, "volumes", volume.Name), Target: volume.Target}
}

// Volumes is Volume for all of a spec's.
func (d Dirs) Volumes(spec backends.Spec) (mounts []backends.Mount) {
	for _, volume := range spec.Volumes {
		mounts = append(mounts, d.Volume(spec, volume))
	}
	return mounts
}

// Make makes the volumes that do not exist, and then the directories in more.
func (d Dirs) Make(caller backends.Caller, spec backends.Spec, more ...string) (err error) {
	for _, volume := range spec.Volumes {
		dir := d.Volume(spec, volume).Source
		if _, err := os.Stat(dir); err != nil {
			backends.WarnLostVolume(caller, spec, volume)
		}
		err = errors.Join(err, os.MkdirAll(dir, 0o700))
	}
	for _, dir := range more {
		err = errors.Join(err, os.MkdirAll(dir, 0o700))
	}
	return err
}

// Discard deletes an instance.
func (d Dirs) Discard(ctx context.Context, spec backends.Spec, end End) error {
	if err := end(ctx, spec); err != nil {
		return err
	}
	return backends.RemoveTree(d.InstanceDir(spec))
}

func (d Dirs) instances(id string) (specs []backends.Spec) {
	names, _ := fs.Glob(os.DirFS(filepath.Join(string(d), id)), instancePrefix+"*") // the pattern is well formed
	for _, name := range names {
		if number, err := strconv.Atoi(name[len(instancePrefix):]); err == nil {
			specs = append(specs, backends.Spec{ID: id, Instance: number})
		}
	}
	return specs
}

// Purge deletes all of a sandbox.
func (d Dirs) Purge(ctx context.Context, id string, end End) error {
	for _, spec := range d.instances(id) {
		if err := end(ctx, spec); err != nil {
			return err
		}
	}
	return backends.RemoveTree(filepath.Join(string(d), id))
}

// Sizes implements backends.Backend.
func (d Dirs) Sizes(ctx context.Context, specs []backends.Spec) (map[string]int64, error) {
	sizes := map[string]int64{}
	for _, spec := range specs {
		sizes[spec.ID] = backends.TreeSize(ctx, filepath.Join(string(d), spec.ID))
	}
	return sizes, ctx.Err()
}

// Leftovers is as in backends.Backend.
func (d Dirs) Leftovers(known backends.Known, end End) (found []backends.Leftover, err error) {
	entries, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		dir := filepath.Join(string(d), entry.Name())
		name, shared := strings.CutPrefix(entry.Name(), sharedPrefix)
		if !entry.IsDir() || known.Has(name) {
			continue
		}
		if shared {
			remove := func(context.Context) error { return backends.RemoveTree(dir) }
			found = append(found, backends.Leftover{What: "the cache " + dir, Key: name, Remove: remove})
			continue
		}
		for _, spec := range d.instances(name) {
			remove := func(ctx context.Context) error { return d.Discard(ctx, spec, end) }
			found = append(found, backends.Leftover{What: "the instance " + d.InstanceDir(spec), Key: name, Remove: remove})
		}
		remove := func(ctx context.Context) error { return d.Purge(ctx, name, end) }
		found = append(found, backends.Leftover{What: "the volumes in " + dir, Key: name, Precious: true, Remove: remove})
	}
	return found, err
}
