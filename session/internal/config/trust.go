package config

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/lazy"
)

// harmless are the keys that need no trust, because they shape only what happens inside. For an option, its spec says so.
var harmless = strings.Fields(`hooks.timeout base devcontainer deps.install deps.build deps.inputs check
	agent model effort prompt args label workdir completion_signals idle_timeout max_wait`)

// grants says, by key or by table, what a setting that needs trust lets a project do. For an option, its spec says so.
var grants = map[string]string{
	"build":                "changes what the engine builds",
	"network.ca_certs":     "trusts this authority for TLS",
	"services":             "sends a key of yours to an address that the project chooses",
	"editor":               "chooses the program that `berth open` runs on your machine",
	"worktrees":            "chooses where on your machine a sandbox's files are written",
	"branch":               "lets the sandbox's commits move this branch",
	"include_dirty":        "copies in your uncommitted files",
	"repos":                "clones this repository, which may be one on your machine",
	"prompt_file":          "reads this file of your machine as a prompt",
	"merge":                "merges an agent's work without review",
	"agents":               "chooses an agent's program or variables",
	"prune":                "changes when this project's sandboxes and logs are removed",
	"checkpoints":          "changes how much of your disk this project's checkpoints take, and how many are kept",
	"deps.reuse":           "copies in the dependencies that you have installed",
	"deps.max_size":        "changes how much of your disk this project's prepared dependencies take",
	"hooks.host_ready":     "runs this on your machine, as you",
	"hooks.host_run_end":   "runs this on your machine, as you",
	"hooks.host_attention": "runs this on your machine, as you",
}

// steering matches the variables that decide where traffic goes, or what a root command runs.
var steering = lazy.Regexp(`^((?i:(https?|all|no)_proxy)|PATH|BASH_ENV|ENV|LD_\w+|BERTH_\w+)$`)

// Asks says what a project's setting would let it do beyond the user's own config, or is "" for a harmless one.
// What is not known to be harmless needs trust.
func (s Setting) Asks(user File) string {
	key := s.Key()
	if optionOf(key).Harmless || slices.Contains(harmless, key) || s.adds && s.value.Len() == 0 {
		return ""
	}
	one := Merge(Layer{s})
	grant := cmp.Or(optionOf(key).Trust, grants[key])
	if _, isBackends := BackendField(key); isBackends {
		grant = optionOf("backend").Trust
	}
	// A limit of zero is none.
	raises := func(own, limit float64) string {
		if limit > 0 && (own == 0 || own > limit) {
			return "raises the limit that you have set"
		}
		return ""
	}
	switch on, isSwitch := s.Value().(bool); {
	case key == "env":
		return asksOfEnv(s.Text(), len(one.Derived) > 0, user)
	case key == "setup" || key == "hooks.start":
		if s.Value().(Hook).Root {
			return "runs this as root inside, who can leave root's files in your checkout"
		}
		return ""
	case key == "cpus":
		return raises(one.CPUs, user.CPUs)
	case key == "memory":
		return raises(float64(one.Memory), float64(user.Memory))
	case key == "pids":
		return raises(float64(one.Pids), float64(user.Pids))
	case key == "max_iterations":
		return raises(float64(max(1, one.MaxIterations)), float64(user.MaxIterations))
	case key == "max_fixes" && user.MaxFixes != nil && *one.MaxFixes > *user.MaxFixes:
		return "raises the limit that you have set"
	case key == "max_fixes":
		return ""
	case key == "max_tokens":
		return raises(float64(one.MaxTokens), float64(user.MaxTokens))
	case key == "max_runs":
		return raises(float64(one.MaxRuns), float64(user.MaxRuns))
	case key == "timeout":
		return raises(one.Timeout.Seconds(), user.Timeout.Seconds())
	case key == "backend" && one.Backend == user.Backend:
		return ""
	case ranks[key] != nil:
		if rank(key, guardValue(one, key)) < rank(key, guardValue(user, key)) {
			return "isolates the sandbox less"
		}
		return ""
	case key == "deps.reuse" && (user.Deps.Reuse == nil || *user.Deps.Reuse):
		return ""
	case isSwitch && !on && grant != "", key == "profile" && one.Profile == protocol.NoProfile:
		return ""
	}
	return cmp.Or(grant, grants[s.path[0]], "is not among the harmless keys")
}

