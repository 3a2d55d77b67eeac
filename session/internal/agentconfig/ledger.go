package agentconfig

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkpoint"
)

// ledgerFile says what was last copied. It is inside, so that a rewind, a fork or a restore keeps it in step with the copies.
// A sandbox that changes it gains nothing: it decides only which of the sandbox's own files are replaced.
const ledgerFile = guest.Home + "/.berth-copies.json"

// maxLedger bounds that file, and maxSettings a file of settings inside.
const maxLedger, maxSettings = 32 << 20, 1 << 20

type ledger struct {
	// Copies are by their paths, which in the workspace are relative.
	Copies map[string]copied `json:"copies"`
	// Told has a hash of each thing that the user has been told to be left out, so that they hear of it once.
	Told []string `json:"told"`
}

type copied struct {
	Agent string `json:"agent"`
	Stamp string `json:"stamp"`
	Hash  string `json:"hash"`
	// Settings is the text of such a file, which is the base of the next merge.
	Settings string `json:"settings,omitempty"`
}

func (s *Setup) open(ctx context.Context, sandbox checkpoint.Live) (*copier, error) {
	c := &copier{Setup: s, sandbox: sandbox, client: sandbox.Checkout.Guest}
	stored, err := c.client.Read(ctx, ledgerFile, 0, maxLedger)
	if err != nil && !protocol.IsKind(err, protocol.KindNotFound) {
		return nil, err
	}
	// Without a ledger, each file that differs counts as the sandbox's own.
	if json.Unmarshal(stored.Data, &c.ledger) != nil || c.ledger.Copies == nil {
		c.ledger = ledger{Copies: map[string]copied{}}
	}
	return c, nil
}

// warning returns a line about what is left out and the user has not been told of, or "".
func (c *copier) warning() string {
	var untold []string
	for _, check := range c.LeftOut {
		if sum := hash([]byte(check.Detail))[:8]; !slices.Contains(c.ledger.Told, sum) {
			untold = append(untold, check.Detail)
			c.ledger.Told = append(c.ledger.Told[max(0, len(c.ledger.Told)-10*maxLeftOut):], sum)
		}
	}
	switch len(untold) {
	case 0:
		return ""
	case 1:
		return fmt.Sprintf("of your set-up for %s, %s", c.agent, untold[0])
	}
	return fmt.Sprintf("of your set-up for %s, %s (and %d more)", c.agent, untold[0], len(untold)-1)
}
