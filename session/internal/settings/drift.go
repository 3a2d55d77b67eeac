package settings

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// Facets lists, by config key, all that recreate would give a sandbox anew. It
// leaves out what differs from one terminal to the next, such as a bare variable's value.
// Their hash is stored: any change to these bytes makes every existing sandbox drift, and be recreated.
func (o Settings) Facets(imageID string) store.Facets {
	facets := store.Facets{}
	add := func(key string, values ...string) {
		if values = slices.DeleteFunc(slices.Clone(values), func(value string) bool { return value == "" }); len(values) > 0 {
			facets[key] = append(facets[key], values...)
		}
	}
	options := o.Options
	options.Env, options.Setup = slices.Concat(o.Env, o.Config.Derived), nil
	for _, spec := range protocol.OptionSpecs {
		if !spec.NoDrift {
			add(spec.Key, facetOf(spec, spec.In(&options))...)
		}
	}
	add(imageIDFacet, imageID)
	add("network.ca_certs", slices.Compact(slices.Sorted(slices.Values(o.Config.Network.CACerts)))...)
	for _, s := range config.Of(config.File{Tables: o.Config.Tables}, "") {
		if strings.HasPrefix(s.Key(), o.Backend+".") {
			add(s.Key(), s.Text())
		}
	}
	if o.Allow != nil && len(o.Allow) == 0 {
		add("network.allow", "an empty list")
	}
	for key, hooks := range map[string][]store.Hook{"setup": o.SetupHooks, "hooks.start": o.StartHooks, "deps.install": o.Deps.Install} {
		for _, hook := range hooks {
			add(key, config.Show(config.Hook{Run: hook.Run, Root: hook.Root}))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(o.Config.Services)) {
		add("services", name+"="+config.Show(o.Config.Services[name]))
	}
	return facets
}

// facetOf is nil for an option that is not set, so that a new option makes no existing sandbox drift.
func facetOf(spec protocol.OptionSpec, value reflect.Value) []string {
	switch {
	case value.IsZero() || value.Kind() == reflect.Pointer && value.Elem().Bool() == spec.OnByDefault:
		return nil
	case value.Kind() == reflect.Slice:
		return slices.Compact(slices.Sorted(slices.Values(value.Convert(reflect.TypeFor[[]string]()).Interface().([]string))))
	case value.Type() == reflect.TypeFor[protocol.Size]():
		return []string{units.CustomSize("%.6g%s", float64(value.Int()), 1024, []string{"B", "KiB", "MiB", "GiB", "TiB"})}
	}
	return []string{fmt.Sprint(reflect.Indirect(value))}
}

const imageIDFacet, variablesFacet = "image id", "env"

// WithVariablesOf returns facets with the variables of others.
func WithVariablesOf(facets, others store.Facets) store.Facets {
	mixed := store.Facets{}
	maps.Copy(mixed, facets)
	delete(mixed, variablesFacet)
	if variables := others[variablesFacet]; variables != nil {
		mixed[variablesFacet] = variables
	}
	return mixed
}

// NeedsSetUp reports whether setup, or the image that it ran in, differs between two instances.
func NeedsSetUp(old, next store.Facets) bool {
	differs := func(key string) bool { return !slices.Equal(old[key], next[key]) }
	return slices.ContainsFunc([]string{"setup", "deps.install", "image", imageIDFacet}, differs)
}

// SpecHash stands for facets in a record.
func SpecHash(facets store.Facets) string {
	sum := sha256.Sum256([]byte(config.Show(facets))) // JSON sorts the keys
	return fmt.Sprintf("%x", sum[:16])
}

// describeChanges names variables and services without their values.
func describeChanges(old, next store.Facets) (changes []string) {
	keys := config.Union(slices.Collect(maps.Keys(old)), slices.Collect(maps.Keys(next)))
	for _, key := range slices.Sorted(slices.Values(keys)) {
		only := func(these, others []string) (items []string) {
			elsewhere := config.Set(others)
			for _, item := range these {
				if name, _, _ := strings.Cut(item, "="); !elsewhere[item] {
					items = append(items, map[bool]string{true: name, false: item}[key == "env" || key == "services"])
				}
			}
			return items
		}
		gone, added := only(old[key], next[key]), only(next[key], old[key])
		switch {
		case slices.Equal(old[key], next[key]) || key == imageIDFacet && !slices.Equal(old["image"], next["image"]):
		case key == imageIDFacet:
			changes = append(changes, fmt.Sprintf("image: %s is now %.19s", strings.Join(next["image"], ""), strings.Join(added, "")))
		case len(gone)+len(added) == 0:
			changes = append(changes, key+": in another order")
		case slices.Equal(gone, added):
			changes = append(changes, key+": another value for "+strings.Join(added, ", "))
		case len(gone) == 0:
			changes = append(changes, key+": now with "+strings.Join(added, ", "))
		case len(added) == 0:
			changes = append(changes, key+": no longer "+strings.Join(gone, ", "))
		default:
			changes = append(changes, key+": "+strings.Join(added, ", ")+" in place of "+strings.Join(gone, ", "))
		}
	}
	return changes
}

// Drift is how a sandbox differs from what the config now gives. It is zero if it does not.
type Drift struct {
	Hash    string
	Changes []string
	// Obstacle says why the sandbox must not be recreated without being asked.
	Obstacle string
	// OnlyVariables says that nothing else differs, so that the instance can stay.
	OnlyVariables bool
}

// BrokenConfig is the drift of a sandbox whose settings cannot be worked out.
func BrokenConfig(err error) Drift {
	return Drift{Hash: err.Error(), Changes: []string{"the config cannot be used: " + err.Error()}, Obstacle: "its config has a fault"}
}

// OriginalFlags are those of a sandbox's creation, together with the choices that it keeps for life.
func OriginalFlags(record store.Record, secrets store.Secrets) protocol.Options {
	flags := record.Flags
	flags.Backend, flags.Checkout, flags.Env = record.Backend, record.Checkout, secrets.FlagEnv
	return flags
}

// Current returns the settings that a sandbox would get now, trusted or not. The result is shared, and must not be changed.
func (c *Files) Current(record store.Record, secrets store.Secrets) (Settings, error) {
	flags := OriginalFlags(record, secrets)
	key := config.Show([]any{flags, record.ImageAgents})
	if c.resolved[key] == nil {
		c.resolved[key] = sync.OnceValues(func() (Settings, error) { return c.resolve(flags, func() []string { return record.ImageAgents }) })
	}
	return c.resolved[key]()
}

// DriftOf compares the settings with those that a sandbox was made from. imageID is that of o.Image now, or "" if it is unknown.
func (o Settings) DriftOf(record store.Record, old store.Facets, imageID string) Drift {
	// An image that has lost its name, or whose engine does not answer, is taken to be as it was.
	if imageID == "" && o.Image == record.Image {
		imageID = record.ImageID
	}
	facets := o.Facets(imageID)
	if SpecHash(facets) == record.SpecHash {
		return Drift{}
	}
	d, configFile := Drift{Hash: SpecHash(facets), Changes: describeChanges(old, facets)}, o.Files.caller.ConfigFile
	d.OnlyVariables = SpecHash(WithVariablesOf(old, facets)) == d.Hash
	if untrusted := o.Config.untrusted(); untrusted != nil {
		d.Changes, d.Obstacle = append(d.Changes, untrusted.Error()), "the project's config waits for `berth trust`"
	} else if hostguard.RealPath(configFile) != hostguard.RealPath(record.ConfigFile) {
		d.Obstacle = "it was made with the config " + record.ConfigFile + ", and yours is " + configFile
	} else if o.BuildsUnreviewed(record) {
		d.Obstacle = "a sandbox can write its Dockerfile"
	}
	return d
}

// BuildsUnreviewed reports whether a new image would come from a Dockerfile that a sandbox could have written, and trust does not cover.
func (o Settings) BuildsUnreviewed(record store.Record) bool {
	covered := record.Flags.Dockerfile == "" && slices.ContainsFunc(o.Config.asks, func(a ask) bool { return a.Key == "dockerfile" })
	return o.Dockerfile != "" && o.Image != record.Image && !covered && !o.Files.loader.Guard.Trusts(o.Recipe.Path)
}
