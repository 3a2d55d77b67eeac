package settings

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

const (
	defaultSignal = "<promise>COMPLETE</promise>"
	defaultIdle   = 10 * time.Minute
	defaultFixes  = 2
	// A subscription's limit may take five hours to reset, and a loop can wait for that.
	loopMaxWait = 6 * time.Hour
	// SingleMaxWait is shorter, since whoever starts a single iteration is likely to be watching.
	SingleMaxWait = 2 * time.Minute
	// MaxTimeoutMs bounds every length of time in a request, so that none overflows.
	MaxTimeoutMs = int64(10 * 365 * 24 * time.Hour / time.Millisecond)
	maxLabel     = 200
)

// ResolvePlan lays a request over the config and the defaults.
func ResolvePlan(file config.File, params protocol.StartRunParams) (store.RunPlan, error) {
	plan := store.RunPlan{
		Iterations: cmp.Or(params.MaxIterations, file.MaxIterations, 1), Signals: []string{defaultSignal},
		Idle:    cmp.Or(time.Duration(params.IdleTimeoutMs)*time.Millisecond, file.IdleTimeout.Duration, defaultIdle),
		Timeout: cmp.Or(time.Duration(params.TimeoutMs)*time.Millisecond, file.Timeout.Duration),
		MaxWait: SingleMaxWait, Merge: protocol.On(cmp.Or(params.Merge, file.Merge)), SkipHooks: params.SkipHooks,
		MaxFixes: *cmp.Or(params.MaxFixes, file.MaxFixes, new(defaultFixes)), MaxTokens: cmp.Or(params.MaxTokens, file.MaxTokens),
		MaxRuns: file.MaxRuns, Checks: params.Checks,
	}
	for _, signals := range [][]string{file.CompletionSignals, params.CompletionSignals} {
		if len(signals) > 0 {
			plan.Signals = signals
		}
	}
	times := []int64{params.IdleTimeoutMs, params.TimeoutMs}
	switch {
	case params.MaxWaitMs != nil:
		plan.MaxWait, times = time.Duration(*params.MaxWaitMs)*time.Millisecond, append(times, *params.MaxWaitMs)
	case file.MaxWait != nil:
		plan.MaxWait = file.MaxWait.Duration
	case plan.Iterations > 1:
		plan.MaxWait = loopMaxWait
	}
	notOneLine := func(signal string) bool {
		return strings.TrimSpace(signal) == "" || strings.ContainsAny(signal, "\r\n")
	}
	switch {
	case plan.Iterations < 1:
		return plan, protocol.Errorf(protocol.KindInvalidParams, "a run needs at least one iteration")
	case slices.Min(times) < 0 || slices.Max(times) > MaxTimeoutMs:
		return plan, protocol.Errorf(protocol.KindInvalidParams, "a timeout or a wait must be between zero and ten years")
	case plan.MaxFixes < 0 || plan.MaxTokens < 0 || plan.MaxRuns < 0:
		return plan, protocol.Errorf(protocol.KindInvalidParams, "a limit of fixes, tokens or runs cannot be negative")
	case slices.ContainsFunc(plan.Signals, notOneLine):
		return plan, protocol.Errorf(protocol.KindInvalidParams, "a completion signal must be one line of text")
	case len(params.Label) > maxLabel:
		return plan, protocol.Errorf(protocol.KindInvalidParams, "a label has at most %d bytes", maxLabel)
	}
	return plan, nil
}

// RunEndHooks are the host's hooks for the end of a run. caller stands in the user's own tree.
func RunEndHooks(file config.File, caller hostguard.Caller) hostguard.Hooks {
	return hostguard.PlanHooks("host_run_end", timedHooks(file, file.Hooks.HostRunEnd), caller)
}

// AttentionHooks reads the host's hooks for a sandbox that needs the user.
func (l *Loader) AttentionHooks(caller hostguard.Caller) (hostguard.Hooks, error) {
	file, home, err := l.Load(caller, "hooks.host_attention")
	return hostguard.PlanHooks("host_attention", timedHooks(file, file.Hooks.HostAttention), home), err
}
