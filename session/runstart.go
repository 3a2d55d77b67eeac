package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

const (
	defaultSignal = "<promise>COMPLETE</promise>"
	defaultIdle   = 10 * time.Minute
	// A subscription's limit may take five hours to reset. Whoever starts a single iteration is likely to be watching.
	loopMaxWait, singleMaxWait = 6 * time.Hour, 2 * time.Minute
	maxLabel                   = 200
)

// task is what a run is to do. It lives only in memory.
type task struct {
	caller   Caller
	agent    chosenAgent
	template *prompt.Template
	// env is the run's own, for the agent and the prompt's commands.
	env                    protocol.Env
	signals                []string
	iterations             int
	idle, timeout, maxWait time.Duration
	mergeAfter             bool
	atEnd                  hostHooks
	// earlier is the run that this one resumes, or zero.
	earlier store.RunRecord
}

// StartRun returns once the run is under way. If it cannot start, nothing is left. The run does not end with ctx.
func (r *Registry) StartRun(ctx context.Context, caller Caller, params protocol.StartRunParams) (*Run, error) {
	t, err := r.planTask(caller, &params)
	if err != nil {
		return nil, err
	}
	create := protocol.CreateParams{Name: params.Sandbox, Source: params.Source, Options: params.Options}
	if params.Resume != "" {
		return r.resumeRun(ctx, t, params, create)
	}
	s, made, err := r.findOrCreate(ctx, caller, create, t.agent.Name)
	if err != nil {
		return nil, err
	}
	run, err := s.beginRun(ctx, t, params, params.Sandbox == "")
	if err != nil && made {
		err = s.abandon(ctx, caller, err)
	}
	return run, err
}

func (r *Registry) resumeRun(ctx context.Context, t task, params protocol.StartRunParams, create protocol.CreateParams) (run *Run, err error) {
	if named := r.find(t.caller, params.Sandbox, false); params.Sandbox != "" && params.Sandbox != t.earlier.Sandbox && (named == nil || named.ID() != t.earlier.SandboxID) {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the conversation of %s is in %s, not in %s", params.Resume, t.earlier.Sandbox, params.Sandbox).
			WithHint("leave the name out")
	}
	loan, err := r.borrow(ctx, t.caller, t.earlier)
	if err != nil {
		return nil, err
	}
	defer func() { loan.end(ctx, t.caller, err == nil) }()
	if err := loan.checkFits(t.caller, create); err != nil {
		return nil, err
	}
	params.Cwd, params.Label = cmp.Or(params.Cwd, t.earlier.Dir), cmp.Or(params.Label, t.earlier.Label)
	return loan.beginRun(ctx, t, params, t.earlier.Owned && params.Sandbox == "")
}

// runKeys are those of a run that may need trust. The keys of a sandbox are looked at when one is made.
var runKeys = []string{"agents", "prompt_file", "merge", "max_iterations", "timeout", "hooks.host_run_end"}

// planTask checks all that can be checked without a sandbox, and gives params the config's values.
func (r *Registry) planTask(caller Caller, params *protocol.StartRunParams) (t task, err error) {
	file, home, err := r.loadConfig(caller, runKeys...)
	if err != nil {
		return t, err
	}
	if params.Resume == "" {
		params.Label, params.Cwd = cmp.Or(params.Label, file.Label), cmp.Or(params.Cwd, file.Workdir)
	}
	if params.Prompt+params.Template+params.PromptFile == "" {
		if params.Prompt = file.Prompt; file.PromptFile != "" {
			params.PromptFile = home.absolute(file.PromptFile, home.dir)
		}
	}
	if t, err = planLoop(file, *params); err != nil {
		return t, err
	}
	if !params.SkipHooks {
		t.atEnd = planHostHooks("host_run_end", file, file.Hooks.HostRunEnd, home)
	}
	choice := params.AgentChoice
	if params.Resume != "" {
		if t.earlier, err = r.resumable(params.Resume, choice.Agent); err != nil {
			return t, err
		}
		choice = protocol.AgentChoice{Agent: t.earlier.Agent, Model: cmp.Or(choice.Model, t.earlier.Model), Effort: cmp.Or(choice.Effort, t.earlier.Effort)}
	}
	if t.template, err = r.readPrompt(caller, *params, file.Args); err != nil {
		return t, err
	}
	if t.agent, err = r.chooseAgent(caller, file, choice); err != nil {
		return t, err
	}
	// Create says which variables are not set.
	t.env, err = caller.Reporting(nil).resolveEnv(params.Env, nil)
	t.caller, t.agent.env = caller, t.agent.env.With(t.env...)
	return t, err
}

