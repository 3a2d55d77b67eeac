package rpc

import (
	"context"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

// Gateway is the SSH gateway. home is the user's.
type Gateway interface {
	// ClientConfig writes the OpenSSH client config that reaches every sandbox.
	ClientConfig() (protocol.SSHConfigResult, error)
	// Target prepares that config for the sandbox with that SSH host name.
	Target(host, home string) (protocol.SSHTargetResult, error)
	// Include adds the line that reads it to the user's own config, or takes that line out.
	Include(home string, wanted bool) (protocol.SSHInstallResult, error)
	// Listen serves on a port of the loopback until ctx ends.
	Listen(ctx context.Context, port uint16) (protocol.SSHListenResult, error)
}

var sshRoutes = []route{
	concurrent(protocol.SSHConfig, func(c *call, _ protocol.Empty) (protocol.SSHConfigResult, error) { return c.Gateway.ClientConfig() }),
	concurrent(protocol.SSHTarget, sshTarget),
	concurrent(protocol.SSHInstall, func(c *call, _ protocol.Empty) (protocol.SSHInstallResult, error) {
		return c.Gateway.Include(c.origin.Env.Get("HOME"), true)
	}),
	concurrent(protocol.SSHUninstall, func(c *call, _ protocol.Empty) (protocol.SSHInstallResult, error) {
		return c.Gateway.Include(c.origin.Env.Get("HOME"), false)
	}),
	concurrent(protocol.SSHListen, func(c *call, params protocol.SSHListenParams) (protocol.SSHListenResult, error) {
		return c.Gateway.Listen(c.connection.ctx, params.Port)
	}),
	concurrent(protocol.EditorCommand, func(c *call, params protocol.EditorParams) (protocol.EditorResult, error) {
		command, err := onSandbox(c, params.Sandbox, func(s *session.Sandbox) ([]string, error) { return s.EditorCommand(c.as(), params) })
		if err != nil || params.Local {
			return protocol.EditorResult{Command: command}, err
		}
		target, err := sshTarget(c, protocol.SandboxParams{Sandbox: params.Sandbox})
		return protocol.EditorResult{Command: command, Target: &target}, err
	}),
}

func sshTarget(c *call, params protocol.SandboxParams) (protocol.SSHTargetResult, error) {
	s, err := c.sandbox(params.Sandbox)
	if err != nil {
		return protocol.SSHTargetResult{}, err
	}
	// This is done here, because the SSH connection itself does not say whose config to go by.
	s.Freshen(c.ctx, c.as())
	target, err := c.Gateway.Target(s.SSHHost(), c.origin.Env.Get("HOME"))
	target.Client, _ = c.Sandboxes.Guard.LookPath(c.caller, "ssh") // an editor may bring its own
	return target, err
}
