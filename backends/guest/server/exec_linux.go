package server

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/boot"
	"github.com/berth/berth/backends/guest/internal/environ"
	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

var errNoCommand = protocol.Errorf(protocol.KindInvalidParams, "no command was given")

func (c *connection) exec(conn *stream.Conn, cmd *wire.Command) {
	defer c.commands.begin()()
	err := c.run(conn, cmd)
	if unstarted, ok := errors.AsType[process.StartError](err); ok {
		// As in a shell, this is a command that fails, and not a request that does.
		_ = conn.Reply(nil, nil)
		_, _ = fmt.Fprintf(conn.Stderr(), "berth: %s\n", unstarted.Reason)
		_ = conn.Reply(protocol.ExitStatus{ExitCode: unstarted.Code}, nil)
	} else if err != nil {
		_ = conn.Reply(nil, err)
	}
}

// run returns an error only before it has replied on conn.
func (c *connection) run(conn *stream.Conn, cmd *wire.Command) error {
	if cmd == nil {
		return errNoCommand
	}
	if cmd.Hold != "" {
		return c.terminals.View(conn, *cmd, c.start)
	}
	p, err := c.start(*cmd)
	if err != nil {
		return err
	}
	_ = conn.Reply(nil, nil)
	p.Serve(conn)
	return nil
}

// start fills in what the host has left to the guest, and starts the command.
func (c *connection) start(cmd wire.Command) (*process.Process, error) {
	if len(cmd.Args) == 0 {
		cmd.Args = stream.Strings{c.env.Get("SHELL")}
	}
	cmd.Dir = cmp.Or(cmd.Dir, c.env.Get("HOME"))
	if cmd.ForeignLocale {
		c.mu.Lock()
		cmd.Env = environ.WithoutForeignLocale(cmd.Env, c.hostEnv)
		c.mu.Unlock()
	}
	cmd.Env = c.commandEnv(cmd.Env).With("PWD=" + cmd.Dir)
	if len(cmd.Terminfo) > 0 {
		cmd.Env = environ.WithTerminal(cmd.Env, cmd.Terminfo)
	}
	if cmd.Env.Get(boot.PathVariable) != "" {
		cmd.Env = cmd.Env.With(boot.PathVariable + "=" + cmd.Env.Get("PATH"))
	}
	select {
	case c.launched <- struct{}{}:
	default:
	}
	// A pause may have begun since the request was let in.
	defer c.guards.PauseNewProcesses()
	return c.processes.Start(cmd)
}

func (c *connection) probe(cmd *wire.Command, variables []string) (wire.Probe, error) {
	if cmd == nil || len(cmd.Args) == 0 {
		return wire.Probe{}, errNoCommand
	}
	env := c.commandEnv(cmd.Env)
	program := process.LookPath(cmd.Args[0], cmd.Dir, env)
	if program != "" && !filepath.IsAbs(program) {
		program = filepath.Join(cmd.Dir, program)
	}
	probe := wire.Probe{Found: unix.Access(program, unix.F_OK) == nil, Held: slices.Contains(c.terminals.Names(), cmd.Hold)}
	for _, name := range variables {
		if value, set := env.Lookup(name); set {
			probe.Env = append(probe.Env, name+"="+value)
		}
	}
	return probe, nil
}

func (c *connection) commandEnv(own protocol.Env) protocol.Env {
	c.mu.Lock()
	defer c.mu.Unlock()
	env := c.env.With(c.hostEnv...).With(own...)
	if env.Get(guest.NodeProxyVariable) == "1" && unix.Access(guest.NodePreload, unix.R_OK) == nil {
		env = env.With(guest.PrependPrefix + "NODE_OPTIONS=--require=" + guest.NodePreload)
	}
	env = prependOptions(env)
	path, set := env.Lookup("PATH")
	// A sandbox that has needed none of berth's scripts keeps the PATH of the user or the image.
	tools := strings.Join(slices.DeleteFunc(filepath.SplitList(env.Get(guest.ToolsVariable)), func(dir string) bool {
		return unix.Access(dir, unix.F_OK) != nil
	}), ":")
	if env.Get(guest.ToolsVariable) != "" {
		env = env.With(guest.ToolsVariable + "=" + tools)
	}
	if tools != "" && set {
		env = env.With("PATH=" + tools + ":" + path)
	}
	return env
}

// prependOptions replaces the variables that have guest.PrependPrefix with their effect.
func prependOptions(env protocol.Env) protocol.Env {
	var plain, joined protocol.Env
	for _, entry := range env {
		if rest, prepends := strings.CutPrefix(entry, guest.PrependPrefix); prepends {
			name, options, _ := strings.Cut(rest, "=")
			joined = append(joined, name+"="+strings.TrimSpace(options+" "+env.Get(name)))
		} else {
			plain = append(plain, entry)
		}
	}
	return plain.With(joined...)
}
