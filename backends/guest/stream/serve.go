package stream

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"sync"
)

// Stdout returns a writer whose bytes reach the Process at the other end as its output.
func (c *Conn) Stdout() io.Writer { return frameWriter{c, kindStdout} }

// Stderr is as Stdout, for error output.
func (c *Conn) Stderr() io.Writer { return frameWriter{c, kindStderr} }

// Serve is the end of the stream where the process runs. It feeds stdin and
// applies controls until the stream ends, and returns the cause. Meanwhile the
// owner sends output with Stdout and Stderr, and the protocol.ExitStatus with
// Reply. The owner must also make a write to stdin return once the process is gone.
func (c *Conn) Serve(stdin io.WriteCloser, controls Controls) error {
	queue := &inputQueue{ready: make(chan struct{}, 1)}
	defer close(queue.ready)
	go c.feed(queue, stdin)
	for {
		k, payload, err := c.receive()
		switch {
		case err != nil:
		case k == kindData:
			err = queue.push(payload, false)
		case k == kindControl:
			err = apply(payload, queue, controls)
		default:
			err = errOutOfPlace(k)
		}
		if err != nil {
			return err
		}
	}
}

func apply(payload []byte, queue *inputQueue, controls Controls) error {
	var ctl control
	if err := json.Unmarshal(payload, &ctl); err != nil {
		return err
	}
	// A control fails only when it races with the end of the process, which the
	// caller is about to hear of.
	switch {
	case ctl.EOF:
		return queue.push(nil, true)
	case ctl.Resize != nil:
		_ = controls.Resize(*ctl.Resize)
	case ctl.Signal != "":
		_ = controls.Signal(ctl.Signal)
	case ctl.Cancel != "":
		_ = controls.Cancel(ctl.Cancel)
	case ctl.Hangup:
		_ = controls.Hangup()
	case ctl.CloseOutput:
		if closer, ok := controls.(OutputCloser); ok {
			_ = closer.CloseOutput()
		}
	}
	return nil
}

// feed moves queued input to stdin. Input that the process no longer takes is
// dropped but still credited, so that the caller's writes do not hang.
func (c *Conn) feed(queue *inputQueue, stdin io.WriteCloser) {
	var data []byte
	owed := 0
	for range queue.ready {
		var eof bool
		data, eof = queue.swap(data[:0])
		if len(data) > 0 {
			_, _ = stdin.Write(data)
			owed += len(data)
		}
		// A credit for each request or key would only wake the caller, whose window is far from full.
		if owed >= inputWindow/8 {
			if c.send(kindCredit, binary.BigEndian.AppendUint32(nil, uint32(owed))) != nil {
				return
			}
			owed = 0
		}
		if eof {
			_ = stdin.Close()
			return
		}
	}
}

// inputQueue holds input between the stream and the process. Serve closes ready.
type inputQueue struct {
	ready chan struct{}

	mu   sync.Mutex
	data []byte
	eof  bool
}

func (q *inputQueue) push(data []byte, eof bool) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.data)+len(data) > inputWindow {
		return errors.New("the peer sent more input than its window allows")
	}
	q.data = append(q.data, data...)
	q.eof = q.eof || eof
	select {
	case q.ready <- struct{}{}:
	default:
	}
	return nil
}

func (q *inputQueue) swap(spare []byte) (data []byte, eof bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	data, q.data = q.data, spare
	return data, q.eof
}
