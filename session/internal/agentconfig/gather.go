package agentconfig

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/redact"
)

// location is a file's path on the host, as the agent would find it, and its path inside.
type location struct {
	host, inside string
	// tracked says that the sandbox has the file by itself, and that the project or a sandbox may have written it.
	tracked bool
}

type gatherer struct {
	Source
	result *Setup
	setup  agent.Setup
	// realHome is home without links.
	home, realHome string
	// writable are the directories that sandboxes can write, and forbidden the paths that hold credentials.
	writable, forbidden []string
	// knownSecrets are the secrets in the user's environment, which may be in their files too.
	knownSecrets []string
	// added has the paths inside in the order in which they were found. seen has the instructions whose imports were followed.
	added  []string
	seen   map[string]bool
	size   int64
	visits int
}

// Gather finds an agent's set-up. It reads the settings and the instructions, and only lists the rest.
func (s Source) Gather(adapter *agent.Adapter) *Setup {
	g := &gatherer{
		Source: s, setup: adapter.Setup, home: s.Caller.Env.Get("HOME"), seen: map[string]bool{},
		result:   &Setup{agent: adapter.Name, files: map[string]*file{}},
		writable: s.Guard.Writable(), forbidden: hostguard.SecretPaths(s.Guard.Protected(s.Caller)), knownSecrets: redact.InEnv(s.Caller.Env),
	}
	if !filepath.IsAbs(g.home) {
		return g.result
	}
	g.realHome = hostguard.RealPath(g.home)
	for _, other := range agent.BuiltIn {
		for _, login := range other.Logins {
			g.forbidden = append(g.forbidden, hostguard.RealPath(login.OnHost(s.Caller.Env)))
		}
	}
	var all []candidate
	for _, dir := range g.setup.Dirs {
		all = append(all, g.findInHome(dir)...)
	}
	for _, project := range s.Projects {
		all = append(all, g.findInProject(project)...)
	}
	// The bounds must not cost the instructions or the settings for the sake of a large skill.
	rank := map[agent.PartKind]int{agent.Instructions: 1, agent.Written: 2, agent.Installed: 3}
	slices.SortStableFunc(all, func(a, b candidate) int { return rank[a.Kind] - rank[b.Kind] })
	for _, f := range all {
		g.add(f)
	}
	g.addMachineSettings()
	return g.result
}

// candidate is a part of a set-up that may exist.
type candidate struct {
	agent.Part
	location
	// nested says that it is in a subdirectory of the project, whose settings do not count at the top.
	nested bool
}

func (g *gatherer) findInHome(dir agent.Dir) (all []candidate) {
	from, to := g.onHost(dir), path.Join(guest.Home, dir.Path)
	for _, part := range dir.Parts {
		names := []string{part.Name}
		if strings.Contains(part.Name, "*") {
			names, _ = fs.Glob(os.DirFS(from), part.Name) // the patterns are well-formed
		}
		for _, name := range names {
			at := location{host: filepath.Join(from, name), inside: path.Join(to, cmp.Or(part.As, name))}
			if part.Variable != "" {
				at.host = g.Caller.Env.Get(part.Variable)
			}
			if filepath.IsAbs(at.host) {
				all = append(all, candidate{Part: part, location: at})
			}
		}
	}
	return all
}

func (g *gatherer) findInProject(p Project) (all []candidate) {
	at := func(name string) location {
		return location{host: filepath.Join(p.Tree, name), inside: path.Join(p.Workspace, name)}
	}
	for _, part := range g.setup.Project {
		for _, entry := range p.Untracked {
			entry = strings.TrimSuffix(entry, "/")
			switch {
			case part.Holds(entry):
				all = append(all, candidate{Part: part, location: at(entry), nested: !backends.Within(entry, part.Name)})
			case part.MayBeIn(entry):
				all = append(all, candidate{Part: part, location: at(path.Join(path.Dir(entry), part.Name)), nested: path.Dir(entry) != "."})
			}
		}
		if !p.isUntracked(part.Name) {
			tracked := at(part.Name)
			tracked.tracked = true
			all = append(all, candidate{Part: part, location: tracked})
		}
	}
	for dir := p.Tree; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		for _, name := range g.setup.Above {
			above := filepath.Join(filepath.Dir(dir), name)
			inside := fmt.Sprintf("%s/%s/above-%02d-%s", guest.Home, g.setup.AboveDir, strings.Count(above, "/"), name)
			all = append(all, candidate{Part: agent.Part{Kind: agent.Instructions}, location: location{host: above, inside: inside}})
		}
	}
	return all
}

func (g *gatherer) add(f candidate) {
	if !fileset.Exists(f.host) {
		return
	}
	switch {
	case f.tracked && f.Kind == agent.Instructions:
		g.addInstructions(f.location, 0)
	// The user may not have written these settings, so they cannot say where a key goes.
	case f.tracked && f.Kind == agent.Settings && g.isHidden(f.host):
		g.refuseIfItChoosesProvider(f, "it is hidden from the sandbox", "take it out of `hide`, or move that choice to the settings in your home")
	case f.tracked:
	case f.Kind == agent.Settings:
		g.addSettings(f)
	case f.Kind == agent.Variables:
		g.addVariables(f)
	case g.isHidden(f.host):
	case !fileset.IsDir(hostguard.RealPath(f.host)):
		g.addWhole(f.location, f.Kind)
	case g.check(f.host, g.forbidden) != nil:
		// Each skill or plugin comes whole or not at all.
		for _, entry := range g.list(f.host) {
			g.addWhole(location{host: filepath.Join(f.host, entry), inside: path.Join(f.inside, entry)}, f.Kind)
		}
	}
}
