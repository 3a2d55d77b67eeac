package agent

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

// Sources is all that has a say in which provider an agent uses.
type Sources struct {
	// Caller is the user's environment, and Given what they have set for the sandbox or the agent.
	Caller, Given protocol.Env
	// Own are the user's own settings on the host, with their secrets. Inside are those that the agent will read, which
	// a project or the sandbox may have written. So only Own and Caller can say where a key goes.
	Own, Inside Config
	Logins      login.Status
	// Interface says that the agent's own interface opens, where the user can still choose a model.
	Interface bool
	// Stores reports whether a key is stored for a service, and Relays whether the sandbox reaches a port of the host's loopback.
	Stores func(service string) bool
	Relays func(port string) bool
	// ReadFile returns the text of one of the user's files, or "". Its path may begin with "~/".
	ReadFile func(name string) string
}

// choice is what the Sources have decided for an Agent.
type choice struct {
	// provider names the one that the settings choose, if they do. With exclusive, the agent gets the keys of no other.
	provider  string
	exclusive bool
	// defined are the providers as the user has described them. Each takes the place of the adapter's with its name.
	defined []provider
	// passed are the user's variables that the agent gets. None is secret.
	passed protocol.Env
	// redirected names the setting in which the user has the provider's address, and for which the broker's must stand.
	redirected string
	// defaultModel is that of the settings, for an agent that would otherwise fall back to another provider.
	defaultModel string
	// disabled are the providers that the agent must not offer.
	disabled []string
}

// chooser works out a choice. Its Caller gains the keys that the user has in their settings.
type chooser struct {
	Sources
	choice
	agent Agent
}

// ChooseProvider returns the agent set up for the provider that the user has chosen, and the environment in which to look for
// their keys. It fails if that provider cannot be reached from the sandbox, since the agent might then use another.
func (a Agent) ChooseProvider(sources Sources) (_ Agent, caller protocol.Env, err error) {
	if a.Adapter == nil {
		return a, sources.Caller, nil
	}
	c := &chooser{Sources: sources, agent: a}
	c.Caller = c.Own.Env.With(c.Caller...)
	if err := a.Adapter.choose(c); err != nil {
		return a, nil, err
	}
	c.pass(a.Adapter.Setup.Variables...)
	a.choice = c.choice
	for _, p := range a.providers() {
		if a.names(p.name) {
			c.pass(strings.Fields(details[p.name].variables)...)
		}
		if err := c.checkAddress(p); err != nil {
			return a, nil, err
		}
	}
	a.choice = c.choice
	return a, c.Caller, nil
}

// pass gives the agent those of the user's variables that match, unless the sandbox has its own.
func (c *chooser) pass(patterns ...string) {
	for _, entry := range c.Caller {
		name, value, _ := strings.Cut(entry, "=")
		matches := slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, name) // the patterns are well-formed
			return matched
		})
		if _, isGiven := c.Given.Lookup(name); matches && !isGiven && value != "" {
			c.passed = c.passed.With(entry)
		}
	}
}

// noKey is lent to a server that needs none, since the broker is the way to the host's loopback and to a private network.
const noKey = "none"

// checkAddress sees to it that the user's address for one of the three usual APIs holds, with a key of theirs or without.
func (c *chooser) checkAddress(p provider) error {
	address := c.Caller.Get(p.address)
	switch {
	case p.listed || address == "" || c.Given.Get(p.address) != "":
	case p.hasKey(c.Given):
		// Another key than the user's own may be meant for the usual address.
		isOwn := func(name string) bool { return c.Given.Get(name) != "" && c.Given.Get(name) == c.Caller.Get(name) }
		if c.redirected != "" || slices.ContainsFunc(p.keys, isOwn) {
			c.pass(p.address)
			return c.checkRelayed(address)
		}
	case isLoopback(address) && !p.hasKey(c.Caller) && !c.Stores(p.service) && !c.Logins.LoggedIn && c.checkRelayed(address) != nil:
		c.Caller = c.Caller.With(p.keys[0] + "=" + noKey)
	}
	return nil
}

// isLoopback reports whether a program inside would look for an address in the sandbox itself, and not ask the proxy.
func isLoopback(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && slices.Contains([]string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}, parsed.Hostname())
}

// checkRelayed is for an address that the agent goes to by itself.
func (c *chooser) checkRelayed(address string) error {
	if !isLoopback(address) {
		return nil
	}
	parsed, _ := url.Parse(address) // isLoopback has parsed it
	port := cmp.Or(parsed.Port(), map[string]string{"http": "80", "https": "443"}[parsed.Scheme])
	if c.Relays(port) {
		return nil
	}
	return protocol.Errorf(protocol.KindUnavailable, "%s uses a model server at %s of your machine, which the sandbox cannot reach",
		c.agent.Name, parsed.Host).WithHint("put `host_ports = [%s]` under [network] in your config", port)
}

