// Package usergit makes git in a sandbox behave as the user's own does: it brings their settings, filters, hooks, signing key and
// SSH host aliases, and none of their credentials. All of it is copied, and nothing ever comes back.
//
// The settings lie in Dir, which no checkpoint holds. They are written anew for every instance, and ~/.gitconfig includes them.
package usergit

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const (
	// Dir is inside the sandbox.
	Dir = guest.OwnDir + "/git"

	globalConfig, sshConfig = Dir + "/config", Dir + "/ssh_config"
	// overrides beat the config of the user's own repository, which a shared sandbox reads as it is.
	overrides = Dir + "/overrides"
)

// SharedEnv is what the commands of a sandbox that shares the user's repository need.
var SharedEnv = protocol.Env{"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=include.path", "GIT_CONFIG_VALUE_0=" + overrides}

// Preamble is the start of ~/.gitconfig. Whoever a mount shows as the owner, every repository in a sandbox is its user's.
var Preamble = git.Config{{"safe.directory", "*"}, {"include.path", globalConfig}}

// Repo is a repository of the user's that the sandbox has, or has a copy of.
type Repo struct {
	Host *git.Host
	// Tree and GitDir are the user's, and Settings are those that hold there.
	Tree, GitDir string
	Settings     git.Settings
	// InsideTree and InsideGitDir are the sandbox's.
	InsideTree, InsideGitDir string
	// CheckConfig fails if a sandbox may have written the repository's own config.
	CheckConfig func() error
}

// Access is what a sandbox's instance may and may not have of the host.
type Access struct {
	// Secret are the host paths of which nothing may be copied.
	Secret []string
	// SSHAgent is the socket of the user's agent, if that is lent.
	SSHAgent string
	// IsHidden reports whether a path, relative to its work tree, must stay out.
	IsHidden func(name string) bool
	// ReadOnlyConfig says that the repository which it shares has the git guard.
	ReadOnlyConfig bool
}

// Sandbox is a running sandbox, beside what the user has on the host.
type Sandbox struct {
	Access
	Name   string
	Caller backends.Caller
	Guest  *guest.Client
	// Personal are the user's settings that belong to no one repository.
	Personal git.Settings
	Repos    []Repo
	// URLs are those that the sandbox has cloned by itself.
	URLs []string
	// Shared says that Repos are the user's own, and no copies.
	Shared bool
	// Given is from the last Update.
	Given Digests
}

// Setup is what git in a sandbox is to have. Working it out changes nothing.
type Setup struct {
	*Sandbox
	// Filters are those that run inside. Smudging are those of them that also change a file as it is checked out.
	Filters, Smudging []string

	files Files
	// linked says of a link in Dir, by its path, where it leads. It is made only if something names it.
	linked map[string]string
	// leftOut are the user's settings that cannot hold inside.
	leftOut []protocol.Check
	// unfollowed are the links in work trees behind which no hooks were read.
	unfollowed []string
	hosts      []sshHost
	// found remembers which programs the sandbox has.
	found map[string]bool
	// cleaners has the program of each filter that is carried.
	cleaners map[string]string
}

// Plan works it out.
func (b *Sandbox) Plan(ctx context.Context) *Setup {
	s := &Setup{Sandbox: b, files: Files{}, linked: map[string]string{}, found: map[string]bool{}, cleaners: map[string]string{}}
	resolved := make(chan []sshHost, 1)
	go func() { resolved <- b.resolveHosts(ctx) }()
	global := slices.Concat(Preamble[:1], s.carry(ctx, scope{Setup: s, settings: b.Personal, dir: Dir + "/personal"}))
	var conditional git.Config
	for i, r := range b.Repos {
		own := scope{Setup: s, settings: r.Settings, dir: fmt.Sprint(Dir, "/repo-", i), repo: &b.Repos[i]}
		if config := s.carry(ctx, own); len(config) > 0 {
			s.files[own.dir+"/config"] = textFile(config.String())
			conditional = append(conditional, includeFor(b.commonDirOf(r), own.dir+"/config")...)
		}
	}
	if b.Shared {
		s.files[overrides] = textFile(conditional.String())
	} else {
		global = append(global, conditional...)
	}
	s.files[globalConfig] = textFile(global.String())
	if s.hosts = <-resolved; len(s.hosts) > 0 {
		s.files[sshConfig] = textFile(sshConfigOf(s.hosts))
	}
	return s
}

func (b *Sandbox) commonDirOf(r Repo) string {
	if b.Shared {
		return r.Host.Dir
	}
	return r.InsideGitDir
}

var globEscapes = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)

// includeFor makes a file hold in one repository, with its further work trees.
func includeFor(gitDir, file string) git.Config {
	condition := "includeif.gitdir:" + globEscapes.Replace(gitDir)
	return git.Config{{condition + ".path", file}, {condition + "/worktrees/.path", file}}
}

// Install writes Dir, in place of what an earlier instance has left there.
func (s *Setup) Install(ctx context.Context) error {
	if err := s.Guest.Remove(ctx, Dir, true); err != nil && !protocol.IsKind(err, protocol.KindNotFound) {
		return err
	}
	// Hooks that were copied for an earlier instance, or for the source of a fork, name the links too.
	for i := range s.Repos {
		s.hookFiles(i)
	}
	for link, target := range s.linked {
		s.files[link] = File{Link: target}
	}
	return s.files.writeBelow(ctx, s.Guest, Dir)
}

// MissingInHome returns the files of the home that have to change for git to have the user's ignore rules, and ssh their aliases.
func (s *Setup) MissingInHome(ctx context.Context) Files {
	files := Files{}
	if text, differs := s.updatedIgnoreFile(ctx); differs {
		files[inHome(IgnoreFile)] = textFile(text)
	}
	if len(s.hosts) > 0 {
		if text, ok := s.lacks(ctx, ".ssh/config", sshConfig); ok {
			files[inHome(".ssh/config")] = textFile("Include " + sshConfig + "\n" + text)
		}
	}
	return files
}

func inHome(name string) string { return path.Join(guest.Home, name) }

// readInHome takes a file that is missing for an empty one.
func (s *Setup) readInHome(ctx context.Context, name string) (text string, isWhole bool) {
	read, err := s.Guest.Read(ctx, inHome(name), 0, maxFile)
	return string(read.Data), err == nil && len(read.Data) < maxFile || protocol.IsKind(err, protocol.KindNotFound)
}

// lacks returns a file of the home, unless it has that text or cannot be read whole.
func (s *Setup) lacks(ctx context.Context, name, wanted string) (text string, lacks bool) {
	text, isWhole := s.readInHome(ctx, name)
	return text, isWhole && !strings.Contains(text, wanted)
}

// leaveOut notes a difference from the user's own git, once.
func (s *Setup) leaveOut(name, detail, hint string) {
	check := protocol.Check{Name: name, Status: protocol.CheckWarning, Detail: detail, Hint: hint}
	if !slices.Contains(s.leftOut, check) {
		s.leftOut = append(s.leftOut, check)
	}
}
