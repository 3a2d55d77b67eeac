// Package ports dials and listens inside a sandbox for the host, and tells it which ports others listen on.
package ports

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const dialTimeout = 30 * time.Second

// Dial connects to the address that req names, replies, and then joins that connection to the stream.
func Dial(conn *stream.Conn, st *wire.Stream, req wire.Request) {
	var peer net.Conn
	var err error
	switch req.Network {
	case "tcp", "unix":
		peer, err = net.DialTimeout(req.Network, req.Address, dialTimeout)
	case "port":
		peer, err = dialPort(req.Address)
	default:
		err = protocol.Errorf(protocol.KindInvalidParams, "cannot dial network %q", req.Network)
	}
	_ = conn.Reply(nil, err)
	if err == nil {
		stream.Splice(st, peer.(stream.Duplex))
	}
}

// The kernel has no event for a new listener. Looking is put off while no command has run lately.
const busyPortPoll, idlePortPoll = 300 * time.Millisecond, 10 * time.Second

// ownPorts holds each address that the guest itself listens on.
var ownPorts sync.Map

// listenTCP opens one of the guest's own listeners, which Watch leaves out.
func listenTCP(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	ownPorts.Store(listener.Addr().String(), nil)
	return ownListener{listener}, nil
}

type ownListener struct{ net.Listener }

func (l ownListener) Close() error {
	defer ownPorts.Delete(l.Addr().String())
	return l.Listener.Close()
}

// listening returns the addresses on which something accepts TCP connections.
func listening() (all []netip.AddrPort) {
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		file, err := os.Open(table)
		if err != nil {
			continue
		}
		for lines := bufio.NewScanner(file); lines.Scan() && len(all) < wire.MaxListening; {
			const listen = "0A"
			if fields := strings.Fields(lines.Text()); len(fields) > 3 && fields[3] == listen {
				all = append(all, parseSocketAddress(fields[1]))
			}
		}
		_ = file.Close()
	}
	return all
}

// parseSocketAddress reads hex in which each 32 bits of the address are in the machine's byte order.
func parseSocketAddress(text string) netip.AddrPort {
	host, port, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(host)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, _ := netip.AddrFromSlice(raw)
	number, _ := strconv.ParseUint(port, 16, 16)
	return netip.AddrPortFrom(addr.Unmap(), uint16(number))
}

// dialPort reaches a server on whichever address it has bound.
func dialPort(port string) (net.Conn, error) {
	conn, err := net.DialTimeout("tcp", "127.0.0.1:"+port, dialTimeout)
	if err == nil {
		return conn, nil
	}
	for _, bound := range listening() {
		if strconv.Itoa(int(bound.Port())) != port {
			continue
		}
		if bound.Addr().IsUnspecified() {
			bound = netip.AddrPortFrom(netip.IPv6Loopback(), bound.Port())
		}
		if conn, err := net.DialTimeout("tcp", bound.String(), dialTimeout); err == nil {
			return conn, nil
		}
	}
	return nil, err
}

// Watch replies with the ports that others listen on, and sends them again whenever they change.
// launched is signalled whenever a command starts.
func Watch(ctx context.Context, conn *stream.Conn, launched <-chan struct{}) {
	last, lastCount := othersPorts(), 0
	_ = conn.Reply(last, nil)
	for round := 1; ; round++ {
		if !process.HasChildren() {
			select {
			case <-launched:
			case <-time.After(idlePortPoll):
			case <-ctx.Done():
			}
		}
		select {
		case <-time.After(busyPortPoll):
		case <-ctx.Done():
			return
		}
		// Reading the table is slow, so while the count of sockets stays the same only every tenth round does.
		count := socketCount()
		if count == lastCount && count != 0 && round%10 != 0 {
			continue
		}
		lastCount = count
		if ports := othersPorts(); !slices.Equal(ports, last) {
			last = ports
			_ = conn.Send(last)
		}
	}
}

// socketCount returns the number of TCP sockets in use, or zero if the kernel does not say.
func socketCount() (count int) {
	for _, name := range []string{"/proc/net/sockstat", "/proc/net/sockstat6"} {
		text, _ := os.ReadFile(name)
		_, rest, _ := strings.Cut(string(text), "TCP")
		if fields := strings.Fields(rest); len(fields) > 2 {
			n, _ := strconv.Atoi(fields[2])
			count += n
		}
	}
	return count
}

func othersPorts() []uint16 {
	ports, own := []uint16{}, 0
	for range ownPorts.Range {
		own++
	}
	// For the table, the kernel walks the sockets of the whole machine, which takes milliseconds.
	if own > 0 && socketCount() == own {
		return ports
	}
	for _, bound := range listening() {
		if _, own := ownPorts.Load(bound.String()); !own {
			ports = append(ports, bound.Port())
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}
