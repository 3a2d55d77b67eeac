package sbx

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// cli is the caller's sbx, with the variables that it gets.
type cli struct {
	Program string       `json:"program"`
	Env     protocol.Env `json:"env"`
}

// passed are the variables by which sbx finds its login and its daemon. SSH_AUTH_SOCK is not among them, since sbx
// would forward that agent to the sandbox.
var passed = strings.Fields(`HOME USER TMPDIR
	XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_CACHE_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS`)

func findCLI(caller backends.Caller) (c cli, err error) {
	if c.Program, err = caller.LookPath("sbx"); err != nil {
		return c, protocol.Errorf(protocol.KindUnavailable, "the sbx backend needs Docker Sandboxes, and sbx is not on the PATH").
			WithHint("install it, then run `sbx login` and `sbx policy init`; %s", untried)
	}
	c.Env = protocol.Env{"PATH=" + caller.SafePath()}
	for _, name := range passed {
		if value := caller.Env.Get(name); value != "" {
			c.Env = append(c.Env, name+"="+value)
		}
	}
	return c, nil
}

func (c cli) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, c.Program, args...)
	// A daemon that it starts may keep its pipes.
	cmd.Dir, cmd.Env, cmd.WaitDelay = "/", c.Env, time.Second
	return cmd
}

// maxAnswer bounds the output that is kept, which for an exec is the sandbox's.
const maxAnswer = 4 << 20

// run decodes the first JSON value of the output into result, unless that is nil.
func (c cli) run(ctx context.Context, action string, result any, args ...string) error {
	stdout, stderr := stream.NewCapped(maxAnswer), &backends.Transcript{}
	cmd := c.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	switch err := cmd.Run(); {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil && (cmd.ProcessState == nil || !cmd.ProcessState.Success()):
		return stderr.Failure(protocol.KindUnavailable, "sbx could not %s (%v)", action, err).
			WithHint("its first use needs `sbx login` and `sbx policy init`")
	case result == nil:
		return nil
	}
	if err := json.NewDecoder(strings.NewReader(stdout.String())).Decode(result); err != nil {
		return protocol.Errorf(protocol.KindUnsupported, "sbx was asked to %s, and its answer cannot be read: %v", action, err)
	}
	return nil
}

// version returns the version of sbx. It fails for one that is too old for the arguments and output used here.
func (c cli) version(ctx context.Context) (string, error) {
	var said struct{ Client struct{ Version string } }
	if err := c.run(ctx, "tell its version", &said, "version", "--json"); err != nil {
		return "", err
	}
	var major, minor int
	if _, err := fmt.Sscanf(strings.TrimPrefix(said.Client.Version, "v"), "%d.%d", &major, &minor); err != nil || major == 0 && minor < 53 {
		return "", protocol.Errorf(protocol.KindUnsupported, "berth needs sbx 0.53 or later, and this is %q", said.Client.Version).
			WithHint("upgrade it")
	}
	return said.Client.Version, nil
}

func (c cli) status(ctx context.Context, name string) (backends.Status, error) {
	var rows []struct{ Name, Status string }
	err := c.run(ctx, "list its sandboxes", &rows, "ls", "--json")
	for _, row := range rows {
		if strings.EqualFold(row.Name, name) {
			// In a state that is not documented, it may have processes.
			return map[bool]backends.Status{false: backends.Running, true: backends.Stopped}[row.Status == "stopped"], err
		}
	}
	return backends.Missing, err
}

// change runs stop or rm, which may report a failure in their output and still exit with 0.
func (c cli) change(ctx context.Context, action string, args ...string) error {
	var outcomes []struct {
		Action string
		Error  any
	}
	err := c.run(ctx, action, &outcomes, append(args, "--json")...)
	for _, outcome := range outcomes {
		if outcome.Action == "failed" {
			return protocol.Errorf(protocol.KindFailed, "sbx could not %s: %v", action, outcome.Error)
		}
	}
	return err
}

func (c cli) remove(ctx context.Context, spec backends.Spec) error {
	if status, err := c.status(ctx, nameOf(spec)); err != nil || status == backends.Missing {
		return err
	}
	return c.change(ctx, "remove the sandbox", "rm", "--force", nameOf(spec))
}
