package session

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/watch"
)

// Within alertPause a path is alerted on once. Past maxAlike paths for one reason, one alert stands for the rest.
const (
	alertPause           = 2 * time.Second
	maxAlike, maxAlerted = 20, 400
)

// postSentry watches the refs and the risky paths of a running sandbox, from its return until the link ends.
func (s *Sandbox) postSentry(ctx context.Context, client *guest.Client) {
	r, spec := s.registry, s.layout().WatchSpec()
	life, end := context.WithCancel(r.ctx)
	r.workers.Go(func() {
		defer end()
		select {
		case <-client.Done():
		case <-life.Done():
		}
	})
	r.workers.Go(func() { s.keepTally(life) })
	report := func(seen watch.Sighting) {
		if s.alertRisks(seen.Risks); seen.Moved {
			// Whoever hears of the commit should find it on both sides.
			s.catchUp(life, client)
			s.sight(seen)
			s.announce(true)
			s.stir()
		}
	}
	if spec.OnHost {
		sentry, first := watch.NewSentry(spec, r.dirs.Bell())
		s.sight(first)
		s.sentry.Store(sentry)
		r.workers.Go(func() { sentry.Run(life, report) })
		return
	}
	giveUp := time.AfterFunc(connectTimeout, end)
	first, next, err := client.Sentry(life, spec)
	if giveUp.Stop(); err != nil {
		if ctx.Err() == nil && s.connected() == client {
			s.alert(checkout.Sentinel{Path: ".", Reason: "berth cannot watch for risky files here: " + err.Error()})
		}
		return
	}
	s.sight(first)
	r.workers.Go(func() {
		// The pause bounds the work that a guest can cause.
		for seen, err := next(); err == nil; seen, err = next() {
			report(seen)
			time.Sleep(10 * time.Millisecond)
		}
	})
}

func (s *Sandbox) sight(seen watch.Sighting) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.branch, s.head = seen.Branch, seen.Head
}

// alert tells the project's clients of a lost guard, once for each start of the sandbox.
func (s *Sandbox) alert(sentinel checkout.Sentinel) {
	s.mu.Lock()
	record := s.record
	alert := protocol.Alert{Sandbox: record.Name, Path: sentinel.Path, Reason: sentinel.Reason}
	if record.HostPath != "" {
		alert.Path = strings.TrimPrefix(alert.Path, record.HostPath+"/")
	}
	known := slices.Contains(s.alerts, alert)
	if !known {
		s.alerts = append(s.alerts, alert)
	}
	s.mu.Unlock()
	if !known {
		s.registry.observers.publish(record.Project, Event{Alert: &alert})
	}
}

// alertRisks tells the project's clients of risky files. In a sandbox that does not run they are the user's own doing.
func (s *Sandbox) alertRisks(risks []watch.Risk) {
	if len(risks) == 0 || s.connected() == nil {
		return
	}
	var alerts []protocol.Alert
	s.mu.Lock()
	record := s.record
	maps.DeleteFunc(s.alerted, func(_ watch.Risk, at time.Time) bool { return time.Since(at) > alertPause })
	alike := map[string]int{}
	for risk := range s.alerted {
		alike[risk.Reason]++
	}
	for _, risk := range risks {
		if _, recent := s.alerted[risk]; recent || alike[risk.Reason] > maxAlike || len(s.alerted) == maxAlerted {
			continue
		}
		if s.alerted[risk], alike[risk.Reason] = time.Now(), alike[risk.Reason]+1; alike[risk.Reason] > maxAlike {
			risk.Reason += "; `berth status " + record.Name + "` lists any more like it"
		}
		alerts = append(alerts, protocol.Alert{Sandbox: record.Name, Path: risk.Path, Reason: risk.Reason})
	}
	s.mu.Unlock()
	for _, alert := range alerts {
		s.registry.observers.publish(record.Project, Event{Alert: &alert})
	}
}

// withLostGuards adds those to a result's alerts.
func (s *Sandbox) withLostGuards(alerts []protocol.Alert) []protocol.Alert {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Concat(s.alerts, alerts)
}
