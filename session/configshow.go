package session

import (
	"cmp"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
)

// defaults are the values that stand where no file gives one, apart from those that are none or off.
func (r *Registry) defaults(caller Caller) (f config.File) {
	f.Backend, f.Checkout, f.Network.Mode, f.Profile = r.backendNames()[0], protocol.CheckoutWorktree, protocol.NetworkProxy, protocol.DefaultProfile
	f.GitGuard, f.Branch, f.Base, f.Agent = new(true), "berth/{name}", "HEAD", r.defaultAgent(caller, config.File{})
	f.MaxIterations, f.CompletionSignals = 1, []string{defaultSignal}
	f.IdleTimeout.Duration, f.Hooks.Timeout.Duration = defaultIdle, defaultHookTimeout
	f.Prune.KeepRemoved.Duration, f.Prune.KeepRuns.Duration = defaultKeepRemoved, defaultKeepRuns
	return f
}

// ShowConfig lists each value in effect with where it comes from, and those that wait for trust.
func (r *Registry) ShowConfig(caller Caller) (protocol.Config, error) {
	c, err := r.readConfigs(caller)
	if err != nil {
		return protocol.Config{}, err
	}
	l, err := c.layOver(protocol.Options{})
	if err != nil {
		return protocol.Config{}, err
	}
	shown := protocol.Config{Notes: l.notes}
	trusted := slices.DeleteFunc(slices.Clone(l.layer), func(s config.Setting) bool { return l.askOf(s).Untrusted })
	for _, s := range slices.Concat(config.Of(r.defaults(caller), protocol.SourceDefault), trusted).InEffect() {
		setting := s.Describe()
		setting.NeedsTrust = l.askOf(s).NeedsTrust
		shown.Settings = append(shown.Settings, setting)
	}
	for _, a := range l.asks {
		if a.Files = nil; a.Untrusted {
			shown.Settings = append(shown.Settings, a.Setting)
		}
	}
	slices.SortStableFunc(shown.Settings, func(a, b protocol.Setting) int { return cmp.Compare(a.Key, b.Key) })
	return shown, nil
}

// ConfigSchema is a JSON Schema of a config file.
func (r *Registry) ConfigSchema() map[string]any { return config.Schema(r.configChoices(Caller{})) }
