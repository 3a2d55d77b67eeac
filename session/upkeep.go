package session

import (
	"fmt"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// upkeep prunes where the config asks for that, at intervals and when a sandbox is made, until the host ends.
func (r *Registry) upkeep() {
	for {
		select {
		case <-r.ctx.Done():
			return
		case <-r.upkeepDue:
		case <-time.After(upkeepInterval):
		}
		var caller Caller
		for _, s := range r.all() {
			if s.saveUse(); s.snapshot().ConfigFile != "" {
				caller = s.unattended()
			}
		}
		p := &pruner{PruneParams: protocol.PruneParams{All: true}, registry: r, caller: caller, automatic: true}
		if caller.configFile != "" && p.run(r.ctx) == nil {
			p.report()
		}
		await(r.ctx, upkeepInterval, nil)
		nudge(r.upkeepDue)
	}
}

func (p *pruner) report() {
	for _, gone := range p.Pruned {
		if p.registry.config.Log.Info("pruned", "kind", gone.Kind, "name", gone.Name, "reason", gone.Reason); gone.Kind == protocol.PrunedSandbox {
			p.registry.observers.publish(gone.Project, Event{Warning: fmt.Sprintf("%s is pruned (%s); `berth restore %[1]s` brings it back", gone.Name, gone.Reason)})
		}
	}
	for _, failed := range p.Failed {
		p.registry.config.Log.Error("could not prune", "name", failed.Name, "error", failed.Reason)
	}
}
