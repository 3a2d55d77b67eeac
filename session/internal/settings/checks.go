package settings

import (
	"cmp"
	"time"

	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// DefaultCheckTimeout holds for a check that has no other. A test suite takes longer than most hooks, so hooks.timeout does not apply.
const DefaultCheckTimeout = 30 * time.Minute

// Checks returns those of the config in the user's own tree. It fails if one that was in use has gone without the user's trust.
func (l *Loader) Checks(caller hostguard.Caller) (checks []store.Hook, err error) {
	c, err := l.Read(caller)
	if err != nil {
		return nil, err
	}
	if err := (layered{tree: c.caller.Dir, asks: c.droppedGuards()}).untrusted("check"); err != nil {
		return nil, err
	}
	for _, hook := range c.merged().Check {
		checks = append(checks, store.Hook{Run: hook.Run, Timeout: cmp.Or(hook.Timeout.Duration, DefaultCheckTimeout)})
	}
	if len(checks) == 0 {
		return nil, nil
	}
	// The work that is about to land may edit the list.
	return checks, c.KeepGuards()
}
