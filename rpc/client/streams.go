package client

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// Process is a command on a connection of its own, which is much faster than
// JSON-RPC for bulk data. Its owner must call Wait or Close; Close kills it.
type Process struct{ *stream.Process }

// Wait copies the command's output until it ends.
func (p Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	status, err := p.Process.Wait(stdout, stderr)
	return status, orHostGone(err)
}

func orHostGone(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		return ErrHostGone
	}
	return err
}

// Exec starts a command in a sandbox. ctx bounds only the starting.
func Exec(ctx context.Context, options Options, params protocol.StartParams) (Process, error) {
	req := &wire.Exec{Params: params, Args: params.Command.Command, Progress: options.Progress != nil}
	req.Params.Command.Command = nil
	socket, err := options.request(ctx, wire.Hello{Kind: wire.KindExec, Exec: req})
	if err != nil {
		return Process{}, err
	}
	return Process{stream.NewProcess(stream.New(socket))}, nil
}

// Stdio returns the host's JSON-RPC server as a process: what `berth serve` shows to an editor.
func Stdio(ctx context.Context, options Options) (Process, error) {
	socket, err := options.connect(ctx, wire.Hello{Kind: wire.KindStdio})
	if err != nil {
		return Process{}, err
	}
	return Process{stream.NewProcess(stream.New(socket))}, nil
}

// SSH returns a connection to the SSH gateway for the sandbox with that SSH host name, which it starts if need be.
func SSH(ctx context.Context, options Options, host string) (*net.UnixConn, error) {
	return options.request(ctx, wire.Hello{Kind: wire.KindSSH, SSHHost: host})
}

// request connects, and awaits the outcome of what the hello asked for.
func (o Options) request(ctx context.Context, hello wire.Hello) (*net.UnixConn, error) {
	told := false
	socket, err := o.connect(ctx, hello)
	if err == nil {
		err = whileAlive(ctx, socket, func(conn *stream.Conn) error {
			return stream.AwaitAfter(conn, nil, func(step string) {
				if told = o.Progress != nil; told {
					o.Progress(step)
				}
			})
		})
	}
	if told {
		o.Progress("")
	}
	if err != nil {
		return nil, orHostGone(err)
	}
	return socket, nil
}
