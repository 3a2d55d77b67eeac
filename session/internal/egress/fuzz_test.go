package egress

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

func (r Rule) matches(t Target) bool {
	addr, err := netip.ParseAddr(t.Host)
	return r.matchesName(t) || err == nil && r.matchesAddress(addr, t.Port)
}

// Rules and targets are only read and compared here. Nothing is looked up or dialled.
func FuzzRules(f *testing.F) {
	f.Add("*.Example.COM.:443", "a.example.com:443", "A.example.com:443")
	f.Add("192.0.2.0/24:1-9", "[::ffff:192.0.2.7]:2-3", "192.0.2.7:2")
	f.Add("*", "*.bücher.example", "x.BÜCHER.example.:1")
	f.Add("localhost", "127.0.0.0/8", "127.0.0.2:80")
	f.Add(":80", "[2001:db8::/32]:80", "[2001:db8::1%eth0]:80")
	f.Add("64:ff9b::c000:207", "64:ff9b::c000:207/128", "[64:ff9b::c000:207]:80")
	f.Add("0.0.0.0/0", "64:ff9b::/32", "[64:ff9b:1::1]:80")
	f.Add("http://example.com", "1.2.3", "0x7f.1:80")
	f.Fuzz(func(t *testing.T, wide, narrow, destination string) {
		var rules []Rule
		for _, text := range []string{wide, narrow} {
			if rule, err := ParseRule(text); err == nil {
				// Records hold rules in this spelling.
				if again, err := ParseRule(rule.String()); again != rule || err != nil {
					t.Errorf("%q is written %q, which reads as %q, %v", text, rule, again, err)
				}
				if !rule.Covers(rule) {
					t.Errorf("%q does not cover itself", rule)
				}
				rules = append(rules, rule)
			}
		}
		target, err := ParseTarget(destination)
		if err != nil {
			return
		}
		if again, err := ParseTarget(target.String()); again != target || err != nil {
			t.Errorf("%q is written %q, which reads as %q, %v", destination, target, again, err)
		}
		if own, err := ParseRule(target.String()); err != nil || !own.matches(target) {
			t.Errorf("the rule %q does not match %q: %v", own, target, err)
		}
		if len(rules) == 2 && rules[0].Covers(rules[1]) && rules[1].matches(target) && !rules[0].matches(target) {
			t.Errorf("%q covers %q, but only that matches %q", rules[0], rules[1], target)
		}
	})
}

func FuzzHostPorts(f *testing.F) {
	for _, seed := range []string{"5432", "db.example:05432", "[::1]:80", "13129", "0", ":1", "a b:1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, spec string) {
		ports, _ := ParseHostPorts([]string{spec}) // there are none after an error
		for _, p := range ports {
			inside, insideErr := netip.ParseAddrPort(p.Inside)
			outside, outsideErr := ParseTarget(p.Outside)
			if errors.Join(insideErr, outsideErr) != nil || !inside.Addr().IsLoopback() || inside.Port() != outside.Port {
				t.Errorf("it is %+v", p)
			}
		}
	})
}

// scriptedClient says what its reader holds, and keeps the answers.
type scriptedClient struct {
	net.Conn
	says  io.Reader
	heard bytes.Buffer
}

func (c *scriptedClient) Read(p []byte) (int, error)    { return c.says.Read(p) }
func (c *scriptedClient) Write(p []byte) (int, error)   { return c.heard.Write(p) }
func (*scriptedClient) Close() error                    { return nil }
func (*scriptedClient) SetReadDeadline(time.Time) error { return nil }

// The gate's network is a stand-in that knows no name and reaches nothing.
func FuzzSOCKS(f *testing.F) {
	const greeting = "\x01\x00\x05\x01\x00"
	for _, seed := range []string{
		greeting + "\x03\x09a.example\x00\x50", greeting + "\x01\xc0\x00\x02\x07\x01\xbb",
		greeting + "\x04\x20\x01\x0d\xb8" + strings.Repeat("\x00", 12) + "\x00\x50",
		greeting + "\x03\x00\x00\x50", greeting + "\x03\x09a.example\x00", greeting + "\x09", "\x01\x02",
		"\x01\x00\x05\x02\x00\x03\x01a\x00\x50", "",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		serve := func(says io.Reader) (answers []byte, targets []Target) {
			gate := &Gate{Report: func(target Target, _ error) { targets = append(targets, target) }, Network: Network{
				Resolve: func(context.Context, string) ([]netip.Addr, error) { return nil, nil },
				Dial:    func(context.Context, netip.AddrPort) (net.Conn, error) { return nil, errors.New("not really") },
				Own:     func() ([]netip.Addr, error) { return nil, nil },
			}}
			client := &scriptedClient{says: says}
			(&Proxy{server: server{ctx: t.Context()}, gate: gate}).serveSOCKS(client)
			return client.heard.Bytes(), targets
		}
		unread := bytes.NewReader(input)
		answers, targets := serve(unread)
		if slowly, slowTargets := serve(iotest.OneByteReader(bytes.NewReader(input))); !bytes.Equal(answers, slowly) ||
			!slices.Equal(targets, slowTargets) {
			t.Errorf("at once: %x for %v; byte by byte: %x for %v", answers, targets, slowly, slowTargets)
		}
		if !bytes.Equal(answers, []byte{socksVersion, socksNoMethod}) && (len(answers) != 12 || answers[3] == socksSucceeded) {
			t.Errorf("the answers are %x", answers)
		}
		if len(targets) == 0 {
			return
		}
		// Only a whole CONNECT reaches the gate, and what follows it is left for the tunnel.
		request := input[1+int(input[0]) : len(input)-unread.Len()]
		address, port := request[4:len(request)-2], uint16(request[len(request)-2])<<8|uint16(request[len(request)-1])
		host := string(address[1:])
		if addr, _ := netip.AddrFromSlice(address); request[3] != socksName {
			host = addr.String()
		} else if len(host) != int(address[0]) {
			t.Errorf("it read the name %q", address)
		}
		if request[0] != socksVersion || request[1] != socksConnect || !slices.Equal(targets, []Target{{cleanHost(host), port}}) {
			t.Errorf("%x asked the gate for %v", request, targets)
		}
	})
}
