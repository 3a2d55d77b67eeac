package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"slices"
	"strconv"
	"syscall"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/store"
)

const (
	// Free ports are taken from below those that systems give to outgoing connections, so that they stay free.
	firstFreePort, freePorts = 20000, 12000
	maxPublished             = 200
)

// parsePorts reads specs that are written [HOSTPORT:]PORT. Of two for one port, the later counts.
func parsePorts(specs protocol.Ports) (all []store.Published, err error) {
	for _, spec := range specs {
		port, hostPort, err := protocol.ParsePort(spec)
		if err != nil {
			return nil, err
		}
		all = append(withoutPort(all, port), store.Published{Port: port, HostPort: hostPort, Fixed: hostPort != 0, Configured: true})
	}
	return all, nil
}

func withoutPort(all []store.Published, port uint16) []store.Published {
	return slices.DeleteFunc(slices.Clone(all), func(p store.Published) bool { return p.Port == port })
}

// configurePorts publishes those of the options, and no longer those that were among them. It is for the holder of the turn.
func (s *Sandbox) configurePorts(specs protocol.Ports) error {
	wanted, err := parsePorts(specs)
	if err != nil {
		return err
	}
	for _, old := range s.snapshot().Published {
		stays := slices.ContainsFunc(wanted, func(p store.Published) bool { return p.Port == old.Port })
		inTheWay := slices.ContainsFunc(wanted, func(p store.Published) bool { return p.Port != old.Port && p.HostPort == old.HostPort })
		if old.Configured && (!stays || inTheWay) {
			err = errors.Join(err, s.unpublish(old.Port))
		}
	}
	for _, p := range wanted {
		err = errors.Join(err, s.publish(p))
	}
	return err
}

// Publish makes a port inside reachable on the host's loopback, now and whenever the sandbox runs.
func (s *Sandbox) Publish(ctx context.Context, _ Caller, params protocol.PortParams) (protocol.Port, error) {
	if params.Port == 0 {
		return protocol.Port{}, protocol.Errorf(protocol.KindInvalidParams, "a port is a number from 1 to 65535")
	}
	if _, err := s.Guest(ctx); err != nil {
		return protocol.Port{}, err
	}
	if err := s.takeLive(ctx); err != nil {
		return protocol.Port{}, err
	}
	defer s.release()
	if err := s.publish(store.Published{Port: params.Port, HostPort: params.HostPort, Fixed: params.HostPort != 0}); err != nil {
		return protocol.Port{}, err
	}
	s.announce(true)
	return s.published(params.Port), nil
}

// Unpublish closes a published port and its connections.
func (s *Sandbox) Unpublish(ctx context.Context, _ Caller, params protocol.PortParams) (protocol.Empty, error) {
	if err := s.takeLive(ctx); err != nil {
		return protocol.Empty{}, err
	}
	defer s.release()
	if s.published(params.Port).Port == 0 {
		return protocol.Empty{}, protocol.Errorf(protocol.KindNotFound, "%s has not published the port %d", s.snapshot().Name, params.Port).
			WithHint("name the port inside, as `berth port ls` shows it")
	}
	defer s.announce(true)
	return protocol.Empty{}, s.unpublish(params.Port)
}

// published is zero for a port that is not.
func (s *Sandbox) published(port uint16) protocol.Port {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.describePorts() {
		if p.Port == port {
			return p
		}
	}
	return protocol.Port{}
}

// describePorts needs mu.
func (s *Sandbox) describePorts() (all []protocol.Port) {
	for _, p := range s.record.Published {
		all = append(all, protocol.Port{Port: p.Port, HostPort: p.HostPort, URL: "http://" + loopback(p.HostPort), Problem: s.ports.problems[p.Port]})
	}
	return all
}

func loopback(port uint16) string { return "127.0.0.1:" + strconv.Itoa(int(port)) }

// The methods below are for the holder of the turn.

