package usergit

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// usualConfigHome is how scripts, such as husky's, name ~/.config.
const usualConfigHome = "${XDG_CONFIG_HOME:-$HOME/.config}"

// compareHomePaths finds the files in the user's home that the hooks of the i-th repository name, and that the sandbox lacks.
// berth does not copy them unasked, since a hook is as likely to read a token there as a script.
func (s *Setup) compareHomePaths(ctx context.Context, i int) {
	home, r := s.Caller.Env.Get("HOME"), s.Repos[i]
	pathInHome := regexp.MustCompile(`(~|\$HOME"?|\$\{HOME\}"?|` + regexp.QuoteMeta(home) + `)((?:/[\w.@+-]+)+)`)
	hooks := s.readHooks(withScripts(s.hooksDir(i)))
	for _, hook := range slices.Sorted(maps.Keys(hooks)) {
		if bytes.ContainsRune(hooks[hook].Content, 0) {
			continue
		}
		text := strings.ReplaceAll(string(hooks[hook].Content), usualConfigHome, "~/.config")
		for _, found := range pathInHome.FindAllStringSubmatch(text, -1) {
			onHost, inside, hint := filepath.Join(home, found[2]), inHome(found[2]), fmt.Sprintf("dotfiles = [%q] copies it", "~"+found[2])
			if found[1] == home {
				inside, hint = onHost, fmt.Sprintf("mounts = [%q] shows it", onHost+":ro")
			}
			if info, err := os.Stat(onHost); err == nil && info.Mode().IsRegular() && !s.exists(ctx, inside) {
				s.leaveOut("git hooks", fmt.Sprintf("a hook of %s refers to ~%s, which the sandbox lacks", r.Tree, found[2]), hint)
			}
		}
	}
}
