package network

import (
	"bytes"
	"context"
	"encoding/pem"
	"fmt"
	"net"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/pavlo-v-chernykh/keystore-go/v4"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

// credentialFreshness is how soon a token that the user has renewed is used.
const credentialFreshness = time.Second

// registriesOf reads the lent credentials from the user's files when they are needed, so berth keeps no copy of those.
func (n *Network) registriesOf(
	life context.Context, gate *egress.Gate, instance store.Instance, tools toolconfig.Carried,
) *egress.Registries {
	var mu sync.Mutex
	var credentials []egress.RegistryCredential
	var readAt time.Time
	return egress.NewRegistries(life, gate, tools.Origins, instance.RegistryCredentials, tools.Authority, func() []egress.RegistryCredential {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) > credentialFreshness {
			host := n.Host.Guard.Host(hostguard.Caller{Env: tools.HostEnv})
			request := toolconfig.Request{Host: host, Tree: n.Record.Get().Tree, Lent: instance.RegistryCredentials, Earlier: tools.Choices}
			credentials, readAt = toolconfig.Read(request).Credentials, time.Now()
		}
		return credentials
	})
}

// registryPoll is how soon a registry that the user starts on their loopback can be reached inside.
const registryPoll = 2 * time.Second

// mirrorPort takes a loopback address inside once a server has it on the host. Until then a project's tests may start their own
// registry there, as they could in the user's tree.
func (n *Network) mirrorPort(life context.Context, client *guest.Client, address string, handle func(net.Conn)) {
	_, port, _ := net.SplitHostPort(address) // it comes from a Target
	take := func() bool {
		dialer := net.Dialer{Timeout: time.Second}
		for _, onHost := range []string{address, net.JoinHostPort("::1", port)} {
			if conn, err := dialer.DialContext(life, "tcp", onHost); err == nil {
				_ = conn.Close()
				// A host port or a server inside may have the port, and then that is what the address means.
				_ = client.Listen(life, address, handle)
				return true
			}
		}
		return false
	}
	if take() {
		return
	}
	n.Host.Workers.Go(func() {
		for ticks := time.Tick(registryPoll); ; {
			select {
			case <-life.Done():
				return
			case <-ticks:
				if take() {
					return
				}
			}
		}
	})
}

// NewAuthority makes what the host needs to read the requests for those origins that have TLS, or returns "" if it never will.
// It reads those of a lent registry, and of one that is on a private network and that no rule could have opened.
func NewAuthority(origins, lent, allow []string) (string, error) {
	rules, err := egress.ParseRules(allow)
	if err != nil {
		return "", err
	}
	var hosts []string
	for _, text := range origins {
		origin, err := url.Parse(text)
		if err != nil || origin.Scheme != "https" {
			continue
		}
		target, err := egress.TargetOf(origin)
		isLent := slices.Contains(lent, origin.Host) || slices.Contains(lent, origin.Hostname())
		isOpen := egress.IsPublicRegistry(target.Host) || !egress.IsLoopback(target.Host) && slices.ContainsFunc(rules, egress.Rule.OpensPrivate)
		if err == nil && (isLent || !isOpen) {
			hosts = append(hosts, target.Host)
		}
	}
	if hosts == nil {
		return "", nil
	}
	return egress.NewAuthority(hosts)
}

// trustStoreEnv points Java's build tools at the bundle, since they read no PEM.
func trustStoreEnv(proxy protocol.Env, bundle string) (env protocol.Env) {
	for _, name := range toolchain.JavaOptions {
		name = guest.PrependPrefix + name
		env = append(env, fmt.Sprintf("%s=%s -Djavax.net.ssl.trustStore=%s.jks", name, proxy.Get(name), bundle))
	}
	return env
}

func installTrustStore(ctx context.Context, client *guest.Client, bundle string, certificates []byte) error {
	trusted := keystore.New()
	for block, rest := pem.Decode(certificates); block != nil; block, rest = pem.Decode(rest) {
		entry := keystore.TrustedCertificateEntry{Certificate: keystore.Certificate{Type: "X.509", Content: block.Bytes}}
		if err := trusted.SetTrustedCertificateEntry(fmt.Sprint(len(rest)), entry); err != nil {
			return err
		}
	}
	var file bytes.Buffer
	// Java reads the certificates without the password, which is the one that its own store has.
	if err := trusted.Store(&file, []byte("changeit")); err != nil {
		return err
	}
	_, err := client.Write(ctx, bundle+".jks", &file)
	return err
}
