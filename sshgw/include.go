package sshgw

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/rpc/protocol"
)

// special are the characters that some version of ssh reads in its own way in an Include.
// The path is a glob there, so a wildcard stands for each.
var special = regexp.MustCompile(`[%$"\\*\[]`)

func (g *Gateway) includeLine() string {
	return `Include "` + special.ReplaceAllString(g.file(configFile), "?") + `"`
}

var blockStart = regexp.MustCompile(`(?i)^\s*(host|match)[\s=]`)

// withoutInclude also reports whether the line stood where it holds for every host.
func (g *Gateway) withoutInclude(text string) (rest string, effective bool) {
	inBlock := false
	for line := range strings.Lines(text) {
		if inBlock = inBlock || blockStart.MatchString(line); strings.TrimSpace(line) == g.includeLine() {
			effective = effective || !inBlock
		} else {
			rest += line
		}
	}
	return rest, effective
}

func userConfig(home string) string { return filepath.Join(home, ".ssh", "config") }

func (g *Gateway) isIncluded(home string) bool {
	text, _ := os.ReadFile(userConfig(home)) // what cannot be read includes nothing
	_, effective := g.withoutInclude(string(text))
	return effective
}

// Include adds the line that reads berth's config to the user's own, or takes it out. It goes
// first: ssh takes the first value of each option, and a line in a block holds only there.
func (g *Gateway) Include(home string, wanted bool) (protocol.SSHInstallResult, error) {
	result := protocol.SSHInstallResult{File: userConfig(home), Line: g.includeLine()}
	if !filepath.IsAbs(home) {
		return result, protocol.Errorf(protocol.KindUnavailable, "HOME is not set, so your SSH config cannot be found")
	}
	if _, err := g.ClientConfig(); err != nil && wanted {
		return result, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	old, err := os.ReadFile(result.File)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		text, effective := g.withoutInclude(string(old))
		if wanted {
			text = result.Line + "\n" + text
		}
		if result.Changed = text != string(old) && (!wanted || !effective); !result.Changed {
			return result, nil
		}
		err = rewrite(result.File, text)
	}
	if err == nil {
		return result, nil
	}
	hint := "put this at its top yourself: %s"
	if !wanted {
		hint = "take this out yourself: %s"
	}
	return result, protocol.Errorf(protocol.KindPermissionDenied, "cannot change %s: %v", result.File, err).WithHint(hint, result.Line)
}

// rewrite keeps a file's mode, and a link to it.
func rewrite(path, text string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), atomicwriter.WriteFile(path, []byte(text), 0o600))
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	switch {
	case err != nil:
		return err
	case info.Mode()&0o200 == 0:
		return errors.New("it is read-only")
	}
	return atomicwriter.WriteFile(target, []byte(text), info.Mode().Perm())
}
