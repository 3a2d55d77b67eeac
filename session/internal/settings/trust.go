package settings

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/scaffold"
	"github.com/berth/berth/session/internal/store"
)

// ask is something of a project's that needs trust.
type ask struct {
	protocol.Setting
	// setting is zero for a dropped guard.
	setting config.Setting
}

// review is what one file asks for. Its digest stands for the file's text, the
// files that it has run or built, and where its paths lead.
type review struct {
	asks   []ask
	digest string
}

func (c *Files) review(file projectFile) (r review) {
	if len(file.Layer) == 0 {
		return r
	}
	sum, user := sha256.New(), config.Merge(c.user)
	all := c.merged()
	// No list could name every variable by which some program is made to run another.
	rootHooks := slices.ContainsFunc(slices.Concat(all.Setup, all.Hooks.Start), func(hook config.Hook) bool { return hook.Root })
	fmt.Fprintf(sum, "%q", file.text)
	for _, s := range file.Layer {
		a := ask{s.Describe(), s}
		a.NeedsTrust = s.Asks(user)
		if a.NeedsTrust != "" {
			c.trace(&a, file)
		} else if rootHooks && a.Key == "env" && s.Text() != "" {
			a.NeedsTrust = "is passed to a hook that runs as root"
		}
		if a.NeedsTrust != "" {
			r.asks = append(r.asks, a)
			fmt.Fprintf(sum, "%q %q %q %q", a.Key, config.Show(a.Value), a.NeedsTrust, a.Files)
		}
	}
	r.digest = fmt.Sprintf("%x", sum.Sum(nil))
	trusted := slices.Contains(slices.Concat(slices.Collect(maps.Values(c.trust.Digests))...), r.digest)
	for i := range r.asks {
		r.asks[i].Untrusted = !trusted
	}
	return r
}

// trace adds what a setting stands for on this machine. A path in the tree is given from its top, so that all work trees agree.
func (c *Files) trace(a *ask, file projectFile) {
	tree, name := c.caller.Dir, a.setting.Text()
	inTree := func(path string) string { return strings.TrimPrefix(path, tree+"/") }
	switch a.Key {
	case "hooks.host_ready", "hooks.host_run_end", "hooks.host_attention":
		for _, script := range c.caller.ScriptsOf(a.Value.(config.Hook).Run) {
			if backends.Within(script.Path, tree) {
				a.Files = append(a.Files, protocol.FileText{Path: inTree(script.Path), Text: script.Text})
			}
		}
		return
	case "mounts":
		m, _ := hostguard.ParseMount(name) // it has been checked
		name = m.Source
	case "repos":
		if name = c.caller.AbsoluteRepos([]string{name})[0]; !filepath.IsAbs(name) {
			return
		}
	case "dockerfile":
		text, _ := c.dockerfile(c.caller.Absolute(name)) // a fault shows when it is built
		a.Files = []protocol.FileText{{Path: name, Text: text}}
		// A .dockerignore keeps secrets out of the image, so a change to it needs trust too.
		build := config.Merge(c.user, file.Layer, c.own.Layer).Build
		recipe := image.Recipe{Path: c.caller.Absolute(name), Context: c.caller.Absolute(build.Context)}
		if rules := recipe.Ignores(); rules != "" && image.Copies(text) {
			a.Files = append(a.Files, protocol.FileText{Path: ".dockerignore", Text: strings.ReplaceAll(rules, "\r\n", "\n")})
		}
	case "prompt_file", "network.ca_certs", "build.context":
	default:
		if field, _ := config.BackendField(a.Key); field.Tag.Get("path") == "" {
			return
		}
	}
	place := hostguard.RealPath(c.caller.Absolute(name))
	if a.Key == "prompt_file" && backends.Within(place, filepath.Join(tree, scaffold.Dir)) {
		a.NeedsTrust = ""
	} else if place = strings.TrimSuffix(inTree(place+"/"), "/"); cmp.Or(place, ".") != filepath.Clean(name) {
		a.NeedsTrust += " (" + cmp.Or(place, "the project") + ")"
	}
}

// guards lists the guards that the config may not drop without trust. A work tree that is new to berth must keep
// those of all the others, since the branch checked out there may be an agent's.
func (c *Files) guards() []config.Guard {
	guards, known := c.trust.Guards[c.caller.Dir]
	if known {
		return slices.Clone(guards)
	}
	for _, tree := range slices.Sorted(maps.Keys(c.trust.Guards)) {
		if _, err := os.Stat(tree); err == nil {
			guards = config.Union(guards, c.trust.Guards[tree])
		}
	}
	return guards
}

func (c *Files) droppedGuards() (asks []ask) {
	for _, guard := range config.Dropped(c.guards(), c.merged()) {
		asks = append(asks, ask{Setting: protocol.Setting{
			Key: guard.Key, Value: guard.Value, Source: filepath.Join(c.caller.Dir, projectConfig),
			NeedsTrust: "sandboxes have had this guard, and the config no longer gives it", Untrusted: true, Dropped: true,
		}})
	}
	return asks
}

