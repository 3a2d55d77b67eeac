package agent

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

// codexAllowed is the requirement that lists the providers which an administrator permits.
const codexAllowed = "allowed_model_providers"

var codexSetup = Setup{
	Dirs: []Dir{sharedSkills, {Path: ".codex", Moved: login.Move{Variable: "CODEX_HOME"}, Parts: slices.Concat(
		parts(Instructions, "AGENTS.md AGENTS.override.md"),
		parts(Written, "skills prompts rules agents hooks"),
		parts(Installed, "plugins/cache"),
		parts(Variables, ".env"),
		[]Part{{Name: "hooks.json", Kind: Settings}, {Name: "config.toml", Kind: Settings, ByProject: "projects"}},
		parts(Settings, "*.config.toml"),
	)}},
	Project: slices.Concat(
		parts(Instructions, "AGENTS.md AGENTS.override.md"),
		parts(Written, ".agents/skills .codex/skills .codex/rules .codex/agents .codex/hooks"),
		parts(Settings, ".codex/hooks.json .codex/config.toml"),
	),
	Omitted: map[string]string{
		"model_providers.*.auth": runsOnHost, "model_providers.*.aws.profile": "", "model_providers.*.experimental_bearer_token": "",
		// The login inside is a stand-in in a file.
		"cli_auth_credentials_store": "", "mcp_oauth_credentials_store": "", "forced_login_method": "", "forced_chatgpt_workspace_id": "",
		"log_dir": "", "sqlite_home": "", codexAllowed: "",
	},
	Paths: strings.Fields(`model_instructions_file model_catalog_json experimental_compact_prompt_file agents.*.config_file
		profiles.*.model_instructions_file profiles.*.model_catalog_json`),
	Servers:   []string{"mcp_servers"},
	Variables: []string{"CODEX_OSS_PORT"},
	Selectors: []string{openAI.address},
	Machine: slices.Concat(
		[]MachineFile{{Place: "/etc/codex/config.toml"}, {Place: "/etc/codex/managed_config.toml", Enforced: true}},
		managedPreferences("com.openai.codex", "config_toml_base64"),
		[]MachineFile{{Place: "/etc/codex/requirements.toml", Enforced: true, Only: []string{codexAllowed}}},
	),
	MachineCopy: ".codex/config.toml",
	Deciding:    []string{"model_provider", "openai_base_url", "model_providers.*.base_url"},
}

// codexLocalPorts are those of the servers that it knows without settings. It asks them for more than its model's API.
var codexLocalPorts = map[string]string{"ollama": "11434", "lmstudio": "1234"}

// codexSettings lays the profile and the overrides that its arguments name over its files.
func codexSettings(a Agent, files Config) func(setting string) gjson.Result {
	profile := cmp.Or(a.option("--profile", "-p"), files.get("profile").Str)
	files = files.only(func(name string) bool { return name == "config.toml" || name == profile+".config.toml" })
	return func(setting string) gjson.Result {
		for _, word := range slices.Backward(slices.Concat(a.Command, a.Args)) {
			if value, found := strings.CutPrefix(strings.TrimPrefix(word, "--config="), setting+"="); found {
				return gjson.Result{Type: gjson.String, Str: strings.Trim(value, `"'`)}
			}
		}
		if value := files.get("profiles." + gjson.Escape(profile) + "." + setting); profile != "" && value.Exists() {
			return value
		}
		return files.get(setting)
	}
}

func chooseCodex(c *chooser) error {
	own, inside := codexSettings(c.agent, c.Own), codexSettings(c.agent, c.Inside)
	name, usersChoice := inside("model_provider").Str, own("model_provider").Str
	if slices.Contains(slices.Concat(c.agent.Command, c.agent.Args), "--oss") {
		name = cmp.Or(c.agent.option("--local-provider"), inside("oss_provider").Str, "ollama")
	}
	if usersChoice != openAI.name {
		if err := c.checkShared(usersChoice, name); err != nil {
			return err
		}
	}
	isChosen := func(allowed gjson.Result) bool { return allowed.Str == cmp.Or(name, openAI.name) }
	if allowed := c.Own.enforced().get(codexAllowed); allowed.IsArray() && !slices.ContainsFunc(allowed.Array(), isChosen) {
		return protocol.Errorf(protocol.KindRefused, "this machine's requirements for codex do not allow %s", cmp.Or(name, openAI.name)).
			WithHint("set model_provider in your ~/.codex/config.toml to one of %s", allowed.Raw)
	}
	table := "model_providers." + gjson.Escape(name)
	switch setting := table + ".base_url"; {
	case name == "" || name == openAI.name:
		setting = "openai_base_url"
		fallthrough
	case own(table + ".requires_openai_auth").Bool():
		if address := own(setting).Str; address != "" && cmp.Or(inside(setting).Str, address) == address {
			c.Caller, c.redirected = c.Caller.With(openAI.address+"="+address), setting
		}
		return nil
	case name == bedrock.name:
		return c.useCloud(cloud{
			title: bedrock.title, insideOnly: slices.Concat(bedrock.keys, awsCredentials), provider: provider{name: name},
		}, c.Given)
	case codexLocalPorts[name] != "" && own(setting).Str == "":
		c.provider, c.exclusive = name, true
		c.pass("CODEX_OSS_BASE_URL")
		env := c.Caller.With(c.Given...)
		port := cmp.Or(env.Get("CODEX_OSS_PORT"), codexLocalPorts[name])
		return c.checkRelayed(cmp.Or(env.Get("CODEX_OSS_BASE_URL"), "http://localhost:"+port))
	}
	c.provider = name
	err := c.define(endpoint{
		name: name, url: own(table + ".base_url").Str, insideURL: inside(table + ".base_url").Str,
		key: own(table + ".experimental_bearer_token").Str, keyVariable: own(table + ".env_key").Str, hasCommand: own(table + ".auth").Exists(),
	})
	c.exclusive = len(c.defined) > 0
	return err
}
