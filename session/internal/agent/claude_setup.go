package agent

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/login"
)

// claudeServers has the copy of the user's MCP servers. They come from ~/.claude.json, which inside is the sandbox's own.
const claudeServers = ".claude/mcp-servers.json"

var claudeSetup = Setup{
	Dirs: []Dir{
		{Path: ".", Moved: login.Move{Variable: "CLAUDE_CONFIG_DIR"},
			Parts: []Part{{Name: ".claude.json", Kind: Settings, As: claudeServers, Pick: pickClaudeServers}}},
		{Path: ".claude", Moved: login.Move{Variable: "CLAUDE_CONFIG_DIR"}, Parts: slices.Concat(
			parts(Instructions, "CLAUDE.md rules"),
			parts(Written, "skills commands agents output-styles hooks keybindings.json"),
			parts(Installed, "plugins/cache plugins/marketplaces"),
			parts(Settings, "plugins/installed_plugins.json plugins/known_marketplaces.json settings.json"),
		)},
	},
	Project: slices.Concat(
		parts(Instructions, "CLAUDE.md CLAUDE.local.md AGENTS.md .claude/CLAUDE.md .claude/rules"),
		parts(Written, ".claude/skills .claude/commands .claude/agents .claude/output-styles .claude/hooks"),
		parts(Settings, ".mcp.json .claude/settings.json .claude/settings.local.json"),
	),
	Above: []string{"CLAUDE.md", "CLAUDE.local.md"}, AboveDir: ".claude/rules",
	Omitted: map[string]string{
		"apiKeyHelper": runsOnHost, "awsAuthRefresh": runsOnHost, "awsCredentialExport": runsOnHost, "gcpAuthRefresh": runsOnHost,
		"otelHeadersHelper": runsOnHost, "proxyAuthHelper": runsOnHost, "mcpServers.*.headersHelper": runsOnHost, "sandbox": nested,
		// The login inside is a stand-in, and the keys are the broker's.
		"forceLoginMethod": "", "forceLoginOrgUUID": "", "env.AWS_PROFILE": "", "env.CLAUDE_CONFIG_DIR": "", "env.PATH": "",
		"env.ANTHROPIC_API_KEY": "", "env.ANTHROPIC_AUTH_TOKEN": "", "env.CLAUDE_CODE_OAUTH_TOKEN": "", "env.AWS_BEARER_TOKEN_BEDROCK": "",
		"env.ANTHROPIC_FOUNDRY_API_KEY": "", "env.ANTHROPIC_FOUNDRY_AUTH_TOKEN": "", "env.GOOGLE_APPLICATION_CREDENTIALS": "",
	},
	Paths:   []string{"*.installLocation", "*.source.path", "extraKnownMarketplaces.*.source.path"},
	Servers: []string{"mcpServers"},
	Variables: strings.Fields(`ANTHROPIC_MODEL ANTHROPIC_DEFAULT_*MODEL ANTHROPIC_SMALL_FAST_MODEL* ANTHROPIC_CUSTOM_MODEL_OPTION*
		CLAUDE_CODE_SUBAGENT_MODEL CLAUDE_CODE_USE_GATEWAY`),
	Selectors: append(claudeSwitches(), anthropic.address),
	Machine: append([]MachineFile{
		{Place: claudeManaged("managed-settings.json"), Enforced: true}, {Place: claudeManaged("managed-settings.d/*.json"), Enforced: true},
	}, managedPreferences("com.anthropic.claudecode", "")...),
	MachineCopy: ".claude/settings.json",
	Deciding:    []string{"env.CLAUDE_CODE_USE_*", "env.ANTHROPIC_*BASE_URL", "env." + foundryResource},
}

func claudeManaged(name string) string {
	return "$CLAUDE_CODE_MANAGED_SETTINGS_PATH/" + name + "|" + machineDir("claude-code", "ClaudeCode") + "/" + name
}

// pickClaudeServers returns the user's servers for all projects and for this one.
func pickClaudeServers(file gjson.Result, tree string) string {
	servers := map[string]json.RawMessage{}
	for _, scope := range []gjson.Result{file, file.Get("projects").Map()[tree]} {
		for name, server := range scope.Get("mcpServers").Map() {
			servers[name] = json.RawMessage(server.Raw)
		}
		for _, name := range scope.Get("disabledMcpServers").Array() {
			delete(servers, name.Str)
		}
	}
	if len(servers) == 0 {
		return ""
	}
	text, _ := json.Marshal(map[string]any{"mcpServers": servers}) // they came from JSON
	return string(text)
}

const foundryResource = "ANTHROPIC_FOUNDRY_RESOURCE"

