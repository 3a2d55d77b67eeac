package cli

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// pathInside turns a path as the user typed it into the protocol's. In the project or the sandbox's worktree it starts at
// the current directory, as for git. The user's home stands for the sandbox's, since the shell has expanded a ~.
func pathInside(sandbox protocol.Sandbox, name string) string {
	if name == "" || name == "~" || strings.HasPrefix(name, "~/") || backends.Within(name, sandbox.Workspace) {
		return name
	}
	tops := []string{sandbox.HostPath}
	if sandbox.Checkout != protocol.CheckoutMountless {
		tops = append(tops, sandbox.Project)
	}
	dir, _ := os.Getwd() // without it, a path starts at the workspace
	dir, _ = filepath.EvalSymlinks(dir)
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
