package session

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/store"
)

// way is the way out of a running sandbox.
type way struct {
	instance store.Instance
	gate     *egress.Gate
	broker   *egress.Broker
}

// openWay serves all that leads out of an instance, until life ends.
func (s *Sandbox) openWay(ctx, life context.Context, client *guest.Client, instance store.Instance, secrets store.Secrets) error {
	gate := &egress.Gate{
		Network: s.registry.network, Outside: egress.Outside{Proxies: secrets.Proxies, Certificates: []byte(secrets.Certificates)},
		Report: func(t egress.Target, err error) { s.noteAttempt(egress.Entry(t, err)) },
		Advice: func(rule string) string {
			return fmt.Sprintf("the user can allow it with `berth net allow %s %s`", s.snapshot().Name, rule)
		},
	}
	w := &way{instance, gate, egress.StartBroker(life, gate, s.credentialLender(instance, secrets))}
	s.ruling.Lock()
	err := w.enforce(s.snapshot())
	s.way.Store(w)
	s.ruling.Unlock()
	ports, portErr := egress.ParseHostPorts(instance.HostPorts)
	if err := cmp.Or(err, portErr, s.grantServices(w, secrets)); err != nil {
		return err
	}
	handlers := map[string]func(net.Conn){guest.ServiceAddress: w.broker.Serve}
	if instance.Network == protocol.NetworkProxy {
		handlers[guest.ProxyAddress] = egress.StartProxy(life, gate).Serve
	}
	if instance.SSHAgent != "" {
		handlers[agentSocket] = func(conn net.Conn) { egress.RelayAgent(life, conn, s.snapshot().SSHAgent) }
	}
	for _, port := range ports {
		handlers[port.Inside] = port.Relay(life)
	}
	var asking errgroup.Group
	for address, handle := range handlers {
		asking.Go(func() error {
			if err := client.Listen(ctx, address, handle); err != nil {
				return fmt.Errorf("listen on %s inside: %w", address, err)
			}
			return nil
		})
	}
	if err := asking.Wait(); err != nil {
		return err
	}
	// The sandbox may have filled its home, and must still start.
	if err := cmp.Or(installCertificates(ctx, client, secrets, userBundle), installTools(ctx, client, instance)); err != nil {
		s.registry.observers.publish(s.snapshot().Project, Event{Warning: s.snapshot().Name + ": " + err.Error()})
	}
	return nil
}

// commandEnv is what every command of an instance gets. bundle is where the user's certificates are.
func commandEnv(instance store.Instance, secrets store.Secrets, bundle string) (env protocol.Env) {
	if instance.Network == protocol.NetworkProxy {
		env = egress.Env()
	}
	if secrets.Certificates != "" {
		env = env.With(egress.CertificateEnv(bundle)...)
	}
	if bundle == userBundle {
		env = env.With(cacheEnv(instance)...)
	}
	env = env.With(credentialEnv(instance, bundle == userBundle)...).With(serviceEnv(instance, secrets)...).With(secrets.Env...)
	if instance.SSHAgent != "" {
		env = env.With(agentVariable + "=" + agentSocket)
	}
	return env
}
