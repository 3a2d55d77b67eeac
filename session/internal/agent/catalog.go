package agent

import (
	_ "embed"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/rpc/protocol"
)

// A catalog has a line for each provider that an agent knows: its name, the variables of its keys, its base URL, and then
// PREFIX=URL for each of its APIs that has another. "-" stands for none. `go test ./session/internal/agent -update` writes them.
var (
	//go:embed catalog/opencode.txt
	opencodeCatalog string
	//go:embed catalog/pi.txt
	piCatalog string

	opencodeProviders = sync.OnceValue(func() []provider { return readCatalog(opencodeCatalog) })
	piProviders       = sync.OnceValue(func() []provider { return readCatalog(piCatalog) })
)

func readCatalog(text string) []provider {
	providers := []provider{anthropic, openAI, google}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		p := provider{name: fields[0], service: fields[0], listed: true, others: map[string]string{}}
		p.address = ownVariable(p.name, "URL")
		if fields[1] != "-" {
			p.keys = strings.Split(fields[1], ",")
		}
		if fields[2] != "-" {
			p.url = fields[2]
		}
		if address, err := url.Parse(p.url); err == nil && address.Host != "" {
			p.hosts = []string{address.Host}
		}
		if p.url == chatGPT.url {
			p.paths = chatGPT.paths
		}
		for _, field := range fields[3:] {
			prefix, address, _ := strings.Cut(field, "=")
			p.others[prefix] = address
		}
		providers = append(providers, p)
	}
	return providers
}

// at fills in the variables in the provider's address, such as an account's id. It has no address if one is not set.
// They come from the caller alone, because a project could otherwise choose where a key goes.
func (p provider) at(caller protocol.Env) provider {
	if p.defined {
		return p
	}
	complete := true
	p.url = os.Expand(p.url, func(name string) string {
		p.account = append(p.account, name+"="+caller.Get(name))
		complete = complete && caller.Get(name) != ""
		return caller.Get(name)
	})
	if !complete {
		p.url = ""
	}
	return p
}

// CatalogServices lists the providers of opencode and pi for which a key can be stored.
func CatalogServices() (services []Service) {
	for _, p := range slices.Concat(opencodeProviders(), piProviders()) {
		if p.listed && p.url != "" && len(p.keys) > 0 {
			services = append(services, p.asService(p.keys[0], nil))
		}
	}
	return services
}
