// Package jobs holds commands in the guest that outlive the host, with their output, which the host reads from an offset.
// The output is in the guest's memory, where the sandbox's processes can neither read nor change it.
package jobs

import (
	"io"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// maxJobs bounds the memory that a sandbox's jobs hold together.
const maxJobs = 64

// Table holds the jobs by their owner, who has one at a time. The zero value is ready.
type Table struct {
	// Stopping says that the sandbox is being stopped. A job that ends from then on was cut short, and its status would mislead.
	Stopping atomic.Bool

	mu      sync.Mutex // guards byOwner, and is held while a command starts
	byOwner map[string]*job
}

type job struct {
	*process.Process
	number int
	output *output
}

// Start calls start unless that job has been started before, so a host that does not know can ask again.
// The owner's earlier job is ended.
func (t *Table) Start(id wire.JobID, input []byte, start func() (*process.Process, error)) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if earlier := t.byOwner[id.Owner]; earlier != nil && earlier.number == id.Number {
		return nil
	}
	t.drop(id.Owner)
	if len(t.byOwner) >= maxJobs {
		return protocol.Errorf(protocol.KindBusy, "%d agents are at work in the sandbox already", maxJobs).WithHint("wait for one to end")
	}
	p, err := start()
	if err != nil {
		return err
	}
	if t.byOwner == nil {
		t.byOwner = map[string]*job{}
	}
	j := &job{Process: p, number: id.Number, output: newOutput()}
	t.byOwner[id.Owner] = j
	go j.run(input)
	return nil
}

func (j *job) run(input []byte) {
	// This ends with the command, which need not read its input.
	go func() {
		_, _ = j.Input().Write(input)
		_ = j.CloseInput()
	}()
	flush := j.CopyOutput(j.output.writer(false), j.output.writer(true))
	status := j.Wait()
	flush()
	j.output.end(status)
}

// End kills the owner's job, if it has one, with all that it started, and forgets its output.
func (t *Table) End(owner string) {
	t.mu.Lock()
	j := t.byOwner[owner]
	t.drop(owner)
	t.mu.Unlock()
	if j != nil {
		<-j.output.ended
	}
}

// drop is called with mu held.
func (t *Table) drop(owner string) {
	if j := t.byOwner[owner]; j != nil {
		_ = j.Cancel("SIGKILL") // it may have ended
		j.output.discard()
		delete(t.byOwner, owner)
	}
}

// Any reports whether there is a job, and so a host is expected to come for it.
func (t *Table) Any() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byOwner) > 0
}

// Follow sends a job's output from an offset, and then its exit status. The job goes on if the host leaves.
// It returns an error only before it has replied on conn.
func (t *Table) Follow(conn *stream.Conn, id wire.JobID, offset int64) error {
	t.mu.Lock()
	j := t.byOwner[id.Owner]
	t.mu.Unlock()
	if j == nil || j.number != id.Number {
		return protocol.Errorf(protocol.KindNotFound, "the sandbox no longer has the agent's process")
	}
	offset = j.output.earliestFrom(offset)
	_ = conn.Reply(offset, nil)
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_ = conn.Serve(noInput{}, signalsOnly{j.Process}) // whatever the cause, the host is no longer there
	}()
	if status, ended := j.output.send(conn, offset, gone); ended {
		if !t.Stopping.Load() {
			_ = conn.Reply(status, nil)
		}
		<-gone
	}
	return nil
}

type noInput struct{}

func (noInput) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }
func (noInput) Close() error              { return nil }

// signalsOnly keeps a follower from closing the job's pipes.
type signalsOnly struct{ stream.Controls }

func (signalsOnly) Hangup() error { return nil }
