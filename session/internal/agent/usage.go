package agent

import (
	"context"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// Unreported is what the output has shown being used, and no usage event has counted yet.
func (s *Stream) Unreported() protocol.Usage { return protocol.Usage{} }

// ConversationUsage reads a conversation's total so far from the agent's transcript. It reports false if that cannot be read,
// and at once for an agent whose output tells its usage as it goes.
func (a Agent) ConversationUsage(ctx context.Context, client *guest.Client, place Place, conversation string) (protocol.Usage, bool) {
	return protocol.Usage{}, false
}
