package session

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/agentconfig"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lending"
	"github.com/berth/berth/session/internal/store"
)

// agentSource describes the user's files for a sandbox. The option shareConfig is nil unless it is set.
// A change of that is no reason to recreate a sandbox, so it is read from the config each time.
func (s *Sandbox) agentSource(
	ctx context.Context, caller Caller, live checkpoint.Live,
) (_ agentconfig.Source, shareConfig *bool, err error) {
	record, c := s.Record(), live.Checkout
	inTree := caller.InTreeOf(record).Reporting(nil)
	inTree.ConfigFile = cmp.Or(record.ConfigFile, caller.ConfigFile)
	file, _, err := s.registry.Settings.Load(inTree)
	if err != nil {
		return agentconfig.Source{}, nil, err
	}
	options := file.Under(record.Flags)
	source := agentconfig.Source{Guard: s.registry.Guard, Caller: caller, Hide: slices.Concat(live.Instance.Layout.Hide, options.Private)}
	source.Copied = options.Copy
	dotfiles, _ := hostguard.CleanDotfiles(options.Dotfiles, caller.Env.Get("HOME")) // a wrong one is not copied either
	for _, name := range dotfiles {
		source.Occupied = append(source.Occupied, path.Join(guest.Home, name))
	}
	for _, mount := range live.Instance.Layout.Mounts {
		source.Occupied = append(source.Occupied, mount.Target)
	}
	for _, r := range c.Repos {
		if r.Submodule || r.Tree == "" || !fileset.Exists(path.Join(r.Tree, ".git")) {
			continue
		}
		project := agentconfig.Project{Tree: r.Tree, Workspace: path.Join(c.Workspace, r.Path)}
		// A shared sandbox has the untracked files themselves.
		if !c.SharesUserTree() {
			project.Untracked, err = c.UsersUntracked(ctx, r)
			if err != nil {
				return agentconfig.Source{}, nil, protocol.Errorf(protocol.KindUnavailable,
					"could not list the untracked files of %s, which may choose an agent's provider: %v", r.Tree, err).
					WithHint("repair the repository, so that `git status` works there")
			}
		}
		source.Projects = append(source.Projects, project)
	}
	return source, options.ShareConfig, nil
}

func isOff(option *bool) bool { return option != nil && !*option }

func (s *Sandbox) copyAgentSetup(ctx context.Context, caller Caller, live checkpoint.Live, setup *agentconfig.Setup) error {
	warning, err := setup.Copy(ctx, live)
	if err != nil {
		return fmt.Errorf("copy your set-up for the agent into %s: %w", s.Record().Name, err)
	}
	if warning != "" {
		s.warn(caller, "%s; `berth doctor %s` has the remedies", warning, s.Record().Name)
	}
	return nil
}

// noteChoice keeps an agent that is typed in a shell from another provider than the user's. The copies are in place by now.
func noteChoice(
	ctx context.Context, caller Caller, live checkpoint.Live, secrets store.Secrets, adapter *agent.Adapter, setup *agentconfig.Setup,
) error {
	return lending.NoteChoice(ctx, live.Checkout.Guest, adapter, agent.Typed{
		Caller: caller.Env, Given: lending.Given(store.Record{Instance: live.Instance}, secrets), Unusable: setup.Refusal != nil,
		Own: setup.Config, Inside: agentconfig.ReadInside(ctx, live.Checkout.Guest, adapter, live.Checkout.Workspace),
	})
}

// CopyAgentSetup gives the sandbox fresh copies of the user's set-up for an agent that is about to start, unless it is
// to have none. It returns what the user's own settings say.
func (l *Lease) CopyAgentSetup(ctx context.Context, adapter *agent.Adapter) (own agent.Config, err error) {
	err = l.WithHistory(ctx, func(live checkpoint.Live) error {
		source, shareConfig, err := l.Sandbox.agentSource(ctx, l.Caller, live)
		if err != nil {
			return err
		}
		setup := source.Gather(adapter)
		own = setup.Config
		secrets, err := l.Sandbox.Secrets()
		if err != nil {
			return err
		}
		if setup.Refusal == nil && !isOff(shareConfig) {
			if err := l.Sandbox.copyAgentSetup(ctx, l.Caller, live, setup); err != nil {
				return err
			}
		}
		err = noteChoice(ctx, l.Caller, live, secrets, adapter, setup)
		return cmp.Or(setup.Refusal, err)
	})
	return own, err
}

// copyAgentSetups is for agents that the user starts by hand: those that were chosen for the sandbox, or with share_config all.
func (f *filling) copyAgentSetups(ctx context.Context) error {
	record := f.l.Record()
	if f.p.settings == nil || record.ForLogin || len(record.Agents) == 0 && !protocol.On(f.p.settings.ShareConfig) {
		return nil
	}
	source, shareConfig, err := f.l.agentSource(ctx, f.p.caller, f.history)
	if err != nil {
		return err
	}
	for _, adapter := range agent.BuiltIn {
		if !protocol.On(shareConfig) && !slices.Contains(record.Agents, adapter.Name) {
			continue
		}
		setup := source.Gather(adapter)
		if !isOff(shareConfig) {
			if err := f.l.copyAgentSetup(ctx, f.p.caller, f.history, setup); err != nil {
				return err
			}
		}
		if !slices.Contains(record.Agents, adapter.Name) {
			continue
		}
		if err := noteChoice(ctx, f.p.caller, f.history, f.p.secrets, adapter, setup); err != nil {
			return err
		}
	}
	return nil
}

// AgentSetupChecks says what the sandbox does not get of the user's set-up for agents, and why. It covers the agents that were
// chosen for the sandbox, or else those that the user has installed, and changes nothing.
func (l *Lease) AgentSetupChecks(ctx context.Context) (checks []protocol.Check, err error) {
	names := l.Sandbox.Record().Agents
	if len(names) == 0 {
		names = l.Sandbox.registry.Settings.InstalledAgents(l.Caller)
	}
	err = l.WithHistory(ctx, func(live checkpoint.Live) error {
		source, shareConfig, err := l.Sandbox.agentSource(ctx, l.Caller, live)
		if err != nil {
			return err
		}
		if isOff(shareConfig) {
			checks = []protocol.Check{{
				Name: "agents", Status: protocol.CheckWarning, Detail: "your instructions, skills and settings for agents are left out",
				Hint: "take `share_config = false` out of the config",
			}}
			return nil
		}
		for _, adapter := range agent.BuiltIn {
			if !slices.Contains(names, adapter.Name) {
				continue
			}
			more, err := source.Gather(adapter).Check(ctx, live)
			if err != nil {
				return err
			}
			checks = append(checks, more...)
		}
		return nil
	})
	return checks, err
}
