package agent

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/session/internal/login"
)

var piSetup = Setup{
	Dirs: []Dir{sharedSkills, {Path: ".pi/agent", Moved: login.Move{Variable: "PI_CODING_AGENT_DIR"}, Parts: slices.Concat(
		parts(Instructions, "AGENTS.md AGENTS.override.md CLAUDE.md SYSTEM.md APPEND_SYSTEM.md"),
		parts(Written, "skills prompts extensions themes keybindings.json"),
		[]Part{{Name: "trust.json", Kind: Settings, ByProject: "."}},
		parts(Settings, "mcp.json models.json settings.json"),
	)}},
	Project: slices.Concat(
		parts(Instructions, "AGENTS.md AGENTS.override.md CLAUDE.md .pi/SYSTEM.md .pi/APPEND_SYSTEM.md"),
		parts(Written, ".agents/skills .pi/skills .pi/prompts .pi/extensions .pi/themes"),
		parts(Settings, ".pi/mcp.json .pi/settings.json"),
	),
	Omitted: map[string]string{"providers.*.apiKey": "", "httpProxy": "", "sessionDir": "", "shellPath": ""},
	Paths:   []string{"extensions", "skills", "prompts", "themes", "packages"}, Servers: []string{"mcpServers"},
}

func choosePi(c *chooser) error {
	prefix, _, isNamed := strings.Cut(c.agent.model(), "/")
	switch settings := c.Inside.only(func(name string) bool { return name == "settings.json" }); {
	case c.agent.option("--provider") != "":
		c.provider = c.agent.option("--provider")
	case isNamed:
		c.provider = prefix
	case c.agent.model()+c.agent.option("--models") == "" && len(settings.get("enabledModels").Array()) == 0:
		// It falls back to any provider with a key if its default has none, but not if that is named on its command line.
		if !settings.get("defaultProvider").Exists() {
			settings = c.Own
		}
		c.provider = settings.get("defaultProvider").Str
		if model := settings.get("defaultModel").Str; c.provider != "" && model != "" {
			c.defaultModel = c.provider + "/" + model
		}
	}
	names := c.Own.members("providers")
	azure := piAzureAddress(c.Caller.Get("AZURE_OPENAI_BASE_URL"))
	if azure != "" && !slices.Contains(names, "azure") {
		names = append(names, "azure")
	}
	for _, name := range names {
		table := "providers." + gjson.Escape(name)
		e := endpoint{name: name, url: c.Own.get(table + ".baseUrl").Str, insideURL: c.Inside.get(table + ".baseUrl").Str}
		e.key = c.Own.get(table + ".apiKey").Str
		e.hasCommand = strings.HasPrefix(e.key, "!")
		if name == "azure" && azure != "" {
			e.url, e.insideURL = azure, ""
		}
		if err := c.define(e); err != nil {
			return err
		}
	}
	if find(piProviders(), "azure").hasKey(c.Given) {
		c.pass("AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_RESOURCE_NAME")
	}
	return nil
}

// piAzureAddress adds the path that pi would to the address of a resource.
func piAzureAddress(address string) string {
	parsed, err := url.Parse(strings.TrimRight(address, "/"))
	if err == nil && strings.HasSuffix(parsed.Hostname(), ".azure.com") && cmp.Or(parsed.Path, "/openai") == "/openai" {
		parsed.Path = "/openai/v1"
		return parsed.String()
	}
	return address
}
