package toolconfig

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// plainVersion matches a version or a tool's name. Some managers also take a path there, and run what it leads to.
const plainVersion = `^(lts/)?[\w@^~<>=*+ -][\w@^~<>=*+. -]*$`

// VersionFiles returns, by name, the files that choose the versions of tools in a tree: its own, tracked or not, and those of
// the directories above it and of the home. They have nothing in them but names and versions.
func VersionFiles(host backends.Caller, tree string, hide []string) map[string]string {
	files := map[string]string{}
	for _, m := range toolchain.Table {
		for _, file := range m.VersionFiles {
			if text := versionsIn(host, tree, dirsAbove(host, tree), hide, file); text != "" {
				files[file.Name] = text
			}
		}
	}
	return files
}

// dirsAbove returns those above a tree, from the nearest, and the home.
func dirsAbove(host backends.Caller, tree string) (dirs []string) {
	for dir := tree; filepath.IsAbs(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		dirs = append(dirs, filepath.Dir(dir))
	}
	if home := host.Env.Get("HOME"); filepath.IsAbs(home) && home != tree && !slices.Contains(dirs, home) {
		dirs = append(dirs, home)
	}
	return dirs
}

// carryVersions puts a manager's version files in the sandbox's home, if it looks there and the user has it.
func (r *reader) carryVersions(m toolchain.Manager) {
	if !m.VersionsInHome || !r.HostTools {
		return
	}
	if _, err := os.Stat(toolchain.Locate(m.Root.Place, r.Host.Env)); err != nil {
		return
	}
	above := dirsAbove(r.Host, r.Tree)
	for _, versions := range m.VersionFiles {
		file := File{Path: versions.Name, Text: versionsIn(r.Host, "", above, r.Hide, versions)}
		if all := versionsIn(r.Host, r.Tree, above, r.Hide, versions); all != file.Text {
			file.InProject, file.WithProject = versions.Name, all
		}
		if file.Text != "" || file.WithProject != "" {
			r.Files = append(r.Files, file)
		}
	}
}

func isVersionFile(name string) bool {
	return slices.ContainsFunc(toolchain.Table, func(m toolchain.Manager) bool {
		return slices.ContainsFunc(m.VersionFiles, func(file toolchain.VersionFile) bool { return file.Name == name })
	})
}

// versionsIn goes up from the tree, which may be "". A file with one version is taken from the nearest; others add up, tool by tool.
func versionsIn(host backends.Caller, tree string, above, hide []string, file toolchain.VersionFile) string {
	var all table
	for _, dir := range append([]string{tree}, above...) {
		if dir == "" {
			continue
		}
		data, err := readInTree(dir, file.Name, hide)
		// Above the project, the user's link into a repository of dotfiles may be followed.
		if path := filepath.Join(dir, file.Name); err != nil && dir != tree && host.Trusts(path) {
			data, err = (&reader{Request: Request{Host: host}}).readTrusted(path)
		}
		if err != nil {
			continue
		}
		if file.Format == toolchain.Words && file.Name != ".tool-versions" {
			return plainLines(string(data))
		}
		t, _ := parse(file.Format, data) // the manager will complain of it
		kept, _ := filter(setting{value: t}, func(s setting) any {
			text, _ := s.value.(string)
			if file.Keep != "" && !matches(file.Keep, s.path()) || !matches(plainVersion, text) || !matches(plainVersion, s.key()) {
				return nil
			}
			return text
		}).(table)
		all = merge(kept, all).(table)
	}
	if len(all) == 0 {
		return ""
	}
	text, _ := render(file.Format, all) // tables of plain words can be written in any format
	return text
}

// plainLines keeps the order, in which pyenv tries the versions.
func plainLines(text string) (kept string) {
	for line := range strings.Lines(string(protocol.DecodeText([]byte(text)))) {
		if line = strings.TrimSpace(line); matches(plainVersion, line) && !strings.Contains(line, "=") {
			kept += line + "\n"
		}
	}
	return kept
}
