package session

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

const checkTimeout = 10 * time.Second

// Doctor checks what this caller's sandboxes would need. Only what the caller's
// config depends on can fail; the rest warns.
func (r *Registry) Doctor(ctx context.Context, caller Caller) []protocol.Check {
	optional := func(check protocol.Check) protocol.Check {
		if check.Status == protocol.CheckFailed {
			check.Status = protocol.CheckWarning
		}
		return check
	}
	options, err := r.options(caller, protocol.Options{})
	checks := []protocol.Check{backends.Checked("config", caller.configFile, err)}
	host := r.onHost(caller)
	for _, backend := range r.config.Backends {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		check := backend.Check(ctx, host)
		cancel()
		if backend.Properties().Name != options.Backend {
			check = optional(check)
		}
		checks = append(checks, check)
	}
	for _, program := range []string{"git", "ssh"} {
		path, err := host.LookPath(program)
		checks = append(checks, optional(backends.Checked(program, path, err)))
	}
	if len(r.unreadable) == 0 {
		return append(checks, backends.Checked("records", fmt.Sprintf("%d in %s", len(r.all()), r.store), nil))
	}
	for _, err := range r.unreadable {
		checks = append(checks, backends.Checked("records", "", protocol.AsError(err).
			WithHint("it is left untouched; upgrade berth or repair the file, then run `berth host stop`")))
	}
	return checks
}
