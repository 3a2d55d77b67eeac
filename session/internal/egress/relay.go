package egress

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// HostPort is a TCP port on a sandbox's loopback that leads to the same port of one host, as berth's host sees it.
type HostPort struct{ Inside, Outside string }

// ParseHostPorts reads specs that are written [HOST:]PORT. Of two for one port, the later counts.
func ParseHostPorts(specs []string) (map[string]HostPort, error) {
	ports := map[string]HostPort{}
	for _, spec := range specs {
		address := spec
		if !strings.Contains(spec, ":") {
			address = "localhost:" + spec
		}
		host, port, err := net.SplitHostPort(address)
		number, portErr := strconv.ParseUint(port, 10, 16)
		inside := "127.0.0.1:" + strconv.FormatUint(number, 10)
		if err != nil || portErr != nil || number == 0 || cleanHost(host) == "" || inside == guest.ProxyAddress ||
			inside == guest.ServiceAddress {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "%q is not a port to relay", spec).
				WithHint("write [HOST:]PORT, as in 5432 or db.example.com:5432")
		}
		ports[inside] = HostPort{inside, address}
	}
	return ports, nil
}

// Relay returns what serves a connection to the port, until ctx ends. The user named the address, so no rule applies.
func (p HostPort) Relay(ctx context.Context) func(net.Conn) {
	return func(inside net.Conn) {
		defer inside.Close()
		outside, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "tcp", p.Outside)
		if err != nil {
			return // raw TCP has only the close to say so
		}
		defer context.AfterFunc(ctx, func() { _ = outside.Close() })()
		stream.Splice(inside.(stream.Duplex), outside.(stream.Duplex))
	}
}

// These are from the SSH agent protocol (draft-miller-ssh-agent) and OpenSSH's PROTOCOL.agent.
const (
	agentListKeys, agentSign = 11, 13
	agentBindSession         = "\x1b\x00\x00\x00\x18session-bind@openssh.com"
	agentFailure             = "\x00\x00\x00\x01\x05"
	maxAgentMessage          = 256 << 10
)

// RelayAgent lets a connection from a sandbox list the keys of the agent at socket and sign with them.
// All else is refused: an agent can also be locked, emptied, or made to load a library on the host.
func RelayAgent(ctx context.Context, inside net.Conn, socket string) {
	defer inside.Close()
	agent, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return // the protocol has only the close to say so
	}
	defer agent.Close()
	defer context.AfterFunc(ctx, func() { _ = agent.Close() })()
	for err == nil {
		var request []byte
		if request, err = readAgentMessage(inside); err != nil {
			return
		}
		reply := []byte(agentFailure)
		if body := request[4:]; body[0] == agentListKeys || body[0] == agentSign || bytes.HasPrefix(body, []byte(agentBindSession)) {
			if _, err = agent.Write(request); err == nil {
				reply, err = readAgentMessage(agent)
			}
		}
		if err == nil {
			_, err = inside.Write(reply)
		}
	}
}

// readAgentMessage returns one with its length. Its memory grows only as it arrives.
func readAgentMessage(r io.Reader) ([]byte, error) {
	var message bytes.Buffer
	if _, err := io.CopyN(&message, r, 4); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(message.Bytes())
	if size == 0 || size > maxAgentMessage {
		return nil, errors.New("not a message of an SSH agent")
	}
	_, err := io.CopyN(&message, r, int64(size))
	return message.Bytes(), err
}
