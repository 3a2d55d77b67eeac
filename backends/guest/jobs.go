package guest

import (
	"context"
	"io"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// JobID names a job: a command that the guest holds, with its output, whatever becomes of the connection.
type JobID = wire.JobID

// Boot differs for each start of the guest. While it stays the same, so do the guest's jobs.
func (c *Client) Boot() string { return c.info.Boot }

// StartJob starts a job with all of its input, and ends its owner's earlier one. It does nothing if the job has been started.
func (c *Client) StartJob(ctx context.Context, id JobID, cmd Command, input string) error {
	return c.finish(ctx, wire.Request{Op: wire.OpStartJob, Job: id, Command: &cmd}, func(conn *stream.Conn) error {
		// A guest that refuses says why, and may not read the input.
		_, err := io.WriteString(conn.BodyWriter(), input)
		_ = conn.Reply(nil, err)
		return conn.Await(nil)
	})
}

// FollowJob attaches to a job, whose output then comes from the offset that it returns. That is later than the one asked for
// only where earlier followers have read on. The writes of Wait are the same pieces for every follower, and closing the process
// leaves the job running.
func (c *Client) FollowJob(ctx context.Context, id JobID, offset int64) (_ *Process, from int64, err error) {
	s, err := c.exchange(ctx, wire.Request{Op: wire.OpFollowJob, Job: id, Offset: offset}, func(conn *stream.Conn) error {
		return conn.Await(&from)
	})
	if err != nil {
		return nil, 0, err
	}
	return &Process{stream.NewProcess(stream.New(s)), c}, max(from, offset), nil
}

// EndJob kills an owner's job, if it has one, with all that it started, and drops its output.
func (c *Client) EndJob(ctx context.Context, owner string) error {
	return c.call(ctx, wire.Request{Op: wire.OpEndJob, Job: JobID{Owner: owner}}, nil)
}
