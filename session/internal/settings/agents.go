package settings

import (
	"cmp"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
)

// Agents lists those that the caller can name.
func (l *Loader) Agents(caller hostguard.Caller) (protocol.Agents, error) {
	file, _, err := l.Load(caller)
	return protocol.Agents{Agents: AgentNames(file), Default: l.defaultAgent(caller, file)}, err
}

// AgentNames lists the built-in agents, and then the config's own.
func AgentNames(file config.File) (names []string) {
	for _, adapter := range agent.BuiltIn {
		names = append(names, adapter.Name)
	}
	return config.Union(names, slices.Sorted(maps.Keys(file.Agents)))
}

// defaultAgent is the config's, or else the one that was used last, or else the one that the caller has installed, if that is only one.
func (l *Loader) defaultAgent(caller hostguard.Caller, file config.File) string {
	if file.Agent != "" {
		return file.Agent
	}
	installed, last := l.InstalledAgents(caller), l.lastAgent()
	_, isOwn := file.Agents[last]
	// With none on the PATH, the user's agents are in an image.
	if isOwn || slices.Contains(installed, last) || len(installed) == 0 && agent.Find(last) != nil {
		return last
	}
	if len(installed) == 1 {
		return installed[0]
	}
	return ""
}

func (l *Loader) lastAgentFile() string { return filepath.Join(l.Guard.StateDir, "last-agent") }

func (l *Loader) lastAgent() string {
	name, _ := os.ReadFile(l.lastAgentFile()) // none may have been used yet
	return string(name)
}

// RememberAgent makes an agent the default for a config that names none.
func (l *Loader) RememberAgent(name string) error {
	if l.lastAgent() == name {
		return nil
	}
	return atomicwriter.WriteFile(l.lastAgentFile(), []byte(name), 0o600)
}

// InstalledAgents lists the built-in agents that are on the caller's PATH.
func (l *Loader) InstalledAgents(caller hostguard.Caller) []string {
	return slices.DeleteFunc(AgentNames(config.File{}), func(name string) bool {
		_, err := l.Guard.LookPath(caller, name)
		return err != nil
	})
}

// Agent is an agent with the variables that the config gives to it alone.
type Agent struct {
	agent.Agent
	OwnEnv protocol.Env
}

// NamedAgent is ChooseAgent with the caller's config, for the default agent if name is "".
func (l *Loader) NamedAgent(caller hostguard.Caller, name string) (Agent, error) {
	file, _, err := l.Load(caller, "agents")
	if err != nil {
		return Agent{}, err
	}
	return l.ChooseAgent(caller, file, protocol.AgentChoice{Agent: name})
}

// ChooseAgent completes a choice from the config.
func (l *Loader) ChooseAgent(caller hostguard.Caller, file config.File, choice protocol.AgentChoice) (Agent, error) {
	name := choice.Agent
	if name == "" {
		name = l.defaultAgent(caller, file)
	}
	if name == "" {
		return Agent{}, protocol.Errorf(protocol.KindInvalidParams, "no agent is named").
			WithHint("give --agent, or set `agent` in %s, to one of: %s", caller.ConfigFile, strings.Join(AgentNames(file), ", "))
	}
	if !slices.Contains(AgentNames(file), name) {
		return Agent{}, config.ErrChoice("agent", name, AgentNames(file))
	}
	own := file.Agents[name]
	// A model's name means nothing to another agent.
	if name == cmp.Or(file.Agent, name) {
		own.Model, own.Effort = cmp.Or(own.Model, file.Model), cmp.Or(own.Effort, file.Effort)
	}
	a := agent.Agent{
		Name: name, Adapter: agent.Find(cmp.Or(own.Adapter, name)), Command: own.Command, Interactive: own.Interactive,
		Model: cmp.Or(choice.Model, own.Model), Effort: cmp.Or(choice.Effort, own.Effort),
	}
	if len(a.Command) == 0 {
		a.Command = []string{a.Adapter.Name} // the config has been checked
	}
	env, err := caller.ResolveEnv(own.Env, nil)
	return Agent{Agent: a, OwnEnv: env}, cmp.Or(err, a.Check())
}
