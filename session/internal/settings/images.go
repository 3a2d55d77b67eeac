package settings

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/project"
)

// Builds reports whether berth can build images for a backend.
func Builds(backend backends.Backend) bool {
	_, ok := backend.(backends.ImageStore)
	return ok
}

// ShowsHostTools reports whether a sandbox with that backend and image runs the host's own programs.
func ShowsHostTools(backend backends.Backend, image string) bool {
	return backend.Properties().HostRoot && image == ""
}

// imageAgents are those for the built-in image: the config's list, or else its agent and those that are wanted.
func imageAgents(file config.File, wanted []string) (names []string) {
	if file.Build.Agents != nil {
		return file.Build.Agents
	}
	for _, name := range append(slices.Clone(wanted), file.Agent) {
		if name = cmp.Or(file.Agents[name].Adapter, name); agent.Find(name) != nil {
			names = config.Union(names, []string{name})
		}
	}
	if names == nil {
		return []string{agent.BuiltIn[0].Name}
	}
	return names
}

// chooseRecipe takes the Dockerfile, or else the built-in one, unless an image is named.
func (o *Settings) chooseRecipe(agents func() []string) (err error) {
	if o.Image != "" {
		return nil
	}
	caller, build := o.Files.caller, o.Config.Build
	o.Recipe = &image.Recipe{Name: "berth-base", Args: protocol.Env{}.With(build.Args...)}
	if o.Dockerfile == "" {
		o.ImageAgents = imageAgents(o.Config.File, agents())
		o.Recipe.Text = image.BuiltIn(o.ImageAgents)
	} else {
		o.Recipe.Name = strings.TrimSuffix("berth-project-"+project.Label(filepath.Base(caller.Project()), 40), "-")
		o.Recipe.Path, o.Recipe.Target, o.Recipe.Hide = caller.Absolute(o.Dockerfile), build.Target, o.Hide
		o.Recipe.Text, err = o.Files.dockerfile(o.Recipe.Path)
		// Sending a whole project to the engine takes long, so that is done only if the build reads it.
		if image.Copies(o.Recipe.Text) || build.Context != "" {
			o.Recipe.Context = caller.Absolute(cmp.Or(build.Context, "."))
		}
	}
	o.Image = o.Recipe.Tag(caller.Project() + "\x00" + build.Context)
	return err
}

// Tree is the top of the user's own tree, where the project's files were read.
func (o Settings) Tree() string { return o.Config.tree }

// ForImage returns the settings of a sandbox on a backend that has images. Only the keys of the image need be trusted.
// With toBuild they have a recipe, even if the config names an image.
func (l *Loader) ForImage(caller hostguard.Caller, flags protocol.Options, toBuild bool) (o Settings, err error) {
	c, err := l.Read(caller)
	if err != nil {
		return o, err
	}
	for _, backend := range l.Backends {
		if name := backend.Properties().Name; Builds(backend) && (flags.Backend == "" || name == config.Merge(c.user, c.own.Layer).Backend) {
			flags.Backend = name
		}
	}
	agents := func() []string { return l.InstalledAgents(caller) }
	if o, err = c.resolve(flags, agents); err == nil && (toBuild || o.Image == "") && o.Recipe == nil {
		caller.Warn("the config gives sandboxes " + cmp.Or(o.Image, "the host's own root") + ", so they get this image only by its tag")
		o.Image = ""
		err = o.chooseRecipe(agents)
	}
	return o, cmp.Or(o.Config.untrusted("image", "dockerfile", "build", "hide"), err)
}
