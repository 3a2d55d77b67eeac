package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

const defaultHookTimeout = 10 * time.Minute

func timedHooks(file config.File, hooks []config.Hook) (timed []store.Hook) {
	for _, hook := range hooks {
		timeout := cmp.Or(hook.Timeout.Duration, file.Hooks.Timeout.Duration, defaultHookTimeout)
		timed = append(timed, store.Hook{Run: hook.Run, Root: hook.Root, Timeout: timeout})
	}
	return timed
}

func asRoot(hooks []store.Hook) []store.Hook {
	return slices.DeleteFunc(slices.Clone(hooks), func(hook store.Hook) bool { return !hook.Root })
}

// hookEnv is what every hook is told, inside or on the host.
func hookEnv(kind string, record store.Record) protocol.Env {
	return protocol.Env{guest.HookVariable + "=" + kind, "BERTH_SANDBOX=" + record.Name, "BERTH_BRANCH=" + record.Branch}
}

// superviseHook gives run the hook's time and a place for its output, and says how it failed. run ends with its context.
func superviseHook(ctx context.Context, host backends.Caller, kind string, hook store.Hook, run func(context.Context, *backends.Transcript) (int, error)) error {
	host.Progress(kind+": "+hook.Run, 0)
	timed, cancel := context.WithTimeout(ctx, hook.Timeout)
	defer cancel()
	output := &backends.Transcript{Caller: host, Step: kind}
	switch code, err := run(timed, output); {
	case ctx.Err() != nil:
		return ctx.Err()
	case err == nil && code == 0:
		return nil
	case timed.Err() != nil:
		return output.Failure(protocol.KindFailed, "the %s command %q timed out after %v", kind, hook.Run, hook.Timeout).WithHint("hooks.timeout allows more")
	case err != nil:
		return fmt.Errorf("the %s command %q: %w", kind, hook.Run, err)
	default:
		return output.Failure(protocol.KindFailed, "the %s command %q exited with %d", kind, hook.Run, code).WithHint("--no-hooks leaves it out, for a look inside")
	}
}

// The methods below are for the holder of the turn.

// runHooks runs commands in the instance that is connected, and stops at the first that fails.
func (s *Sandbox) runHooks(ctx context.Context, caller Caller, instance store.Instance, secrets store.Secrets, kind string, hooks []store.Hook) error {
	record := s.snapshot()
	for _, hook := range hooks {
		command := guest.Command{Args: []string{"sh", "-c", hook.Run}, Dir: record.Workspace, Env: hookEnv(kind, record).With("BERTH_WORKSPACE=" + record.Workspace)}
		if err := superviseHook(ctx, s.registry.onHost(caller), kind, hook, func(ctx context.Context, output *backends.Transcript) (_ int, err error) {
			client := s.link // only the holder of the turn sets it
			if hook.Root {
				if client, err = s.connectRoot(ctx, instance, secrets); err != nil {
					return 0, err
				}
				defer client.Close()
			}
			p, err := startProcess(ctx, client, command)
			if err != nil {
				return 0, err
			}
			_ = p.Stdin().Close() // a failure shows in Wait
			status, err := p.Wait(output, output)
			return status.ExitCode, err
		}); err != nil {
			return err
		}
	}
	return nil
}

// setUp runs all the hooks of a new instance.
func (s *Sandbox) setUp(ctx context.Context, caller Caller, instance store.Instance, secrets store.Secrets) error {
	if err := s.runHooks(ctx, caller, instance, secrets, "setup", instance.Setup); err != nil {
		return err
	}
	return s.runHooks(ctx, caller, instance, secrets, "start", instance.Start)
}

// finishStart runs the start hooks of an instance that has just booted. A failure only warns, or it would lock the user's work in.
func (s *Sandbox) finishStart(ctx context.Context, caller Caller) {
	record := s.snapshot()
	if !s.startDue || len(record.Start) == 0 || s.connected() == nil {
		return
	}
	s.startDue = false
	secrets, err := s.registry.store.Secrets(record.ID)
	if err == nil {
		err = s.runHooks(ctx, caller, record.Instance, secrets, "start", record.Start)
	}
	s.warnOfHook(caller, err)
}

func (s *Sandbox) warnOfHook(caller Caller, err error) {
	if err != nil && !errors.Is(err, context.Canceled) {
		s.tell(caller, fmt.Sprintf("in %s, %v", s.snapshot().Name, err))
	}
}

// tell warns the caller, or else every client of the project.
func (s *Sandbox) tell(caller Caller, warning string) {
	if caller.reporter != nil {
		caller.reporter.Warn(warning)
	} else {
		s.registry.observers.publish(s.snapshot().Project, Event{Warning: warning})
	}
}
