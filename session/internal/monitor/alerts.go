package monitor

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/events"
	"github.com/berth/berth/watch"
)

const (
	// Within alertPause each path gets one alert. Past maxAlike paths for one reason, one alert stands for the rest.
	alertPause           = 2 * time.Second
	maxAlike, maxAlerted = 20, 400
	// guestTimeout bounds the wait for a guest that does not answer.
	guestTimeout = 30 * time.Second
)

// riskWatcher holds what is known from watching a running sandbox's HEAD and risky paths.
type riskWatcher struct {
	// onHost is the latest watcher, if the files are on the host.
	onHost atomic.Pointer[watch.RiskWatcher]

	mu           sync.Mutex
	branch, head string
	// unwatched has an alert while the guest cannot watch, and alerted says when each risky path last had one.
	unwatched []protocol.Alert
	alerted   map[watch.Risk]time.Time
}

// WatchFiles watches the refs, the HEAD and the risky paths of a running sandbox, from its return until life ends.
// The sandbox must have its files.
func (m *Monitor) WatchFiles(life context.Context, client *guest.Client) {
	m.watchRefs(life)
	spec, workers := m.record.Checkout().WatchSpec(), m.host.Workers
	report := func(seen watch.RiskReport) {
		m.alertRisks(m.record.Get().WithoutVouched(life, client, seen.Risks))
		if seen.Moved {
			// Whoever hears of the commit should find it on both sides.
			m.CatchUp(life)
			m.setHead(seen)
			m.changed()
			m.MarkDirty()
		}
	}
	if spec.OnHost {
		watcher, first := watch.NewRiskWatcher(spec, m.host.Dirs.Notifier())
		m.setHead(first)
		m.risks.onHost.Store(watcher)
		workers.Go(func() { watcher.Run(life, report) })
		return
	}
	ctx, cancel := context.WithCancel(life)
	giveUp := time.AfterFunc(guestTimeout, cancel)
	first, next, err := client.WatchRisks(ctx, spec)
	giveUp.Stop()
	if err != nil {
		if life.Err() == nil && m.guest() == client {
			m.setUnwatched(err)
		}
		return
	}
	m.setUnwatched(nil)
	m.setHead(first)
	workers.Go(func() {
		for seen, err := next(); err == nil; seen, err = next() {
			report(seen)
			time.Sleep(10 * time.Millisecond) // this bounds the work that a guest can cause
		}
	})
}

// Edited tells the monitor that a client has used the sandbox, and may have changed its files.
func (m *Monitor) Edited() {
	m.MarkDirty()
	if watcher := m.risks.onHost.Load(); watcher != nil {
		watcher.Rescan()
	}
}

func (m *Monitor) setHead(seen watch.RiskReport) {
	m.risks.mu.Lock()
	defer m.risks.mu.Unlock()
	m.risks.branch, m.risks.head = seen.Branch, seen.Head
}

// Head returns the branch and the commit that the sandbox was last seen on.
func (m *Monitor) Head() (branch, commit string) {
	m.risks.mu.Lock()
	defer m.risks.mu.Unlock()
	return m.risks.branch, m.risks.head
}

// WithGuardAlerts adds to a result's alerts those that stand until the sandbox's next start.
func (m *Monitor) WithGuardAlerts(alerts []protocol.Alert) []protocol.Alert {
	m.risks.mu.Lock()
	defer m.risks.mu.Unlock()
	return slices.Concat(m.record.Get().Guards.Doubts, m.risks.unwatched, alerts)
}

// setUnwatched notes why risky files cannot be watched, or with nil that they can. It tells the project's clients of a new reason.
func (m *Monitor) setUnwatched(cause error) {
	record := m.record.Get()
	m.risks.mu.Lock()
	defer m.risks.mu.Unlock()
	if cause == nil {
		m.risks.unwatched = nil
		return
	}
	alert := protocol.Alert{Sandbox: record.Name, Path: ".", Reason: "berth cannot watch for risky files here: " + cause.Error()}
	if !slices.Contains(m.risks.unwatched, alert) {
		m.risks.unwatched = []protocol.Alert{alert}
		m.host.Events.Publish(record.Project, events.Event{Alert: &alert})
	}
}

// alertRisks tells the project's clients of risky files. While the sandbox is stopped, they are the user's own doing.
func (m *Monitor) alertRisks(risks []watch.Risk) {
	if len(risks) == 0 || m.guest() == nil {
		return
	}
	record, w := m.record.Get(), &m.risks
	w.mu.Lock()
	defer w.mu.Unlock()
	recent, alike := map[watch.Risk]time.Time{}, map[string]int{}
	for risk, at := range w.alerted {
		if time.Since(at) <= alertPause {
			recent[risk] = at
			alike[risk.Reason]++
		}
	}
	w.alerted = recent
	for _, risk := range risks {
		if _, known := recent[risk]; known || alike[risk.Reason] > maxAlike || len(recent) == maxAlerted {
			continue
		}
		recent[risk] = time.Now()
		alike[risk.Reason]++
		if alike[risk.Reason] > maxAlike {
			risk.Reason += "; `berth status " + record.Name + "` lists any more like it"
		}
		m.host.Events.Publish(record.Project, events.Event{Alert: &protocol.Alert{Sandbox: record.Name, Path: risk.Path, Reason: risk.Reason}})
	}
}
