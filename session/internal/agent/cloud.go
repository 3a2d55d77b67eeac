package agent

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// cloud is a platform that serves a maker's models under its own accounts.
type cloud struct {
	provider
	title string
	// insideOnly are the variables of credentials that sign requests or are traded for a token, which the broker cannot do.
	insideOnly []string
	// variables, which have spaces between them, say where in the cloud the account is.
	variables string
}

// useCloud makes a cloud the agent's only provider. inside has the variables that the agent will have without the broker.
func (c *chooser) useCloud(to cloud, inside protocol.Env) error {
	c.pass(strings.Fields(to.variables)...)
	p := to.provider
	p.service, p.listed, p.defined = p.name, true, true
	c.provider, c.exclusive = p.name, true
	// A region cannot lead a key out of its cloud, so a project may choose it.
	account := c.Caller
	if region := inside.Get("AWS_REGION"); isRegion().MatchString(region) {
		account = account.With("AWS_REGION=" + region)
	}
	address := c.Caller.Get(p.address)
	p.url = cmp.Or(address, to.at(account).url)
	p.hosts = append(hostOf(p.url), p.hosts...)
	credentials := slices.Concat(p.keys, to.insideOnly)
	hasKey := len(p.keys) > 0 && (p.hasKey(c.Caller) || c.Stores(p.service))
	switch {
	// With a credential inside, the agent goes there by itself.
	case slices.ContainsFunc(credentials, func(name string) bool { return inside.Get(name) != "" }):
		p.url, p.defined = "", false
		c.defined = append(c.defined, p)
		c.pass(p.address)
		return c.checkRelayed(address)
	case hasKey && p.url != "":
		c.defined = append(c.defined, p)
		return nil
	case hasKey:
		var missing []string
		os.Expand(to.url, func(name string) string {
			missing = append(missing, name)
			return ""
		})
		return protocol.Errorf(protocol.KindUnavailable, "%s is set to use %s, and has no address there", c.agent.Name, to.title).
			WithHint("set %s", strings.Join(append(missing, p.address), " or "))
	}
	var remedies []string
	if len(p.keys) > 0 {
		remedies = append(remedies, fmt.Sprintf("set %s, which stays on the host", p.keys[0]))
	}
	if len(to.insideOnly) > 0 {
		remedies = append(remedies, fmt.Sprintf("let a credential in by listing %s under `env`, with a mount for any file that it names",
			strings.Join(to.insideOnly, ", ")))
	}
	return protocol.Errorf(protocol.KindUnavailable, "%s is set to use %s, for which the sandbox has no credential", c.agent.Name, to.title).
		WithHint("%s", strings.Join(remedies, "; or "))
}

var isRegion = lazy.Regexp(`^[a-z]+(-[a-z]+)*-?\d+$`)

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(value))
}

var (
	awsCredentials = []string{"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}

	bedrock = cloud{
		title: "Amazon Bedrock", insideOnly: awsCredentials, variables: "ANTHROPIC_BEDROCK_REGION_PREFIX ANTHROPIC_BEDROCK_SERVICE_TIER",
		provider: provider{name: "amazon-bedrock", keys: []string{"AWS_BEARER_TOKEN_BEDROCK"},
			address: "ANTHROPIC_BEDROCK_BASE_URL", url: "https://bedrock-runtime.${AWS_REGION}.amazonaws.com"},
	}
	vertex = cloud{
		title: "Google Vertex AI", insideOnly: []string{"GOOGLE_APPLICATION_CREDENTIALS"},
		variables: "ANTHROPIC_VERTEX_PROJECT_ID VERTEX_REGION_*",
		provider:  provider{name: "google-vertex", address: "ANTHROPIC_VERTEX_BASE_URL"},
	}
)
