package agent

import (
	"cmp"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// provider is a model API. Its address goes wherever its keys go, or a gateway's key would be sent to the wrong host.
type provider struct {
	// name is the prefix of its models.
	name string
	keys []string
	// hosts are those of its API and its login.
	hosts []string
	// service, if set, is the name under which berth keeps its key on the host.
	service string
	// address is the variable for its base URL, url the usual value, and header how keys[0] is sent.
	address, url, header string
	// version is what its API's paths begin with, if the base URL does not.
	version string
}

const bearer = "Authorization: Bearer {key}"

var (
	anthropic = provider{
		name: "anthropic", keys: []string{"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"},
		hosts:   []string{"api.anthropic.com", "platform.claude.com", "console.anthropic.com"},
		service: "anthropic", address: "ANTHROPIC_BASE_URL", url: "https://api.anthropic.com", header: "X-Api-Key: {key}", version: "/v1",
	}
	openAI = provider{
		name: "openai", keys: []string{"OPENAI_API_KEY"}, hosts: []string{"api.openai.com", "auth.openai.com", "chatgpt.com"},
		service: "openai", address: "OPENAI_BASE_URL", url: "https://api.openai.com/v1", header: bearer,
	}
	google = provider{
		name: "google", keys: []string{"GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"},
		hosts:   []string{"generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "oauth2.googleapis.com"},
		service: "gemini", address: "GOOGLE_GEMINI_BASE_URL", url: "https://generativelanguage.googleapis.com",
		header: "X-Goog-Api-Key: {key}", version: "/v1beta",
	}

	manyProviders = []provider{
		anthropic, openAI, google, other("openrouter", "openrouter.ai"), other("opencode", "opencode.ai"), other("xai", "api.x.ai"),
		other("groq", "api.groq.com"), other("mistral", "api.mistral.ai"), other("deepseek", "api.deepseek.com"),
	}
)

func other(name, host string) provider {
	return provider{name: name, keys: []string{strings.ToUpper(name) + "_API_KEY"}, hosts: []string{host}}
}

func (p provider) withKeys(more ...string) provider {
	p.keys = slices.Concat(p.keys, more)
	return p
}

// Service is an API whose key stays on the host.
type Service struct {
	Name string `json:"name"`
	URL  string `json:"url"`
	// Header is written as in "Authorization: Bearer {key}".
	Header string `json:"header"`
	// KeyEnv and URLEnv are the variables for the placeholder and for the base URL.
	KeyEnv string `json:"keyEnv"`
	URLEnv string `json:"urlEnv"`
}

// Services lists the built-in services, at the addresses that env gives them.
func Services(env protocol.Env) (services []Service) {
	for _, p := range []provider{anthropic, openAI, google} {
		services = append(services, p.asService(p.keys[0], env))
	}
	return services
}

func (p provider) asService(key string, env protocol.Env) Service {
	s := Service{Name: p.service, Header: p.header, KeyEnv: key, URLEnv: p.address}
	// Some programs want the version in the address, and others add it.
	s.URL = strings.TrimSuffix(strings.TrimRight(cmp.Or(strings.TrimSpace(env.Get(p.address)), p.url), "/"), p.version)
	if strings.HasSuffix(key, "_TOKEN") {
		s.Header = bearer
	}
	return s
}

// KeyBroker keeps keys on the host.
type KeyBroker interface {
	// Stores reports whether the user has stored a key for a service.
	Stores(service string) bool
	// Grant returns the variables that let an agent use a key, or the stored one if that is "".
	Grant(service Service, key string) (protocol.Env, error)
}

func (a Agent) providers() []provider {
	if a.Adapter == nil {
		return nil
	}
	all := a.Adapter.providers
	prefix, _, named := strings.Cut(a.Model, "/")
	if len(all) == 1 || !named {
		return all
	}
	return slices.DeleteFunc(slices.Clone(all), func(p provider) bool { return p.name != prefix })
}

// Env returns the variables to add to given, which the user set for the sandbox or
// the agent. It uses the caller's keys only for a provider of which given has none.
func (a Agent) Env(caller, given protocol.Env, loggedIn bool, broker KeyBroker) (env protocol.Env, err error) {
	if a.Adapter == nil {
		return protocol.Env{"BERTH_MODEL=" + a.Model, "BERTH_EFFORT=" + a.Effort}, nil
	}
	for _, p := range a.providers() {
		if p.hasKey(given) {
			continue
		}
		if address := caller.Get(p.address); address != "" && given.Get(p.address) == "" {
			env = env.With(p.address + "=" + address)
		}
		for i, name := range p.keys {
			var more protocol.Env
			switch key := caller.Get(name); {
			case key == "" && (i > 0 || p.hasKey(caller) || !broker.Stores(p.service)):
			case p.service == "":
				more = protocol.Env{name + "=" + key}
			case loggedIn && name == a.Adapter.loginOverrides:
			default:
				more, err = broker.Grant(p.asService(name, caller.With(given...)), key)
			}
			env = env.With(more...)
			if err != nil {
				return nil, err
			}
		}
	}
	if a.Adapter.env != nil {
		env = env.With(a.Adapter.env(given.With(env...), loggedIn)...)
	}
	return env, nil
}

func (p provider) hasKey(env protocol.Env) bool {
	return slices.ContainsFunc(p.keys, func(name string) bool { return env.Get(name) != "" })
}

// HasKey reports whether env has an API key for the agent, or a placeholder.
func (a Agent) HasKey(env protocol.Env) bool {
	return slices.ContainsFunc(a.providers(), func(p provider) bool { return p.hasKey(env) })
}

// brokerURL returns the provider's base URL if that is berth's own, or "".
func (p provider) brokerURL(env protocol.Env) string {
	if address := env.Get(p.address); strings.HasPrefix(address, "http://"+guest.ServiceAddress+"/") {
		return address
	}
	return ""
}

// BrokerSetup is what an agent needs, besides the usual variables, to use the broker's base URLs.
type BrokerSetup struct {
	Env protocol.Env
	// Files are to be written inside, by path.
	Files map[string]string
}

// PointAtBroker returns the setup for an agent that starts in a place. It is empty if no key goes through the broker.
func (a Agent) PointAtBroker(at Place) BrokerSetup {
	if a.Adapter == nil || a.Adapter.point == nil ||
		!slices.ContainsFunc(a.providers(), func(p provider) bool { return p.brokerURL(at.Env) != "" }) {
		return BrokerSetup{}
	}
	return a.Adapter.point(at)
}

// Hosts returns, as HOST:PORT, where the agent goes for its model and its login.
func (a Agent) Hosts(env protocol.Env) (hosts []string) {
	for _, p := range a.providers() {
		for _, host := range p.hosts {
			hosts = append(hosts, host+":443")
		}
		// A rule for an address, or for localhost, could open one that is not public.
		address, err := url.Parse(env.Get(p.address))
		if err == nil && strings.Contains(strings.TrimSuffix(address.Hostname(), "."), ".") && !strings.Contains(address.Host, "*") {
			if _, err := netip.ParseAddr(address.Hostname()); err != nil {
				hosts = append(hosts, address.Host)
			}
		}
	}
	return hosts
}

// HowToLogIn is the remedy for a missing or refused login, or "". env is what the agent had.
func (a Agent) HowToLogIn(profile string, env protocol.Env) string {
	if a.Adapter == nil {
		return ""
	}
	key, option := "its API key", ""
	if providers := a.providers(); len(providers) > 0 {
		key = providers[0].keys[0]
	}
	for _, p := range a.providers() {
		if p.brokerURL(env) != "" {
			key = p.keys[0] + " anew; it has only a placeholder, so a gateway's address goes in your " +
				p.address + " and not in its own settings"
			break
		}
	}
	if cmp.Or(profile, protocol.DefaultProfile) != protocol.DefaultProfile {
		option = " --profile " + profile
	}
	if profile == protocol.NoProfile {
		return "this sandbox has no profile of logins, so set " + key
	}
	name := a.Adapter.Name + option
	return "log in with `berth login add " + name + "`, take this machine's login with `berth login import " + name + "`, or set " + key
}
