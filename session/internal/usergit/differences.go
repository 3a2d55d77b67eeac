package usergit

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// Differences compares git in the user's trees with git in the sandbox as it is now. Each says in its Hint what mends it.
func (s *Setup) Differences(ctx context.Context) ([]protocol.Check, error) {
	for i, r := range s.Repos {
		inside := git.Inside(s.Guest, r.InsideTree)
		config, err := git.ReadConfig(ctx, inside)
		if err != nil {
			return nil, fmt.Errorf("read the config of %s: %w", r.InsideTree, err)
		}
		if err := s.compareHooks(ctx, i, inside); err != nil {
			return nil, err
		}
		s.compareHomePaths(ctx, i)
		s.compareGitDirectory(ctx, r, inside)
		s.compareFilters(ctx, r, inside, config)
		s.compareRemotes(r, config)
	}
	s.compareFiles(ctx)
	if err := s.compareCopies(ctx); err != nil {
		return nil, err
	}
	for _, host := range s.hosts {
		if host.proxyCommand {
			s.leaveOut("git remotes", "your ssh reaches "+host.alias+" through a ProxyCommand, which the sandbox does not run",
				"push from your machine, with `berth push "+s.Name+"`")
		}
	}
	return s.leftOut, ctx.Err()
}

func (s *Setup) recreateHint() string { return "berth recreate " + s.Name }

// compareFiles finds what the user has changed since Dir was written.
func (s *Setup) compareFiles(ctx context.Context) {
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		file := s.files[name]
		if read, err := s.Guest.Read(ctx, name, 0, maxFile); err == nil && (file.Link != "" || slices.Equal(read.Data, file.Content)) {
			continue
		}
		if name == sshConfig {
			s.leaveOut("git remotes", "your SSH config now leads elsewhere than the sandbox's", s.recreateHint())
		} else {
			s.leaveOut("git settings", "your settings, filters, shared hooks or signing have changed since the sandbox got them", s.recreateHint())
		}
	}
	if _, differs := s.updatedIgnoreFile(ctx); differs {
		s.leaveOut("git settings", "your ignore rules have changed since the sandbox got them", s.recreateHint())
	}
	if _, lacks := s.lacks(ctx, ".gitconfig", globalConfig); lacks {
		s.leaveOut("git settings", "the sandbox's ~/.gitconfig does not include your settings", s.recreateHint())
	}
}

func (s *Setup) compareHooks(ctx context.Context, i int, inside git.Repo) error {
	r := s.Repos[i]
	dir, err := inside.Line(ctx, "rev-parse", "--git-path", "hooks")
	if err != nil {
		return err
	}
	if !path.IsAbs(dir) {
		dir = path.Join(r.InsideTree, dir)
	}
	s.hookFiles(i) // notes the links that are not followed
	var names []string
	for _, name := range hookNames {
		own := filepath.Join(s.hooksDir(i), name)
		if info, err := os.Stat(own); err != nil || info.Mode()&0o111 == 0 {
			continue
		}
		if file, _ := s.read(s.resolve(own)); !lfsHook().Match(file.Content) && inside.Script(ctx, `test -x "$1"`, path.Join(dir, name)) != nil {
			names = append(names, name)
		}
	}
	hint := s.recreateHint()
	if below, inTree := r.below(s.hooksDir(i)); inTree && len(names) > 0 && r.tracked(ctx, below)[path.Join(below, names[0])] {
		hint = "berth update " + s.Name
	}
	if len(names) > 0 {
		s.leaveOut("git hooks", fmt.Sprintf("%s of %s would run in your tree, and not inside", strings.Join(names, ", "), r.Tree), hint)
	}
	return nil
}

// compareFilters looks only at those that some file has.
func (s *Setup) compareFilters(ctx context.Context, r Repo, inside git.Repo, config git.Config) {
	for _, name := range r.Settings.Config().Subsections("filter") {
		if files, _ := filtered(ctx, inside, name); len(files) == 0 || name == "lfs" {
			continue
		}
		switch program := s.cleaners[name]; {
		case git.Encrypts(name) && !s.Shared:
			s.leaveOut("git filters", "files with the filter "+name+" stay encrypted inside, and cannot be committed there",
				"take changes to them with `berth apply "+s.Name+"`, or use --checkout shared")
		case !slices.Contains(config.Subsections("filter"), name):
			s.leaveOut("git filters", "the filter "+name+" does not run inside", s.recreateHint())
		case program != "" && inside.Script(ctx, `command -v "$1"`, expandHome(program)) != nil:
			s.leaveOut("git filters", fmt.Sprintf("files with the filter %s cannot be committed inside, since it has no %s", name, program),
				s.installHint(program))
		}
	}
}

func (s *Setup) compareRemotes(r Repo, config git.Config) {
	own := r.Settings.Config()
	for _, name := range own.Subsections("remote") {
		key := "remote." + name + ".url"
		address := git.WithoutCredentials(own.Get(key))
		if address == "" || strings.HasPrefix(name, "berth-") || git.WithoutCredentials(config.Get(key)) == address {
			continue
		}
		verb := "set-url"
		if config.Get(key) == "" {
			verb = "add"
		}
		s.leaveOut("git remotes", fmt.Sprintf("the remote %s is %s in your tree, and not inside", name, address),
			fmt.Sprintf("berth exec %s -- git -C %s remote %s -- %s %s",
				s.Name, backends.ShellQuote(r.InsideTree), verb, backends.ShellQuote(name), backends.ShellQuote(address)))
	}
}
