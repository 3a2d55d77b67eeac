package session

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
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/scaffold"
	"github.com/berth/berth/session/internal/store"
)

const (
	projectConfig, projectDockerfile = scaffold.Dir + "/config.toml", scaffold.Dir + "/Dockerfile"
	maxConfig                        = 1 << 20
)

// configs are the config files as one request finds them. It is not for concurrent use.
type configs struct {
	registry *Registry
	// caller stands at the top of the user's own tree, where relative paths start.
	caller Caller
	user   config.Layer
	own    projectFile
	// devcontainer is read only where it would be used.
	devcontainer func() (projectFile, error)
	trust        store.Trust
	// dockerfiles holds each one's text, so that what is built is what was found trusted.
	dockerfiles map[string]string
	// settled is settingsOnce's.
	settled map[string]func() (settings, error)
}

// projectFile is a file of the project's that has settings.
type projectFile struct {
	config.Layer
	path, text string
	// ignored are the keys that berth has no use for.
	ignored []string
}

// atHome returns the caller as if at the top of the user's own tree: in a sandbox's worktree, the one that it was made from.
func (r *Registry) atHome(c Caller) Caller {
	all := r.all()
	for range len(all) + 1 {
		_, err := os.Stat(c.location.Tree)
		if err == nil && !backends.Within(c.location.Tree, r.config.StateDir) {
			break
		}
		home := c.location.Project
		for _, s := range all {
			if record := s.snapshot(); record.Checkout == protocol.CheckoutWorktree && record.HostPath == c.location.Tree {
				home = record.Tree
			}
		}
		c.location = project.Location{Tree: home, Project: c.location.Project}
	}
	c.dir = c.location.Tree
	return c
}

// from returns the caller as if in the tree that a sandbox was made from.
func (c Caller) from(record store.Record) Caller {
	c.location = project.Location{Tree: record.Tree, Project: record.Project}
	return c
}

func (r *Registry) configChoices(caller Caller) config.Choices {
	choices := config.Choices{
		Backends: r.backendNames(), Checkouts: checkout.Kinds, Networks: networks, Adapters: agentNames(config.File{}),
		Value: func(one config.File) error { return checkValues(one, caller) },
	}
	for _, service := range agent.Services(nil) {
		choices.Services = append(choices.Services, service.Name)
	}
	return choices
}

func (r *Registry) readConfigs(caller Caller) (*configs, error) {
	c := &configs{registry: r, caller: r.atHome(caller), dockerfiles: map[string]string{}, settled: map[string]func() (settings, error){}}
	c.devcontainer = sync.OnceValues(c.readDevcontainer)
	text, err := readText(os.OpenFile(caller.configFile, os.O_RDONLY|syscall.O_NONBLOCK, 0))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, protocol.Errorf(protocol.KindInvalidConfig, "read the config %s: %v", caller.configFile, err)
	}
	if c.user, err = config.Parse(caller.configFile, []byte(text)); err == nil {
		err = cmp.Or(c.user.Check(nil, r.configChoices(caller)), c.readOwn())
	}
	if err != nil {
		return nil, err
	}
	if c.trust, err = r.projects.Trust(c.caller.Project()); err != nil {
		return nil, protocol.Errorf(protocol.KindInvalidConfig, "%v", err).WithHint("delete it, and run `berth trust` again")
	}
	return c, nil
}

func readText(file *os.File, err error) (string, error) {
	if err != nil {
		return "", cmp.Or(errors.Unwrap(err), err)
	}
	defer file.Close()
	// Some link a config that they want none of to /dev/null.
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() && info.Mode()&fs.ModeCharDevice == 0 {
		return "", errors.New("it is not a regular file")
	}
	text, err := io.ReadAll(io.LimitReader(file, maxConfig+1))
	if len(text) > maxConfig {
		return "", errors.New("it is larger than 1 MiB")
	}
	return string(text), err
}

