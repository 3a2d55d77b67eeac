package agent

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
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
	switch {
	case c.agent.option("--provider") != "":
		c.provider = c.agent.option("--provider")
	case isNamed:
		c.provider = prefix
	case c.agent.model() == "":
		if err := choosePiDefault(c); err != nil {
			return err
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

// choosePiDefault finds the model that pi starts with if it is given none. pi falls back to any provider with a key if its default
// or its enabled models have none, but not if a model is named on its command line.
func choosePiDefault(c *chooser) error {
	isSettings := func(name string) bool { return name == "settings.json" }
	settings := Config{Files: slices.Concat(c.Own.only(isSettings).Files, c.Inside.only(isSettings).Files)}
	patterns := strings.FieldsFunc(c.agent.option("--models"), func(r rune) bool { return r == ',' || r == ' ' })
	if len(patterns) == 0 {
		for _, pattern := range settings.get("enabledModels").Array() {
			patterns = append(patterns, pattern.Str)
		}
	}
	name, model := settings.get("defaultProvider").Str, settings.get("defaultModel").Str
	level, isEnabled := piFindEnabled(patterns, name, model)
	if len(patterns) == 0 || isEnabled {
		c.provider = name
		if name != "" && model != "" {
			c.defaultModel = name + "/" + model + level
		}
		return nil
	}
	// It takes the first enabled model that it has a credential for.
	var lacking []string
	for _, pattern := range patterns {
		name, _, isNamed := strings.Cut(pattern, "/")
		if !isNamed || !providerName().MatchString(name) {
			return nil // any provider may have that model
		}
		p := find(piProviders(), name).at(c.Caller)
		isLent := p.url != "" && (p.hasKey(c.Caller) || c.Stores(p.service))
		isDefined := c.Own.get("providers."+name).Exists() || c.Inside.get("providers."+name).Exists()
		if p.name == "" || isLent || isDefined || p.hasKey(c.Given) || slices.Contains(c.Logins.Providers, name) {
			c.provider = name
			return nil
		}
		lacking = append(lacking, name)
	}
	return protocol.Errorf(protocol.KindUnavailable, "%s has no credential for the providers of its enabled models: %s",
		c.agent.Name, strings.Join(slices.Compact(lacking), ", ")).
		WithHint("take this machine's login with `berth login import pi`, list a credential under `env`, or name another model")
}

// piLevel matches the level of thinking at the end of a pattern of models.
var piLevel = lazy.Regexp(`:(off|minimal|low|medium|high|xhigh|max)$`)

// piFindEnabled reports whether one of pi's patterns covers a model, and returns the level that it gives that, with its colon.
func piFindEnabled(patterns []string, provider, model string) (level string, found bool) {
	if provider == "" || model == "" {
		return "", false
	}
	for _, pattern := range patterns {
		level := piLevel().FindString(pattern)
		glob := strings.ToLower(strings.TrimSuffix(pattern, level))
		for _, name := range []string{provider + "/" + model, model} {
			if matched, _ := doublestar.Match(glob, strings.ToLower(name)); matched || glob == strings.ToLower(name) {
				return level, true
			}
		}
	}
	return "", false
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
