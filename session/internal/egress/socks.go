package egress

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// These are from RFC 1928.
const (
	socksVersion, socksConnect       = 5, 1
	socksNoLogin, socksNoMethod      = 0, 0xff
	socksIPv4, socksName, socksIPv6  = 1, 3, 4
	socksSucceeded, socksNotAllowed  = 0, 2
	socksUnreachable, socksRefused   = 4, 5
	socksNoCommand, socksNoSuchAddrs = 7, 8
)

// serveSOCKS takes a connection whose version byte has been read.
func (p *Proxy) serveSOCKS(conn net.Conn) {
	defer conn.Close()
	var err error
	// After a failure it gives zeros, and err is looked at before anything is done.
	read := func(n int) []byte {
		data := make([]byte, n)
		if err == nil {
			_, err = io.ReadFull(conn, data)
		}
		return data
	}
	// A write that fails shows in the next read.
	reply := func(code byte) { _, _ = conn.Write([]byte{socksVersion, code, 0, socksIPv4, 0, 0, 0, 0, 0, 0}) }
	if !slices.Contains(read(int(read(1)[0])), socksNoLogin) {
		_, _ = conn.Write([]byte{socksVersion, socksNoMethod})
		return
	}
	_, _ = conn.Write([]byte{socksVersion, socksNoLogin})
	var host string
	header := read(4)
	switch header[3] {
	case socksIPv4:
		host = netip.AddrFrom4([4]byte(read(4))).String()
	case socksIPv6:
		host = netip.AddrFrom16([16]byte(read(16))).String()
	case socksName:
		host = string(read(int(read(1)[0])))
	default:
		reply(socksNoSuchAddrs)
		return
	}
	port := binary.BigEndian.Uint16(read(2))
	if err != nil || header[0] != socksVersion || header[1] != socksConnect {
		reply(socksNoCommand)
		return
	}
	var outside net.Conn
	target, err := ParseTarget(net.JoinHostPort(host, strconv.Itoa(int(port))))
	if err == nil {
		outside, err = p.gate.connect(p.ctx, target)
	}
	switch _, refused := errors.AsType[*Refusal](err); {
	case refused:
		reply(socksNotAllowed)
	case errors.Is(err, syscall.ECONNREFUSED):
		reply(socksRefused)
	case err != nil:
		reply(socksUnreachable)
	default:
		reply(socksSucceeded)
		_ = conn.SetReadDeadline(time.Time{})
		p.splice(conn, outside)
	}
}
