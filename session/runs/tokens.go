package runs

import (
	"context"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// transcriptTimeout bounds a look at the agent's own count of its tokens.
const transcriptTimeout = 5 * time.Second

// tokenBudget follows a turn's use of tokens.
type tokenBudget struct {
	// used is the most that the run is known to have used. due says that the model has answered since the last count.
	used int64
	due  bool
}

func (b *tokenBudget) count(event protocol.RunEvent) {
	b.due = b.due || event.Type == protocol.EventToolCall || event.Type == protocol.EventToolResult
}

// checkTokens ends an agent that has used too many. Some agents tell only their transcript until the turn is over.
func (t *turn) checkTokens(ctx context.Context) {
	record := t.snapshot()
	if record.Plan.MaxTokens == 0 || t.output.Over() {
		return
	}
	t.budget.used = max(t.budget.used, record.Usage.Plus(t.output.Unreported()).Tokens())
	if t.budget.due {
		t.budget.due = false
		if total := t.tokensOfConversation(ctx, t.output.Conversation()); total > 0 {
			t.budget.used = max(t.budget.used, record.Progress.Turn.TokensBefore+total)
		}
	}
	if t.budget.used > record.Plan.MaxTokens {
		t.end(errTooManyTokens(t.id, record.Plan.MaxTokens))
	}
}

// tokensOfConversation is zero if the run has no limit, or the agent's transcript does not tell.
func (t *turn) tokensOfConversation(ctx context.Context, conversation string) int64 {
	if conversation == "" || t.snapshot().Plan.MaxTokens == 0 {
		return 0
	}
	ctx, cancel := context.WithTimeout(ctx, transcriptTimeout)
	defer cancel()
	usage, _ := t.start.agent.ConversationUsage(ctx, t.client, t.start.place, conversation)
	return usage.Tokens()
}
