package lending

import (
	"context"
	"path"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/store"
)

// Start is what one start of an agent has to go on.
type Start struct {
	Dir string
	// Caller is where the user's keys are looked for, and Given is what the user has set for the sandbox or the agent.
	Caller, Given protocol.Env
	Logins        login.Status
	// Keys gets the grants. They are to be revoked when the agent ends, also after an error.
	Keys *network.KeyGrants
}

// Given returns the variables that the user's config gives to every command of a sandbox.
func Given(record store.Record, secrets store.Secrets) protocol.Env {
	return network.ServiceEnv(record.Instance, secrets).With(secrets.Env...)
}

// Point grants an agent its keys and held logins, and writes the files that lead it to the broker.
// It returns the variables to add to those given, and the place with the two together.
func Point(ctx context.Context, client *guest.Client, a agent.Agent, start Start) (env protocol.Env, place agent.Place, err error) {
	if env, err = a.Env(start.Caller, start.Given, start.Logins, start.Keys); err != nil {
		return nil, place, err
	}
	if a.Adapter != nil {
		moved, err := followMoves(ctx, client, a.Adapter, start.Given)
		if err != nil {
			return nil, place, err
		}
		env = env.With(moved...)
	}
	pointing := a.PointAtBroker(PlaceOf(ctx, client, start.Dir, start.Given.With(env...)))
	for name, text := range pointing.Files {
		if _, err := client.Write(ctx, name, strings.NewReader(text)); err != nil {
			return nil, place, err
		}
	}
	env = env.With(pointing.Env...)
	return env, PlaceOf(ctx, client, start.Dir, start.Given.With(env...)), nil
}

// maxAgentConfig bounds what is read of an agent's own config file.
const maxAgentConfig = 1 << 20

// PlaceOf returns a directory of the sandbox as a place for an agent to start in.
func PlaceOf(ctx context.Context, client *guest.Client, dir string, env protocol.Env) agent.Place {
	return agent.Place{Dir: dir, Env: env, FirstLine: agent.FirstLineReader(ctx, client), Read: func(name string) []byte {
		if rest, inHome := strings.CutPrefix(name, "~/"); inHome {
			name = path.Join(guest.Home, rest)
		} else if !path.IsAbs(name) {
			name = path.Join(dir, name)
		}
		content, _ := client.Read(ctx, name, 0, maxAgentConfig) // the agent could not read it either
		return content.Data
	}}
}
