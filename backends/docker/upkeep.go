package docker

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/volume"

	"github.com/berth/berth/backends"
)

// enginesOf returns those of the specs' engines that answer, and an error for each of the others.
func (b *Backend) enginesOf(ctx context.Context, specs []backends.Spec) (engines []*engine, err error) {
	seen := map[string]bool{}
	for _, spec := range specs {
		p, readErr := readPlacement(spec.Placement)
		if readErr != nil || seen[p.Engine] {
			continue
		}
		seen[p.Engine] = true
		e, reachErr := b.engine(ctx, p.endpoint)
		err = errors.Join(err, reachErr)
		if reachErr == nil {
			engines = append(engines, e)
		}
	}
	return engines, err
}

// Sizes implements backends.Backend.
func (b *Backend) Sizes(ctx context.Context, specs []backends.Spec) (map[string]int64, error) {
	sizes := map[string]int64{}
	engines, err := b.enginesOf(ctx, specs)
	for _, e := range engines {
		usage, usageErr := e.diskUsage(ctx)
		err = errors.Join(err, e.failed("measure its volumes", usageErr))
		for _, c := range usage.Containers {
			sizes[c.Labels[labelSandbox]] += c.SizeRw
		}
		for _, v := range usage.Volumes {
			if v.UsageData != nil {
				// Podman leaves the labels out here.
				id, _, _ := strings.Cut(strings.TrimPrefix(v.Name, "berth-"), "-")
				sizes[id] += max(0, v.UsageData.Size)
			}
		}
	}
	return sizes, err
}

// diskUsage tries again, since Podman fails if any container or volume goes while it measures.
func (e *engine) diskUsage(ctx context.Context) (usage types.DiskUsage, err error) {
	for range 10 {
		usage, err = e.DiskUsage(ctx, types.DiskUsageOptions{Types: []types.DiskUsageObject{types.ContainerObject, types.VolumeObject}})
		if !cerrdefs.IsInternal(err) {
			break
		}
	}
	return usage, err
}

// Leftovers implements backends.Backend.
func (b *Backend) Leftovers(ctx context.Context, caller backends.Caller, known backends.Known) (found []backends.Leftover, err error) {
	engines, err := b.enginesOf(ctx, known.Specs)
	// A caller need not have an engine.
	own, none := b.callersEngine(ctx, caller)
	if none == nil && !slices.ContainsFunc(engines, func(e *engine) bool { return e.at.Engine == own.at.Engine }) {
		engines = append(engines, own)
	}
	ours := filters.NewArgs(filters.Arg("label", labelOwner+"="+b.owner))
	for _, e := range engines {
		containers, containerErr := e.ContainerList(ctx, container.ListOptions{All: true, Filters: ours})
		volumes, volumeErr := e.VolumeList(ctx, volume.ListOptions{Filters: ours})
		images, imageErr := e.ImageList(ctx, image.ListOptions{Filters: filters.NewArgs(filters.Arg("label", labelBuilder+"="+b.owner))})
		err = errors.Join(err, e.failed("list what berth has made", cmp.Or(containerErr, volumeErr, imageErr)))
		found = slices.Concat(found, e.leftContainers(containers), e.leftVolumes(volumes.Volumes), e.leftImages(ctx, images))
	}
	return slices.DeleteFunc(found, func(l backends.Leftover) bool { return l.Key == "" || known.Has(l.Key) }), err
}

func (e *engine) leftContainers(containers []container.Summary) (found []backends.Leftover) {
	for _, c := range containers {
		// One that the user runs from a commit of ours has the labels too.
		if id := c.Labels[labelSandbox]; len(c.Names) > 0 && strings.HasPrefix(c.Names[0], "/berth-"+id+"-") {
			remove := func(ctx context.Context) error { return e.removeContainer(ctx, c.ID) }
			found = append(found, backends.Leftover{What: "the container " + c.Names[0][1:], Key: id, Remove: remove})
		}
	}
	return found
}

func (e *engine) leftVolumes(volumes []*volume.Volume) (found []backends.Leftover) {
	for _, v := range volumes {
		shared := v.Labels[labelShared]
		found = append(found, backends.Leftover{
			What: "the volume " + v.Name, Key: cmp.Or(shared, v.Labels[labelSandbox]), Precious: shared == "",
			Remove: func(ctx context.Context) error {
				return e.failed("remove the volume", unlessGone(e.VolumeRemove(ctx, v.Name, false)))
			},
		})
	}
	return found
}

// leftImages are those under a tag of berth's choosing that a later build has taken the place of.
func (e *engine) leftImages(ctx context.Context, images []image.Summary) (found []backends.Leftover) {
	repository := func(i image.Summary) string {
		name, _, _ := strings.Cut(i.Labels[labelTag], ":")
		return name
	}
	for _, i := range images {
		tags := slices.DeleteFunc(slices.Clone(i.RepoTags), func(tag string) bool { return tag == "<none>:<none>" })
		replaced := slices.ContainsFunc(images, func(other image.Summary) bool {
			return repository(other) == repository(i) && (other.Created > i.Created || len(tags) == 0) &&
				slices.Contains(other.RepoTags, other.Labels[labelTag])
		})
		if replaced && (len(tags) == 0 || slices.Equal(tags, []string{i.Labels[labelTag]})) && e.isOwnBuild(ctx, i.ID) {
			remove := func(ctx context.Context) error { return e.removeImage(ctx, i.ID) }
			found = append(found, backends.Leftover{What: "an earlier build of " + repository(i), Key: i.ID, Remove: remove})
		}
	}
	return found
}

// isOwnBuild tells berth's images from the user's that are built on them, and so have their labels. Labelling is berth's last step.
func (e *engine) isOwnBuild(ctx context.Context, id string) bool {
	history, _ := e.ImageHistory(ctx, id) // without it, the image stays
	return len(history) > 0 && strings.Contains(history[0].CreatedBy, labelTag)
}
