package doctor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

// comparison is that of the user's tree with one sandbox.
type comparison struct {
	toolconfig.Request
	guard  hostguard.Guard
	record store.Record
	client *guest.Client
}

// Compare says what differs between the user's tree and a sandbox, which it starts. A difference is a warning, whose hint mends it.
func Compare(ctx context.Context, r *session.Registry, s *session.Sandbox, caller session.Caller) ([]protocol.Check, error) {
	s.Freshen(ctx, caller)
	l := s.Acquire(ctx, caller, "a check of its tools")
	defer l.Release()
	client, err := l.Guest(ctx)
	if err != nil {
		return nil, err
	}
	secrets, err := s.Secrets()
	if err != nil {
		return nil, err
	}
	c := comparison{s.ToolRequest(caller), r.Guard, s.Record(), client}
	versions, err := c.compareVersions(ctx)
	if err != nil {
		return nil, err
	}
	git, err := l.GitDifferences(ctx)
	if err != nil {
		return nil, err
	}
	agents, err := l.AgentSetupChecks(ctx)
	if err != nil {
		return nil, err
	}
	now := toolconfig.Read(c.Request)
	checks := slices.Concat(
		versions, c.comparePrograms(ctx), c.compareSettings(ctx, now, secrets), c.compareRegistries(now), c.comparePaths(ctx, now),
		toolconfig.MissingVariables(ctx, client, caller.Env, c.Tree),
		orAlike(git, "git", "hooks, filters, signing, remotes and settings are yours"), agents,
	)
	return checks, ctx.Err()
}

// orAlike returns the differences, or else the finding that there are none.
func orAlike(differences []protocol.Check, name, detail string) []protocol.Check {
	if len(differences) > 0 {
		return differences
	}
	return []protocol.Check{backends.Checked(name, detail, nil)}
}

func (c comparison) recreate() string { return fmt.Sprintf("`berth recreate %s`", c.record.Name) }

// comparePrograms finds what the caller's PATH has gained since the sandbox started.
func (c comparison) comparePrograms(ctx context.Context) []protocol.Check {
	if !c.HostTools {
		return nil
	}
	var names []string
	for _, dir := range filepath.SplitList(c.Host.SafePath()) {
		resolved, _, _ := backends.Trace(dir) // SafePath has followed it
		// The project's own programs come with its dependencies.
		if toolchain.IsDistributions(resolved) || toolchain.IsWindowsDrive(dir) || backends.Within(resolved, c.Tree) {
			continue
		}
		entries, _ := os.ReadDir(dir) // what cannot be listed cannot be compared
		for _, entry := range entries {
			if toolchain.IsProgram(filepath.Join(dir, entry.Name())) && !strings.HasPrefix(entry.Name(), ".") {
				names = append(names, entry.Name())
			}
		}
	}
	const script = `for name; do
		[ -x "$(command -v -- "$name")" ] || command -V -- "$name" 2>/dev/null | grep -q ' is a' || echo "$name"
	done`
	said, _ := c.runInside(ctx, "/", slices.Concat([]string{"sh", "-c", script, "sh"}, names))
	var differences []protocol.Check
	missing := slices.DeleteFunc(strings.Split(said, "\n"), func(name string) bool { return !slices.Contains(names, name) })
	if len(missing) > 0 {
		differences = append(differences, toolconfig.Difference("PATH", c.recreate()+" takes your PATH as it is now",
			"the sandbox lacks %s", fileset.Summary(missing)))
	}
	return orAlike(differences, "PATH", "every program of yours is there")
}

func (c comparison) compareSettings(ctx context.Context, now toolconfig.Result, secrets store.Secrets) (differences []protocol.Check) {
	var carried []string
	for _, problem := range now.Unread {
		differences = append(differences, toolconfig.Difference("settings", "correct that, and run "+c.recreate(), "%s", problem))
	}
	for _, file := range now.Files {
		want := file.TextFor(ctx, c.client, c.record.Workspace)
		has, exists := file.ReadInside(ctx, c.client)
		switch {
		case want == "":
		case has == want:
			carried = append(carried, "~/"+file.Path)
		case !exists || file.WasWritten(has, secrets.Tools.Files):
			differences = append(differences, toolconfig.Difference("settings", c.recreate()+" copies it again",
				"your ~/%s has changed since the sandbox was made", file.Path))
		default:
			differences = append(differences, toolconfig.Difference("settings", "to have yours, delete it inside and run "+c.recreate(),
				"the sandbox has a ~/%s of its own", file.Path))
		}
	}
	for _, entry := range now.Env {
		name, value, _ := strings.Cut(entry, "=")
		if has, set := secrets.Tools.Env.With(secrets.Env...).Lookup(name); set && has == value {
			carried = append(carried, name)
		} else {
			differences = append(differences, toolconfig.Difference("settings", c.recreate()+" takes yours, unless the config or the image sets it",
				"%s has another value inside", name))
		}
	}
	if len(carried) == 0 {
		return orAlike(differences, "settings", "your package managers have none")
	}
	return orAlike(differences, "settings", strings.Join(carried, ", "))
}

func (c comparison) compareRegistries(now toolconfig.Result) []protocol.Check {
	differences, alike := toolconfig.Unlent(now.Registries, c.Tree, true), []string{}
	for _, r := range now.Registries {
		switch {
		case r.Lent && !r.HasCredential:
			differences = append(differences, toolconfig.Difference("registry", "log in to it on the host, with the token in a file or a variable",
				"%s is lent, and you have no credential for it", r.Host))
		case r.Lent:
			alike = append(alike, r.Host+" with your credential")
		case !r.HasCredential && !egress.IsPublicRegistry(r.Host):
			alike = append(alike, r.Host)
		}
	}
	if len(alike) == 0 {
		return orAlike(differences, "registry", "the public ones")
	}
	return append([]protocol.Check{backends.Checked("registry", strings.Join(alike, ", "), nil)}, differences...)
}

func (c comparison) comparePaths(ctx context.Context, now toolconfig.Result) []protocol.Check {
	if c.Tree == "" {
		return nil
	}
	missing := slices.Concat(
		toolconfig.MissingDirectories(ctx, c.client, now.Directories, c.Tree),
		toolconfig.MissingPaths(ctx, c.client, c.Tree, c.record.Workspace, true),
	)
	files := toolconfig.MissingFiles(ctx, c.client, c.Tree, c.record.Workspace, c.Hide, true)
	return append(orAlike(missing, "paths", "all that the project refers to is there"), files...)
}