func planLoop(file config.File, params protocol.StartRunParams) (task, error) {
	t := task{iterations: cmp.Or(params.MaxIterations, file.MaxIterations, 1), signals: []string{defaultSignal}, mergeAfter: protocol.On(cmp.Or(params.Merge, file.Merge))}
	for _, signals := range [][]string{file.CompletionSignals, params.CompletionSignals} {
		if len(signals) > 0 {
			t.signals = signals
		}
	}
	t.idle = cmp.Or(time.Duration(params.IdleTimeoutMs)*time.Millisecond, file.IdleTimeout.Duration, defaultIdle)
	t.timeout = cmp.Or(time.Duration(params.TimeoutMs)*time.Millisecond, file.Timeout.Duration)
	times := []int64{params.IdleTimeoutMs, params.TimeoutMs}
	switch {
	case params.MaxWaitMs != nil:
		t.maxWait, times = time.Duration(*params.MaxWaitMs)*time.Millisecond, append(times, *params.MaxWaitMs)
	case file.MaxWait != nil:
		t.maxWait = file.MaxWait.Duration
	case t.iterations > 1:
		t.maxWait = loopMaxWait
	default:
		t.maxWait = singleMaxWait
	}
	invalid := func(message string) error { return protocol.Errorf(protocol.KindInvalidParams, "%s", message) }
	switch {
	case t.iterations < 1:
		return t, invalid("a run needs at least one iteration")
	case slices.Min(times) < 0 || slices.Max(times) > maxTimeoutMs:
		return t, invalid("a timeout or a wait must be between zero and ten years")
	case slices.ContainsFunc(t.signals, func(signal string) bool {
		return strings.TrimSpace(signal) == "" || strings.ContainsAny(signal, "\r\n")
	}):
		return t, invalid("a completion signal must be one line of text")
	case len(params.Label) > maxLabel:
		return t, invalid(fmt.Sprintf("a label has at most %d bytes", maxLabel))
	}
	return t, nil
}

func (r *Registry) resumable(id, agent string) (store.RunRecord, error) {
	run, err := r.FindRun(id)
	if err != nil {
		return store.RunRecord{}, err
	}
	switch record := run.snapshot(); {
	case !run.isDone() && !run.adopted:
		return record, protocol.Errorf(protocol.KindBusy, "%s has not finished", id).WithHint("`berth wait %s` waits for it", id)
	case agent != "" && agent != record.Agent:
		return record, protocol.Errorf(protocol.KindInvalidParams, "%s is a conversation with %s, not with %s", id, record.Agent, agent)
	case record.Conversation == "":
		return record, protocol.Errorf(protocol.KindUnsupported, "%s named no conversation in %s, so there is none to resume", record.Agent, id).
			WithHint("start a new run in the sandbox %s", record.Sandbox)
	default:
		return record, nil
	}
}

func (r *Registry) readPrompt(caller Caller, params protocol.StartRunParams, configured protocol.Env) (t *prompt.Template, err error) {
	given := slices.DeleteFunc([]string{params.Prompt, params.Template, params.PromptFile}, func(text string) bool { return text == "" })
	text := params.Prompt + params.Template
	if len(given) == 1 && params.PromptFile != "" {
		text, err = r.readPromptFile(caller.absolute(params.PromptFile, caller.dir))
	} else if params.Template != "" {
		text, err = prompt.Decode("the template", []byte(text))
	}
	switch {
	case err != nil:
		return nil, err
	case len(given) > 1:
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a run takes a prompt or a prompt file, not both")
	case strings.TrimSpace(text) == "":
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt is empty").WithHint("give --prompt TEXT or --prompt-file FILE, or set prompt_file in the config")
	case len(text) > prompt.MaxSize:
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the prompt is larger than %d MiB", prompt.MaxSize>>20)
	case params.Prompt != "":
		if len(params.Args) > 0 {
			r.onHost(caller).Warn("an inline prompt is sent as it is, so its arguments are unused")
		}
		return prompt.Literal(text), nil
	}
	if t, err = prompt.Parse(text, configured.With(params.Args...)); err != nil {
		return nil, err
	}
	// The config's are for all prompts.
	if unused := slices.DeleteFunc(t.Unused, func(key string) bool { _, given := params.Args.Lookup(key); return !given }); len(unused) > 0 {
		caller.warn("unused arguments, for which the prompt has no key: " + strings.Join(unused, ", "))
	}
	return t, nil
}