// readInTree returns a file with no path if there is none. A link may not lead out of the tree.
func (c *configs) readInTree(name string) (file projectFile, err error) {
	tree := c.caller.dir
	full := filepath.Join(tree, name)
	// A repository that an agent has made inside its worktree has no other tree.
	if _, err := os.Lstat(full); err != nil && !errors.Is(err, fs.ErrPermission) || backends.Within(tree, c.registry.config.StateDir) {
		return file, nil
	}
	// BERTH_HOME may be ~/.berth, and the home a project.
	if whereItLeads(full) == whereItLeads(c.caller.configFile) {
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
	text, err := config.Plain(full, []byte(file.text))
	return projectFile{path: full, text: string(text)}, err
}

func (c *configs) readOwn() (err error) {
	if c.own, err = c.readInTree(projectConfig); err == nil {
		c.own.Layer, err = config.Parse(c.own.path, []byte(c.own.text))
	}
	if err != nil {
		return err
	}
	if implied := filepath.Join(c.caller.dir, projectDockerfile); !namesImage(config.Merge(c.own.Layer)) && !backends.Within(implied, c.registry.config.StateDir) {
		if _, err := os.Lstat(implied); err == nil {
			c.own.Layer = append(c.own.Layer, config.Of(config.File{Dockerfile: projectDockerfile}, implied)...)
		}
	}
	return c.own.Check(c.user, c.registry.configChoices(c.caller))
}

func namesImage(f config.File) bool { return f.Image != "" || f.Dockerfile != "" }

func (c *configs) readDevcontainer() (file projectFile, err error) {
	names := []string{".devcontainer/devcontainer.json", ".devcontainer.json"}
	// Of several in directories of their own, none is the project's.
	if others, _ := fs.Glob(os.DirFS(c.caller.dir), ".devcontainer/*/devcontainer.json"); len(others) == 1 {
		names = append(names, others[0])
	}
	for _, name := range names {
		if file, err = c.readInTree(name); err == nil && file.path != "" {
			if file.Layer, file.ignored, err = config.ParseDevcontainer(file.path, path.Dir(name), []byte(file.text)); err == nil {
				err = file.Check(c.user, c.registry.configChoices(c.caller))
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
func (c *configs) dockerfile(name string) (string, error) {
	if text, ok := c.dockerfiles[name]; ok {
		return text, nil
	}
	text, err := readText(c.registry.openHostFile(name))
	if err != nil {
		return "", protocol.Errorf(protocol.KindNotFound, "read the Dockerfile %s: %v", name, err)
	}
	plain, err := config.Plain(name, []byte(text))
	if err == nil {
		c.dockerfiles[name] = string(plain)
	}
	return string(plain), err
}

// layered is the config as the files would have it, with the part of that which waits for trust.
type layered struct {
	config.File
	layer config.Layer
	// asks are the project's settings that need trust, and the guards that it has dropped.
	asks []ask
	// tree is where the project's files were read.
	tree  string
	notes []string
}

// layOver puts the files together for a sandbox with those flags.
func (c *configs) layOver(flags protocol.Options) (l layered, err error) {
	base := config.Merge(c.user, c.own.Layer)
	backend, err := c.registry.backend(cmp.Or(flags.Backend, base.Backend, c.registry.backendNames()[0]))
	if err != nil {
		return l, err
	}
	images, flagged := backend.Properties().Images, flags.Image != "" || flags.Dockerfile != ""
	var dev projectFile
	if protocol.On(base.Devcontainer) || base.Devcontainer == nil && builds(backend) && !flagged && !namesImage(config.Merge(c.own.Layer)) {
		if dev, err = c.devcontainer(); err != nil {
			return l, err
		}
	}
	if len(dev.ignored) > 0 {
		l.notes = []string{"these keys of " + dev.path + " are ignored: " + strings.Join(dev.ignored, ", ")}
	}
	l.tree, l.layer = c.caller.dir, slices.Concat(c.user, dev.Layer, c.own.Layer)
	l.File = config.Merge(l.layer)
	// Derived variables are filled in last, and must not beat the layers above theirs.
	above := slices.Concat(config.Merge(c.own.Layer).Env, flags.Env)
	l.Derived = slices.DeleteFunc(l.Derived, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.ContainsFunc(above, func(other string) bool { return strings.HasPrefix(other+"=", name+"=") })
	})
	// What is passed over needs no trust.
	l.asks = slices.DeleteFunc(slices.Concat(c.review(dev).asks, c.review(c.own).asks, c.droppedGuards()), func(a ask) bool {
		return a.Key == "image" && (flagged || !images) || a.Key == "dockerfile" && (flagged || !builds(backend)) ||
			strings.HasPrefix(a.Key, "build.") && (flags.Image != "" || !builds(backend))
	})
	return l, nil
}

// trusted is the config without the settings that wait for trust.
func (l layered) trusted() config.File {
	return config.Merge(slices.DeleteFunc(slices.Clone(l.layer), func(s config.Setting) bool { return l.askOf(s).Untrusted }))
}

// askOf is zero for a setting that needs no trust.
func (l layered) askOf(s config.Setting) ask {
	if i := slices.IndexFunc(l.asks, func(a ask) bool { return a.setting.Is(s) }); i >= 0 {
		return l.asks[i]
	}
	return ask{}
}

// loadConfig returns what the caller's files say, with the user's own tree. It fails if a setting of one of
// those keys or tables waits for trust, and leaves out the other settings that do.
func (r *Registry) loadConfig(caller Caller, keys ...string) (config.File, Caller, error) {
	c, err := r.readConfigs(caller)
	if err != nil {
		return config.File{}, caller, err
	}
	// A devcontainer has only a sandbox's options.
	l := layered{tree: c.caller.dir, layer: slices.Concat(c.user, c.own.Layer), asks: slices.Concat(c.review(c.own).asks, c.droppedGuards())}
	if len(keys) > 0 {
		err = l.untrusted(keys...)
	}
	return l.trusted(), c.caller, err
}