// claudeClouds are by NAME in CLAUDE_CODE_USE_NAME and CLAUDE_CODE_SKIP_NAME_AUTH.
var claudeClouds = map[string]cloud{
	"BEDROCK": bedrock, "VERTEX": vertex,
	"FOUNDRY": {
		title: "Microsoft Foundry", insideOnly: []string{"AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"},
		provider: provider{name: "foundry", keys: []string{"ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"},
			address: "ANTHROPIC_FOUNDRY_BASE_URL", url: "https://${" + foundryResource + "}.services.ai.azure.com/anthropic",
			hosts: []string{"login.microsoftonline.com"}},
	},
	"MANTLE": {
		title: "Amazon Bedrock", insideOnly: awsCredentials,
		provider: provider{name: bedrock.name, keys: bedrock.keys,
			address: "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", url: "https://bedrock-mantle.${AWS_REGION}.api.aws/anthropic"},
	},
	"ANTHROPIC_AWS": {
		title: "Claude Platform on AWS", insideOnly: append([]string{"ANTHROPIC_AWS_API_KEY"}, awsCredentials...),
		variables: "ANTHROPIC_AWS_WORKSPACE_ID AWS_REGION", provider: provider{name: "anthropic-aws", address: "ANTHROPIC_AWS_BASE_URL"},
	},
	"ANTHROPIC_GOOGLE_CLOUD": {
		title: "Claude Platform on Google Cloud", insideOnly: vertex.insideOnly,
		variables: "ANTHROPIC_GOOGLE_CLOUD_PROJECT ANTHROPIC_GOOGLE_CLOUD_LOCATION ANTHROPIC_GOOGLE_CLOUD_WORKSPACE_ID",
		provider:  provider{name: "anthropic-google-cloud", address: "ANTHROPIC_GOOGLE_CLOUD_BASE_URL"},
	},
}

func claudeSwitches() (names []string) {
	for _, name := range slices.Sorted(maps.Keys(claudeClouds)) {
		names = append(names, "CLAUDE_CODE_USE_"+name)
	}
	return names
}

// The variables in its settings go before those of its environment.
func chooseClaude(c *chooser) error {
	own, settings := c.Own.variables("env"), c.Inside.variables("env")
	c.Caller = c.Caller.With(own...)
	inside := c.Given.With(settings...)
	effective := c.Caller.With(inside...)
	redirect := func(variables ...string) {
		for _, name := range variables {
			if own.Get(name) != "" && (settings.Get(name) == "" || settings.Get(name) == own.Get(name)) {
				c.redirected = variables[0]
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(claudeClouds)) {
		to, use, skip := claudeClouds[name], "CLAUDE_CODE_USE_"+name, "CLAUDE_CODE_SKIP_"+name+"_AUTH"
		if !isTrue(effective.Get(use)) {
			continue
		}
		c.pass("CLAUDE_CODE_USE_MANTLE", use, skip)
		redirect(to.address, foundryResource)
		// A gateway signs the requests, and may want a token of its own.
		if isTrue(effective.Get(skip)) {
			to.keys = []string{"ANTHROPIC_AUTH_TOKEN"}
			if !to.hasKey(c.Caller) && !c.Stores(to.name) {
				c.Caller = c.Caller.With(to.keys[0] + "=" + noKey)
			}
		}
		err := c.useCloud(to, inside)
		// It takes a resource or an address, and not both.
		if err == nil && to.name == "foundry" && !c.defined[0].defined {
			c.pass(foundryResource)
		}
		return err
	}
	redirect(anthropic.address)
	if usual := c.agent.Adapter.providers()[0]; c.Own.get("apiKeyHelper").Str != "" && !c.Inside.get("apiKeyHelper").Exists() &&
		!usual.hasKey(effective) && !c.Stores(usual.service) && !c.Logins.LoggedIn {
		return c.errKeyCommand(usual.service)
	}
	return nil
}

func claudeOptions(a Agent, at Place) (args []string, err error) {
	settings := map[string]any{}
	// Only settings on the command line go before those in a file, which keep the user's address for an agent that is started by hand.
	if address := (provider{address: a.redirected}).brokerURL(at.Env); address != "" {
		settings["env"] = map[string]string{a.redirected: address, foundryResource: ""}
	}
	// It takes the same answer from ~/.claude.json only at its first start in a home, which may have been a run.
	if at.Interface {
		settings["skipDangerousModePermissionPrompt"] = true
	}
	if len(settings) > 0 {
		text, _ := json.Marshal(settings) // plain values cannot fail
		args = append(args, "--settings="+string(text))
	}
	if json.Valid(at.Read("~/" + claudeServers)) {
		args = append(args, "--mcp-config="+guest.Home+"/"+claudeServers)
	}
	return args, nil
}
