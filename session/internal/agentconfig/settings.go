package agentconfig

import (
	"path"
	"slices"

	"github.com/joho/godotenv"
	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// addSettings reads a file of settings for the provider that it chooses, and adds a copy without its secrets.
func (g *gatherer) addSettings(f candidate) {
	forbidden := g.forbidden
	if f.Pick != nil {
		forbidden = nil // the rest of the file is a login
	}
	text, ok := g.readChecked(f.host, forbidden)
	if !ok {
		if !g.Guard.Trusts(f.host) {
			g.refuseIfItChoosesProvider(f, "a sandbox can write it", unshareHint+"; or choose the provider in other settings")
		}
		return
	}
	var project Project
	if len(g.Projects) > 0 {
		project = g.Projects[0]
	}
	if f.Pick != nil {
		text = []byte(f.Pick(gjson.ParseBytes(text), project.Tree))
		if len(text) == 0 {
			return
		}
	}
	settings, err := parse(f.inside, text)
	if err != nil {
		g.leaveOut(g.displayName(f.host), err.Error(), "correct it")
		g.refuseIfItChoosesProvider(f, err.Error(), "correct that file")
		return
	}
	if f.ByProject != "" {
		settings = keepProject(settings, f.ByProject, project.Tree, project.Workspace)
	}
	if !f.nested {
		g.result.Config.Files = append(g.result.Config.Files, configFile(f.inside, settings))
	}
	// A file is often hidden for the sake of a provider's key in it. Its choice of that provider still holds.
	if g.isHidden(f.host) || g.isOccupied(f.inside) {
		return
	}
	text, err = (&cleaner{gatherer: g, at: f.location}).cleanFile(settings)
	if err != nil {
		g.leaveOut(g.displayName(f.host), err.Error(), "correct it")
		return
	}
	g.putText(f.location, text, true)
}

// choosesProvider matches the settings of any agent that say where its prompts go.
var choosesProvider = lazy.Regexp(`(?i)CLAUDE_CODE_USE_|base_?url|providers?"|model_provider|vertex-ai|enabledModels`)

// refuseIfItChoosesProvider is for settings that cannot be used. Without them, the agent would go to its usual provider.
func (g *gatherer) refuseIfItChoosesProvider(f candidate, why, remedy string) {
	if f.nested || f.Pick != nil {
		return
	}
	if text, err := g.read(f.host); err == nil && choosesProvider().Match(text) {
		g.result.Refusal = protocol.Errorf(protocol.KindRefused, "%s may choose the provider of %s, and %s",
			g.displayName(f.host), g.result.agent, why).WithHint("%s", remedy)
	}
}

func configFile(name string, settings *object) agent.ConfigFile {
	text, _ := settings.MarshalJSON() // a number that JSON cannot hold leaves the file without settings
	return agent.ConfigFile{Name: path.Base(name), JSON: gjson.ParseBytes(text)}
}

// keepProject leaves of an object whose keys are the paths of projects the one that holds this project, under its path inside.
func keepProject(table *object, key, tree, workspace string) *object {
	if key != "." {
		if projects, ok := table.values[key].(*object); ok {
			table.set(key, keepProject(projects, ".", tree, workspace))
		}
		return table
	}
	kept := newObject()
	for _, dir := range slices.Sorted(slices.Values(table.names)) {
		if tree != "" && backends.Within(tree, dir) && table.values[dir] != nil {
			kept.set(workspace, table.values[dir])
		}
	}
	return kept
}

// addVariables reads a .env file for the keys that the broker can lend. The file itself is never copied.
func (g *gatherer) addVariables(f candidate) {
	text, ok := g.readChecked(f.host, g.forbidden)
	if !ok || f.nested {
		return
	}
	variables, err := godotenv.UnmarshalBytes(protocol.DecodeText(text))
	if err != nil {
		g.leaveOut(g.displayName(f.host), "it is not a file of variables", "correct it") // the parser's own words could quote a secret
	}
	for name, value := range variables {
		g.result.Config.Env = g.result.Config.Env.With(name + "=" + value)
	}
	g.knownSecrets = append(g.knownSecrets, redact.InEnv(g.result.Config.Env)...)
}