// checkShared fails if the user's settings choose a provider and the sandbox's choose none.
func (c *chooser) checkShared(own, inside string) error {
	if own == "" || inside != "" {
		return nil
	}
	return protocol.Errorf(protocol.KindRefused, "your settings for %s choose %s, and the sandbox does not have them", c.agent.Name, own).
		WithHint("take `share_config = false` out of the config, or name a provider in the sandbox's own settings")
}

// endpoint is a provider in the user's own settings.
type endpoint struct {
	name, url string
	// insideURL is the address that the agent will read.
	insideURL string
	// key is written as the settings have it, and keyVariable names the variable for it instead.
	key, keyVariable string
	// hasCommand says that a program of the host prints the key.
	hasCommand bool
}

var (
	variableReference = lazy.Regexp(`^(?:\$(\w+)|\$\{(\w+)\}|\{env:(\w+)\})$`)
	fileReference     = lazy.Regexp(`^\{file:(.+)\}$`)
	providerName      = lazy.Regexp(`^[\w-]+$`)
)

// variableIn returns the name of the variable that a setting refers to, or "".
func variableIn(setting string) string {
	if found := variableReference().FindStringSubmatch(setting); found != nil {
		return strings.Join(found[1:], "")
	}
	return ""
}

// resolve returns what a setting stands for on the host.
func (c *chooser) resolve(setting string) string {
	if name := variableIn(setting); name != "" {
		return c.Caller.Get(name)
	}
	if found := fileReference().FindStringSubmatch(setting); found != nil {
		return strings.TrimSpace(c.ReadFile(found[1]))
	}
	return setting
}

// define leads the agent to an endpoint through the broker, which adds the key as the agent would have on the host.
func (c *chooser) define(e endpoint) error {
	e.keyVariable = cmp.Or(e.keyVariable, variableIn(e.key))
	hasKey := e.key+e.keyVariable != "" || e.hasCommand
	if e.url == "" && !hasKey || e.insideURL != "" && e.insideURL != e.url || !providerName().MatchString(e.name) {
		return nil
	}
	p := find(c.agent.Adapter.providers(), e.name).at(c.Caller)
	if p.name == "" {
		p = provider{name: e.name, service: e.name, address: ownVariable(e.name, "URL")}
	}
	isChosen, address := c.provider == e.name, c.resolve(e.url)
	if address != "" {
		p.url, p.version, p.header, p.others, p.listed = address, "", "", nil, true
		p.hosts = append(hostOf(address), p.hosts...)
	}
	// With a key inside, the agent goes there by itself.
	hasLogin := slices.Contains(c.Logins.Own, e.name) || slices.Contains(c.Logins.Inside, e.name)
	if c.Given.Get(e.keyVariable) != "" || !hasKey && (p.hasKey(c.Given) || details[e.name].signs) || hasLogin {
		p.url = ""
		c.defined = append(c.defined, p)
		c.pass(variableIn(e.url))
		if isChosen {
			return c.checkRelayed(address)
		}
		return nil
	}
	if hasKey || len(p.keys) == 0 {
		p.keys = []string{ownVariable(e.name, "API_KEY")}
	}
	key := cmp.Or(c.Caller.Get(e.keyVariable), c.resolve(e.key))
	switch isLent := slices.ContainsFunc(c.Logins.Loans, func(loan login.Loan) bool { return loan.Provider == e.name }); {
	case key != "" && !e.hasCommand:
		c.Caller = c.Caller.With(p.keys[0] + "=" + key)
	case isLent || c.Stores(p.service) || p.hasKey(c.Caller):
	case !hasKey:
		c.Caller = c.Caller.With(p.keys[0] + "=" + noKey)
	case isChosen && e.hasCommand:
		return c.errKeyCommand(p.service)
	case isChosen:
		return protocol.Errorf(protocol.KindUnavailable, "%s has no key for %s", c.agent.Name, e.name).
			WithHint("set %s, or store the key with `berth secret set %s`", cmp.Or(e.keyVariable, "it in your settings"), p.service)
	}
	p.defined = true
	c.defined = append(c.defined, p)
	return nil
}

func (c *chooser) errKeyCommand(service string) error {
	return protocol.Errorf(protocol.KindUnavailable, "%s gets its key from a command in your settings, which cannot run inside", c.agent.Name).
		WithHint("let the host run it: `berth secret set %s -- COMMAND`", service)
}

// ownVariable names one that only berth reads.
func ownVariable(provider, suffix string) string {
	return "BERTH_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(provider)) + "_" + suffix
}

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
		title: "Google Vertex AI", insideOnly: []string{"GOOGLE_APPLICATION_CREDENTIALS"}, variables: "ANTHROPIC_VERTEX_PROJECT_ID VERTEX_REGION_*",
		provider: provider{name: "google-vertex", address: "ANTHROPIC_VERTEX_BASE_URL"},
	}
)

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
