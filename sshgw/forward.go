package sshgw

import (
	"errors"
	"net"
	"strconv"

	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends/guest/stream"
)

// forwardTCP serves `ssh -L` and `-D` (RFC 4254, section 7.2).
func (c *connection) forwardTCP(request opening) {
	var to struct {
		Host       string
		Port       uint32
		OriginHost string
		OriginPort uint32
	}
	if decode(request, &to) {
		c.forward(request, "tcp", net.JoinHostPort(to.Host, strconv.FormatUint(uint64(to.Port), 10)))
	}
}

// forwardUnix serves `ssh -L` to a socket (OpenSSH's PROTOCOL, section 2.4).
func (c *connection) forwardUnix(request opening) {
	var to struct {
		Path     string
		Reserved []byte `ssh:"rest"`
	}
	if decode(request, &to) {
		c.forward(request, "unix", to.Path)
	}
}

func decode(request gossh.NewChannel, payload any) bool {
	err := gossh.Unmarshal(request.ExtraData(), payload)
	if err != nil {
		reject(request, errors.New("malformed request"))
	}
	return err == nil
}

func (c *connection) forward(request opening, network, address string) {
	inside, err := request.guest.Dial(c.ctx, network, address)
	if err != nil {
		reject(request, err)
		return
	}
	channel, requests, err := request.Accept()
	if err != nil {
		_ = inside.Close()
		return
	}
	join(channel, requests, inside)
}

func join(channel gossh.Channel, requests <-chan *gossh.Request, inside stream.Duplex) {
	closed := make(chan struct{})
	go func() {
		gossh.DiscardRequests(requests)
		close(closed)
	}()
	stream.Splice(&closingChannel{Channel: channel, closed: closed, peer: inside}, inside)
}

// closingChannel closes peer once the client has closed the channel and all that
// it sent has been read. A channel reads the same after a close as after a
// half-close, and a silent peer would otherwise be held for ever.
type closingChannel struct {
	gossh.Channel
	closed <-chan struct{}
	peer   stream.Duplex
}

func (c *closingChannel) Read(p []byte) (int, error) {
	n, err := c.Channel.Read(p)
	if err != nil {
		go func() {
			<-c.closed
			_ = c.peer.Close()
		}()
	}
	return n, err
}
