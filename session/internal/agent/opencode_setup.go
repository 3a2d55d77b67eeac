package agent

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

const (
	// opencodeContent has settings that go before all files. opencodeCustom is the copy of the file that OPENCODE_CONFIG names.
	opencodeContent, opencodeCustom = "OPENCODE_CONFIG_CONTENT", "custom.json"
	// opencodeHosted is its makers' own service, which it uses without a key if it has no other model.
	opencodeHosted = "opencode"
	opencodeDirs   = "skill skills command commands agent agents mode modes plugin plugins tool tools themes package.json"
)

var opencodeParts = slices.Concat(parts(Written, opencodeDirs), parts(Settings, "tui.json tui.jsonc opencode.json opencode.jsonc"))

var opencodeSetup = Setup{
	Dirs: []Dir{
		sharedSkills,
		{Path: ".claude", Parts: slices.Concat(parts(Instructions, "CLAUDE.md"), parts(Written, "skills"))},
		// This has the models that were last chosen on its interface.
		{Path: ".local/state/opencode", Moved: login.Move{Variable: "XDG_STATE_HOME", Path: "opencode"}, Parts: parts(Settings, "model.json")},
		{Path: ".config/opencode", Moved: login.Move{Variable: "XDG_CONFIG_HOME", Path: "opencode"}, Parts: slices.Concat(
			parts(Instructions, "AGENTS.md"), parts(Settings, "config.json"), opencodeParts,
			[]Part{{Name: opencodeCustom, Kind: Settings, Variable: "OPENCODE_CONFIG"}},
		)},
		{Path: ".opencode", Moved: login.Move{Variable: "OPENCODE_CONFIG_DIR"}, Parts: opencodeParts},
	},
	Project: slices.Concat(
		parts(Instructions, "AGENTS.md CLAUDE.md"),
		parts(Written, ".agents/skills .claude/skills "+strings.Join(below(".opencode", strings.Fields(opencodeDirs)...), " ")),
		parts(Settings, "opencode.json opencode.jsonc .opencode/opencode.json .opencode/opencode.jsonc"),
	),
	Omitted: map[string]string{"provider.*.options.apiKey": "", "provider.*.options.profile": ""},
	Paths:   []string{"instructions", "skills.paths", "plugin"}, Servers: []string{"mcp"},
	Machine: append([]MachineFile{
		{Place: opencodeManaged("opencode.json"), Enforced: true}, {Place: opencodeManaged("opencode.jsonc"), Enforced: true},
	}, managedPreferences("ai.opencode.managed", "")...),
	MachineCopy: ".config/opencode/opencode.json",
	Deciding:    []string{"provider.*.options.baseURL", "provider.*.api", "enabled_providers"},
}

func opencodeManaged(name string) string {
	return "$OPENCODE_TEST_MANAGED_CONFIG_DIR/" + name + "|" + machineDir("opencode", "opencode") + "/" + name
}

// withContent adds the settings that a variable has. Only those that the machine enforces go before them.
func withContent(files Config, env protocol.Env) Config {
	if text, err := hujson.Standardize([]byte(env.Get(opencodeContent))); err == nil {
		files.Files = slices.Concat(files.Files, []ConfigFile{{JSON: gjson.ParseBytes(text)}}, files.enforced().Files)
	}
	return files
}

// opencodeModel is the one that it starts with, if it is given none.
func opencodeModel(a Agent, settings Config) string {
	mode := cmp.Or(a.option("--agent"), settings.get("default_agent").Str, "build")
	return cmp.Or(settings.get("agent."+gjson.Escape(mode)+".model").Str, settings.get("model").Str)
}

func chooseOpencode(c *chooser) error {
	own, inside := withContent(c.Own, c.Caller), withContent(c.Inside, c.Given)
	if inside.has(opencodeCustom) && c.Given.Get("OPENCODE_CONFIG") == "" {
		c.passed = c.passed.With("OPENCODE_CONFIG=" + guest.Home + "/.config/opencode/" + opencodeCustom)
	}
	model := cmp.Or(c.agent.model(), opencodeModel(c.agent, inside))
	// Inside, a project's model would go before the one that the machine enforces.
	if c.agent.model() == "" && opencodeModel(c.agent, own.enforced()) != "" {
		model = c.resolve(opencodeModel(c.agent, Config{Files: slices.Concat(inside.Files, own.enforced().Files)}))
		c.defaultModel = model
	}
	if name := variableIn(model); name != "" {
		c.pass(name)
		model = c.Caller.With(c.Given...).Get(name)
	}
	// It would pass over a recent model whose provider has no key inside.
	if recent := inside.get("recent.0"); model == "" {
		if model = c.resolve(opencodeModel(c.agent, own)); model == "" && recent.Exists() {
			model = recent.Get("providerID").Str + "/" + recent.Get("modelID").Str
		}
		c.defaultModel = model
	}
	if model == "" && !c.Interface {
		return protocol.Errorf(protocol.KindInvalidParams, "%s has no model, and would send the prompt to its makers' own service", c.agent.Name).
			WithHint("give --model PROVIDER/MODEL, or set `model` under [agents.%s]", c.agent.Name)
	}
	c.provider, _, _ = strings.Cut(model, "/")
	isMentioned := slices.ContainsFunc(inside.Files, func(file ConfigFile) bool {
		return strings.Contains(file.JSON.Raw, `"`+opencodeHosted+`/`)
	})
	hasAccount := slices.Contains(c.Logins.Providers, opencodeHosted) || c.Caller.With(c.Given...).Get("OPENCODE_API_KEY") != ""
	if c.provider != opencodeHosted && !isMentioned && !hasAccount {
		c.disabled = []string{opencodeHosted}
		for _, name := range inside.get("disabled_providers").Array() {
			c.disabled = append(c.disabled, name.Str)
		}
	}
	for _, name := range own.members("provider") {
		table := "provider." + gjson.Escape(name)
		address := func(settings Config) string {
			return cmp.Or(settings.get(table+".options.baseURL").Str, settings.get(table+".api").Str)
		}
		if err := c.define(endpoint{
			name: name, url: address(own), insideURL: address(inside),
			key: own.get(table + ".options.apiKey").Str, keyVariable: own.get(table + ".env.0").Str,
		}); err != nil {
			return err
		}
	}
	if c.provider == "lmstudio" && !inside.get("provider.lmstudio.options.baseURL").Exists() {
		return c.checkRelayed("http://127.0.0.1:1234")
	}
	return nil
}
