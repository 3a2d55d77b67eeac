package settings

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// How long a removed sandbox, a finished run and unused dependencies are kept by default.
const (
	DefaultKeepRemoved = 14 * 24 * time.Hour
	DefaultKeepRuns    = 30 * 24 * time.Hour
	DefaultKeepDeps    = 5 * 24 * time.Hour
)

const defaultDepsSize = 10 << 30

// defaults are the values that stand where no file gives one, apart from those that are none or off.
func (l *Loader) defaults(caller hostguard.Caller) (f config.File) {
	f.Backend, f.Checkout = l.BackendNames()[0], protocol.CheckoutWorktree
	f.Network.Mode, f.Profile = protocol.NetworkProxy, protocol.DefaultProfile
	f.GitGuard, f.Branch, f.Base, f.Agent = new(true), "berth/{name}", "HEAD", l.defaultAgent(caller, config.File{})
	f.MaxIterations, f.CompletionSignals = 1, []string{defaultSignal}
	f.MaxFixes = new(defaultFixes)
	f.IdleTimeout.Duration, f.Hooks.Timeout.Duration = defaultIdle, store.DefaultHookTimeout
	f.Prune.KeepRemoved.Duration, f.Prune.KeepRuns.Duration = DefaultKeepRemoved, DefaultKeepRuns
	f.Prune.KeepDeps.Duration, f.Deps.Reuse, f.Deps.MaxSize = DefaultKeepDeps, new(true), defaultDepsSize
	return f
}

// ShowConfig lists each value in effect with where it comes from, and those that wait for trust.
func (l *Loader) ShowConfig(caller hostguard.Caller) (protocol.Config, error) {
	c, err := l.Read(caller)
	if err != nil {
		return protocol.Config{}, err
	}
	all, err := c.layers(protocol.Options{})
	if err != nil {
		return protocol.Config{}, err
	}
	shown, asks := protocol.Config{Notes: all.notes}, all.asksBySetting()
	for _, s := range slices.Concat(config.Of(l.defaults(caller), protocol.SourceDefault), all.trusted()).InEffect() {
		setting := s.Describe()
		setting.NeedsTrust = asks[s.ID()].NeedsTrust
		shown.Settings = append(shown.Settings, setting)
	}
	for _, a := range all.asks {
		if a.Untrusted {
			a.Files = nil
			shown.Settings = append(shown.Settings, a.Setting)
		}
	}
	slices.SortStableFunc(shown.Settings, func(a, b protocol.Setting) int { return cmp.Compare(a.Key, b.Key) })
	return shown, nil
}

// ConfigSchema is a JSON Schema of a config file.
func (l *Loader) ConfigSchema() map[string]any {
	return config.Schema(l.configChoices(hostguard.Caller{}))
}
