package egress

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
)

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