func (r *Registry) readPromptFile(name string) (string, error) {
	file, err := r.openHostFile(name)
	if err != nil {
		return "", fmt.Errorf("read the prompt file %s: %w", name, cmp.Or(errors.Unwrap(err), err))
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", protocol.Errorf(protocol.KindInvalidParams, "the prompt file %s is not a regular file", name)
	}
	data, err := io.ReadAll(io.LimitReader(file, 2*prompt.MaxSize+4))
	if err != nil {
		return "", err
	}
	return prompt.Decode(name, data)
}

// beginRun makes the last checks, records the run and sets it going.
func (s *Sandbox) beginRun(ctx context.Context, t task, params protocol.StartRunParams, owned bool) (*Run, error) {
	r := s.registry
	client, err := s.Guest(ctx)
	if err != nil {
		return nil, err
	}
	sandbox, dir := s.snapshot(), s.workDir(ctx, client, t.caller, params.Cwd)
	if t.mergeAfter && sandbox.Target == "" {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s was made on no branch, so it has none to merge into", sandbox.Name).
			WithHint("leave out --merge, and use `berth merge --into` afterwards")
	}
	start, err := s.readyAgent(ctx, t.caller, client, t.agent, dir)
	if start.loans.end(); err == nil {
		err = checkModel(ctx, client, t.agent, start.place.Env, dir, sandbox.Workspace)
	}
	if err != nil {
		return nil, err
	}
	// With no login, waiting is unlikely to help.
	if !start.admitted && t.maxWait == singleMaxWait {
		t.maxWait = 0
	}
	id := "run-" + newID()[:8]
	record := store.RunRecord{Owned: owned, Dir: dir, Effort: t.agent.Effort, Conversation: t.earlier.Conversation, Run: protocol.Run{
		ID: id, Sandbox: sandbox.Name, SandboxID: sandbox.ID, Project: sandbox.Project, Agent: t.agent.Name, Model: t.agent.Model, Label: params.Label,
		Status: protocol.RunRunning, MaxIterations: t.iterations, Commits: []protocol.Commit{}, LogPath: r.runStore.Events(id), StartedAt: now(),
	}}
	s.followAgent(t.caller)
	s.catchUp(ctx, client)
	if err := s.withGit(ctx, t.caller, client, func(c *checkout.Checkout) (err error) {
		record.Marks, record.Branch, err = c.Mark(ctx, dir)
		return err
	}); err != nil {
		return nil, err
	}
	life, stop := context.WithCancelCause(r.ctx)
	run := &Run{registry: r, record: record, stop: stop, done: make(chan struct{}), refusals: make(chan protocol.NetRefusal, maxRefusalNews)}
	if err := s.admitRun(run); err != nil {
		stop(err)
		return nil, err
	}
	t.caller = t.caller.Reporting(runReporter{run})
	r.observers.publish(record.Project, Event{Run: &record.Run})
	r.workers.Go(func() { (&worker{Run: run, task: t, sandbox: s, told: map[string]bool{}}).work(life) })
	return run, nil
}

// admitRun gives a run its directory and its files.
func (s *Sandbox) admitRun(run *Run) error {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	r, others := s.registry, s.workingRuns()
	for _, other := range others {
		if theirs := other.snapshot(); theirs.Dir == run.record.Dir {
			return protocol.Errorf(protocol.KindBusy, "%s is at work in that directory of %s", theirs.ID, theirs.Sandbox).
				WithHint("`berth wait %s` waits for it; or use another sandbox, or another directory with -w", theirs.ID)
		}
	}
	run.record.Accompanied = len(others) > 0
	err := r.runStore.Save(run.record)
	if err == nil {
		run.journal, err = journal.Open(run.record.LogPath)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(r.runStore.Dir(run.record.ID)))
	}
	for _, other := range others {
		other.mu.Lock()
		other.record.Accompanied = true
		other.mu.Unlock()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.runs = append(r.runs, run)
	return nil
}
