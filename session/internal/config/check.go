package config

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/vault"
)

// Choices are the values that keys may take.
type Choices struct {
	Backends  []string
	Checkouts []protocol.Checkout
	Networks  []protocol.Network
	Adapters  []string
	// Services are those that need no url.
	Services []string
	// Value checks a file that has a single setting, for what only its user knows. It may be nil.
	Value func(File) error
}

func (c Choices) of(key string) []string {
	switch anyName(key) {
	case "backend":
		return c.Backends
	case "checkout":
		return asTexts(c.Checkouts)
	case "network.mode":
		return asTexts(c.Networks)
	case "agents.NAME.adapter", "build.agents":
		return c.Adapters
	}
	if field, _ := BackendField(key); field.Tag.Get("choices") != "" {
		return strings.Fields(field.Tag.Get("choices"))
	}
	return nil
}

func asTexts[T ~string](values []T) (all []string) {
	for _, value := range values {
		all = append(all, string(value))
	}
	return all
}

func invalid(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.KindInvalidConfig, format, args...)
}

func checkChoice(key, value string, choices []string) error {
	if value == "" || choices == nil || slices.Contains(choices, value) {
		return nil
	}
	return invalid("%s cannot be %q", key[strings.LastIndex(key, ".")+1:], value).WithHint("choose one of %q", choices)
}

// Check looks at each setting of the layer, which lies over those below.
func (l Layer) Check(below Layer, choices Choices) error {
	if len(l) == 0 {
		return nil
	}
	all := Merge(below, l)
	for _, s := range l {
		one := Merge(Layer{s})
		err := cmp.Or(checkChoice(s.Key(), s.Text(), choices.of(s.Key())), checkHooks(one))
		for _, name := range one.Build.Agents {
			err = cmp.Or(err, checkChoice("an agent of the image", name, choices.Adapters))
		}
		for _, rule := range slices.Concat(one.Network.Allow, one.Network.Deny) {
			_, ruleErr := egress.ParseRule(rule)
			err = cmp.Or(err, ruleErr)
		}
		if one.Agent != "" {
			err = checkChoice("agent", one.Agent, append(slices.Sorted(maps.Keys(all.Agents)), slices.Concat([]string{}, choices.Adapters)...))
		}
		if err == nil && choices.Value != nil {
			err = choices.Value(one)
		}
		if err != nil {
			return s.Blame(err)
		}
		for name := range one.Agents {
			err = checkAgent(name, all.Agents[name], choices.Adapters)
		}
		for name := range one.Services {
			err = checkService(name, all.Services[name], choices.Services)
		}
		if err != nil {
			s.Line = s.tableLine
			return s.Blame(err)
		}
	}
	return nil
}

func checkHooks(f File) error {
	onHost := slices.Concat(f.Hooks.HostReady, f.Hooks.HostRunEnd, f.Hooks.HostAttention)
	ofDeps := slices.Concat(f.Deps.Install, f.Deps.Build)
	for _, hook := range slices.Concat(f.Setup, f.Hooks.Start, onHost, ofDeps, f.Check) {
		switch {
		case strings.TrimSpace(hook.Run) == "" || strings.ContainsRune(hook.Run, 0):
			return invalid("a hook needs a command").WithHint(`write "make", or { run = "make", timeout = "5m" }`)
		case hook.Root && len(onHost) > 0:
			return invalid("a hook on the host runs as you, not as root")
		case hook.Root && len(ofDeps) > 0:
			return invalid("what root installs cannot be copied to another sandbox").WithHint("put the command in the Dockerfile, or in setup")
		}
	}
	return nil
}

var (
	keyHeader    = lazy.Regexp(`^[\w-]+:[ -~]*\{key\}[ -~]*$`)
	variableName = lazy.Regexp(`^([A-Za-z_]\w*)?$`)
	agentName    = lazy.Regexp(`^[A-Za-z0-9][\w-]*$`)
)

func checkService(name string, s Service, builtIn []string) error {
	switch _, err := egress.ParseUpstream("the url of "+name, s.URL); {
	case !vault.ValidName().MatchString(name):
		return invalid("%q is not a valid name for a service", name).WithHint("use letters, digits, '-' and '_'")
	case err != nil && (s.URL != "" || !slices.Contains(builtIn, name)):
		return err
	case s.Header != "" && !keyHeader().MatchString(s.Header):
		return invalid("the header of %s must have a name, a colon and {key}", name).
			WithHint(`write it as in "Authorization: Bearer {key}", and store the key with `+"`berth secret set %s`", name)
	case !variableName().MatchString(s.KeyEnv) || !variableName().MatchString(s.URLEnv):
		return invalid("key_env and url_env of %s must be names of variables", name)
	}
	return nil
}

func checkAgent(name string, a Agent, adapters []string) error {
	switch {
	case !agentName().MatchString(name):
		return invalid("%q is not a valid name for an agent", name).WithHint("use letters, digits, '-' and '_'")
	case a.Adapter != "" && !slices.Contains(adapters, a.Adapter):
		return nil // the check of the adapter's own setting reports this
	case len(a.Interactive) > 0 && a.Interactive[0] == "":
		return invalid("the interactive command of %s names no program", name).WithHint("name one, or leave the key out")
	case len(a.Command) > 0 && a.Command[0] == "" || len(a.Command) == 0 && !slices.Contains(adapters, cmp.Or(a.Adapter, name)):
		return invalid("the agent %s has no command", name).WithHint(`add one, as in command = ["my-agent", "--yes"]`)
	}
	return nil
}
