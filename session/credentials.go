package session

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

func (r *Registry) openLogins(dir string) *login.Profiles {
	profiles := &login.Profiles{Dir: dir, Files: map[string][]login.File{}, Changed: func(profile string) {
		for _, s := range r.All() {
			s.Logins.ProfileChanged(profile)
		}
	}}
	for _, adapter := range agent.BuiltIn {
		profiles.Files[adapter.Name] = adapter.Logins
	}
	return profiles
}

// ImportLogins copies the caller's own logins into a profile.
func (r *Registry) ImportLogins(ctx context.Context, caller Caller, params protocol.LoginParams) (protocol.Logins, error) {
	return r.changeLogins(ctx, caller, params, func(profile string) ([]protocol.Login, error) {
		logins, err := r.Logins.Import(profile, params.Agent, caller.Env, caller.Warn)
		// One agent's broken file does not keep out the logins of the others.
		if len(logins) > 0 && protocol.IsKind(err, protocol.KindInvalidConfig) {
			caller.Warn(err.Error())
			return logins, nil
		}
		if err == nil && len(logins) == 0 {
			err = protocol.Errorf(protocol.KindNotFound, "your home has no file with a login of %s", cmp.Or(params.Agent, "any agent")).
				WithHint("one in a keychain cannot be imported; log in with `berth login add %s`", cmp.Or(params.Agent, "AGENT"))
		}
		return logins, err
	})
}

// RemoveLogins deletes logins from a profile, and from its sandboxes: the running ones now, the others as they start.
func (r *Registry) RemoveLogins(ctx context.Context, caller Caller, params protocol.LoginParams) (protocol.Logins, error) {
	return r.changeLogins(ctx, caller, params, func(profile string) ([]protocol.Login, error) {
		return r.Logins.Remove(profile, params.Agent)
	})
}

func (r *Registry) changeLogins(
	ctx context.Context, caller Caller, params protocol.LoginParams, change func(profile string) ([]protocol.Login, error),
) (none protocol.Logins, err error) {
	file, _, err := r.Settings.Load(caller, "profile")
	profile := cmp.Or(params.Profile, file.Profile, protocol.DefaultProfile)
	switch err = cmp.Or(err, login.CheckName(profile)); {
	case err != nil:
		return none, err
	case profile == protocol.NoProfile:
		return none, protocol.Errorf(protocol.KindInvalidParams, "the profile %q holds no logins", profile).WithHint("name another")
	case params.Agent != "" && agent.Find(params.Agent) == nil:
		return none, config.ErrChoice("agent with a login", params.Agent, settings.AgentNames(config.File{}))
	}
	logins, err := change(profile)
	var syncs sync.WaitGroup
	for _, s := range r.All() {
		if s.Record().Profile == profile && err == nil {
			syncs.Go(func() {
				if err := s.Logins.Sync(ctx, true); err != nil {
					caller.Warn(err.Error())
				}
			})
		}
	}
	syncs.Wait()
	return protocol.Logins{Logins: append([]protocol.Login{}, logins...)}, err
}

// resumeLogins gives a running sandbox its logins, once its set-up and its start hooks are over.
func (l *locked) resumeLogins() {
	if record, conn := l.Record(), l.conn.Load(); conn != nil && record.Phase == store.Live && !record.StartHooksDue {
		l.Logins.Resume(conn.life, conn.client)
	}
}

// Secrets lists the stored keys.
func (r *Registry) Secrets() (protocol.Secrets, error) {
	secrets, err := r.Network.Vault.List()
	return protocol.Secrets{Secrets: secrets}, err
}

// SetSecret stores a service's key, or a command for it. Running sandboxes use it from their next request.
func (r *Registry) SetSecret(ctx context.Context, caller Caller, params protocol.SetSecretParams) (protocol.Secrets, error) {
	entry := vault.Entry{Value: params.Value, Command: params.Command}
	if len(params.Command) > 0 {
		if params.Value != "" {
			return protocol.Secrets{}, protocol.Errorf(protocol.KindInvalidParams, "a secret has a value or a command, not both")
		}
		entry.Env = hostguard.HelperEnv(caller.Env)
		if strings.Contains(params.Command[0], "/") {
			entry.Command[0] = caller.Absolute(params.Command[0])
		}
	}
	service, known := r.Settings.Service(caller, params.Name)
	entry.Variable = cmp.Or(service.KeyEnv, strings.ToUpper(strings.ReplaceAll(service.Name, "-", "_"))+"_API_KEY")
	if err := r.Network.Vault.Set(ctx, service.Name, entry); err != nil {
		return protocol.Secrets{}, err
	}
	if !known {
		caller.Warn(fmt.Sprintf("the key is stored, and unused until your config has a [services.%s]; "+
			"those of the agents are anthropic, openai and gemini", service.Name))
	} else if caller.Env.Get(service.KeyEnv) != "" {
		caller.Warn(fmt.Sprintf("the key is stored, and %s goes before it wherever that is set", service.KeyEnv))
	}
	return r.Secrets()
}

// RemoveSecret forgets a stored key.
func (r *Registry) RemoveSecret(caller Caller, name string) (protocol.Secrets, error) {
	if !r.Network.Vault.Has(name) {
		service, _ := r.Settings.Service(caller, name)
		name = service.Name
	}
	if err := r.Network.Vault.Remove(name); err != nil {
		return protocol.Secrets{}, err
	}
	return r.Secrets()
}
