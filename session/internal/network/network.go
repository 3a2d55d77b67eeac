// Package network is a sandbox's way out: its rules and its log, and the keys, git credentials, certificates and
// SSH agent that it is lent. It connects the sandbox's guest to the proxy and the broker of package egress.
package network

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/events"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

const (
	// AgentVariable names the socket of an SSH agent, and agentSocket is where a sandbox finds the one that it is lent.
	AgentVariable, agentSocket = "SSH_AUTH_SOCK", "/tmp/.berth-ssh-agent"
	// Root has a bundle of certificates of its own, which the sandbox's user cannot change.
	userBundle, rootBundle = guest.OwnDir + "/ca-certificates.crt", "/etc/berth/ca-certificates.crt"
	// MaxBundle bounds what is read of a file of certificates.
	MaxBundle = 4 << 20
)

// Host is what the sandboxes of one host share.
type Host struct {
	Internet egress.Network
	Guard    hostguard.Guard
	Vault    *vault.Vault
	Events   *events.Bus
	Workers  *async.Group
	Log      *slog.Logger

	mu sync.Mutex
	// tokens are the latest git credentials that sandboxes were given. The slice is never changed in place.
	tokens []string
}

// Network is that of one sandbox. It is safe for concurrent use.
type Network struct {
	Host   *Host
	Record *store.Handle
	// AwaitedKeys lasts from one connection to the next, unlike the keys that have been lent.
	AwaitedKeys egress.AwaitedGrants

	// rulesMu is held from a change of the rules until they are enforced.
	rulesMu sync.Mutex
	// session is that of the latest connection to the guest.
	session atomic.Pointer[egressSession]
	traffic traffic
	// lastFailure keeps one failure of a key's command from being reported for each request that it fails.
	lastFailure atomic.Pointer[hostguard.ProgramError]
}

// egressSession serves one connection to the guest.
type egressSession struct {
	instance store.Instance
	gate     *egress.Gate
	broker   *egress.Broker
}

// Connect serves all that leads out of an instance, until life ends. ctx bounds only the setting up.
func (n *Network) Connect(ctx, life context.Context, client *guest.Client, instance store.Instance, secrets store.Secrets) error {
	gate := &egress.Gate{
		Network: n.Host.Internet, Outside: egress.Outside{Proxies: secrets.Proxies, Certificates: []byte(secrets.Certificates)},
		Report: func(t egress.Target, err error) { n.logAttempt(egress.Entry(t, err)) },
		Advice: func(rule string) string {
			return fmt.Sprintf("the user can allow it with `berth net allow %s %s`", n.Record.Get().Name, rule)
		},
	}
	session := &egressSession{instance, gate, egress.StartBroker(life, gate, &n.AwaitedKeys, n.credentialHelper(instance, secrets))}
	n.rulesMu.Lock()
	err := session.enforce(n.Record.Get())
	n.session.Store(session)
	n.rulesMu.Unlock()
	ports, portErr := egress.ParseHostPorts(instance.HostPorts)
	if err := cmp.Or(err, portErr); err != nil {
		return err
	}
	if err := n.grantServices(instance, secrets); err != nil {
		return err
	}
	handlers := map[string]func(net.Conn){guest.ServiceAddress: session.broker.Serve}
	var optional map[string]func(net.Conn)
	if instance.Network == protocol.NetworkProxy {
		registries := n.registriesOf(life, gate, instance, secrets.Tools)
		handlers[guest.ProxyAddress], optional = egress.StartProxy(life, gate, registries).Serve, registries.OnLoopback()
	}
	if instance.SSHAgent != "" {
		handlers[agentSocket] = func(conn net.Conn) { egress.RelayAgent(life, conn, n.Record.Get().SSHAgent) }
	}
	for _, port := range ports {
		handlers[port.Inside] = port.Relay(life)
	}
	var listening errgroup.Group
	for address, handle := range handlers {
		listening.Go(func() error {
			if err := client.Listen(ctx, address, handle); err != nil {
				return fmt.Errorf("listen on %s inside: %w", address, err)
			}
			return nil
		})
	}
	if err := listening.Wait(); err != nil {
		return err
	}
	for address, handle := range optional {
		n.mirrorPort(life, client, address, handle)
	}
	// These only warn, because a sandbox that has filled its home must still start.
	for _, err := range []error{InstallCertificates(ctx, client, secrets, false), installGH(ctx, client, instance)} {
		if err != nil {
			n.Host.Events.Warn(n.Record.Get().Project, "%s: %v", n.Record.Get().Name, err)
		}
	}
	return nil
}

// FollowSSHAgent takes the caller's SSH agent in place of one that has gone, as it does at a logout.
func (n *Network) FollowSSHAgent(caller hostguard.Caller) {
	old, now := n.Record.Get().SSHAgent, caller.Env.Get(AgentVariable)
	if old == "" || now == "" || now == old {
		return
	}
	if _, err := os.Stat(old); err != nil {
		n.logFailure("record the SSH agent", n.Record.Update(func(r *store.Record) { r.SSHAgent = now }))
	}
}

func (n *Network) logFailure(what string, err error) {
	if err != nil {
		n.Host.Log.Error("could not "+what, "sandbox", n.Record.ID, "error", err)
	}
}

func bundleOf(root bool) string {
	if root {
		return rootBundle
	}
	return userBundle
}

// Env returns the variables that lead an instance's commands to its network, with the user's own variables laid over them.
func Env(instance store.Instance, secrets store.Secrets, root bool) (env protocol.Env) {
	env = secrets.Tools.Env
	if instance.Network == protocol.NetworkProxy {
		env = env.With(egress.Env()...)
	}
	if secrets.Certificates+secrets.Tools.Authority != "" {
		env = env.With(egress.CertificateEnv(bundleOf(root))...)
	}
	if secrets.Tools.Authority != "" {
		env = env.With(trustStoreEnv(env, bundleOf(root))...)
	}
	if !root {
		env = env.With(ToolsEnv(instance, true)...)
	}
	env = env.With(credentialEnv(instance)...).With(ServiceEnv(instance, secrets)...).With(secrets.Env...)
	if instance.SSHAgent != "" {
		env = env.With(AgentVariable + "=" + agentSocket)
	}
	return env
}

// InstallCertificates writes one bundle of the sandbox's own authorities and the user's, since most programs take only one.
func InstallCertificates(ctx context.Context, client *guest.Client, secrets store.Secrets, root bool) error {
	if secrets.Certificates+secrets.Tools.Authority == "" {
		return nil
	}
	var system protocol.ReadResult
	for _, name := range egress.SystemBundles {
		if len(system.Data) == 0 {
			system, _ = client.Read(ctx, name, 0, MaxBundle) // a system has one of them at most
		}
	}
	bundle := egress.Certificates(system.Data, []byte(secrets.Certificates), []byte(secrets.Tools.Authority))
	_, err := client.Write(ctx, bundleOf(root), bytes.NewReader(bundle))
	if err == nil && secrets.Tools.Authority != "" {
		err = installTrustStore(ctx, client, bundleOf(root), bundle)
	}
	// apt reads none of the variables.
	const aptSettings = "/etc/apt/apt.conf.d"
	if _, noApt := client.Stat(ctx, aptSettings); err == nil && noApt == nil && root {
		_, err = client.Write(ctx, aptSettings+"/00berth", strings.NewReader(`Acquire::https::CaInfo "`+rootBundle+"\";\n"))
	}
	if err != nil {
		return fmt.Errorf("install your CA certificates: %w", err)
	}
	return nil
}
