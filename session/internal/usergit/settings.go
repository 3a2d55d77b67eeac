package usergit

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/shell"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// Only settings that are known to be about the work are carried, since any other may be a tool's credential.
var (
	carried = lazy.Regexp(`^(add|advice|alias|am|apply|author|blame|checkout|clean|color|column|commit|committer|completion|` +
		`diff|difftool|fetch|filter|format|gitflow|grep|help|hook|hooks|i18n|interactive|log|mailmap|merge|mergetool|notes|pager|pretty|` +
		`pull|push|rebase|rerere|revert|sequence|stash|status|tag|trailer|url|versionsort)\.|` +
		`^(user\.(name|email|useconfigonly)|init\.defaultbranch|submodule\.(recurse|fetchjobs)|remote\.(pushdefault|.*\.(prune|push|tagopt))|` +
		`branch\.(sort|autosetup\w+|.*\.(rebase|pushremote|mergeoptions))|` +
		`core\.(abbrev|attributesfile|autocrlf|checkroundtripencoding|commentchar|commentstring|editor|eol|hookspath|pager|quotepath|` +
		`safecrlf|whitespace))$`)
	// notCarried are those among them that need the user's keys, that run in a script instead, or that are for other sandboxes.
	notCarried = lazy.Regexp(`\.(gpgsign|forcesignannotated|verifysignatures|showsignature)$|` +
		`^filter\..*\.(clean|smudge|process|required)$|^remote\.berth-`)
	// programKey matches the settings that name a program without which git would fail.
	programKey = lazy.Regexp(`^(core\.(editor|pager)|sequence\.editor|pager\..*|interactive\.difffilter|diff\.external|` +
		`diff\..*\.(command|textconv)|merge\..*\.driver)$`)
	fileKey = lazy.Regexp(`^(core\.attributesfile|commit\.template|blame\.ignorerevsfile|diff\.orderfile|mailmap\.file|` +
		`format\.signaturefile)$`)
	// credential matches the ways in which a command is handed one.
	credential = lazy.Regexp(`(?i)authorization:|bearer\s|(token|passw(or)?d|secret|api[-_]?key)["']?\s*[=:]\s*["']?[\w+/-]|` +
		`--[\w-]*(token|password|secret|key)\s+["']?[\w+/]|\s(-u|--user)[\s=]*\S+:\S|sshpass|hooks\.slack\.com|/webhooks?/`)
	// waitsForWindow matches an editor that opens one.
	waitsForWindow = lazy.Regexp(`\s(--wait|-w|--block)\b`)
	switchValue    = lazy.Regexp(`(?i)^(true|false|yes|no|on|off|0|1|)$`)
)

// holdsSecret judges by the name of a setting and the form of its value.
func holdsSecret(name, value string) bool {
	isNamedSo := name != "key" && redact.NamesSecret(name) // a trailer has a key
	return !switchValue().MatchString(value) &&
		(isNamedSo || redact.Text(value) != value || redact.HoldsSecret(value) || credential().MatchString(value))
}

// scope is the settings of one repository, or the user's personal ones if repo is nil.
type scope struct {
	*Setup
	settings git.Settings
	// dir is where its files go.
	dir  string
	repo *Repo
}

// carry returns the config file for a scope. That of a repository has only what the sandbox does not get in another way.
func (s *Setup) carry(ctx context.Context, in scope) (config git.Config) {
	settings := in.settings
	if in.repo == nil && settings.Config().Get("core.attributesfile") == "" {
		settings = append(git.Settings{{Key: "core.attributesfile", Value: s.configHome() + "/git/attributes"}}, settings...)
	}
	for _, setting := range settings {
		if in.repo != nil && !setting.Local && slices.Contains(s.Personal, setting) {
			continue
		}
		key, value, ok := in.translate(ctx, setting)
		if isThere := s.Shared && setting.Local && value == setting.Value; ok && !isThere {
			config = append(config, [2]string{key, value})
		}
	}
	config = slices.Concat(config, in.filters(ctx), in.signing(ctx), in.linkedHooks())
	if rules, _ := settings.Last("core.excludesfile"); rules.Local && s.Shared && !s.isInTree(in.hostPath(rules.Value)) {
		config = append(config, [2]string{rules.Key, inHome(IgnoreFile)})
	}
	if in.repo != nil && s.ReadOnlyConfig {
		// Git would fail to switch to a remote's branch, since it could not note that as the upstream.
		config = append(config, [2]string{"branch.autosetupmerge", "false"})
	}
	return config
}

func (s *Setup) configHome() string {
	if dir := s.Caller.Env.Get("XDG_CONFIG_HOME"); dir != "" {
		return dir
	}
	return s.Caller.Env.Get("HOME") + "/.config"
}