func asksOfEnv(entry string, derived bool, user File) string {
	name, value, literal := strings.Cut(entry, "=")
	isAddress := slices.ContainsFunc(agent.Services(nil), func(s agent.Service) bool { return s.URLEnv == name })
	for _, service := range user.Services {
		isAddress = isAddress || service.URLEnv == name
	}
	switch {
	case !literal || derived && readsHost().MatchString(value):
		return "passes a variable of your environment"
	case isAddress:
		return "sends a key of yours to an address that the project chooses"
	case steering().MatchString(name):
		return "changes where traffic goes, or what root commands run"
	}
	return ""
}

// ranks orders values from the weakest isolation to the strongest.
var ranks = map[string][]string{
	"checkout": {"shared", "worktree", "clone", "mountless"}, "network.mode": {"direct", "proxy", "none"}, "git_guard": {"false", "true"},
}

func rank(key, value string) int { return slices.Index(ranks[key], value) }

// guardValue is what a file comes to for a key that has ranks.
func guardValue(f File, key string) string {
	switch key {
	case "checkout":
		return string(cmp.Or(f.Checkout, protocol.CheckoutWorktree))
	case "network.mode":
		return string(cmp.Or(f.Network.Mode, protocol.NetworkProxy))
	}
	return Show(f.GitGuard == nil || *f.GitGuard)
}

// Guard is a setting that keeps something from a sandbox. Once a project's has been used, taking it out needs trust.
type Guard struct {
	Key   string `json:"key"`
	Value string `json:"value"`
}

// listGuards are the keys of which each item is a guard.
var listGuards = []string{"hide", "private", "network.deny", "check"}

// Guards lists the settings of a layer that are guards.
func (l Layer) Guards() (guards []Guard) {
	for _, s := range l {
		g := Guard{s.Key(), s.Text()}
		if hook, isHook := s.Value().(Hook); isHook {
			g.Value = hook.Run
		}
		switch {
		case g.Key == "network.allow":
			g.Value = "a list"
		case g.Value != "" && slices.Contains(listGuards, g.Key):
			guards = append(guards, g)
			continue
		case g.Value == "":
			g.Value = Show(s.Value())
		}
		if !g.holdsIn(everyGuardOff) && g.holdsIn(Merge(Layer{s})) {
			guards = append(guards, g)
		}
	}
	return Union(nil, guards)
}

var everyGuardOff = func() (f File) {
	f.Checkout, f.Network.Mode, f.GitGuard = protocol.CheckoutShared, protocol.NetworkDirect, new(false)
	f.SSHAgent, f.ShareConfig, f.IncludeDirty, f.Merge = new(true), new(true), new(true), new(true)
	return f
}()

// Dropped returns the guards that do not hold in a config.
func Dropped(guards []Guard, f File) []Guard {
	lists := map[string]map[string]bool{"hide": Set(f.Hide), "private": Set(f.Private), "network.deny": Set(f.Network.Deny), "check": {}}
	for _, hook := range f.Check {
		lists["check"][hook.Run] = true
	}
	return slices.DeleteFunc(slices.Clone(guards), func(g Guard) bool {
		if list, ok := lists[g.Key]; ok {
			return list[g.Value]
		}
		return g.holdsIn(f)
	})
}

// holdsIn reports whether a config keeps at least as much from the sandbox. It is true for what is no guard, or is one of listGuards.
func (g Guard) holdsIn(f File) bool {
	switches := map[string]*bool{
		"ssh_agent": f.SSHAgent, "share_config": cmp.Or(f.ShareConfig, new(true)),
		"include_dirty": f.IncludeDirty, "merge": f.Merge,
	}
	if on, ok := switches[g.Key]; ok {
		return g.Value == "true" || !protocol.On(on)
	}
	switch {
	case g.Key == "mounts":
		// A read-only mount of a part of the project keeps a shared sandbox from writing it.
		source, readOnly := strings.CutSuffix(g.Value, ":ro")
		return !readOnly || !filepath.IsLocal(source) || strings.HasPrefix(source, "~") || slices.Contains(f.Mounts, g.Value)
	case g.Key == "network.allow":
		return f.Network.Allow != nil || f.Network.Mode == protocol.NetworkNone
	case g.Key == "profile" && g.Value == protocol.NoProfile:
		return f.Profile == protocol.NoProfile
	case g.Key == "runtime":
		return f.Runtime == g.Value
	case g.Key == "backend" && g.Value != "native":
		return f.Backend == g.Value
	case ranks[g.Key] != nil:
		return rank(g.Key, guardValue(f, g.Key)) >= rank(g.Key, g.Value)
	}
	return true
}
