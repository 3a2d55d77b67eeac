package rpc

import "github.com/berth/berth/rpc/protocol"

var hostRoutes = []route{
	inOrder(protocol.HostStatus, func(c *call, _ protocol.Empty) (protocol.HostInfo, error) { return c.Host.Info(), nil }),
	inOrder(protocol.HostStop, func(c *call, _ protocol.Empty) (protocol.Empty, error) {
		c.afterReply = c.Host.Stop
		return protocol.Empty{}, nil
	}),
	concurrent(protocol.HostDoctor, func(c *call, _ protocol.Empty) (protocol.DoctorResult, error) {
		return protocol.DoctorResult{Checks: c.Sandboxes.Doctor(c.ctx, c.caller)}, nil
	}),
	concurrent(protocol.SSHConfig, func(c *call, _ protocol.Empty) (protocol.SSHConfigResult, error) { return c.SSHConfig() }),
	concurrent(protocol.SSHTarget, sshTarget),
}

func sshTarget(c *call, params protocol.SandboxParams) (protocol.SSHTargetResult, error) {
	sandbox, err := c.describe(c.sandbox(params.Sandbox))
	if err != nil {
		return protocol.SSHTargetResult{}, err
	}
	config, err := c.SSHConfig()
	client, _ := c.Sandboxes.LookPath(c.caller, "ssh") // an editor may bring its own
	return protocol.SSHTargetResult{Host: sandbox.SSHHost, ConfigFile: config.ConfigFile, Workspace: sandbox.Workspace, Client: client}, err
}
