package session

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

// Agents lists those that the caller can name.
func (r *Registry) Agents(caller Caller) (protocol.Agents, error) {
	file, _, err := r.loadConfig(caller)
	return protocol.Agents{Agents: agentNames(file), Default: r.defaultAgent(caller, file)}, err
}

func agentNames(file config.File) []string {
	var names []string
	for _, adapter := range agent.BuiltIn {
		names = append(names, adapter.Name)
	}
	return append(names, slices.DeleteFunc(slices.Sorted(maps.Keys(file.Agents)), func(name string) bool { return agent.Find(name) != nil })...)
}

// defaultAgent is the config's, or else the one that the caller has installed, if that is only one.
func (r *Registry) defaultAgent(caller Caller, file config.File) string {
	if installed := r.installedAgents(caller); file.Agent == "" && len(installed) == 1 {
		return installed[0]
	}
	return file.Agent
}

func (r *Registry) installedAgents(caller Caller) []string {
	return slices.DeleteFunc(agentNames(config.File{}), func(name string) bool {
		_, err := r.LookPath(caller, name)
		return err != nil
	})
}

// chosenAgent is an agent with the variables that the config gives to it alone.
type chosenAgent struct {
	agent.Agent
	env protocol.Env
	// loggingIn says that it must get no key, which would take the place of the login.
	loggingIn bool
}

