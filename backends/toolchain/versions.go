package toolchain

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// Versions returns text that changes with the version of any tool in the table that a user with that environment runs in a tree.
// It goes by the tools' files, since asking each would take longer than a create. For a shim it takes what the shim chooses by.
func Versions(env protocol.Env, tree string) string {
	out := &strings.Builder{}
	describe := func(name string) {
		resolved, _, _ := backends.Trace(name) // one that leads nowhere is described as such
		if info, err := os.Stat(resolved); err == nil && !info.IsDir() {
			fmt.Fprintln(out, resolved, info.Size(), info.ModTime().UnixNano())
		} else {
			fmt.Fprintln(out, resolved)
		}
	}
	var dirs []string
	for _, dir := range slices.Concat(filepath.SplitList(env.Get("PATH")), fallbackPath) {
		// The project's own programs come and go with its dependencies.
		if filepath.IsAbs(dir) && !slices.Contains(dirs, dir) && !IsWindowsDrive(dir) && !backends.Within(dir, tree) {
			dirs = append(dirs, dir)
		}
	}
	for _, m := range Table {
		root, isInUse := Locate(m.Root.Place, env), false
		for program := range strings.FieldsSeq(m.Programs) {
			i := slices.IndexFunc(dirs, func(dir string) bool { return IsProgram(filepath.Join(dir, program)) })
			if i >= 0 && filepath.Base(dirs[i]) != "shims" {
				describe(filepath.Join(dirs[i], program))
			}
			isInUse = isInUse || i >= 0
		}
		if root != "" && (isInUse || slices.ContainsFunc(dirs, func(dir string) bool { return backends.Within(dir, root) })) {
			for _, part := range (ShownRoot{Path: root, Manager: m.Name}).Parts() {
				// A manager may write the same shims again for each new shell.
				if !strings.HasPrefix(part, "shims/") {
					describe(filepath.Join(root, part))
				}
			}
			if m.ChosenFor != nil {
				fmt.Fprintln(out, m.ChosenFor(root, tree))
			}
		}
		for _, entry := range env.With() {
			if name, _, _ := strings.Cut(entry, "="); name != m.ShellLink && Matches(m.Locators, name) {
				fmt.Fprintln(out, entry)
			}
		}
	}
	describe(filepath.Join(tree, ".venv/bin/python"))
	fmt.Fprintln(out, env.Get("VIRTUAL_ENV"))
	return out.String()
}
