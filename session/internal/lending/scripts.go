package lending

import (
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/store"
)

// script stands before an agent's program on the PATH, so that one which the user starts by hand finds the logins that the host holds.
type script struct {
	loans []login.Loan
	// providers are those that the sandbox has a login for.
	providers []string
	keys      network.KeyGrants
}

func (s *session) revoke() {
	for _, script := range s.scripts {
		script.keys.Revoke()
	}
}

// writeScript puts an agent's loans in force, if they have changed or again is set. It is called with syncMu held.
func (l *Logins) writeScript(ctx context.Context, name string, status login.Status, secrets store.Secrets, again bool) error {
	s, record := l.session, l.record.Get()
	// A sandbox that no agent was ever chosen for has no script.
	if !slices.Contains(record.Agents, name) {
		return nil
	}
	old, providers := s.scripts[name], slices.Sorted(slices.Values(status.Providers))
	isSameLoan := func(a, b login.Loan) bool { return a.Placeholder == b.Placeholder && a.Equal(b.Target) }
	if old != nil && (!again || !isLent(agent.Find(name), status, Given(record, secrets))) &&
		slices.EqualFunc(old.loans, status.Loans, isSameLoan) && slices.Equal(old.providers, providers) {
		return nil
	}
	next := &script{loans: status.Loans, providers: providers, keys: network.KeyGrants{Network: l.network, Salt: secrets.Salt}}
	s.scripts[name] = next
	if old != nil {
		defer old.keys.Revoke()
	}
	text, err := l.scriptText(ctx, agent.Find(name), status, secrets, &next.keys)
	file := path.Join(network.AgentsDir, name)
	switch {
	case err != nil:
	case text != "":
		_, err = s.client.WriteWith(ctx, file, strings.NewReader(text), guest.WriteOptions{Mode: 0o755})
	default:
		if err = s.client.Remove(ctx, file, false); protocol.IsKind(err, protocol.KindNotFound) {
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("point %s in %s at its login: %w", name, record.Name, err)
	}
	return nil
}

// isLent reports whether an agent in a shell has a login or a key of berth's lending.
func isLent(adapter *agent.Adapter, status login.Status, given protocol.Env) bool {
	return len(status.Loans)+len(status.Inside) > 0 || adapter.HasBrokeredKey(given)
}

// scriptText is "" if the agent is lent nothing, or is not installed.
func (l *Logins) scriptText(
	ctx context.Context, adapter *agent.Adapter, status login.Status, secrets store.Secrets, keys *network.KeyGrants,
) (string, error) {
	client, record := l.session.client, l.record.Get()
	if !isLent(adapter, status, Given(record, secrets)) {
		return "", nil
	}
	a := agent.Agent{Name: adapter.Name, Adapter: adapter, Command: []string{adapter.Name}}
	env, place, err := Point(ctx, client, a, Start{Dir: record.Workspace, Given: Given(record, secrets), Logins: status, Keys: keys})
	if err == nil {
		a, err = a.At(place)
	}
	if err != nil {
		return "", err
	}
	found, _, err := client.Probe(ctx, guest.Command{Args: a.Command, Env: network.ToolsEnv(record.Instance, false)})
	if !found {
		return "", err
	}
	return a.Script(network.AgentsDir, env, status.Providers), nil
}

// NoteChoice tells an agent's script when it must refuse, since the user has chosen a provider that a shell does not lead to.
func NoteChoice(ctx context.Context, client *guest.Client, adapter *agent.Adapter, typed agent.Typed) (err error) {
	if check := typed.Check(adapter); check != "" {
		_, err = client.Write(ctx, adapter.CheckFile(), strings.NewReader(check))
	} else {
		err = client.Remove(ctx, adapter.CheckFile(), false)
	}
	if err != nil && !protocol.IsKind(err, protocol.KindNotFound) {
		return fmt.Errorf("note your provider for %s: %w", adapter.Name, err)
	}
	return nil
}

// maxOutput bounds what output returns.
const maxOutput = 1 << 10

func output(ctx context.Context, client *guest.Client, command guest.Command) (string, error) {
	p, err := client.Start(ctx, command)
	if err != nil {
		return "", err
	}
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	_ = p.Stdin().Close() // a failure shows in Wait
	printed := stream.NewCapped(maxOutput)
	status, err := p.Wait(printed, io.Discard)
	if err == nil && status.ExitCode != 0 {
		err = fmt.Errorf("the search for it exited with %d", status.ExitCode)
	}
	return printed.String(), err
}
