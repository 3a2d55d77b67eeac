package agentconfig

import (
	"bytes"
	"fmt"
	"path"
	"path/filepath"
	"strings"

	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// secretFile matches the names of files that are made to hold a secret.
var secretFile = lazy.Regexp(`(?i)^(\.env(\.[\w.-]+)?|.+\.(env|pem|key|p12|pfx)|id_(rsa|ecdsa|ed25519)|\.(netrc|npmrc|pypirc)|` +
	`(.*[._-])?(credentials?|secrets?|tokens?|auth|cookies|api[_-]?keys?)(\.(json|txt|ya?ml|toml|ini|pickle))?)$`)

func isSecretFile(name string, info *target) bool {
	isSample := strings.HasSuffix(name, ".example") || strings.HasSuffix(name, ".sample") || strings.Contains(name, "/node_modules/")
	return !isSample && info.Mode()&0o100 == 0 &&
		(secretFile().MatchString(filepath.Base(name)) || secretFile().MatchString(filepath.Base(info.resolved)))
}

const variableHint = "write it as a reference to a variable, and list that under `env` in [agents.%s]"

// withoutSecrets leaves alone what is no text, and the code of packages, whose samples of keys are many.
func (g *gatherer) withoutSecrets(at location, text []byte) []byte {
	name := at.host
	if bytes.IndexByte(text, 0) >= 0 || strings.Contains(name, "/node_modules/") {
		return text
	}
	// A plugin, an extension or a subagent may bring MCP servers.
	hasServers := bytes.Contains(text, []byte("mcpServers")) || bytes.Contains(text, []byte("mcp_servers"))
	if extension := path.Ext(name); hasServers && (extension == ".json" || extension == ".toml") || strings.HasSuffix(name, "mcp.json") {
		if settings, err := parse(name, text); err == nil {
			c := &cleaner{gatherer: g, at: at, onlySecrets: true}
			if clean, err := c.cleanFile(settings); err == nil && len(c.secrets) > 0 {
				text = clean
			}
		}
	}
	clean := redact.Literals(string(text), g.knownSecrets)
	if clean != string(text) {
		g.leaveOut("a key in "+g.displayName(name), "it looks like a secret", fmt.Sprintf(variableHint, g.result.agent))
	}
	return []byte(clean)
}

// remedyFor is the line of config that copies a file as it is.
func (g *gatherer) remedyFor(name string) string {
	if g.projectOf(name) != nil {
		return fmt.Sprintf("`copy = [%q]`", g.displayName(name))
	}
	return fmt.Sprintf("`dotfiles = [%q]`", g.displayName(name))
}
