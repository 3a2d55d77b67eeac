package server

import (
	"io"

	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// startJob reads the whole input first, so that no job starts with a part of it.
func (c *connection) startJob(conn *stream.Conn, req wire.Request) error {
	if req.Command == nil {
		return errNoCommand
	}
	input, err := io.ReadAll(conn.BodyReader(nil))
	if err != nil {
		return err
	}
	return c.jobs.Start(req.Job, input, func() (*process.Process, error) { return c.start(*req.Command) })
}

func (c *connection) followJob(conn *stream.Conn, req wire.Request) {
	if err := c.jobs.Follow(conn, req.Job, req.Offset); err != nil {
		_ = conn.Reply(nil, err)
	}
}