func (r *Registry) chooseAgent(caller Caller, file config.File, choice protocol.AgentChoice) (chosenAgent, error) {
	name := choice.Agent
	if name == "" {
		if name = r.defaultAgent(caller, file); name == "" {
			return chosenAgent{}, protocol.Errorf(protocol.KindInvalidParams, "no agent is named").
				WithHint("give --agent, or set `agent` in %s, to one of: %s", caller.configFile, strings.Join(agentNames(file), ", "))
		}
	}
	if !slices.Contains(agentNames(file), name) {
		return chosenAgent{}, errChoice("agent", name, agentNames(file))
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
	env, err := caller.resolveEnv(own.Env, nil)
	return chosenAgent{Agent: a, env: env}, cmp.Or(err, a.Check())
}

// agentStart is what it takes to start an agent in one sandbox.
type agentStart struct {
	// env is added to the sandbox's own, and place has the two together.
	env   protocol.Env
	place agent.Place
	// admitted says that it has a login or an API key, as far as berth can tell.
	admitted bool
	// loans are to be ended with the agent, also after an error.
	loans loans
}

// readyAgent gives the sandbox the latest login, and checks that the agent can start in dir.
func (s *Sandbox) readyAgent(ctx context.Context, caller Caller, client *guest.Client, a chosenAgent, dir string) (agentStart, error) {
	record := s.snapshot()
	secrets, err := s.registry.store.Secrets(record.ID)
	if err != nil {
		return agentStart{}, err
	}
	if err := s.syncLogins(ctx, client, true); err != nil {
		s.registry.onHost(caller).Warn(err.Error())
	}
	loggedIn := a.Adapter != nil && s.registry.logins.Has(record.Profile, a.Adapter.Name)
	given := serviceEnv(record.Instance, secrets).With(secrets.Env...).With(a.env...)
	start := agentStart{loans: loans{sandbox: s, salt: secrets.Salt, stored: !a.loggingIn}}
	own, err := a.Env(caller.env, given, loggedIn, &start.loans)
	if err != nil {
		return start, err
	}
	pointing := a.Point(placeOf(ctx, client, dir, given.With(own...)))
	for name, text := range pointing.Files {
		if _, err := client.Write(ctx, name, strings.NewReader(text)); err != nil {
			return start, err
		}
	}
	start.env = a.env.With(own...).With(pointing.Env...)
	start.place = placeOf(ctx, client, dir, given.With(start.env...))
	if err := s.admitHosts(a.Hosts(start.place.Env)); err != nil {
		return start, err
	}
	start.admitted = a.Adapter == nil || loggedIn || a.HasKey(start.place.Env)
	if info, err := client.Stat(ctx, dir+"/"); err != nil || info.Type != protocol.FileDirectory {
		return start, cmp.Or(ctx.Err(), error(protocol.Errorf(protocol.KindNotFound, "%s has no directory %s", record.Name, dir)))
	}
	// What it cannot be started with is an error before anything starts.
	if _, err := a.At(start.place); err != nil {
		return start, err
	}
	found, _, err := client.Probe(ctx, guest.Command{Args: a.Command, Dir: dir, Env: start.env})
	if err != nil || found {
		return start, err
	}
	if words := strings.Fields(a.Command[0]); len(words) > 1 && !strings.Contains(words[0], "/") {
		return start, protocol.Errorf(protocol.KindUnavailable, "the sandbox has no program %q", a.Command[0]).
			WithHint("make each word an item of `command`, as in [%q, %q]", words[0], words[1])
	}
	how := "install it"
	if a.Adapter != nil && a.Command[0] == a.Adapter.Name {
		how += " with `npm install -g " + a.Adapter.Package + "`"
	}
	if !showsHostTools(s.backend, record.Image) {
		how += " in the image, or list it in build.agents for the built-in one"
	} else {
		how += " so that it is on your PATH, which a new sandbox takes its programs from"
	}
	return start, protocol.Errorf(protocol.KindUnavailable, "%s is not installed in the sandbox", a.Command[0]).
		WithHint("%s; a sandbox that exists already then needs `berth recreate`", how)
}

// maxAgentConfig bounds what is read of an agent's own config file.
const maxAgentConfig = 1 << 20

func placeOf(ctx context.Context, client *guest.Client, dir string, env protocol.Env) agent.Place {
	return agent.Place{Dir: dir, Env: env, Read: func(name string) []byte {
		if rest, inHome := strings.CutPrefix(name, "~/"); inHome {
			name = path.Join(guest.Home, rest)
		} else if !path.IsAbs(name) {
			name = path.Join(dir, name)
		}
		content, _ := client.Read(ctx, name, 0, maxAgentConfig) // the agent could not read it either
		return content.Data
	}}
}

var namesModel = lazy.Regexp(`"model"\s*:`)

// checkModel keeps a prompt from going to a service that the user never chose.
func checkModel(ctx context.Context, client *guest.Client, a chosenAgent, env protocol.Env, dirs ...string) error {
	if a.Model != "" || a.Adapter == nil || a.Adapter.ModelFiles == nil || slices.ContainsFunc(env, namesModel().MatchString) {
		return nil
	}
	for _, dir := range dirs {
		for _, name := range a.Adapter.ModelFiles {
			if namesModel().Match(placeOf(ctx, client, dir, env).Read(name)) {
				return nil
			}
		}
	}
	return protocol.Errorf(protocol.KindInvalidParams, "%s has no model, and would send the prompt to its makers' own service", a.Name).
		WithHint("give --model PROVIDER/MODEL, or set `model` under [agents.%s]", a.Name)
}

// PrepareAgent finds or makes a sandbox in which an agent's own interface can be opened.
func (r *Registry) PrepareAgent(ctx context.Context, caller Caller, params protocol.PrepareAgentParams) (protocol.PrepareAgentResult, error) {
	var result protocol.PrepareAgentResult
	file, _, err := r.loadConfig(caller, "agents")
	if err != nil {
		return result, err
	}
	a, err := r.chooseAgent(caller, file, protocol.AgentChoice{Agent: params.Agent})
	if err != nil {
		return result, err
	}
	s, made, err := r.findOrCreate(ctx, caller, protocol.CreateParams{Name: cmp.Or(params.Sandbox, a.Name), Source: params.Source, Options: params.Options}, a.Name)
	if err != nil {
		return result, err
	}
	client, err := s.Guest(ctx)
	if err == nil {
		var start agentStart
		start, err = s.readyAgent(ctx, caller, client, a, s.Path(""))
		start.loans.end()
	}
	if err == nil {
		_, result.Open, err = client.Probe(ctx, guest.Command{Args: a.Command, Hold: a.Name})
	}
	if err != nil && made {
		return result, s.abandon(ctx, caller, err)
	}
	if result.Sandbox, result.Agent = s.describe(), a.Name; a.Adapter != nil {
		result.LoginHint = a.Adapter.LoginHint
	}
	return result, err
}

// agentCommand turns cmd, whose arguments are the user's own, into one that opens an agent's interface or its login.
func (s *Sandbox) agentCommand(ctx context.Context, caller Caller, client *guest.Client, cmd *guest.Command, options ExecOptions) error {
	file, _, err := s.registry.loadConfig(caller, "agents")
	if err != nil {
		return err
	}
	a, err := s.registry.chooseAgent(caller, file, protocol.AgentChoice{Agent: options.Agent})
	if err != nil {
		return err
	}
	if options.Login {
		if a.Adapter == nil {
			return protocol.Errorf(protocol.KindUnsupported, "berth knows of no login for %s", a.Name).WithHint("give it a key with `env` under [agents.%s]", a.Name)
		}
		caller.env, a.loggingIn = protocol.Env{"HOME=" + caller.env.Get("HOME")}, true
	}
	a.env = a.env.With(cmd.Env...)
	start, err := s.readyAgent(ctx, caller, client, a, cmd.Dir)
	// An interface outlives its client, so its loans last as long as the sandbox runs.
	if cmd.Env = start.env; err != nil {
		start.loans.end()
		return err
	}
	if options.Login {
		cmd.Args = a.Login(cmd.Args)
		return nil
	}
	start.place.Interface, start.place.Args = true, cmd.Args
	placed, err := a.At(start.place)
	cmd.Args, cmd.Hold = placed.Terminal(cmd.Args), a.Name
	if a.Adapter != nil && start.admitted {
		for name, fields := range a.Adapter.Seed {
			err = cmp.Or(err, login.Seed(ctx, client, name, func(current []byte) map[string]any { return fields(start.place, current) }))
		}
	}
	return err
}
