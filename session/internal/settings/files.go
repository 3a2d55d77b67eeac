// Package settings turns config files, flags and the user's trust into the settings of a sandbox or a run.
// It looks at the files for each request, and tells how a sandbox has drifted from them. It starts nothing.
package settings

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/scaffold"
	"github.com/berth/berth/session/internal/store"
)

const (
	projectConfig, projectDockerfile = scaffold.Dir + "/config.toml", scaffold.Dir + "/Dockerfile"
	maxConfig                        = 1 << 20
)

// Loader reads config files. It is safe for concurrent use.
type Loader struct {
	Guard hostguard.Guard
	// Backends are those on offer. The first is the default.
	Backends []backends.Backend
	Projects store.Projects
	// Records lists those of all sandboxes.
	Records func() []store.Record
	// trustMu is held from reading a project's trust to writing it.
	trustMu sync.Mutex
	layers  layerCache
}

// BackendNames lists the backends by name.
func (l *Loader) BackendNames() (names []string) {
	for _, backend := range l.Backends {
		names = append(names, backend.Properties().Name)
	}
	return names
}

// Backend finds one by its name.
func (l *Loader) Backend(name string) (backends.Backend, error) {
	i := slices.Index(l.BackendNames(), name)
	if i < 0 {
		return nil, config.ErrChoice("backend", name, l.BackendNames())
	}
	return l.Backends[i], nil
}

// Files are the config files as one request finds them. It is not for concurrent use.
type Files struct {
	loader *Loader
	// caller stands at the top of the user's own tree, where relative paths start.
	caller  hostguard.Caller
	user    config.Layer
	userKey layerKey
	own     projectFile
	// devcontainer is read only where it would be used.
	devcontainer func() (projectFile, error)
	trust        store.Trust
	// dockerfiles holds each one's text, so that what is built is what was found trusted.
	dockerfiles map[string]string
	// resolved caches settings by their flags, since most sandboxes of a listing have the same.
	resolved map[string]func() (Settings, error)
}

// projectFile is a file of the project's that has settings.
type projectFile struct {
	config.Layer
	path, text string
	// ignored are the keys that berth has no use for.
	ignored []string
}

// inOwnTree returns the caller as if at the top of the user's own tree. From a sandbox's worktree, that is the tree that it was made from.
func (l *Loader) inOwnTree(c hostguard.Caller) hostguard.Caller {
	// A sandbox may have been made from another's worktree, so this can take several steps.
	for step := 0; ; step++ {
		if _, err := os.Stat(c.Location.Tree); err == nil && !l.Guard.IsBerths(c.Location.Tree) {
			break
		}
		records, source := l.Records(), c.Location.Project
		if step > len(records) {
			break
		}
		for _, record := range records {
			if record.HasWorktree() && record.HostPath == c.Location.Tree {
				source = record.Tree
			}
		}
		c.Location = project.Location{Tree: source, Project: c.Location.Project}
	}
	c.Dir = c.Location.Tree
	return c
}

func (l *Loader) configChoices(caller hostguard.Caller) config.Choices {
	choices := config.Choices{
		Backends: l.BackendNames(), Checkouts: checkout.Kinds, Networks: networks, Adapters: AgentNames(config.File{}),
		Value: func(one config.File) error { return checkValues(one, caller) },
	}
	for _, service := range agent.Services(nil) {
		choices.Services = append(choices.Services, service.Name)
	}
	return choices
}

// Read reads the user's config, and that of the project in the user's own tree.
func (l *Loader) Read(caller hostguard.Caller) (*Files, error) {
	c := &Files{loader: l, caller: l.inOwnTree(caller), dockerfiles: map[string]string{}, resolved: map[string]func() (Settings, error){}}
	c.devcontainer = sync.OnceValues(c.readDevcontainer)
	if err := checkLinks(caller.ConfigFile); err != nil {
		return nil, err
	}
	text, err := readText(os.OpenFile(caller.ConfigFile, os.O_RDONLY|syscall.O_NONBLOCK, 0))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, protocol.Errorf(protocol.KindInvalidConfig, "read the config %s: %v", caller.ConfigFile, err)
	}
	c.userKey = layerKey{path: caller.ConfigFile, text: text, home: caller.Env.Get("HOME")}
	c.user, err = l.layers.get(c.userKey, func() (config.Layer, error) {
		layer, err := config.Parse(caller.ConfigFile, []byte(text))
		if err != nil {
			return nil, err
		}
		return layer, layer.Check(nil, l.configChoices(caller))
	})
	if err == nil {
		err = c.readOwn()
	}
	if err != nil {
		return nil, err
	}
	if c.trust, err = l.Projects.Trust(c.caller.Project()); err != nil {
		return nil, protocol.Errorf(protocol.KindInvalidConfig, "%v", err).WithHint("delete it, and run `berth trust` again")
	}
	return c, nil
}

