package agent

import (
	"cmp"
	"slices"

	"github.com/berth/berth/session/internal/login"
)

const geminiHome, geminiVertexSwitch = "GEMINI_CLI_HOME", "GOOGLE_GENAI_USE_VERTEXAI"

var geminiSetup = Setup{
	Dirs: []Dir{sharedSkills, {Path: ".gemini", Moved: login.Move{Variable: geminiHome, Path: ".gemini"}, Parts: slices.Concat(
		// Its settings can give the instructions any name.
		parts(Instructions, "*.md"),
		parts(Written, "skills commands agents policies hooks keybindings.json"),
		parts(Installed, "extensions"),
		parts(Variables, ".env"),
		parts(Settings, "settings.json"),
	)}},
	Project: slices.Concat(
		parts(Instructions, "GEMINI.md AGENTS.md .gemini/system.md"),
		parts(Written, ".agents/skills .gemini/skills .gemini/commands .gemini/agents .gemini/policies .gemini/hooks .geminiignore"),
		parts(Variables, ".gemini/.env"),
		parts(Settings, ".gemini/settings.json"),
	),
	// berth selects the way to sign in, for each start.
	Omitted:   map[string]string{"tools.sandbox": nested, "security.toolSandboxing": nested, "security.auth": "", "selectedAuthType": ""},
	Servers:   []string{"mcpServers"},
	Variables: []string{"GEMINI_MODEL", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID"},
	Selectors: []string{geminiVertexSwitch, google.address},
	Machine: []MachineFile{
		{Place: "$GEMINI_CLI_SYSTEM_DEFAULTS_PATH|" + geminiSystem + "/../system-defaults.json|" + geminiMachineDir + "/system-defaults.json"},
		{Place: geminiSystem + "|" + geminiMachineDir + "/settings.json", Enforced: true},
	},
	MachineCopy: ".gemini/settings.json",
	Deciding:    []string{geminiSelected},
}

const geminiSystem, geminiSelected = "$GEMINI_CLI_SYSTEM_SETTINGS_PATH", "security.auth.selectedType"

var geminiMachineDir = machineDir("gemini-cli", "GeminiCli")

// geminiAuthType returns the way to sign in that the settings choose, or "".
func geminiAuthType(own, inside Config) string {
	selected := cmp.Or(own.get(geminiSelected).Str, own.get("selectedAuthType").Str)
	if inside := inside.get(geminiSelected).Str; inside != geminiAuthReference {
		selected = cmp.Or(inside, selected)
	}
	return cmp.Or(own.get("security.auth.enforcedType").Str, selected)
}

var geminiVertex = cloud{
	title: vertex.title, insideOnly: vertex.insideOnly,
	provider: provider{name: vertex.name, keys: []string{"GOOGLE_API_KEY"}, address: "GOOGLE_VERTEX_BASE_URL",
		url: "https://aiplatform.googleapis.com"},
}

func chooseGemini(c *chooser) error {
	switch selected := geminiAuthType(c.Own, c.Inside); {
	case selected == "vertex-ai" || selected == "" && c.Caller.With(c.Given...).Get(geminiVertexSwitch) == "true":
		c.passed = c.passed.With(geminiVertexSwitch+"=true", geminiAuth+"=vertex-ai")
		return c.useCloud(geminiVertex, c.Given)
	case selected == "oauth-personal" && c.Logins.LoggedIn:
		// A key would go before the login, and be billed to another account.
		c.Caller = c.Caller.With("GEMINI_API_KEY=", "GOOGLE_GENERATIVE_AI_API_KEY=")
	}
	return nil
}
