package hostguard

import (
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

// The editors that open a remote folder from the command line, in the order of looking for them.
var (
	codeEditors = []string{"code", "cursor", "windsurf", "codium", "code-insiders", "code-oss", "kiro", "positron", "antigravity"}
	zedEditors  = []string{"zed", "zeditor", "zed-editor"}
)

// EditorCommand returns the command that opens a sandbox's workspace in params.Editor, or else in one that is installed.
// It is nil for an editor that cannot be started on a remote folder from the command line.
func (g Guard) EditorCommand(caller Caller, params protocol.EditorParams, record store.Record, sshHost string) ([]string, error) {
	editor := params.Editor
	switch {
	case params.Local && record.HostPath == "":
		return nil, protocol.Errorf(protocol.KindUnsupported, "%s has no files on the host", record.Name).WithHint("open it without --local")
	case !params.Local && slices.Contains([]string{"jetbrains", "gateway"}, strings.ToLower(editor)):
		return nil, nil
	case !params.Local && editor != "" && !slices.Contains(slices.Concat(codeEditors, zedEditors), filepath.Base(editor)):
		return nil, config.ErrChoice("remote editor", editor, slices.Concat(codeEditors, zedEditors, []string{"jetbrains"}))
	}
	program, err := g.findEditor(caller, editor)
	switch {
	case err != nil:
		return nil, err
	case params.Local:
		return []string{program, record.HostPath}, nil
	case slices.Contains(zedEditors, filepath.Base(program)):
		return []string{program, (&url.URL{Scheme: "ssh", Host: sshHost, Path: record.Workspace}).String()}, nil
	default:
		// Unlike --remote, this does not take a folder with a dot in its name for a file.
		folder := url.URL{Scheme: "vscode-remote", Host: "ssh-remote+" + sshHost, Path: record.Workspace}
		return []string{program, "--folder-uri", folder.String()}, nil
	}
}

func (g Guard) findEditor(caller Caller, named string) (string, error) {
	if strings.Contains(named, "/") {
		return g.editorAt(caller, named)
	}
	if named != "" {
		return g.LookPath(caller, named)
	}
	editors := slices.Concat(codeEditors, zedEditors)
	if caller.Env.Get("TERM_PROGRAM") == "zed" {
		editors = slices.Concat(zedEditors, codeEditors)
	}
	for _, name := range editors {
		if program, err := g.LookPath(caller, name); err == nil {
			return program, nil
		}
	}
	return "", protocol.Errorf(protocol.KindUnavailable, "neither VS Code, a fork of it, nor Zed is on the PATH").
		WithHint("name its program with --editor, or use --editor jetbrains")
}

// editorAt checks a path as LookPath checks what it finds.
func (g Guard) editorAt(caller Caller, path string) (string, error) {
	path = filepath.Clean(caller.Absolute(path))
	caller.Env = caller.Env.With("PATH=" + filepath.Dir(path))
	program, err := g.LookPath(caller, filepath.Base(path))
	if err != nil {
		return "", protocol.Errorf(protocol.KindUnavailable, "%s is not a program, or a sandbox can write it", path).
			WithHint("name one outside the directories that sandboxes can write")
	}
	return program, nil
}
