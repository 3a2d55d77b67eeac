package guest

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// RoleMirror carries out the MirrorSpec that is its input. It runs as a command, so that it can be cancelled like one.
const RoleMirror = "mirror"

// MirrorSpec copies parts of one directory inside to the same places in another. Where a link or a script names From, its copy names To.
type MirrorSpec struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Synced are made equal to their sources, and only what differs is written. Both lists are relative.
	Synced stream.Strings `json:"synced,omitempty"`
	// Added are copied only if To lacks them.
	Added stream.Strings `json:"added,omitempty"`
	// Links has the targets of links to make, by their absolute paths. Whatever is at such a path stays.
	Links map[string]string `json:"links,omitempty"`
}

// Mirror carries out a MirrorSpec. A source that is missing is left out.
func (c *Client) Mirror(ctx context.Context, spec MirrorSpec) error {
	if len(spec.Synced)+len(spec.Added)+len(spec.Links) == 0 {
		return nil
	}
	p, err := c.Start(ctx, Command{Args: []string{Path, Verb, RoleMirror}, Dir: "/", Env: protocol.Env{HookVariable + "=" + RoleMirror}})
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	// A failure of these writes shows in the exit status.
	go func() {
		_ = json.NewEncoder(p.Stdin()).Encode(spec)
		_ = p.Stdin().Close()
	}()
	stderr := stream.NewCapped(1 << 10)
	status, err := p.Wait(io.Discard, stderr)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil || status.ExitCode == 0:
		return err
	case strings.Contains(stderr.String(), "has no role"):
		return protocol.Errorf(protocol.KindUnavailable, "the sandbox was started by an older berth, which cannot copy its dependencies").
			WithHint("stop the sandbox, and try again")
	}
	return fmt.Errorf("copy from %s to %s: %s", spec.From, spec.To, strings.TrimSpace(stderr.String()))
}
