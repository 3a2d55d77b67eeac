package session

import (
	"context"
	"strings"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// runStartHooks runs those of an instance that has booted. A failure only warns, or it would lock the user's work in.
// Only a stop, a removal or the end of the host cuts them short, and then they are still due.
func (l *locked) runStartHooks(caller Caller) {
	ctx, cancel := context.WithCancel(l.registry.Workers.Ctx)
	defer cancel()
	held := l.leases.Acquire(lease.Terms{Holder: "its start hooks", Kind: lease.Task, Cancel: func(string) { cancel() }})
	defer held.Release()
	l.mendIfDue(ctx, caller) // a server that they start needs its dependencies
	record := l.Record()
	secrets, err := l.Secrets()
	if err == nil {
		err = l.runHooks(ctx, caller, record.Instance, secrets, "start", record.Start)
	}
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		l.warn(caller, "in %s, %v", record.Name, err)
	}
	l.record.Remember(func(r *store.Record) { r.StartHooksDue = false })
}

// runHooks runs commands in the instance that is connected, without its logins, and stops at the first that fails.
func (l *locked) runHooks(
	ctx context.Context, caller Caller, instance store.Instance, secrets store.Secrets, kind string, hooks []store.Hook,
) error {
	if err := l.Logins.Withdraw(ctx, l.conn.Load().client); err != nil {
		return err
	}
	defer l.conn.Load().keeper.BeginSetUp(ctx)()
	record := l.Record()
	env := hostguard.HookEnv(kind, record).With("BERTH_WORKSPACE=" + record.Workspace)
	dir := startDir(ctx, l.conn.Load().client, record)
	for _, hook := range hooks {
		run := func(ctx context.Context, output *backends.Transcript) (_ int, err error) {
			client := l.conn.Load().client
			if hook.Root {
				if client, err = l.connectRoot(ctx, instance, secrets); err != nil {
					return 0, err
				}
				defer client.Close()
			}
			p, err := startProcess(ctx, client, guest.Command{Args: []string{"sh", "-c", hook.Run}, Dir: dir, Env: env})
			if err != nil {
				return 0, err
			}
			_ = p.Stdin().Close() // a failure shows in Wait
			status, err := p.Wait(output, output)
			return status.ExitCode, err
		}
		began := now()
		if err := hostguard.SuperviseHook(ctx, l.registry.Guard.Host(caller), kind, hook, run); err != nil {
			return withRefusals(err, l.Network.RefusedSince(began), instance.Listed)
		}
	}
	return nil
}

// withRefusals names the likely cause of a hook's failure, since a failed create leaves no network log to look at.
func withRefusals(failure error, refused []protocol.NetEntry, listed bool) error {
	const most = 5
	var reasons, rules []string
	for _, entry := range refused[:min(len(refused), most)] {
		reasons = append(reasons, entry.Reason)
		if entry.Rule != "" {
			rules = config.Union(rules, []string{entry.Rule})
		}
	}
	if len(reasons) == 0 {
		return failure
	}
	hint := "meanwhile it was refused a connection: " + strings.Join(reasons, "; ")
	if len(rules) > 0 {
		if !listed {
			rules = append(rules, "*") // a list of the refused rules alone would close every public host
		}
		hint += "; put " + strings.Join(rules, ", ") + " on the allow list"
	}
	return protocol.AsError(failure).WithHint("%s", hint)
}

// detachableReporter is for work that may outlast the request that began it. After detach, warnings go to the project's clients.
type detachableReporter struct {
	sandbox *Sandbox
	mu      sync.Mutex
	to      Reporter
}

func (r *detachableReporter) Progress(message string, percent int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	backends.Caller{Reporter: r.to}.Progress(message, percent)
}

func (r *detachableReporter) Warn(message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sandbox.warn(Caller{Reporter: r.to}, "%s", message)
}

func (r *detachableReporter) detach() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.to = nil
}
