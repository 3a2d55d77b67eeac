package ports

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// handOver passes a connection to the host, for the handler of that name.
func handOver(mux *wire.Mux, name string, conn net.Conn) {
	defer conn.Close()
	st, err := mux.Open(context.Background())
	if err != nil {
		return
	}
	defer st.Close()
	if stream.New(st).Send(wire.Request{Op: wire.OpInbound, Address: name, Name: conn.RemoteAddr().String()}) == nil {
		stream.Splice(st, conn.(stream.Duplex))
	}
}

// listenUnix makes a socket for the sandbox's user alone.
func listenUnix(path string) (net.Listener, error) {
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// Listeners keeps ports open between connections, so that nothing in the
// sandbox can take one while the host is away.
type Listeners struct {
	// HostExpected says that a connection is to wait for the next host, and not to fail while there is none.
	HostExpected func() bool

	mu     sync.Mutex
	owners map[string]*wire.Mux // by address: who claimed it last
	// waiting counts the connections that wait for a host.
	waiting int
}

const (
	// maxWaiting keeps waiting connections from using up the guest's descriptors.
	maxWaiting = 256
	hostPoll   = 100 * time.Millisecond
)

// awaitOwner returns the host that has claimed an address, which has gone if no other is expected.
func (t *Listeners) awaitOwner(address string) *wire.Mux {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.owners[address].IsClosed() && t.waiting < maxWaiting && t.HostExpected() {
		t.waiting++
		t.mu.Unlock()
		time.Sleep(hostPoll)
		t.mu.Lock()
		t.waiting--
	}
	return t.owners[address]
}

// Claim listens on an address, unless the guest does already, and sends its connections to owner from now on.
func (t *Listeners) Claim(address string, owner *wire.Mux) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.owners[address] == nil {
		listen := listenTCP
		if filepath.IsAbs(address) {
			_ = os.Remove(address) // an earlier start may have left it
			listen = listenUnix
		}
		listener, err := listen(address)
		if err != nil {
			return err
		}
		go AcceptAll(listener, func(conn net.Conn) { handOver(t.awaitOwner(address), address, conn) })
	}
	// A link to a remote engine can drop without this end hearing of it, and what was handed over on it would hang.
	if last := t.owners[address]; last != nil && last != owner {
		go last.Close() // it may have ended already
	}
	if t.owners == nil {
		t.owners = map[string]*wire.Mux{}
	}
	t.owners[address] = owner
	return nil
}

// Bind listens until ctx ends, and replies with the address that it got. A relative path starts at home.
func Bind(ctx context.Context, mux *wire.Mux, conn *stream.Conn, req wire.Request, home string) {
	var listeners []net.Listener
	var err error
	if req.Network == "tcp" {
		listeners, err = listenOnLoopback(req.Address)
	} else {
		if req.Address == "" {
			req.Address, err = os.MkdirTemp("/tmp", "ssh-")
			defer os.Remove(req.Address)
			req.Address += "/agent"
		} else if !filepath.IsAbs(req.Address) {
			req.Address = filepath.Join(home, req.Address)
		}
		listeners = make([]net.Listener, 1)
		if err == nil {
			listeners[0], err = listenUnix(req.Address)
		}
	}
	if err != nil {
		_ = conn.Reply(nil, err)
		return
	}
	for _, listener := range listeners {
		defer listener.Close()
		go AcceptAll(listener, func(conn net.Conn) { handOver(mux, req.Name, conn) })
	}
	_ = conn.Reply(listeners[0].Addr().String(), nil)
	<-ctx.Done()
}

// listenOnLoopback does as sshd does without GatewayPorts: any name but a loopback address means both of them.
func listenOnLoopback(address string) (listeners []net.Listener, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	hosts := []string{"127.0.0.1", "::1"}
	if strings.HasPrefix(host, "127.") && net.ParseIP(host) != nil || host == "::1" {
		hosts = []string{host}
	}
	for _, host := range hosts {
		listener, err := listenTCP(net.JoinHostPort(host, port))
		if err != nil && listeners == nil {
			return nil, err
		}
		// The sandbox may have no IPv6.
		if err == nil {
			listeners, port = append(listeners, listener), strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
		}
	}
	return listeners, nil
}

// AcceptAll hands each connection to its own goroutine until the listener is closed.
func AcceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(50 * time.Millisecond) // descriptors may have run out
		default:
			go handle(conn)
		}
	}
}
