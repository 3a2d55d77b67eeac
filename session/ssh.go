package session

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const (
	agentVariable = "SSH_AUTH_SOCK"
	// agentSocket is where a sandbox finds the agent that it is lent.
	agentSocket = "/tmp/.berth-ssh-agent"
)

// SSHHost is the sandbox's name for ssh.
func (s *Sandbox) SSHHost() string { return sshHost(s.snapshot()) }

// LendsAgent reports whether the sandbox may use the user's SSH agent.
func (s *Sandbox) LendsAgent() bool { return s.snapshot().SSHAgent != "" }

// CatchUp brings in the commits made in the host's worktree. One that built on a stale tip would part the two sides.
func (s *Sandbox) CatchUp(ctx context.Context) { s.catchUp(ctx, s.connected()) }

// followAgent takes the caller's agent in place of one that has gone, as it does at a logout.
func (s *Sandbox) followAgent(caller Caller) {
	old, now := s.snapshot().SSHAgent, caller.env.Get(agentVariable)
	if old == "" || now == "" || now == old {
		return
	}
	if _, err := os.Stat(old); err != nil {
		s.logFailure("note the SSH agent", s.amend(func(r *store.Record) { r.SSHAgent = now }))
	}
}

// The editors that open a remote folder from the command line, in the order of looking for them.
var (
	codeEditors = []string{"code", "cursor", "windsurf", "codium", "code-insiders", "code-oss", "kiro", "positron", "antigravity"}
	zedEditors  = []string{"zed", "zeditor", "zed-editor"}
)

// EditorCommand returns what opens the workspace in an editor. It is nil for one that must be told by hand.
func (s *Sandbox) EditorCommand(_ context.Context, caller Caller, params protocol.EditorParams) ([]string, error) {
	record := s.snapshot()
	file, _, err := s.registry.loadConfig(caller, "editor")
	if err != nil {
		return nil, err
	}
	editor := cmp.Or(params.Editor, file.Editor)
	switch {
	case params.Local && record.HostPath == "":
		return nil, protocol.Errorf(protocol.KindUnsupported, "%s has no files on the host", record.Name).WithHint("open it without --local")
	case !params.Local && slices.Contains([]string{"jetbrains", "gateway"}, strings.ToLower(editor)):
		return nil, nil
	case !params.Local && editor != "" && !slices.Contains(slices.Concat(codeEditors, zedEditors), filepath.Base(editor)):
		return nil, errChoice("remote editor", editor, slices.Concat(codeEditors, zedEditors, []string{"jetbrains"}))
	}
	program, err := s.registry.findEditor(caller, editor)
	switch {
	case err != nil:
		return nil, err
	case params.Local:
		return []string{program, record.HostPath}, nil
	case slices.Contains(zedEditors, filepath.Base(program)):
		return []string{program, (&url.URL{Scheme: "ssh", Host: sshHost(record), Path: record.Workspace}).String()}, nil
	default:
		// Unlike --remote, this does not take a folder with a dot in its name for a file.
		return []string{program, "--folder-uri", (&url.URL{Scheme: "vscode-remote", Host: "ssh-remote+" + sshHost(record), Path: record.Workspace}).String()}, nil
	}
}

func (r *Registry) findEditor(caller Caller, named string) (string, error) {
	if strings.Contains(named, "/") {
		return r.editorAt(caller, named)
	}
	if named != "" {
		return r.LookPath(caller, named)
	}
	editors := slices.Concat(codeEditors, zedEditors)
	if caller.env.Get("TERM_PROGRAM") == "zed" {
		editors = slices.Concat(zedEditors, codeEditors)
	}
	for _, name := range editors {
		if program, err := r.LookPath(caller, name); err == nil {
			return program, nil
		}
	}
	return "", protocol.Errorf(protocol.KindUnavailable, "neither VS Code, a fork of it, nor Zed is on the PATH").
		WithHint("name its program with --editor, or use --editor jetbrains")
}

// editorAt checks a path as LookPath checks what it finds.
func (r *Registry) editorAt(caller Caller, path string) (string, error) {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		path = filepath.Join(caller.env.Get("HOME"), rest)
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(caller.dir, path)
	}
	caller.env = caller.env.With("PATH=" + filepath.Dir(path))
	program, err := r.LookPath(caller, filepath.Base(path))
	if err != nil {
		return "", protocol.Errorf(protocol.KindUnavailable, "%s is not a program, or a sandbox can write it", path).
			WithHint("name one outside the directories that sandboxes can write")
	}
	return program, nil
}
