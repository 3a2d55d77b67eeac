package session

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

// codeOf tells a backend that shows the host's tools where the sandbox's code is.
func (l *locked) codeOf(p *provisioning) backends.Code {
	record := l.Record()
	code := backends.Code{Project: record.Project}
	if !record.ComesFromProject() || !settings.ShowsHostTools(l.Backend, p.settings.Image) {
		return code
	}
	code.Tree, code.Workspace, code.VersionFiles = record.Tree, record.Workspace, map[string]string{}
	// Every manager looks in the directories above the workspace, of which the top is the only one that all checkouts have.
	for name, text := range toolconfig.VersionFiles(l.registry.Guard.Host(p.caller), record.Tree, p.settings.Hide) {
		// Node would take a package.json there for a project.
		if name != "package.json" {
			code.VersionFiles["/"+name] = text
		}
	}
	return code
}

// privateDirs adds the user's virtual environment to the option, where a sandbox has their tree and not their Python.
// uv and Poetry delete an environment whose interpreter is missing.
func (l *locked) privateDirs(p *provisioning) []string {
	const venv = ".venv"
	record := l.Record()
	private := withDependencyDirs(p.settings.Private, record, p.settings.Deps)
	if !record.SharesUserTree() || settings.ShowsHostTools(l.Backend, p.settings.Image) || fileset.Covers(private, venv) {
		return private
	}
	dir := filepath.Join(record.Tree, venv)
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() || !toolchain.IsProgram(dir+"/bin/python") {
		return private
	}
	return append(slices.Clone(private), venv)
}

// withoutImages drops the carried variables that an image sets itself, since its author knows where its packages come from.
func withoutImages(tools *toolconfig.Carried, image protocol.Env) {
	tools.Env = slices.DeleteFunc(slices.Clone(tools.Env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		_, isImages := image.Lookup(name)
		return isImages
	})
}

// installTools gives the sandbox the settings of the user's package managers, and the layers over the user's Python packages.
func (f *filling) installTools(ctx context.Context) error {
	p := f.p
	install := func() error {
		if err := toolconfig.Install(ctx, f.live.Guest, f.live.Workspace, p.secrets.Tools.Files, p.secrets.FormerFiles); err != nil {
			return err
		}
		if slices.ContainsFunc(p.seeds, func(seed backends.Seed) bool { return backends.Within(seed.Dir, f.live.Workspace) }) {
			f.live.Copied = true
		}
		return toolconfig.Plant(ctx, f.live.Guest, p.seeds)
	}
	if f.isFirst() {
		f.warnOfDifferences(ctx)
	}
	// What a new sandbox has been given is noted as a whole.
	if f.isFirst() && !f.isFork() || len(p.seeds) == 0 && slices.Equal(p.secrets.Tools.Files, p.secrets.FormerFiles) && !f.isRebuilt() {
		return install()
	}
	return f.history.NoteSetUp(ctx, install)
}

// warnOfDifferences says in one line what is known to differ from the user's tree. It comes before set-up, which may fail for that.
func (f *filling) warnOfDifferences(ctx context.Context) {
	record := f.l.Record()
	tree := treeOf(record)
	if tree == "" {
		return
	}
	found := slices.Concat(
		toolconfig.Unlent(f.p.secrets.Tools.Registries, tree, false),
		toolconfig.MissingDirectories(ctx, f.live.Guest, f.p.secrets.Tools.Directories, tree),
		toolconfig.MissingPaths(ctx, f.live.Guest, tree, f.live.Workspace, false),
		toolconfig.MissingFiles(ctx, f.live.Guest, tree, f.live.Workspace, f.p.settings.Hide, false),
		toolconfig.MissingVariables(ctx, f.live.Guest, f.p.caller.Env, tree),
	)
	if len(found) == 0 {
		return
	}
	line := fmt.Sprintf("%s differs from your tree: %s; in the config, %s", record.Name, found[0].Detail, found[0].Hint)
	if len(found) > 1 {
		line += fmt.Sprintf("; `berth doctor %s` names %d more", record.Name, len(found)-1)
	}
	f.p.caller.Warn(line)
}

// ToolRequest describes the reading of the caller's settings for a sandbox as it is.
func (s *Sandbox) ToolRequest(caller Caller) toolconfig.Request {
	record := s.Record()
	secrets, _ := s.Secrets() // without them, the settings are read as for a new sandbox
	return toolconfig.Request{
		Host: s.registry.Guard.Host(caller), Tree: treeOf(record), Lent: record.RegistryCredentials, Hide: record.Layout.Hide,
		HostTools: settings.ShowsHostTools(s.Backend, record.Image), Earlier: secrets.Tools.Choices,
	}
}

func treeOf(record store.Record) string {
	if record.ComesFromProject() {
		return record.Tree
	}
	return ""
}
