package agent

import (
	"cmp"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

// UsualHosts are its Hosts as far as they are known before it starts.
func (a Agent) UsualHosts() []string { return a.Hosts(nil, login.Status{}) }

// Hosts returns, as HOST:PORT, where the agent goes for its model and its login.
func (a Agent) Hosts(env protocol.Env, logins login.Status) (hosts []string) {
	if a.Adapter == nil {
		return nil
	}
	// The catalog may lack a provider that has only a login.
	prefix, _, _ := strings.Cut(a.model(), "/")
	var secure []string
	for _, name := range append([]string{cmp.Or(a.provider, prefix)}, logins.Inside...) {
		secure = append(secure, details[name].hostsIn(env)...)
	}
	for _, p := range a.providers() {
		// A catalog has hundreds of hosts, and the broker needs no rule for any.
		isDirect := p.hasKey(env) && p.brokerURL(env) == "" || slices.Contains(logins.Inside, p.name)
		if p.listed && !a.names(p.name) && !isDirect {
			continue
		}
		secure = append(secure, p.hosts...)
		if !p.listed {
			hosts = append(hosts, hostOf(env.Get(p.address))...)
		}
	}
	secure = append(secure, logins.Hosts...)
	for i, host := range secure {
		if !strings.Contains(host, ":") {
			secure[i] += ":443"
		}
	}
	return append(secure, hosts...)
}

// detail is what the agents' catalogs do not say of a provider. Each field has spaces between its words.
type detail struct {
	// hosts are those of its login, and of its API if the catalog has none. One with a variable counts if that names a region.
	hosts string
	// variables say where its account is. The agent gets them if the provider is chosen.
	variables string
	// signs says that its client signs requests or trades its credential for a token, so that the broker cannot stand between.
	signs bool
}

var vertexDetail = detail{
	signs: true,
	hosts: "aiplatform.googleapis.com oauth2.googleapis.com ${CLOUD_ML_REGION}-aiplatform.googleapis.com " +
		"${GOOGLE_CLOUD_LOCATION}-aiplatform.googleapis.com ${VERTEX_LOCATION}-aiplatform.googleapis.com",
	variables: "GOOGLE_CLOUD_PROJECT GCLOUD_PROJECT GOOGLE_CLOUD_LOCATION CLOUD_ML_REGION VERTEX_LOCATION",
}

var details = map[string]detail{
	"openai-codex":    {hosts: "auth.openai.com"},
	"github-copilot":  {hosts: "github.com api.github.com *.githubcopilot.com"},
	"google-ai-ultra": {hosts: "generativelanguage.googleapis.com oauth2.googleapis.com"},
	"xai":             {hosts: "auth.x.ai"},
	"kimi-coding":     {hosts: "auth.kimi.com"},
	"meta":            {hosts: "auth.meta.com"},
	"gitlab":          {hosts: "gitlab.com cloud.gitlab.com"},
	"azure":           {variables: "AZURE_OPENAI_API_VERSION AZURE_OPENAI_DEPLOYMENT_NAME_MAP"},
	"amazon-bedrock": {
		hosts: "bedrock-runtime.${AWS_REGION}.amazonaws.com bedrock.${AWS_REGION}.amazonaws.com " +
			"bedrock-runtime.${AWS_DEFAULT_REGION}.amazonaws.com",
		variables: "AWS_REGION AWS_DEFAULT_REGION", signs: true,
	},
	"google-vertex": vertexDetail, "google-vertex-anthropic": vertexDetail,
}

func (d detail) hostsIn(env protocol.Env) (hosts []string) {
	for host := range strings.FieldsSeq(d.hosts) {
		isValid := true
		host = os.Expand(host, func(name string) string {
			isValid = isRegion().MatchString(env.Get(name))
			return env.Get(name)
		})
		if isValid {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// hostOf returns the host of an address, with any port. It returns none for a number or for localhost, since a rule for
// those could open what is not public.
func hostOf(address string) []string {
	parsed, err := url.Parse(address)
	if err != nil || !strings.Contains(strings.TrimSuffix(parsed.Hostname(), "."), ".") || strings.ContainsAny(parsed.Host, "*$") {
		return nil
	}
	if _, err := netip.ParseAddr(parsed.Hostname()); err == nil {
		return nil
	}
	return []string{parsed.Host}
}
