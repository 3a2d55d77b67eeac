package session

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/docker/go-units"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

// facetsOf lists, by config key, all that recreate would give a sandbox anew. It
// leaves out what differs from one terminal to the next, such as a bare variable's value.
func facetsOf(o settings, imageID string) store.Facets {
	facets := store.Facets{}
	add := func(key string, values ...string) {
		if values = slices.DeleteFunc(slices.Clone(values), func(value string) bool { return value == "" }); len(values) > 0 {
			facets[key] = append(facets[key], values...)
		}
	}
	for key, set := range map[string][]string{
		"image": {o.Image}, "runtime": {o.Runtime}, imageIDFacet: {imageID}, "env": slices.Concat(o.Env, o.file.Derived), "mounts": o.Mounts, "hide": o.Hide, "private": o.Private,
		"network.mode": {string(o.Network)}, "network.allow": o.Allow, "network.deny": o.Deny, "network.host_ports": o.HostPorts,
		"network.ca_certs": o.file.Network.CACerts, "ports": o.Ports, "git_credentials": o.GitCredentials, "dotfiles": o.Dotfiles,
	} {
		add(key, slices.Compact(slices.Sorted(slices.Values(set)))...)
	}
	if o.backend.Properties().Boots {
		add("microvm.kernel", o.file.MicroVM.Kernel)
		add("microvm.modules", o.file.MicroVM.Modules)
		add("microvm.accel", o.file.MicroVM.Accel)
	}
	for key, switched := range map[string]struct {
		is   bool
		word string
	}{
		"git_guard": {o.GitGuard != nil && !*o.GitGuard, "false"}, "ssh_agent": {protocol.On(o.SSHAgent), "true"}, "cache": {protocol.On(o.Cache), "true"},
		"share_config": {protocol.On(o.ShareConfig), "true"}, "network.allow": {o.Allow != nil && len(o.Allow) == 0, "an empty list"},
		"cpus": {o.CPUs > 0, fmt.Sprint(o.CPUs)}, "pids": {o.Pids > 0, fmt.Sprint(o.Pids)}, "memory": {o.Memory > 0, units.CustomSize("%.6g%s", float64(o.Memory), 1024, []string{"B", "KiB", "MiB", "GiB", "TiB"})},
	} {
		if switched.is {
			add(key, switched.word)
		}
	}
	for key, hooks := range map[string][]store.Hook{"setup": o.setup, "hooks.start": o.start} {
		for _, hook := range hooks {
			add(key, config.Show(config.Hook{Run: hook.Run, Root: hook.Root}))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(o.file.Services)) {
		add("services", name+"="+config.Show(o.file.Services[name]))
	}
	return facets
}

const imageIDFacet = "image id"

func specHash(facets store.Facets) string {
	sum := sha256.Sum256([]byte(config.Show(facets))) // JSON sorts the keys
	return fmt.Sprintf("%x", sum[:16])
}

// describeChanges names variables and services without their values.
func describeChanges(old, next store.Facets) (changes []string) {
	keys := union(slices.Collect(maps.Keys(old)), slices.Collect(maps.Keys(next)))
	for _, key := range slices.Sorted(slices.Values(keys)) {
		only := func(these, others []string) (items []string) {
			for _, item := range these {
				if name, _, _ := strings.Cut(item, "="); !slices.Contains(others, item) {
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

// drift is how a sandbox differs from what the config now gives. It is zero if it does not.
type drift struct {
	hash    string
	changes []string
	// obstacle says why the config must not be followed unasked.
	obstacle string
}

// recreationFlags are those of the create, with the choices that last for life.
func recreationFlags(record store.Record, secrets store.Secrets) protocol.Options {
	flags := record.Flags
	flags.Backend, flags.Checkout, flags.Env = record.Backend, record.Checkout, secrets.FlagEnv
	return flags
}

// instanceOrigin is the part of an instance's secrets that its drift is measured by.
type instanceOrigin struct {
	instance int
	secrets  store.Secrets
}

// origin reads that once for each instance, since every command asks, and the file may hold hundreds of certificates.
func (s *Sandbox) origin(record store.Record) (store.Secrets, error) {
	if known := s.knownOrigin.Load(); known != nil && known.instance == record.Spec.Instance {
		return known.secrets, nil
	}
	all, err := s.registry.store.Secrets(record.ID)
	part := store.Secrets{FlagEnv: all.FlagEnv, Facets: all.Facets}
	if err == nil && specHash(all.Facets) == record.SpecHash {
		s.knownOrigin.Store(&instanceOrigin{record.Spec.Instance, part})
	}
	return part, err
}

// settingsOnce is settings for a listing, in which most sandboxes have the same flags. The result must not be changed.
func (c *configs) settingsOnce(flags protocol.Options, agents []string) (settings, error) {
	key := config.Show([]any{flags, agents})
	if c.settled[key] == nil {
		c.settled[key] = sync.OnceValues(func() (settings, error) { return c.settings(flags, func() []string { return agents }) })
	}
	return c.settled[key]()
}

// measureDrift goes by c, or by why that could not be read. It takes an image's id that was looked up after since.
// The result waits for the engine, so that many sandboxes can wait together.
func (s *Sandbox) measureDrift(c *configs, err error, since time.Time) func(context.Context) drift {
	record := s.snapshot()
	if record.Phase != store.Live || record.SpecHash == "" {
		return func(context.Context) drift { return drift{} }
	}
	var o settings
	var secrets store.Secrets
	if err == nil {
		secrets, err = s.origin(record)
	}
	if err == nil {
		o, err = c.settingsOnce(recreationFlags(record, secrets), record.ImageAgents)
	}
	return func(ctx context.Context) (d drift) {
		defer func() { s.noteDrift(record, d) }()
		if err != nil {
			return drift{hash: err.Error(), changes: []string{"the config cannot be used: " + err.Error()}, obstacle: "its config has a fault"}
		}
		// An image that has lost its name, or that cannot be asked about, is taken to be as it was.
		id := s.currentImage(ctx, o.Image, since)
		if id == "" && o.Image == record.Image {
			id = record.ImageID
		}
		facets := facetsOf(o, id)
		if specHash(facets) == record.SpecHash {
			return drift{}
		}
		d = drift{hash: specHash(facets), changes: describeChanges(secrets.Facets, facets)}
		if untrusted := o.file.untrusted(); untrusted != nil {
			d.changes, d.obstacle = append(d.changes, untrusted.Error()), "the project's config waits for `berth trust`"
		} else if whereItLeads(c.caller.configFile) != whereItLeads(record.ConfigFile) {
			d.obstacle = "it was made with the config " + record.ConfigFile + ", and yours is " + c.caller.configFile
		} else if s.buildsUnreviewed(o) {
			d.obstacle = "a sandbox can write its Dockerfile"
		}
		return d
	}
}

// buildsUnreviewed reports whether a new image would come from a Dockerfile that a sandbox could have chosen, and that trust does not cover.
func (s *Sandbox) buildsUnreviewed(o settings) bool {
	record := s.snapshot()
	covered := record.Flags.Dockerfile == "" && slices.ContainsFunc(o.file.asks, func(a ask) bool { return a.Key == "dockerfile" })
	return o.Dockerfile != "" && o.Image != record.Image && !covered && !s.registry.onHost(Caller{}).Trusts(o.recipe.Path)
}

// noteDrift keeps what was found about an instance, if that is still the sandbox's.
func (s *Sandbox) noteDrift(of store.Record, d drift) {
	s.mu.Lock()
	news := s.record.Spec.Instance == of.Spec.Instance && (s.drift.hash != d.hash || !slices.Equal(s.drift.changes, d.changes))
	if news {
		s.drift = d
	}
	s.mu.Unlock()
	if news {
		s.announce(true)
	}
}

const (
	// imageFreshness spares a burst of commands a question to the engine for each.
	imageFreshness = time.Second
	// noticeInterval is how often the same drift is told of.
	noticeInterval = 10 * time.Minute
)

// staleness is what has been done about a drift. The turn guards it.
type staleness struct {
	// failed is the hash for which a recreate has failed, and failure why.
	failed, failure string
	notice          string
	noticedAt       time.Time
}

// Freshen recreates a sandbox that has drifted, if that costs nothing, and else tells the caller. It comes before the caller's own use.
func (s *Sandbox) Freshen(ctx context.Context, caller Caller) {
	record := s.snapshot()
	c, err := s.registry.readConfigs(caller.from(record))
	d := s.measureDrift(c, err, time.Now().Add(-imageFreshness))(ctx)
	if d.hash == "" && err == nil {
		// A guard whose loss was trusted may be back, with no recreate in between.
		s.logFailure("note the project's guards", c.keepGuards())
	}
	if d.hash == "" || s.takeLive(ctx) != nil {
		return
	}
	defer s.release()
	if s.snapshot().Spec.Instance != record.Spec.Instance {
		return
	}
	changes, host := strings.Join(d.changes, "; "), s.registry.onHost(caller)
	obstacle := s.obstacleTo(ctx, d)
	if obstacle == "" {
		host.Progress("recreating "+record.Name+" ("+changes+")", 0)
		if err = s.recreate(ctx, caller, recreation{unasked: true}); err == nil {
			host.Warn(fmt.Sprintf("%s was out of date, and has been recreated (%s)", record.Name, changes))
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		s.stale.failed, s.stale.failure = d.hash, "recreating it failed: "+err.Error()
		obstacle = s.stale.failure
	}
	notice := fmt.Sprintf("%s is out of date (%s), and is used as it is since %s; `berth recreate %[1]s` renews it", record.Name, changes, obstacle)
	if s.stale.notice != notice || time.Since(s.stale.noticedAt) > noticeInterval {
		s.stale.notice, s.stale.noticedAt = notice, time.Now()
		host.Warn(notice)
	}
}

// obstacleTo is for the holder of the turn.
func (s *Sandbox) obstacleTo(ctx context.Context, d drift) string {
	switch record := s.snapshot(); {
	case d.obstacle != "":
		return d.obstacle
	case s.lostFiles() != nil:
		return "its files are missing"
	case record.Checkout == protocol.CheckoutMountless:
		return "it is mountless"
	case record.Rooted:
		return "root commands have changed it"
	case (record.SSHAgent != "" || len(record.GitCredentials) > 0) && record.HostPath != record.Tree && !s.registry.onHost(Caller{}).Trusts(record.Tree):
		return "it has your keys, and another sandbox can write the project's config"
	case s.stale.failed == d.hash:
		return s.stale.failure
	}
	if occupation := s.occupation(ctx); occupation != "" {
		return "it has " + occupation
	}
	return ""
}