// translate returns a setting as the sandbox gets it, if it does.
func (in scope) translate(ctx context.Context, setting git.Setting) (key, value string, ok bool) {
	key, value = setting.Key, setting.Value
	section, subsection, name := git.SplitKey(key)
	switch {
	case !carried().MatchString(key) || notCarried().MatchString(key) || in.lacksProgram(ctx, setting):
		return "", "", false
	case section == "url":
		// Without the agent, a rule that turns HTTPS into SSH would only break what package managers fetch.
		toSSH := sshHostOf(subsection) != "" && strings.HasPrefix(value, "http")
		key, value = "url."+git.WithoutCredentials(subsection)+"."+name, git.WithoutCredentials(value)
		return key, value, !toSSH || in.SSHAgent != ""
	case key == "core.hookspath":
		value, ok = in.carryHooksPath(setting)
		return key, value, ok
	case fileKey().MatchString(key):
		value, ok = in.carryFile(ctx, setting)
		return key, value, ok
	case holdsSecret(name, value):
		if !in.Shared || !setting.Local {
			in.leaveOut("git settings", key+" is left out, since it seems to hold a secret",
				"have it read the secret from a variable, and run `berth recreate "+in.Name+"`")
		}
		return "", "", false
	case programKey().MatchString(key) && !switchValue().MatchString(value):
		value = in.relocate(value)
		return key, value, !git.Encrypts(subsection) && !waitsForWindow().MatchString(value) && in.canRun(ctx, key, value)
	}
	return key, in.relocate(value), true
}

// programNames has, by section, the setting without which git refuses the others of a hook or a merge driver.
var programNames = map[string]string{"hook": "command", "merge": "driver"}

func (in scope) lacksProgram(ctx context.Context, setting git.Setting) bool {
	section, subsection, _ := git.SplitKey(setting.Key)
	program, isSet := in.settings.Last(section + "." + subsection + "." + programNames[section])
	if !isSet || program.Key == setting.Key {
		return false
	}
	_, _, isCarried := in.translate(ctx, program)
	return !isCarried
}

// hostPath is the file that git on the host takes a value for, or "" for a relative one outside any repository.
func (in scope) hostPath(value string) string {
	switch rest, inHome := strings.CutPrefix(value, "~/"); {
	case inHome:
		return filepath.Join(in.Caller.Env.Get("HOME"), rest)
	case filepath.IsAbs(value):
		return filepath.Clean(value)
	case in.repo != nil:
		return filepath.Join(in.repo.Tree, value)
	}
	return ""
}

// isOwn reports whether a setting is the user's own, and so may name a file of theirs. A sandbox could name any.
func (in scope) isOwn(setting git.Setting) bool {
	return setting.File == "" || in.Caller.Trusts(setting.File) || setting.Local && in.repo.CheckConfig() == nil
}

// carryFile returns the path inside of the file that a setting names. Of one that git tracks, the sandbox has its own.
func (in scope) carryFile(ctx context.Context, setting git.Setting) (string, bool) {
	name := in.hostPath(setting.Value)
	if name == "" || setting.Value == "" {
		return setting.Value, true
	}
	if in.repo != nil {
		if below, inTree := in.repo.below(name); inTree && (in.Shared || in.repo.tracked(ctx, below)[below]) {
			return below, true
		}
	}
	if link := in.linkInTree(name); link != "" {
		in.leaveOut("git settings", setting.Key+" is left out, since it goes through the link "+link+" in your tree",
			"name the file by its real path, and run `"+in.recreateHint()+"`")
		return "", false
	}
	file, ok := in.read(in.resolve(name))
	if !ok || !in.isOwn(setting) {
		return "", false
	}
	// A setting may be given several times.
	inside := fmt.Sprint(in.dir, "/", setting.Key, "-", len(in.files))
	in.files[inside] = file
	return inside, true
}

// words splits a command as a shell does. It is empty for anything but a plain one.
func words(command string) []string {
	fields, _ := shell.Fields(command, func(string) string { return "" })
	return fields
}

// programOf returns the first word of a command.
func programOf(command string) string {
	first, _, _ := strings.Cut(strings.TrimSpace(command), " ")
	if fields := words(command); len(fields) > 0 {
		return fields[0]
	}
	return first
}

// has reports whether the sandbox has a program. One in the work tree may not be there until set-up has run, and so counts.
func (s *Setup) has(ctx context.Context, program string) bool {
	if strings.HasPrefix(program, Dir) || strings.Contains(program, "/") && !filepath.IsAbs(program) && program[0] != '~' {
		return true
	}
	if _, asked := s.found[program]; !asked {
		s.found[program], _, _ = s.Guest.Probe(ctx, guest.Command{Args: []string{expandHome(program)}, Dir: "/"})
	}
	return s.found[program]
}

func (s *Setup) canRun(ctx context.Context, key, command string) bool {
	program := programOf(command)
	if program == ":" || s.has(ctx, program) {
		return true
	}
	s.leaveOut("git settings", fmt.Sprintf("%s is left out, since the sandbox has no %s", key, program), s.installHint(program))
	return false
}

func (s *Setup) installHint(program string) string {
	hint := "put " + filepath.Base(program) + " on your PATH or in the image"
	if strings.Contains(program, "/") {
		hint += ", name it without a directory in your git config"
	}
	return hint + ", and run `" + s.recreateHint() + "`"
}

// expandHome does what a shell in the sandbox does with a leading tilde.
func expandHome(program string) string {
	if rest, found := strings.CutPrefix(program, "~/"); found {
		return inHome(rest)
	}
	return program
}