// untrusted is the error for the settings that wait for trust: all, or those of some keys and tables.
func (l layered) untrusted(keys ...string) error {
	var names []string
	for _, a := range l.asks {
		table, _, _ := strings.Cut(a.Key, ".")
		if name := a.Key; a.Untrusted && (keys == nil || slices.Contains(keys, name) || slices.Contains(keys, table)) {
			if a.Dropped {
				name = "the loss of " + name
			}
			names = config.Union(names, []string{name})
		}
	}
	if names == nil {
		return nil
	}
	err := protocol.Errorf(protocol.KindUntrusted, "the config of %s needs your trust for %s", l.tree, strings.Join(names, ", "))
	err.Paths = []string{l.tree}
	return err.WithHint("`berth trust` there shows what it asks for")
}

// KeepGuards records the guards that a sandbox has from the project, or is about to get.
func (c *Files) KeepGuards() error {
	own, kept := c.own.Guards(), config.Set(c.trust.Guards[c.caller.Dir])
	if !slices.ContainsFunc(own, func(g config.Guard) bool { return !kept[g] }) {
		return nil
	}
	return c.updateTrust(func(t *store.Trust) { t.Guards[c.caller.Dir] = config.Union(c.guards(), own) })
}

func (c *Files) updateTrust(change func(*store.Trust)) (err error) {
	l := c.loader
	l.trustMu.Lock()
	defer l.trustMu.Unlock()
	if c.trust, err = l.Projects.Trust(c.caller.Project()); err != nil {
		return err
	}
	change(&c.trust)
	return l.Projects.SaveTrust(c.trust)
}

// describeTrust covers the devcontainer whatever the backend, since a flag may choose another. It also returns each file's digest.
func (c *Files) describeTrust() (protocol.Trust, []string) {
	files := []projectFile{c.own}
	if use := c.merged().Devcontainer; protocol.On(use) || use == nil && !namesImage(config.Merge(c.own.Layer)) {
		// One that cannot be read gives its error where it would be used.
		if dev, err := c.devcontainer(); err == nil {
			files = append(files, dev)
		}
	}
	var digests []string
	var asks []ask
	for _, file := range files {
		if r := c.review(file); len(r.asks) > 0 {
			asks, digests = append(asks, r.asks...), append(digests, r.digest)
		}
	}
	trust, sum := protocol.Trust{Directory: c.caller.Dir, Trusted: true, Asks: []protocol.Setting{}}, sha256.New()
	fmt.Fprint(sum, digests)
	for _, a := range append(asks, c.droppedGuards()...) {
		trust.Trusted, trust.Asks = trust.Trusted && !a.Untrusted, append(trust.Asks, a.Setting)
		fmt.Fprintf(sum, "%q %q", a.Key, config.Show(a.Value))
	}
	trust.Digest = fmt.Sprintf("%x", sum.Sum(nil))
	return trust, digests
}

func (l *Loader) filesAt(caller hostguard.Caller, params protocol.TrustParams) (_ *Files, err error) {
	if params.Directory != "" {
		if caller, err = hostguard.NewCaller(caller.Absolute(params.Directory), caller.Env, caller.ConfigFile); err != nil {
			return nil, err
		}
	}
	return l.Read(caller)
}

// Trust says what a project's config asks for.
func (l *Loader) Trust(caller hostguard.Caller, params protocol.TrustParams) (protocol.Trust, error) {
	c, err := l.filesAt(caller, params)
	if err != nil {
		return protocol.Trust{}, err
	}
	trust, _ := c.describeTrust()
	return trust, nil
}

// GrantTrust trusts the config that the user has been shown, in place of what was trusted in that tree before.
func (l *Loader) GrantTrust(caller hostguard.Caller, params protocol.GrantTrustParams) (protocol.Trust, error) {
	c, err := l.filesAt(caller, params.TrustParams)
	if err != nil {
		return protocol.Trust{}, err
	}
	shown, digests := c.describeTrust()
	if shown.Digest != params.Digest {
		return protocol.Trust{}, protocol.Errorf(protocol.KindConflict, "the config of %s has changed since it was shown", shown.Directory).
			WithHint("look at it again")
	}
	dropped := config.Set(config.Dropped(c.guards(), c.merged()))
	err = c.updateTrust(func(t *store.Trust) {
		t.Digests[shown.Directory] = digests
		t.Guards[shown.Directory] = slices.DeleteFunc(c.guards(), func(g config.Guard) bool { return dropped[g] })
	})
	trust, _ := c.describeTrust()
	return trust, err
}

// RevokeTrust forgets what was trusted in all of a project's trees. Its sandboxes keep what they have.
func (l *Loader) RevokeTrust(caller hostguard.Caller, params protocol.TrustParams) (protocol.Trust, error) {
	c, err := l.filesAt(caller, params)
	if err != nil {
		return protocol.Trust{}, err
	}
	err = c.updateTrust(func(t *store.Trust) { t.Digests = nil })
	trust, _ := c.describeTrust()
	return trust, err
}
