package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

// provider is a model API. Its address goes wherever its keys go, or a gateway's key would be sent to the wrong host.
type provider struct {
	// name is the prefix of its models.
	name string
	keys []string
	// hosts are those of its API and its login.
	hosts []string
	// service is the name under which berth keeps its key on the host.
	service string
	// address is the variable for its base URL, url the usual value, and header how keys[0] is sent.
	address, url, header string
	// version is what its API's paths begin with, if the base URL does not.
	version string
	// others and paths are as in Service.
	others map[string]string
	paths  []string
	// listed says that it is from an agent's catalog, and so has a fixed address, or none if its keys cannot go through the broker.
	listed bool
	// defined says that the user has described it, or chosen it over the agent's usual one.
	defined bool
	// account has the variables that were filled into url.
	account protocol.Env
}

const bearer = "Authorization: Bearer {key}"

var (
	anthropic = provider{
		name: "anthropic", keys: []string{"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"},
		hosts:   []string{"api.anthropic.com", "platform.claude.com", "console.anthropic.com"},
		service: "anthropic", address: "ANTHROPIC_BASE_URL", url: "https://api.anthropic.com", header: "X-Api-Key: {key}", version: "/v1",
		paths: []string{"/v1/messages", "/v1/models"},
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
)

// only is the providers function of an agent that has one.
func only(p provider) func() []provider { return func() []provider { return []provider{p} } }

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
	// Others has the base URLs of its other APIs, by the prefix of their paths.
	Others map[string]string `json:"-"`
	// Paths, if there are any, are the prefixes that a subscription is lent for. Its token could otherwise make API keys.
	Paths []string `json:"-"`
}

// Services lists the built-in services, at the addresses that env gives them.
func Services(env protocol.Env) (services []Service) {
	for _, p := range []provider{anthropic, openAI, google} {
		services = append(services, p.asService(p.keys[0], env))
	}
	return services
}

func (p provider) asService(key string, env protocol.Env) Service {
	s := Service{Name: p.service, Header: p.header, KeyEnv: key, URLEnv: p.address, Others: p.others}
	if p.listed {
		s.URL = p.url
		return s
	}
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
	// Lend returns the base URL at which an agent can use a login that the host holds.
	Lend(service Service, loan login.Loan) (string, error)
}

// allProviders are the adapter's, with those that the user has defined in their place.
func (a Agent) allProviders() []provider {
	if a.exclusive {
		return a.defined
	}
	isReplaced := func(p provider) bool { return find(a.defined, p.name).name != "" }
	return append(slices.DeleteFunc(slices.Clone(a.Adapter.providers()), isReplaced), a.defined...)
}

// providers are those whose keys the agent gets.
func (a Agent) providers() []provider {
	if a.Adapter == nil {
		return nil
	}
	if a.exclusive || len(a.Adapter.providers()) == 1 || !strings.Contains(a.model(), "/") {
		return a.allProviders()
	}
	return slices.DeleteFunc(a.allProviders(), func(p provider) bool { return !a.names(p.name) })
}

// Env returns the variables to add to given, which the user set for the sandbox or
// the agent. It uses the caller's keys only for a provider of which given has none.
func (a Agent) Env(caller, given protocol.Env, logins login.Status, broker KeyBroker) (env protocol.Env, err error) {
	if a.Adapter == nil {
		return protocol.Env{"BERTH_MODEL=" + a.Model, "BERTH_EFFORT=" + a.Effort}, nil
	}
	env = a.passed
	for _, p := range a.providers() {
		if p = p.at(caller); p.url == "" || p.hasKey(given) {
			continue
		}
		if address := caller.Get(p.address); address != "" && given.Get(p.address) == "" && !p.listed {
			env = env.With(p.address + "=" + address)
		}
		for i, name := range p.keys {
			key := caller.Get(name)
			usesStored := key == "" && i == 0 && !p.hasKey(caller) && broker.Stores(p.service)
			// A token such as HF_TOKEN, or a stored key whose name happens to match, may be meant for something else.
			needsNaming := p.listed && !p.defined && (usesStored || !strings.HasSuffix(name, "_API_KEY"))
			if key == "" && !usesStored || needsNaming && !a.names(p.name) || logins.LoggedIn && name == a.Adapter.loginOverrides {
				continue
			}
			more, err := broker.Grant(p.asService(name, caller.With(given...)), key)
			if err != nil {
				return nil, err
			}
			env = env.With(more...)
			if a.Adapter.needsAccount {
				env = env.With(p.account...)
			}
		}
	}
	for _, loan := range logins.Loans {
		if a.exclusive {
			break
		}
		more, err := a.lend(loan, caller.With(given...), broker)
		if err != nil {
			return nil, err
		}
		env = env.With(more...)
	}
	if a.Adapter.env != nil {
		env = env.With(a.Adapter.env(given.With(env...), logins)...)
	}
	return env, nil
}