// publish keeps the host port that a port has, unless another is asked for.
func (s *Sandbox) publish(p store.Published) error {
	s.registry.publishing.Lock()
	defer s.registry.publishing.Unlock()
	// Such a port could lead back to itself, or open the sandbox's keys to every user of the machine.
	relayed, _ := egress.ParseHostPorts(s.snapshot().HostPorts) // they have been checked
	if inside := loopback(p.Port); relayed[inside].Outside != "" || inside == guest.ProxyAddress || inside == guest.ServiceAddress {
		return protocol.Errorf(protocol.KindInvalidParams, "the port %d leads out of the sandbox, so no server inside can have it", p.Port)
	}
	all := s.snapshot().Published
	i := slices.IndexFunc(all, func(old store.Published) bool { return old.Port == p.Port })
	if i < 0 && len(all) == maxPublished {
		return protocol.Errorf(protocol.KindBusy, "a sandbox can publish %d ports", maxPublished)
	}
	if i >= 0 && !p.Fixed {
		// What the user has published by hand is not the options' to loosen or to withdraw.
		if p.HostPort = all[i].HostPort; !all[i].Configured || !p.Configured {
			p.Fixed, p.Configured = all[i].Fixed, false
		}
	}
	var listener net.Listener
	if i < 0 || all[i].HostPort != p.HostPort || !s.isOpen(p.Port) {
		var err error
		if listener, err = s.claimPort(&p, i >= 0 && p.Fixed && all[i].HostPort == p.HostPort); err != nil {
			return err
		}
	}
	if i < 0 || all[i] != p {
		if err := s.amend(func(r *store.Record) {
			r.Published = append(withoutPort(r.Published, p.Port), p)
			slices.SortFunc(r.Published, func(a, b store.Published) int { return int(a.Port) - int(b.Port) })
		}); err != nil {
			if listener != nil {
				_ = listener.Close()
			}
			return err
		}
	}
	// The sandbox may have been stopped since the caller started it.
	if listener != nil && s.connected() == nil {
		return listener.Close()
	} else if listener != nil {
		s.servePort(p.Port, listener)
	}
	return nil
}

func (s *Sandbox) unpublish(port uint16) error {
	s.closePort(port)
	return s.amend(func(r *store.Record) { r.Published = withoutPort(r.Published, port) })
}

// claimPort listens on p's host port. Unless that is fixed, it may choose another, by the sandbox's name.
// again says that p is fixed there already. After a restore another sandbox may be too, and then the first to listen has it.
func (s *Sandbox) claimPort(p *store.Published, again bool) (net.Listener, error) {
	holders := map[uint16]string{}
	for _, other := range s.registry.all() {
		record := other.snapshot()
		for _, held := range record.Published {
			if holdsName(record) && (other != s || held.Port != p.Port) {
				holders[held.HostPort] = fmt.Sprintf("the port %d of %s", held.Port, record.Name)
			}
		}
	}
	record := s.snapshot()
	start := crc32.ChecksumIEEE(fmt.Append(nil, record.Project, "/", record.Name, ":", p.Port)) % freePorts
	for attempt := range uint32(freePorts) {
		if p.HostPort == 0 || attempt > 0 {
			p.HostPort = uint16(firstFreePort + (start+attempt)%freePorts)
		}
		listener, err := net.Listen("tcp", loopback(p.HostPort))
		if holder := holders[p.HostPort]; holder != "" && !again || errors.Is(err, syscall.EADDRINUSE) {
			if err == nil {
				_ = listener.Close()
			}
			err = errPortInUse(*p, cmp.Or(holder, "another program"), again)
		} else if err != nil {
			return nil, fmt.Errorf("publish on the host's port %d: %w", p.HostPort, errors.Unwrap(err))
		}
		if err == nil || p.Fixed {
			return listener, err
		}
	}
	return nil, protocol.Errorf(protocol.KindBusy, "the host has no free port from %d on", firstFreePort)
}

func errPortInUse(p store.Published, by string, again bool) error {
	err := protocol.Errorf(protocol.KindBusy, "the host's port %d is in use by %s", p.HostPort, by)
	if again {
		return err.WithHint("publish %d again once that is free, name another, or unpublish it first to get a free one", p.Port)
	}
	return err.WithHint("name another, or none for a free one")
}
