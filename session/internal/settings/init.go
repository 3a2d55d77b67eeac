package settings

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/scaffold"
	"github.com/berth/berth/session/internal/toolconfig"
	"github.com/berth/berth/session/internal/usergit"
)

// Init writes the files that the project's .berth directory lacks.
func (l *Loader) Init(ctx context.Context, caller hostguard.Caller, params protocol.InitParams) (result protocol.InitResult, err error) {
	choices := scaffold.Choices{Template: cmp.Or(params.Template, scaffold.Templates[0]), Backend: params.Backend, Cache: params.Cache}
	if !slices.Contains(scaffold.Templates, choices.Template) {
		return result, config.ErrChoice("template", choices.Template, scaffold.Templates)
	}
	if choices.Allow, err = network.CleanRules(params.Allow); err != nil {
		return result, err
	}
	c, err := l.Read(caller)
	if err != nil {
		return result, err
	}
	if l.Guard.IsBerths(c.caller.Dir) {
		return result, protocol.Errorf(protocol.KindRefused, "%s belongs to a sandbox, and its config is never read", c.caller.Dir).
			WithHint("run this in your own tree")
	}
	file := c.merged()
	backend, err := l.Backend(cmp.Or(params.Backend, file.Backend, l.BackendNames()[0]))
	if err != nil {
		return result, err
	}
	for _, name := range params.Agents {
		if !slices.Contains(AgentNames(file), name) {
			return result, config.ErrChoice("agent", name, AgentNames(file))
		}
	}
	roles := append(slices.Clone(params.Agents), "", "")
	choices.Agent, choices.Reviewer = roles[0], roles[1]
	choices.ImageAgents = params.Agents
	if len(params.Agents) == 0 {
		choices.ImageAgents = imageAgents(file, l.InstalledAgents(caller))
	}
	// A Dockerfile would take the place of the image that the project has.
	dev, _ := c.devcontainer() // one that cannot be read is still the project's
	hasImage := dev.path != "" && len(params.Agents) == 0 || config.Merge(c.own.Layer).Image != ""
	choices.Dockerfile = Builds(backend) && !backend.Properties().OwnRoot && !hasImage
	host := l.Guard.Host(caller)
	// If git cannot read the project, create says why.
	if repo, ok := openTree(ctx, host, c.caller.Dir); ok {
		choices.Copy = toolconfig.IgnoredLocks(ctx, repo, c.caller.Dir)
		if file.Checkout == "" || file.Checkout == protocol.CheckoutWorktree {
			choices.CloneFor = usergit.AssumesGitDirectory(ctx, repo)
		}
	}
	hasUsersTools := ShowsHostTools(backend, file.Image)
	choices.Managers = scaffold.Detect(c.caller.Dir, func(name string) bool { return !hasUsersTools || isOnPath(caller.Env, name) })
	before, _ := c.describeTrust()
	result, err = scaffold.Write(c.caller.Dir, choices)
	if err != nil {
		return result, err
	}
	if slices.Contains(result.Created, filepath.Join(c.caller.Dir, projectConfig)) {
		warnOfMissing(caller, choices.Managers)
	}
	if len(before.Asks) > 0 {
		return result, nil
	}
	return result, l.trustWritten(caller, result)
}

func openTree(ctx context.Context, caller backends.Caller, tree string) (repo git.Repo, ok bool) {
	at := project.At(tree)
	if at.GitDir == "" {
		return repo, false
	}
	host, err := git.Open(ctx, caller, at.CommonDir)
	if err != nil {
		return repo, false
	}
	return host.At(at.GitDir, at.Tree), true
}

// isOnPath also counts a program in the project, such as one in an active virtual environment. Nothing is run.
func isOnPath(env protocol.Env, name string) bool {
	return slices.ContainsFunc(filepath.SplitList(env.Get("PATH")), func(dir string) bool {
		return toolchain.IsProgram(filepath.Join(dir, name))
	})
}

func warnOfMissing(caller hostguard.Caller, managers []scaffold.Manager) {
	for _, m := range managers {
		if m.StandsInFor != "" {
			caller.Warn(fmt.Sprintf("the project uses %s, which is not on your PATH, so the install uses %s", m.StandsInFor, m.Name))
		} else if m.Missing {
			caller.Warn(fmt.Sprintf("the install needs %s, which is not on your PATH; install it before you create a sandbox", m.Name))
		}
	}
}

// trustWritten trusts the config if all that it asks for is in the files that the user has just had written.
func (l *Loader) trustWritten(caller hostguard.Caller, written protocol.InitResult) error {
	trust, err := l.Trust(caller, protocol.TrustParams{})
	foreign := slices.ContainsFunc(trust.Asks, func(a protocol.Setting) bool {
		// A prompt needs trust only if it was there before, as a link that leads elsewhere.
		return !slices.Contains(written.Created, a.Source) || a.Key == "prompt_file"
	})
	// A sandbox that shares the tree may have changed them since.
	if err != nil || trust.Trusted || foreign || !l.Guard.Trusts(trust.Directory) {
		return err
	}
	_, err = l.GrantTrust(caller, protocol.GrantTrustParams{Digest: trust.Digest})
	return err
}
