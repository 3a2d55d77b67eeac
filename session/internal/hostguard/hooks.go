package hostguard

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const projectVariable = "BERTH_PROJECT"

// Hooks are commands for the host. They remember the scripts that they name as those were when the config was read and trusted.
// They can be stored as JSON, without their caller.
type Hooks struct {
	Kind     string       `json:"kind,omitempty"`
	Commands []store.Hook `json:"commands,omitempty"`
	// Tree is the user's own, in which caller stands.
	Tree    string              `json:"tree,omitempty"`
	Scripts []protocol.FileText `json:"scripts,omitempty"`
	caller  Caller
}

// PlanHooks reads the hooks' scripts now, for a later RunHooks. caller stands in the user's own tree.
func PlanHooks(kind string, hooks []store.Hook, caller Caller) Hooks {
	h := Hooks{Kind: kind, Commands: hooks, Tree: caller.Dir, caller: caller}
	for _, hook := range hooks {
		h.Scripts = append(h.Scripts, caller.ScriptsOf(hook.Run)...)
	}
	return h
}

// For gives stored hooks their caller.
func (h Hooks) For(caller Caller) Hooks {
	caller.Dir = h.Tree
	h.caller = caller
	return h
}

// ScriptsOf returns the scripts that a host hook would run in the caller's directory.
func (c Caller) ScriptsOf(command string) []protocol.FileText {
	scripts, _ := scriptsOf(command, c.Dir, c.hostHookEnv()) // RunHooks refuses a command that cannot be read
	return scripts
}

// hostHookEnv is the environment of a host hook, as far as it is known without a sandbox.
func (c Caller) hostHookEnv() protocol.Env {
	return c.Env.With(projectVariable+"="+c.Dir, "PWD="+c.Dir)
}

// RunHooks runs each hook in the user's own tree, unless a sandbox can write there, and stops at the first that fails.
func (g Guard) RunHooks(ctx context.Context, h Hooks, reporter backends.Reporter, record store.Record, more ...string) error {
	if len(h.Commands) == 0 {
		return nil
	}
	host, tree := g.Host(h.caller.Reporting(reporter)), h.caller.Dir
	if record.HasWorktree() {
		host.Untrusted = append(host.Untrusted, record.HostPath)
	}
	dir := tree
	if !host.Trusts(tree) {
		dir = "/"
	}
	env := h.caller.hostHookEnv().With(HookEnv(h.Kind, record)...).With(more...).
		With("BERTH_HOST_PATH="+record.HostPath, "PATH="+host.SafePath(), "PWD="+dir)
	for _, hook := range h.Commands {
		scripts, err := scriptsOf(hook.Run, tree, env)
		if err != nil {
			return protocol.Errorf(protocol.KindRefused, "the %s hook is not run, since berth cannot tell which scripts it runs: %v", h.Kind, err).
				WithHint("correct the command %q, or move it into a script", hook.Run)
		}
		if err := h.checkScripts(host, scripts); err != nil {
			return err
		}
		if err := SuperviseHook(ctx, host, h.Kind, hook, func(ctx context.Context, output *backends.Transcript) (int, error) {
			cmd := hostCommand(ctx, dir, env, "/bin/sh", "-c", hook.Run)
			cmd.Stdout, cmd.Stderr = output, output
			if err := cmd.Run(); cmd.ProcessState == nil {
				return 0, err
			}
			return cmd.ProcessState.ExitCode(), nil
		}); err != nil {
			return err
		}
	}
	return nil
}

// checkScripts refuses those that a sandbox could have chosen, by writing them or by having its work merged meanwhile.
func (h Hooks) checkScripts(host backends.Caller, scripts []protocol.FileText) error {
	for _, script := range scripts {
		// A sandbox can make a missing one if it can write the nearest directory that is there.
		place := script.Path
		for _, err := os.Lstat(place); err != nil && place != "/"; _, err = os.Lstat(place) {
			place = filepath.Dir(place)
		}
		if !host.Trusts(place) {
			return protocol.Errorf(protocol.KindRefused, "the %s hook is not run, since a sandbox can write %s", h.Kind, script.Path).
				WithHint("keep it elsewhere")
		}
		if backends.Within(script.Path, h.caller.Dir) && !slices.Contains(h.Scripts, script) {
			return protocol.Errorf(protocol.KindRefused, "the %s hook is not run, since %s has changed meanwhile", h.Kind, script.Path)
		}
	}
	return nil
}

// HookEnv is what every hook is told, inside or on the host.
func HookEnv(kind string, record store.Record) protocol.Env {
	return protocol.Env{guest.HookVariable + "=" + kind, "BERTH_SANDBOX=" + record.Name, "BERTH_BRANCH=" + record.Branch}
}

// SuperviseHook calls run with the hook's timeout and a place for its output, and describes a failure.
// run returns the exit code, and must end with its context.
func SuperviseHook(
	ctx context.Context, host backends.Caller, kind string, hook store.Hook, run func(context.Context, *backends.Transcript) (int, error),
) error {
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
		return output.Failure(protocol.KindFailed, "the %s command %q timed out after %v", kind, hook.Run, hook.Timeout).
			WithHint("hooks.timeout allows more")
	case err != nil:
		return fmt.Errorf("the %s command %q: %w", kind, hook.Run, err)
	default:
		return output.Failure(protocol.KindFailed, "the %s command %q exited with %d", kind, hook.Run, code).
			WithHint("--no-hooks leaves it out, for a look inside")
	}
}
