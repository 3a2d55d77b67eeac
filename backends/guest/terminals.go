package guest

import (
	"context"
	"slices"

	"github.com/berth/berth/backends/guest/internal/wire"
)

// TerminalStatus describes a held terminal.
type TerminalStatus = wire.TerminalStatus

// State is what the program on a held terminal is doing.
type State = wire.State

// The states of a held terminal's program.
const (
	StateIdle     = wire.StateIdle
	StatePrompted = wire.StatePrompted
	StateWorking  = wire.StateWorking
	StateAsking   = wire.StateAsking
	StateEnded    = wire.StateEnded
	StateFailed   = wire.StateFailed
)

// RoleReport tells the held terminal that it descends from what its program is doing, and does nothing elsewhere. Its arguments
// are a State and gjson paths. The first of those that has a value in the JSON on its standard input gives the text.
const RoleReport = "report"

// WatchTerminals returns the held terminals. Each call of next waits for a change, and returns them all again. It ends with ctx.
func (c *Client) WatchTerminals(ctx context.Context) (first []TerminalStatus, next func() ([]TerminalStatus, error), err error) {
	next, err = subscribe(ctx, c, wire.Request{Op: wire.OpWatchTerminals}, &first, validTerminals)
	if err == nil && !validTerminals(first) {
		return nil, nil, errMalformed
	}
	return first, next, err
}

func validTerminals(all []TerminalStatus) bool {
	return len(all) <= wire.MaxTerminals && !slices.ContainsFunc(all, func(t TerminalStatus) bool {
		return max(len(t.Name), len(t.Label)) > 256 || max(len(t.Text), len(t.FirstPrompt), len(t.LastPrompt)) > wire.MaxReportText ||
			!slices.Contains([]State{StateIdle, StateWorking, StateAsking, StateEnded, StateFailed}, t.State)
	})
}