// lend returns the variable with the base URL for a held login. addresses may name a gateway.
func (a Agent) lend(loan login.Loan, addresses protocol.Env, broker KeyBroker) (protocol.Env, error) {
	p := find(slices.Concat(a.allProviders(), a.Adapter.subscriptions), loan.Provider)
	// The agent goes to that provider by itself, with a key that it was given.
	if p.url == "" {
		return nil, nil
	}
	// A gateway for OpenAI's API also gets what codex sends with a subscription.
	if p.name == chatGPT.name && addresses.Get(openAI.address) != "" {
		p = openAI
	}
	service := p.asService("", addresses)
	if loan.Subscription {
		service.Paths = p.paths
	}
	address, err := broker.Lend(service, loan)
	return protocol.Env{p.address + "=" + address}, err
}

// find returns the zero provider, which has no address, if none has that name.
func find(providers []provider, name string) provider {
	if i := slices.IndexFunc(providers, func(p provider) bool { return p.name == name }); i >= 0 {
		return providers[i]
	}
	return provider{}
}

// names reports whether that provider is the chosen one, or the model is written as one of its.
func (a Agent) names(provider string) bool {
	return provider == a.provider || a.provider == "" && strings.HasPrefix(a.model(), provider+"/")
}

// Withheld describes the user's credentials that the agent may need, and that stay out because the broker cannot add them to requests.
func (a Agent) Withheld(caller, given protocol.Env, logins login.Status) (notes []string) {
	const why = "since berth cannot add it to requests on the host"
	for _, p := range a.providers() {
		set := slices.DeleteFunc(slices.Clone(p.keys), func(name string) bool { return caller.Get(name) == "" })
		if p.at(caller).url == "" && !a.exclusive && a.names(p.name) && len(set) > 0 && !p.hasKey(given) {
			notes = append(notes, fmt.Sprintf("%s does not get your credential for %s, %s; to let it in, list %s under `env`",
				a.Name, p.name, why, strings.Join(set, " and ")))
		}
	}
	for _, name := range logins.Withheld {
		if (a.names(name) || !strings.Contains(a.model(), "/")) && !find(a.providers(), name).hasKey(given) {
			notes = append(notes, fmt.Sprintf("%s does not get the key for %s in its login, %s; give it with `env`, or sign in inside the sandbox",
				a.Name, name, why))
		}
	}
	return notes
}

func (p provider) hasKey(env protocol.Env) bool { return p.keyIn(env) != "" }

// keyIn returns the first of its keys that env has.
func (p provider) keyIn(env protocol.Env) (key string) {
	for _, name := range p.keys {
		key = cmp.Or(key, env.Get(name))
	}
	return key
}

// HasKey reports whether env has an API key for the agent or a placeholder, or the agent needs neither.
func (a Agent) HasKey(env protocol.Env) bool {
	return a.exclusive || slices.ContainsFunc(a.providers(), func(p provider) bool { return p.hasKey(env) })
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
	if a.Adapter == nil || a.Adapter.point == nil {
		return BrokerSetup{}
	}
	brokered := slices.DeleteFunc(slices.Clone(a.allProviders()), func(p provider) bool { return p.brokerURL(at.Env) == "" })
	if len(brokered)+len(a.disabled) == 0 && !a.exclusive {
		return BrokerSetup{}
	}
	return a.Adapter.point(a, at, brokered)
}

// HowToLogIn is the remedy for a missing or refused login, or "". env is what the agent had.
func (a Agent) HowToLogIn(profile string, env protocol.Env) string {
	if a.Adapter == nil {
		return ""
	}
	key, option := "its API key", ""
	if providers := a.providers(); len(providers) > 0 && len(providers[0].keys) > 0 {
		key = providers[0].keys[0]
	}
	if p := find(a.defined, a.provider); p.name != "" {
		return "check the key that you have for " + p.name + ", in your environment or the agent's settings, or store one with " +
			"`berth secret set " + p.service + "`"
	}
	for _, p := range a.providers() {
		if p.brokerURL(env) != "" && p.hasKey(env) && !p.listed {
			key = p.keys[0] + " anew; it has only a placeholder, so a gateway's address goes in your " +
				p.address + " or your own settings, and not in those inside"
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
