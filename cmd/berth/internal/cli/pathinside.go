package cli

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// pathsInside is pathInside for the paths of one command.
func (c *cli) pathsInside(ctx context.Context, host *client.Client, name string, typed []string) (paths []string, err error) {
	if len(typed) == 0 {
		return nil, nil
	}
	if slices.Contains(typed, "") {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a path is empty").WithHint(`":/" is the whole workspace`)
	}
	sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: name})
	if err != nil {
		return nil, err
	}
	dir, _ := filepath.Abs(c.dir) // without it, a path starts at the workspace
	dir, _ = filepath.EvalSymlinks(dir)
	for _, name := range typed {
		paths = append(paths, pathInside(sandbox, dir, name))
	}
	return paths, nil
}

// pathInside turns a path as the user typed it in dir into the protocol's. In a work tree of the project it starts at dir, or
// with ":/" at the top, as for git. The user's home stands for the sandbox's, since the shell has expanded a ~.
func pathInside(sandbox protocol.Sandbox, dir, name string) string {
	if fromTop, found := strings.CutPrefix(name, ":/"); found {
		return filepath.Clean(fromTop)
	}
	if name == "~" || strings.HasPrefix(name, "~/") {
		return name
	}
	tops := []string{sandbox.HostPath}
	if sandbox.Checkout != protocol.CheckoutMountless {
		tops = append(tops, linkedWorktreeAt(dir), sandbox.Project)
	}
	if backends.Within(name, sandbox.Workspace) {
		tops = []string{sandbox.Workspace}
	}
	for _, top := range tops {
		switch {
		case top == "":
		case backends.Within(name, top):
			return filepath.Join(".", name[len(top):])
		case !filepath.IsAbs(name) && backends.Within(dir, top):
			return filepath.Join(".", dir[len(top):], name)
		}
	}
	if home, err := os.UserHomeDir(); err == nil && home != "/" && backends.Within(name, home) {
		return "~" + name[len(home):]
	}
	return name
}

// linkedWorktreeAt returns the top of the innermost one that holds dir, or "".
func linkedWorktreeAt(dir string) string {
	for ; len(dir) > 1; dir = filepath.Dir(dir) {
		name := filepath.Join(dir, ".git")
		info, err := os.Stat(name)
		if err == nil && !info.Mode().IsRegular() {
			return ""
		}
		// A submodule has such a file too, which leads to a directory in "modules".
		if pointer, _ := os.ReadFile(name); filepath.Base(filepath.Dir(string(pointer))) == "worktrees" {
			return dir
		}
	}
	return ""
}
