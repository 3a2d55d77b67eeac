package usergit

import (
	"context"
	"slices"
	"strings"
)

const (
	// IgnoreFile is where, in the sandbox's home, git looks for the user's own ignore rules.
	IgnoreFile = ".config/git/ignore"
	// EndOfUsersRules follows those in that file. The rules after it are berth's and the sandbox's.
	EndOfUsersRules = "# berth replaces the rules above with the user's when it recreates the sandbox.\n"
)

// HostIgnoreFile returns the file of the user's own ignore rules, as it is in their first repository.
func (s *Setup) HostIgnoreFile() string {
	in := scope{Setup: s, settings: s.Personal}
	if len(s.Repos) > 0 {
		in.settings, in.repo = s.Repos[0].Settings, &s.Repos[0]
	}
	// A config that a sandbox may have written could name any of the user's files.
	if setting, isSet := in.settings.Last("core.excludesfile"); isSet && in.isOwn(setting) {
		return in.hostPath(setting.Value)
	}
	return s.configHome() + "/git/ignore"
}

// updatedIgnoreFile returns IgnoreFile with the user's present rules, unless it has them or cannot be read whole.
func (s *Setup) updatedIgnoreFile(ctx context.Context) (text string, differs bool) {
	var rules string
	if name := s.HostIgnoreFile(); name != "" && s.linkInTree(name) == "" {
		file, _ := s.read(s.resolve(name)) // git too takes a file that it cannot read for an empty one
		rules = string(file.Content)
	}
	if rules != "" && !strings.HasSuffix(rules, "\n") {
		rules += "\n"
	}
	text, isWhole := s.readInHome(ctx, IgnoreFile)
	given, own, found := strings.Cut(text, EndOfUsersRules)
	if found {
		return rules + EndOfUsersRules + own, isWhole && given != rules
	}
	// The file is new, or a dotfile, or from a release that did not mark the user's rules.
	isMissing := func(rule string) bool { return !slices.Contains(strings.Fields(text), rule) }
	return rules + EndOfUsersRules + text, isWhole && slices.ContainsFunc(strings.Fields(rules), isMissing)
}
