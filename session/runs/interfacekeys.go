package runs

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/store"
)

// loan is what it takes to lend an open interface its API keys again, after the connection that they were lent on has ended.
// It is stored as the inputs of a run are, and so without the keys.
type loan struct {
	*inputs
	// client is the connection on which the keys are in force, or are being put so.
	client *guest.Client
	// lent lets the agent's requests go on, which wait from a new host's start until then.
	lent func()
}

// loans has those of each sandbox, by its id and then by the agent's name.
type loans struct {
	mu        sync.Mutex
	bySandbox map[string]map[string]loan
}

func (l *loans) of(sandboxID string) (all []loan) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, one := range l.bySandbox[sandboxID] {
		all = append(all, one)
	}
	return all
}

// set takes the place of the agent's earlier loan, or only drops that if next is nil.
func (l *loans) set(sandboxID, agent string, next *loan) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.bySandbox == nil {
		l.bySandbox = map[string]map[string]loan{}
	}
	if earlier, had := l.bySandbox[sandboxID][agent]; had && (next == nil || next.inputs != earlier.inputs) {
		earlier.lent()
	}
	delete(l.bySandbox[sandboxID], agent)
	if len(l.bySandbox[sandboxID]) == 0 {
		delete(l.bySandbox, sandboxID)
	}
	if next == nil {
		return
	}
	if l.bySandbox[sandboxID] == nil {
		l.bySandbox[sandboxID] = map[string]loan{}
	}
	l.bySandbox[sandboxID][agent] = *next
}

func (l *loans) all() (all []loan) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, ofSandbox := range l.bySandbox {
		for _, one := range ofSandbox {
			all = append(all, one)
		}
	}
	return all
}

func loanStore(s *session.Sandbox) store.Runs {
	return store.Runs(filepath.Join(s.Dir(), "interfaces"))
}

// keepLoan records the keys that an interface has just been lent. A login needs no record, since every host lends that.
// An interface that is open already goes on with the keys that it began with.
func (m *Manager) keepLoan(ctx context.Context, l *session.Lease, client *guest.Client, asked launchRequest, start launch) error {
	if len(start.keys.Lent) == 0 {
		return nil
	}
	if open, err := client.Terminals(ctx); err != nil || slices.Contains(open, asked.Name) {
		return err
	}
	in := &inputs{variables: newVariables(l.Caller), id: asked.Name, store: loanStore(l.Sandbox)}
	in.dependOn(start, asked.OwnEnv)
	m.loans.set(l.Sandbox.ID(), asked.Name, &loan{inputs: in, client: client, lent: func() {}})
	return in.save(requestInput, request{Agent: storeAgent(asked.Agent), Dir: asked.dir})
}

// loadLoans reads those that the last host left, before the sandbox is reached.
func (m *Manager) loadLoans(s *session.Sandbox) {
	entries, _ := os.ReadDir(string(loanStore(s))) // most sandboxes have none
	for _, entry := range entries {
		// One that cannot be read leaves its agent without a key, until the user opens that again.
		if in, err := loadInputs(loanStore(s), entry.Name()); err == nil {
			m.loans.set(s.ID(), entry.Name(), &loan{inputs: in, lent: s.Network.AwaitedKeys.Expect()})
		}
	}
}

// dropLoans forgets those of a sandbox in which no interface is open.
func (m *Manager) dropLoans(s *session.Sandbox) {
	for _, one := range m.loans.of(s.ID()) {
		m.loans.set(s.ID(), one.id, nil)
		if err := one.store.Delete(one.id); err != nil {
			m.sandboxes.Log.Error("could not delete a loan", "sandbox", s.ID(), "error", err)
		}
	}
}

// renewLoans lends the open interfaces their keys on a new connection, each as soon as some client has offered those.
func (m *Manager) renewLoans(ctx context.Context, l *session.Lease, client *guest.Client, open []guest.TerminalStatus) {
	for _, one := range m.loans.of(l.Sandbox.ID()) {
		if one.client == client {
			continue
		}
		if !slices.ContainsFunc(open, func(t guest.TerminalStatus) bool { return t.Name == one.id }) {
			m.loans.set(l.Sandbox.ID(), one.id, nil)
			continue
		}
		one.client = client
		m.loans.set(l.Sandbox.ID(), one.id, &one)
		m.sandboxes.Workers.Go(func() {
			defer one.lent()
			if err := m.renew(ctx, l.Sandbox, one); err != nil && ctx.Err() == nil {
				l.Caller.Warn(one.id + " in " + l.Sandbox.Record().Name + " has no key until `berth agent` opens it again: " + err.Error())
			}
		})
	}
}

func (m *Manager) renew(ctx context.Context, s *session.Sandbox, one loan) error {
	defer s.Announce()
	if err := one.await(ctx, func([]string) { s.Announce() }); err != nil {
		return err
	}
	asked, err := one.request()
	if err != nil {
		return err
	}
	l := s.Acquire(ctx, storedAs(one.snapshot(), s.Record()), "")
	l.Caller.Env = one.forHost()
	launching := launchRequest{Agent: asked.Agent.settings(), dir: asked.Dir, hostEnv: one.forAgent(), onInterface: true}
	_, err = m.prepareLaunch(ctx, l, one.client, launching)
	return err
}

// interfaceStates returns those of a sandbox, in which an agent that waits for a key needs input.
func (m *Manager) interfaceStates(sandboxID string) []interfaceState {
	states := m.interfaces.states(sandboxID)
	for _, one := range m.loans.of(sandboxID) {
		i := slices.IndexFunc(states, func(state interfaceState) bool { return state.Agent == one.id })
		if missing, offered := one.missing(); i >= 0 && offered && len(missing) > 0 {
			states[i].Activity, states[i].Message, states[i].Since = protocol.ActivityNeedsInput, keysRemedy(missing), m.started
		}
	}
	return states
}
