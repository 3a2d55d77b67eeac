package session

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

const (
	projectVariable = "BERTH_PROJECT"
	// maxShownScript bounds the text of a script that is shown for trust.
	maxShownScript = 64 << 10
)

// hostHooks are commands for the host, with the scripts in the user's tree that they name, as those were when the config was read.
type hostHooks struct {
	kind  string
	hooks []store.Hook
	// caller stands in the user's own tree.
	caller  Caller
	scripts []protocol.FileText
}

func planHostHooks(kind string, file config.File, hooks []config.Hook, caller Caller) hostHooks {
	h := hostHooks{kind: kind, hooks: timedHooks(file, hooks), caller: caller}
	for _, hook := range hooks {
		h.scripts = append(h.scripts, scriptsOf(hook.Run, caller.dir, protocol.Env{projectVariable + "=" + caller.dir})...)
	}
	return h
}

var (
	shellWord  = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s;&|()<>"'` + "`" + `])+`)
	scriptName = regexp.MustCompile(`\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php)$`)
)

// scriptsOf finds the programs and scripts that a shell command names by a path.
func scriptsOf(command, dir string, env protocol.Env) (scripts []protocol.FileText) {
	for _, word := range shellWord.FindAllString(command, -1) {
		name := os.Expand(strings.NewReplacer(`"`, "", "'", "").Replace(word), env.Get)
		if !filepath.IsAbs(name) {
			name = filepath.Join(dir, name)
		}
		if info, err := os.Stat(name); err == nil && info.Mode().IsRegular() && (info.Mode()&0o111 != 0 || scriptName.MatchString(name)) {
			scripts = append(scripts, protocol.FileText{Path: filepath.Clean(name), Text: scriptText(name)})
		}
	}
	return scripts
}

// scriptText stands for the whole file, also where that is long or is no text.
func scriptText(name string) string {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err.Error()
	}
	defer file.Close()
	sum := sha256.New()
	text, _ := io.ReadAll(io.LimitReader(io.TeeReader(file, sum), maxShownScript)) // a shell could read no more
	if len(text) < maxShownScript && utf8.Valid(text) {
		return string(text)
	}
	_, _ = io.Copy(sum, file)
	return fmt.Sprintf("(not shown; its SHA-256 is %x)", sum.Sum(nil))
}

// runHostHooks runs each in the user's own tree, unless a sandbox can write there, and stops at the first that fails.
func (r *Registry) runHostHooks(ctx context.Context, h hostHooks, reporter Reporter, record store.Record, more ...string) error {
	if len(h.hooks) == 0 {
		return nil
	}
	host, tree := r.onHost(h.caller.Reporting(reporter)), h.caller.dir
	if record.Checkout == protocol.CheckoutWorktree {
		host.Untrusted = append(host.Untrusted, record.HostPath)
	}
	dir := tree
	if !host.Trusts(tree) {
		dir = "/"
	}
	env := host.Env.With(hookEnv(h.kind, record)...).With(more...).
		With(projectVariable+"="+tree, "BERTH_HOST_PATH="+record.HostPath, "PATH="+host.SafePath(), "PWD="+dir)
	for _, hook := range h.hooks {
		if err := h.checkScripts(host, scriptsOf(hook.Run, tree, env)); err != nil {
			return err
		}
		if err := superviseHook(ctx, host, h.kind, hook, func(ctx context.Context, output *backends.Transcript) (int, error) {
			cmd := hostCommand(ctx, dir, env, "/bin/sh", "-c", hook.Run)
			cmd.Stdout, cmd.Stderr = output, output
			if err := cmd.Run(); cmd.ProcessState == nil {
				return 0, err
			}
			return cmd.ProcessState.ExitCode(), nil
		}); err != nil {
			return err
		}
	}
	return nil
}

// checkScripts refuses those that a sandbox could have chosen, by writing them or by having its work merged meanwhile.
func (h hostHooks) checkScripts(host backends.Caller, scripts []protocol.FileText) error {
	for _, script := range scripts {
		if !host.Trusts(script.Path) {
			return protocol.Errorf(protocol.KindRefused, "the %s hook is not run, since a sandbox can write %s", h.kind, script.Path).WithHint("keep it elsewhere")
		}
		if backends.Within(script.Path, h.caller.dir) && !slices.Contains(h.scripts, script) {
			return protocol.Errorf(protocol.KindRefused, "the %s hook is not run, since %s has changed meanwhile", h.kind, script.Path)
		}
	}
	return nil
}

// runEndHooks puts their output and their failure in the run's log, and leaves its status as it is.
func (run *Run) runEndHooks(h hostHooks, sandbox store.Record) {
	record := run.snapshot()
	if sandbox.Branch = cmp.Or(record.Branch, sandbox.Branch); record.Removed {
		sandbox.HostPath = ""
	}
	if err := run.registry.runHostHooks(run.registry.ctx, h, hookLog{runReporter{run}}, sandbox,
		"BERTH_RUN="+record.ID, "BERTH_RUN_STATUS="+string(record.Status), "BERTH_RUN_LOG="+record.LogPath); err != nil {
		run.note(protocol.EventNotice, "%v", err)
	}
}

type hookLog struct{ runReporter }

func (l hookLog) Progress(line string, _ int) {
	l.relay(protocol.RunEvent{Type: protocol.EventLog, Text: line})
}
