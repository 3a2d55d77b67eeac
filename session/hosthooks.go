package session

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/lazy"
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
		h.scripts = append(h.scripts, scriptsOf(hook.Run, caller.dir, caller.hookSurroundings())...)
	}
	return h
}

var (
	// shellToken is a word, or a sign after which a command or an output file comes.
	shellToken  = lazy.Regexp(`[;&|(>\n\x60]|(?:"[^"]*"|'[^']*'|[^\s;&|()<>"'\x60])+`)
	scriptName  = lazy.Regexp(`\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php)$`)
	interpreter = lazy.Regexp(`^(.*/)?(\.|source|(ba|da|z|k|fi)?sh|python[\d.]*|node|ruby|perl|php)$`)
	// preamble matches what may stand before a program's name.
	preamble = lazy.Regexp(`^(\w+=.*|if|then|elif|else|while|until|do|!|\{|exec|env|nohup|time|sudo)$`)
)

// scriptsOf finds the programs and scripts that a host hook names by a path. One that is in a place to be run
// counts whatever is there now, since a sandbox that can write it also chooses its mode, its type and when it exists.
func scriptsOf(command, dir string, env protocol.Env) (scripts []protocol.FileText) {
	// program is that of the simple command so far, or "" before it. After any other word that it gets, it is "-".
	program := ""
	for _, token := range shellToken().FindAllString(command, -1) {
		if len(token) == 1 && strings.ContainsAny(token, ";&|(>\n`") {
			if program = ""; token == ">" {
				program = "-"
			}
			continue
		}
		word := os.Expand(strings.NewReplacer(`"`, "", "'", "").Replace(token), env.Get)
		name, runs := filepath.Clean(Caller{env: env}.absolute(word, dir)), false
		switch {
		case program == "" && preamble().MatchString(word):
		case program == "":
			program, runs = word, strings.Contains(word, "/")
		case program == "cd":
			dir = name
		case program == "-c":
			scripts, program = append(scripts, scriptsOf(strings.Trim(token, `"'`), dir, env)...), "-"
		case !interpreter().MatchString(program):
		case word == "-c" && strings.HasSuffix(program, "sh"):
			program = word
		case word == "-c" || word == "-m" || word == "-e" && !strings.HasSuffix(program, "sh"):
			program = "-"
		case !strings.HasPrefix(word, "-"):
			program, runs = "-", true
		}
		if info, err := os.Stat(name); runs || err == nil && !info.IsDir() && (info.Mode()&0o111 != 0 || scriptName().MatchString(name)) {
			scripts = append(scripts, protocol.FileText{Path: name, Text: scriptText(name)})
		}
	}
	return scripts
}

// hookSurroundings is the environment of a host hook, as far as it is known without a sandbox.
func (c Caller) hookSurroundings() protocol.Env {
	return c.env.With(projectVariable+"="+c.dir, "PWD="+c.dir)
}

// scriptText stands for the whole file, also where that is long or is no text.
func scriptText(name string) string {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Sprintf("(%v)", errors.Unwrap(err))
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "(not a regular file)"
	}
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
	env := h.caller.hookSurroundings().With(hookEnv(h.kind, record)...).With(more...).
		With("BERTH_HOST_PATH="+record.HostPath, "PATH="+host.SafePath(), "PWD="+dir)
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
		// A sandbox can make a missing one if it can write the nearest directory that is there.
		place := script.Path
		for _, err := os.Lstat(place); err != nil && place != "/"; _, err = os.Lstat(place) {
			place = filepath.Dir(place)
		}
		if !host.Trusts(place) {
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
