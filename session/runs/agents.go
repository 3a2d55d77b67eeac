package runs

import (
	"cmp"
	"context"
	"crypto/rand"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/agentconfig"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lending"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// launchRequest says which agent is to start, and where.
type launchRequest struct {
	settings.Agent
	dir string
	// hostEnv is where the user's keys are looked for.
	hostEnv protocol.Env
	// loggingIn says that it must get no stored key, which would take the place of the login.
	loggingIn bool
	// onInterface says that its own interface opens.
	onInterface bool
}

// launch is what it takes to start an agent in one sandbox.
type launch struct {
	// agent is set up for the provider that the user has chosen.
	agent agent.Agent
	// env is added to the sandbox's own, and place has the two together.
	env   protocol.Env
	place agent.Place
	// authenticated says that it has a login or an API key, as far as berth can tell.
	authenticated bool
	// withheld has the warnings about credentials that it does not get.
	withheld []string
	// keys are to be revoked when the agent ends, also after an error.
	keys network.KeyGrants
}

func (start launch) warn(caller session.Caller) {
	for _, note := range start.withheld {
		caller.Warn(note)
	}
}

// prepareLaunch chooses the agent for the sandbox, which so gets its login, and checks that the agent can start.
func (m *Manager) prepareLaunch(ctx context.Context, l *session.Lease, client *guest.Client, a launchRequest) (start launch, err error) {
	s, record, dir := l.Sandbox, l.Sandbox.Record(), a.dir
	secrets, err := s.Secrets()
	if err != nil {
		return start, err
	}
	var logins login.Status
	if a.Adapter != nil {
		if err := s.Logins.Choose(a.Adapter.Name); err != nil {
			return start, err
		}
		if err := s.Logins.Sync(ctx, true); err != nil {
			l.Caller.Warn(err.Error())
		}
		logins, start.env = s.Logins.Status(a.Adapter.Name), network.ToolsEnv(record.Instance, false)
	}
	given := lending.Given(record, secrets).With(a.OwnEnv...)
	start.keys = network.KeyGrants{Network: s.Network, Salt: secrets.Salt, UseStored: !a.loggingIn}
	chosen, hostEnv, err := m.chooseProvider(ctx, l, client, a, agent.Sources{Given: given, Logins: logins, Stores: start.keys.Stores})
	if err != nil {
		return start, err
	}
	own, place, err := lending.Point(ctx, client, chosen,
		lending.Start{Dir: dir, Caller: hostEnv, Given: given, Logins: logins, Keys: &start.keys})
	if err != nil {
		return start, err
	}
	start.env, start.place, start.withheld = start.env.With(a.OwnEnv...).With(own...), place, chosen.Withheld(hostEnv, given, logins)
	if err := s.Network.AllowAgentHosts(chosen.Hosts(start.place.Env, logins)); err != nil {
		return start, err
	}
	start.agent, start.authenticated = chosen, a.Adapter == nil || logins.LoggedIn || chosen.HasKey(start.place.Env)
	if info, err := client.Stat(ctx, dir+"/"); err != nil || info.Type != protocol.FileDirectory {
		return start, cmp.Or(ctx.Err(), error(protocol.Errorf(protocol.KindNotFound, "%s has no directory %s", record.Name, dir)))
	}
	// Arguments that the agent cannot take are an error before anything starts.
	if _, err := chosen.At(start.place); err != nil {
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
	if !settings.ShowsHostTools(s.Backend, record.Image) {
		how += " in the image, or list it in build.agents for the built-in one"
	} else {
		how += " so that it is on your PATH, which a new sandbox takes its programs from"
	}
	return start, protocol.Errorf(protocol.KindUnavailable, "%s is not installed in the sandbox", a.Command[0]).
		WithHint("%s; a sandbox that exists already then needs `berth recreate`", how)
}

// chooseProvider gives the sandbox the user's set-up for the agent, and finds the provider that they have chosen there or elsewhere.
// It returns the environment in which to look for their keys.
func (m *Manager) chooseProvider(
	ctx context.Context, l *session.Lease, client *guest.Client, a launchRequest, sources agent.Sources,
) (_ agent.Agent, hostEnv protocol.Env, err error) {
	record := l.Sandbox.Record()
	if a.Adapter == nil || a.loggingIn || record.ForLogin {
		return a.Agent.Agent, a.hostEnv, nil
	}
	if sources.Own, err = l.CopyAgentSetup(ctx, a.Adapter); err != nil {
		return a.Agent.Agent, nil, err
	}
	sources.Caller, sources.Interface = a.hostEnv, a.onInterface
	sources.Inside = agentconfig.ReadInside(ctx, client, a.Adapter, record.Workspace, a.dir)
	sources.ReadFile = agentconfig.Source{Guard: m.sandboxes.Guard, Caller: l.Caller}.Read
	relayed, _ := egress.ParseHostPorts(record.HostPorts) // the sandbox has started with them
	sources.Relays = func(port string) bool { return relayed["127.0.0.1:"+port].Outside != "" }
	return a.ChooseProvider(sources)
}

// PrepareAgent finds or makes a sandbox in which an agent's own interface can be opened.
func (m *Manager) PrepareAgent(
	ctx context.Context, caller session.Caller, params protocol.PrepareAgentParams,
) (result protocol.PrepareAgentResult, err error) {
	if params.Resume {
		return m.prepareResume(ctx, caller, params)
	}
	file, _, err := m.sandboxes.Settings.Load(caller)
	if err != nil {
		return result, err
	}
	a, err := m.sandboxes.Settings.NamedAgent(caller, cmp.Or(params.Agent, m.lastAgentIn(caller, params.Sandbox, file)))
	if err != nil {
		return result, err
	}
	create := protocol.CreateParams{Name: cmp.Or(params.Sandbox, a.Name), Source: params.Source, Options: params.Options}
	if params.Login {
		if params.Sandbox != "" {
			return result, protocol.Errorf(protocol.KindInvalidParams, "a login gets a new sandbox, so it cannot name one")
		}
		create.Name, create.Checkout, create.SkipHooks = "login-"+strings.ToLower(rand.Text()[:6]), protocol.CheckoutMountless, true
	}
	l, made, err := m.findOrCreate(ctx, caller, create, session.Purpose{Holder: "the agent " + a.Name, Agent: a.Name, ForLogin: params.Login})
	if err != nil {
		return result, err
	}
	defer l.Release()
	result, err = m.checkInterface(ctx, l, a, l.Sandbox.Path(""))
	if err != nil && made {
		l.Abandon(ctx)
	}
	return result, err
}

// checkInterface finds out whether the agent can open its interface in dir, and whether it has already.
func (m *Manager) checkInterface(
	ctx context.Context, l *session.Lease, a settings.Agent, dir string,
) (result protocol.PrepareAgentResult, err error) {
	client, err := l.Guest(ctx)
	if err != nil {
		return result, err
	}
	start, err := m.prepareLaunch(ctx, l, client, launchRequest{Agent: a, dir: dir, hostEnv: l.Caller.Env, onInterface: true})
	start.keys.Revoke()
	start.warn(l.Caller)
	if err != nil {
		return result, err
	}
	_, result.Open, err = client.Probe(ctx, guest.Command{Args: a.Command, Hold: a.Name})
	result.Sandbox, result.Agent = l.Sandbox.Describe(ctx), a.Name
	if a.Adapter != nil {
		result.LoginHint = a.Adapter.LoginHint
	}
	return result, err
}

// findOrCreate is that of the registry, and also takes a run's id for the name.
func (m *Manager) findOrCreate(
	ctx context.Context, caller session.Caller, params protocol.CreateParams, purpose session.Purpose,
) (*session.Lease, bool, error) {
	if m.meantBy(caller, params.Name) == nil {
		return m.sandboxes.FindOrCreate(ctx, caller, params, purpose)
	}
	s, err := m.Sandbox(ctx, caller, params.Name)
	if err != nil {
		return nil, false, err
	}
	l, err := s.Join(ctx, caller, params, purpose.Holder)
	return l, false, err
}

// Exec starts a command in the sandbox that it names. If params name an agent, the command opens that agent's interface or its login.
func (m *Manager) Exec(ctx context.Context, caller session.Caller, params protocol.StartParams) (*session.Process, error) {
	if params.Resume != "" {
		return m.execResumed(ctx, caller, params)
	}
	s, err := m.Sandbox(ctx, caller, params.Sandbox)
	if err != nil {
		return nil, err
	}
	return m.execIn(ctx, caller, s, params, store.RunRecord{})
}

// execIn is Exec in a sandbox that has been found. earlier is the run whose conversation the agent opens, or zero.
func (m *Manager) execIn(
	ctx context.Context, caller session.Caller, s *session.Sandbox, params protocol.StartParams, earlier store.RunRecord,
) (*session.Process, error) {
	task := cmp.Or(earlier.Task, m.TaskOf(caller, params.Sandbox))
	options := session.ExecOptions{Terminal: params.Terminal, Agent: params.Agent, Task: task}
	if params.Agent != "" {
		finish := func() error { return nil }
		options.Prepare = func(ctx context.Context, l *session.Lease, cmd *guest.Command) error {
			return m.agentCommand(ctx, l, cmd, params, earlier, &finish)
		}
		options.Ended = func() {
			if err := finish(); err != nil {
				caller.Warn(err.Error())
			}
		}
	} else if params.Login {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a login needs an agent")
	}
	p, err := s.Exec(ctx, caller, params.Command, options)
	if err == nil && params.Agent != "" && !params.Login {
		m.agentStarted(s, caller, params.Agent)
		m.followInterfaces(s)
	}
	return p, err
}

// agentCommand turns cmd, whose arguments are the user's own, into the agent's. For a login it sets finish, which keeps the result.
// earlier is the run whose conversation it opens, or zero.
func (m *Manager) agentCommand(
	ctx context.Context, l *session.Lease, cmd *guest.Command, params protocol.StartParams, earlier store.RunRecord, finish *func() error,
) error {
	a, err := m.interfaceAgent(l.Caller, params.Agent, earlier, cmd.Args)
	if err != nil {
		return err
	}
	a.OwnEnv = a.OwnEnv.With(cmd.Env...)
	request := launchRequest{Agent: a, dir: cmd.Dir, hostEnv: l.Caller.Env, onInterface: true}
	if params.Login {
		if a.Adapter == nil {
			return protocol.Errorf(protocol.KindUnsupported, "berth knows of no login for %s", a.Name).
				WithHint("give it a key with `env` under [agents.%s]", a.Name)
		}
		request.hostEnv, request.loggingIn = protocol.Env{"HOME=" + l.Caller.Env.Get("HOME")}, true
	}
	client, err := l.Guest(ctx)
	if err != nil {
		return err
	}
	if err := checkOpenOn(ctx, l, earlier); err != nil {
		return err
	}
	if params.Login {
		keep, err := l.Sandbox.Logins.SignIn(ctx, a.Adapter.Name)
		if err != nil {
			return err
		}
		*finish = keep
	}
	// An interface outlives its client, so its keys are granted for as long as the sandbox runs.
	start, err := m.prepareLaunch(ctx, l, client, request)
	if err != nil {
		start.keys.Revoke()
		return err
	}
	cmd.Env = start.env
	if params.Login {
		cmd.Args = a.Login(cmd.Args)
		return nil
	}
	if err := m.keepLoan(ctx, l, client, request, start); err != nil {
		l.Caller.Warn(a.Name + " will need `berth agent` again if the host restarts: " + err.Error())
	}
	beforeInterface(ctx, l, client, a.Name)
	start.place.Interface = true
	placed, err := start.agent.At(start.place)
	if err != nil {
		return err
	}
	cmd.Args, cmd.Env = placed.Terminal(earlier.Conversation), cmd.Env.With(placed.Additions(start.place).Env...)
	cmd.Hold, cmd.Label, cmd.Reports = a.Name, earlier.ID, a.Adapter != nil
	return start.seed(ctx, client)
}

// seed writes the files that berth adds to the agent, and answers the questions that it would ask first.
func (start launch) seed(ctx context.Context, client *guest.Client) error {
	for name, text := range start.agent.Additions(start.place).Files {
		if string(start.place.Read(name)) == text {
			continue
		}
		if _, err := client.Write(ctx, name, strings.NewReader(text)); err != nil {
			return err
		}
	}
	if start.agent.Adapter == nil || !start.authenticated {
		return nil
	}
	for name, fields := range start.agent.Adapter.Seed {
		if err := login.Seed(ctx, client, name, func(current []byte) map[string]any { return fields(start.place, current) }); err != nil {
			return err
		}
	}
	return nil
}
