package rpc

import (
	"encoding/json"

	"github.com/berth/berth/rpc/protocol"
)

// Progress that a client is too slow for is dropped; warnings have more room.
const (
	maxQueuedProgress = 128
	maxQueuedWarnings = 1024
)

// reporter is a call's session.Reporter. It queues, because its caller may hold
// a sandbox that other clients are waiting for.
type reporter struct {
	call  *call
	token json.RawMessage
	queue lane
	begun bool // belongs to the queue's goroutine
}

func (r *reporter) Progress(message string, percent int) {
	if r.token == nil {
		return
	}
	r.queue.add(1, maxQueuedProgress, func() {
		value := protocol.ProgressValue{Kind: "report", Message: message, Percentage: percent}
		if !r.begun {
			r.begun, value.Kind, value.Title, value.Cancellable = true, "begin", r.call.req.Method, true
		}
		r.send(value)
	})
}

func (r *reporter) Warn(message string) {
	r.queue.add(1, maxQueuedWarnings, func() {
		notify(r.call.connection, protocol.ShowMessage, protocol.MessageParams{Type: protocol.MessageWarning, Message: message})
	})
}

// end sends all that must come before the reply.
func (r *reporter) end() {
	r.queue.wait()
	if r.begun {
		r.send(protocol.ProgressValue{Kind: "end"})
	}
}

func (r *reporter) send(value protocol.ProgressValue) {
	notify(r.call.connection, protocol.Progress, protocol.ProgressParams{Token: r.token, Value: value})
}
