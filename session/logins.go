package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/store"
)

const (
	// loginPatience bounds one exchange of logins with a sandbox, and loginPause paces them.
	loginPatience = 5 * time.Second
	loginPause    = 20 * time.Millisecond
)

func (r *Registry) openLogins() *login.Profiles {
	profiles := &login.Profiles{Dir: filepath.Join(r.config.StateDir, "logins"), Files: map[string][]login.File{}}
	for _, adapter := range agent.BuiltIn {
		profiles.Files[adapter.Name] = adapter.Logins
	}
	profiles.Changed = func(profile string) {
		for _, s := range r.all() {
			if s.snapshot().Profile == profile {
				nudge(s.loginsStirred)
			}
		}
	}
	return profiles
}

// Logins lists the logins of every profile.
func (r *Registry) Logins() (protocol.Logins, error) {
	logins, err := r.logins.List()
	return protocol.Logins{Logins: logins}, err
}

// ImportLogins copies the caller's own logins into a profile.
func (r *Registry) ImportLogins(ctx context.Context, caller Caller, params protocol.LoginParams) (protocol.Logins, error) {
	return r.changeLogins(ctx, caller, params, func(profile string) ([]protocol.Login, error) {
		logins, err := r.logins.Import(profile, params.Agent, caller.env)
		if err == nil && len(logins) == 0 {
			err = protocol.Errorf(protocol.KindNotFound, "your home has no file with a login of %s", cmp.Or(params.Agent, "any agent")).
				WithHint("one in a keychain cannot be imported; log in with `berth login add %s`", cmp.Or(params.Agent, "AGENT"))
		}
		return logins, err
	})
}

// RemoveLogins deletes logins from a profile, and from its sandboxes: the running ones now, the others as they start.
func (r *Registry) RemoveLogins(ctx context.Context, caller Caller, params protocol.LoginParams) (protocol.Logins, error) {
	return r.changeLogins(ctx, caller, params, func(profile string) ([]protocol.Login, error) { return r.logins.Remove(profile, params.Agent) })
}

func (r *Registry) changeLogins(ctx context.Context, caller Caller, params protocol.LoginParams, change func(profile string) ([]protocol.Login, error)) (protocol.Logins, error) {
	file, _, err := r.loadConfig(caller, "profile")
	profile := cmp.Or(params.Profile, file.Profile, protocol.DefaultProfile)
	switch err = cmp.Or(err, login.CheckName(profile)); {
	case err != nil:
		return protocol.Logins{}, err
	case profile == protocol.NoProfile:
		return protocol.Logins{}, protocol.Errorf(protocol.KindInvalidParams, "the profile %q holds no logins", profile).WithHint("name another")
	case params.Agent != "" && agent.Find(params.Agent) == nil:
		return protocol.Logins{}, errChoice("agent with a login", params.Agent, agentNames(config.File{}))
	}
	logins, err := change(profile)
	var sandboxes sync.WaitGroup
	for _, s := range r.all() {
		if s.snapshot().Profile == profile && err == nil {
			sandboxes.Go(func() {
				if err := s.syncLogins(ctx, s.connected(), true); err != nil {
					r.onHost(caller).Warn(err.Error())
				}
			})
		}
	}
	sandboxes.Wait()
	return protocol.Logins{Logins: append([]protocol.Login{}, logins...)}, err
}

// syncLogins is login.Profiles.Sync for this sandbox. client may be nil.
func (s *Sandbox) syncLogins(ctx context.Context, client *guest.Client, refill bool) error {
	record := s.snapshot()
	if client == nil || !hasProfile(record) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, loginPatience)
	defer cancel()
	s.loginTurn.Lock()
	defer s.loginTurn.Unlock()
	if s.isPurged() {
		return nil
	}
	ledger := filepath.Join(s.registry.store.Dir(record.ID), "logins.json")
	if err := s.registry.logins.Sync(ctx, client, record.Profile, ledger, refill); err != nil {
		return fmt.Errorf("the logins of %s are not in step with the profile %s: %w", record.Name, record.Profile, err)
	}
	return nil
}

func hasProfile(record store.Record) bool {
	return record.Profile != "" && record.Profile != protocol.NoProfile
}

// tendLogins syncs now, and then whenever either side changes, until life ends. A failure only warns: the sandbox has other uses.
func (s *Sandbox) tendLogins(ctx, life context.Context, client *guest.Client) {
	if !hasProfile(s.snapshot()) {
		return
	}
	last := ""
	warn := func(err error) {
		if err != nil && err.Error() != last && life.Err() == nil && s.snapshot().Phase != store.Purging {
			last = err.Error()
			s.registry.observers.publish(s.snapshot().Project, Event{Warning: last})
		}
	}
	next, err := client.Notify(ctx, s.registry.logins.Paths())
	if warn(errors.Join(err, s.syncLogins(ctx, client, true))); err == nil {
		s.registry.workers.Go(func() {
			for next() == nil {
				nudge(s.loginsStirred)
			}
		})
	}
	s.registry.workers.Go(func() {
		for {
			select {
			case <-s.loginsStirred:
			case <-life.Done():
				return
			}
			if err := s.syncLogins(life, client, false); s.connected() == client {
				warn(err)
			}
			time.Sleep(loginPause)
		}
	})
}