func readText(file *os.File, err error) (string, error) {
	if err != nil {
		return "", cmp.Or(errors.Unwrap(err), err)
	}
	defer file.Close()
	// Some users link a config to /dev/null in order to have none.
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() && info.Mode()&fs.ModeCharDevice == 0 {
		return "", errors.New("it is not a regular file")
	}
	text, err := io.ReadAll(io.LimitReader(file, maxConfig+1))
	if len(text) > maxConfig {
		return "", errors.New("it is larger than 1 MiB")
	}
	return config.Plain(text), err
}

// checkLinks fails if a file is missing because a link on the way to it leads nowhere. Such a config has been moved or is
// on a disk that is not mounted, and to go on with the defaults would drop its guards.
func checkLinks(name string) error {
	for place := name; place != filepath.Dir(place); place = filepath.Dir(place) {
		if _, err := os.Stat(place); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		if target, err := os.Readlink(place); err == nil {
			return protocol.Errorf(protocol.KindInvalidConfig, "read the config %s: the link %s leads to %s, which is missing", name, place, target).
				WithHint("put that back, or delete the link")
		}
	}
	return nil
}

// readInTree returns a file with no path if there is none. A link may not lead out of the tree.
func (c *Files) readInTree(name string) (file projectFile, err error) {
	tree := c.caller.Dir
	full := filepath.Join(tree, name)
	// A repository that an agent has made inside its worktree has no other tree.
	if c.loader.Guard.IsBerths(tree) {
		return file, nil
	}
	if _, err := os.Lstat(full); err != nil && !errors.Is(err, fs.ErrPermission) {
		return file, checkLinks(full)
	}
	// BERTH_HOME may be ~/.berth, and the home a project.
	if hostguard.RealPath(full) == hostguard.RealPath(c.caller.ConfigFile) {
		return file, nil
	}
	root, err := os.OpenRoot(tree)
	if err == nil {
		defer root.Close()
		file.text, err = readText(root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0))
	}
	if err != nil {
		return file, protocol.Errorf(protocol.KindInvalidConfig, "read %s: %v", full, err).WithHint("it must be a file in the project")
	}
	return projectFile{path: full, text: file.text}, nil
}

func (c *Files) readOwn() (err error) {
	if c.own, err = c.readInTree(projectConfig); err != nil {
		return err
	}
	key := layerKey{path: c.own.path, text: c.own.text, home: c.userKey.home, below: c.userKey.text}
	c.own.Layer, err = c.loader.layers.get(key, func() (config.Layer, error) {
		layer, err := config.Parse(c.own.path, []byte(c.own.text))
		if err != nil {
			return nil, err
		}
		return layer, layer.Check(c.user, c.loader.configChoices(c.caller))
	})
	if err != nil {
		return err
	}
	implied := filepath.Join(c.caller.Dir, projectDockerfile)
	if !namesImage(config.Merge(c.own.Layer)) && !c.loader.Guard.IsBerths(implied) {
		if _, err := os.Lstat(implied); err == nil {
			c.own.Layer = slices.Concat(c.own.Layer, config.Of(config.File{Options: protocol.Options{Dockerfile: projectDockerfile}}, implied))
		}
	}
	return nil
}

// merged is the project's config laid over the user's.
func (c *Files) merged() config.File { return config.Merge(c.user, c.own.Layer) }

func namesImage(f config.File) bool { return f.Image != "" || f.Dockerfile != "" }

func (c *Files) readDevcontainer() (file projectFile, err error) {
	names := []string{".devcontainer/devcontainer.json", ".devcontainer.json"}
	// If there are several in directories of their own, berth cannot tell which one is meant.
	if others, _ := fs.Glob(os.DirFS(c.caller.Dir), ".devcontainer/*/devcontainer.json"); len(others) == 1 {
		names = append(names, others[0])
	}
	for _, name := range names {
		if file, err = c.readInTree(name); err == nil && file.path != "" {
			if file.Layer, file.ignored, err = config.ParseDevcontainer(file.path, path.Dir(name), []byte(file.text)); err == nil {
				err = file.Check(c.user, c.loader.configChoices(c.caller))
			}
		}
		if err != nil {
			flat := protocol.AsError(err)
			return file, flat.WithHint("%s", strings.TrimPrefix(flat.Hint+", or set devcontainer = false to do without it", ", or "))
		}
		if file.path != "" {
			break
		}
	}
	return file, nil
}

// dockerfile reads one by its absolute path.
func (c *Files) dockerfile(name string) (string, error) {
	if text, ok := c.dockerfiles[name]; ok {
		return text, nil
	}
	text, err := readText(c.loader.Guard.OpenFile(name))
	if err != nil {
		return "", protocol.Errorf(protocol.KindNotFound, "read the Dockerfile %s: %v", name, err)
	}
	c.dockerfiles[name] = text
	return text, nil
}

// layered is the config that the files give together, including the settings that wait for trust.
type layered struct {
	config.File
	layer config.Layer
	// asks are the project's settings that need trust, and the guards that it has dropped.
	asks []ask
	// tree is where the project's files were read.
	tree  string
	notes []string
}

// layers puts the files together for a sandbox with those flags.
func (c *Files) layers(flags protocol.Options) (l layered, err error) {
	base := c.merged()
	backend, err := c.loader.Backend(cmp.Or(flags.Backend, base.Backend, c.loader.BackendNames()[0]))
	if err != nil {
		return l, err
	}
	images, flagged := backend.Properties().Images, flags.Image != "" || flags.Dockerfile != ""
	var dev projectFile
	if protocol.On(base.Devcontainer) || base.Devcontainer == nil && Builds(backend) && !flagged && !namesImage(config.Merge(c.own.Layer)) {
		if dev, err = c.devcontainer(); err != nil {
			return l, err
		}
	}
	if len(dev.ignored) > 0 {
		l.notes = []string{"these keys of " + dev.path + " are ignored: " + strings.Join(dev.ignored, ", ")}
	}
	l.tree, l.layer = c.caller.Dir, slices.Concat(c.user, dev.Layer, c.own.Layer)
	l.File = config.Merge(l.layer)
	// Derived variables are filled in last, and must not beat the layers above theirs.
	above := slices.Concat(config.Merge(c.own.Layer).Env, flags.Env)
	l.Derived = slices.DeleteFunc(l.Derived, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.ContainsFunc(above, func(other string) bool { return strings.HasPrefix(other+"=", name+"=") })
	})
	// A setting that this sandbox would not use needs no trust.
	l.asks = slices.DeleteFunc(slices.Concat(c.review(dev).asks, c.review(c.own).asks, c.droppedGuards()), func(a ask) bool {
		return a.Key == "image" && (flagged || !images) || a.Key == "dockerfile" && (flagged || !Builds(backend)) ||
			strings.HasPrefix(a.Key, "build.") && (flags.Image != "" || !Builds(backend))
	})
	return l, nil
}

// trusted is the config without the settings that wait for trust.
func (l layered) trusted() config.Layer {
	if !slices.ContainsFunc(l.asks, func(a ask) bool { return a.Untrusted }) {
		return l.layer
	}
	asks := l.asksBySetting()
	return slices.DeleteFunc(slices.Clone(l.layer), func(s config.Setting) bool { return asks[s.ID()].Untrusted })
}

// asksBySetting has the asks by the ID of their setting.
func (l layered) asksBySetting() map[string]ask {
	asks := map[string]ask{}
	for _, a := range l.asks {
		if !a.Dropped {
			asks[a.setting.ID()] = a
		}
	}
	return asks
}

// Load returns the caller's config, and the caller as if in the user's own tree. It fails if a setting of one of
// those keys or tables waits for trust, and leaves out the other settings that do.
func (l *Loader) Load(caller hostguard.Caller, keys ...string) (config.File, hostguard.Caller, error) {
	c, err := l.Read(caller)
	if err != nil {
		return config.File{}, caller, err
	}
	// A devcontainer has only a sandbox's options.
	all := layered{tree: c.caller.Dir, layer: slices.Concat(c.user, c.own.Layer), asks: append(c.review(c.own).asks, c.droppedGuards()...)}
	if len(keys) > 0 {
		err = all.untrusted(keys...)
	}
	return config.Merge(all.trusted()), c.caller, err
}
