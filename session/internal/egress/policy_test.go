package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

// attempt returns the addresses that a connection to target would go to. Nothing is sent anywhere.
func attempt(policy Policy, target string, answers ...string) ([]string, error) {
	var tried []string
	n := Network{
		Resolve: func(context.Context, string) (addrs []netip.Addr, _ error) {
			for _, answer := range answers {
				addrs = append(addrs, netip.MustParseAddr(answer))
			}
			answers = []string{"127.0.0.1"} // a second look-up would get another answer
			return addrs, nil
		},
		Dial: func(_ context.Context, address netip.AddrPort) (net.Conn, error) {
			tried = append(tried, address.String())
			return nil, errors.New("not really")
		},
		Own: func() ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("93.184.215.99"), netip.MustParseAddr("2606:2800::99")}, nil
		},
	}
	gate := &Gate{Network: n, Report: func(Target, error) {}}
	gate.SetPolicy(policy)
	parsed, err := ParseTarget(target)
	if err == nil {
		_, err = gate.connect(context.Background(), parsed)
	}
	return tried, err
}

func TestOnlyPublicAddressesAreDialled(t *testing.T) {
	for _, address := range strings.Fields(`127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1
		169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 93.184.215.99
		:: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::ffff:93.184.215.99 ::10.0.0.1
		64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2606:2800::99 2606:2800::99%eth0`) {
		for _, target := range []string{net.JoinHostPort(address, "80"), "name.example:80"} {
			if tried, err := attempt(Policy{}, target, address); tried != nil || !errors.As(err, new(*Refusal)) {
				t.Errorf("%s as %s: dialled %v, with %v", address, target, tried, err)
			}
		}
	}
	for _, address := range strings.Fields("93.184.215.14 172.32.0.1 100.128.0.1 2606:2800::1 64:ff9b::5db8:d70e") {
		want := net.JoinHostPort(address, "443")
		if tried, _ := attempt(Policy{}, want); !slices.Equal(tried, []string{want}) {
			t.Errorf("%s: dialled %v", want, tried)
		}
	}
}

func TestTheAddressesThatWereCheckedAreTheOnesDialled(t *testing.T) {
	tried, _ := attempt(Policy{}, "name.example:443", "10.0.0.1", "2606:2800::1", "127.0.0.1", "::ffff:93.184.215.14")
	if !slices.Equal(tried, []string{"[2606:2800::1]:443", "93.184.215.14:443"}) {
		t.Errorf("dialled %v", tried)
	}
}

func TestAMalformedTargetIsNotDialled(t *testing.T) {
	for _, target := range []string{"", "name.example", ":80", "name.example:http", "name.example:65616",
		"name.example:-1", "127.1:80", "0x7f000001:80", "2130706433:80", "a b:80", "a..b:80"} {
		if tried, err := attempt(Policy{}, target, "93.184.215.14"); tried != nil || err == nil {
			t.Errorf("%q: dialled %v, with %v", target, tried, err)
		}
	}
}

// policyOf reads rules that begin with + to allow and - to deny. The word "listed" makes an allow list.
func policyOf(t *testing.T, text string) (p Policy) {
	for word := range strings.FieldsSeq(text) {
		if word == "listed" {
			p.Listed = true
			continue
		}
		rule, err := ParseRule(word[1:])
		if err != nil {
			t.Fatal(err)
		}
		if word[0] == '+' {
			p.Allow = append(p.Allow, rule)
		} else {
			p.Deny = append(p.Deny, rule)
		}
	}
	return p
}

func TestRulesDecide(t *testing.T) {
	const public, open = "93.184.215.14", ""
	for _, c := range []struct{ rules, target, address, refusal string }{
		{"listed", "a.example:443", public, "allow list"},
		{"listed", public + ":443", "", "allow list"},
		{"listed +a.example", "A.Example.:22", public, open},
		{"listed +a.example", "b.a.example:443", public, "allow list"},
		{"listed +*.a.example", "c.b.a.example:443", public, open},
		{"listed +*.a.example", "a.example:443", public, "allow list"},
		{"listed +*.a.example", "nota.example:443", public, "allow list"},
		{"listed +a.example:443", "a.example:80", public, "allow list"},
		{"listed +:8000-8100", "a.example:8100", public, open},
		{"listed +93.184.0.0/16", "a.example:443", public, open},
		{"listed +93.185.0.0/16", "a.example:443", public, "allow list"},
		{"listed +bücher.example", "xn--bcher-kva.example:443", public, open},
		{"+a.example", "b.example:443", public, open},
		{"+a.example -*.example", "a.example:443", public, "denied by the rule *.example"},
		{"+a.example -93.184.0.0/16", "a.example:443", public, "denied"},
		{"-93.184.215.14", "[64:ff9b::5db8:d70e]:443", "", "denied"},
		{"-*:22", public + ":22", "", "denied"},
		{"+a.example", "a.example:443", "10.0.0.1", "a private address"},
		{"+* +0.0.0.0/0 +::/0", "169.254.169.254:80", "", "link-local"},
		{"+* +0.0.0.0/0 +::/0", "[fd00::1]:80", "", "a private address"},
		{"+93.184.0.0/16", "93.184.215.99:80", "", "the host itself"},
		{"+93.184.215.99", "93.184.215.99:80", "", open},
		{"+10.0.0.0/8", "a.example:443", "10.0.0.1", open},
		{"+10.0.0.0/8", "a.example:443", "192.168.0.1", "a private address"},
		{"+10.0.0.0/8 -10.0.0.1", "a.example:443", "::ffff:10.0.0.1", "denied"},
		{"+[fd00::/8]:80", "[fd00::1]:80", "", open},
		{"+localhost:3000", "127.0.0.1:3000", "", open},
		{"+localhost:3000", "127.0.0.1:3001", "", "the host itself"},
	} {
		tried, err := attempt(policyOf(t, c.rules), c.target, strings.Fields(c.address)...)
		refusal, refused := errors.AsType[*Refusal](err)
		if refused != (c.refusal != open) || refused != (tried == nil) || refused && !strings.Contains(refusal.Reason, c.refusal) {
			t.Errorf("%+v: dialled %v, with %v", c, tried, err)
		} else if refused && refusal.Rule != "" {
			if tried, err := attempt(policyOf(t, c.rules+" +"+refusal.Rule), c.target, strings.Fields(c.address)...); tried == nil {
				t.Errorf("%+v: the advice %s does not help: %v", c, refusal.Rule, err)
			}
		}
	}
}

func TestARefusedNameIsNotLookedUp(t *testing.T) {
	gate := &Gate{Report: func(Target, error) {}, Network: Network{Resolve: func(_ context.Context, host string) ([]netip.Addr, error) {
		t.Errorf("%s was looked up", host)
		return nil, nil
	}}}
	for _, rules := range []string{"listed +a.example", "-*.example"} {
		gate.SetPolicy(policyOf(t, rules))
		if _, err := gate.connect(t.Context(), Target{"secret.b.example", 443}); !errors.As(err, new(*Refusal)) {
			t.Errorf("%s: %v", rules, err)
		}
	}
}

func TestARuleHasOneSpelling(t *testing.T) {
	for text, want := range map[string]string{
		"  Example.COM.\t": "example.com", "*.Example.com:443": "*.example.com:443", ":22": "*:22",
		"10.1.2.3/8": "10.0.0.0/8", "10.1.2.3/32": "10.1.2.3",
		"[::1]": "::1", "[fd00::/8]:1-9": "[fd00::/8]:1-9", "::ffff:10.0.0.1": "10.0.0.1", "a:5-5": "a:5",
		"": "", "a.*.com": "", "*example.com": "", "a:0": "", "a:9-1": "", "a:70000": "", "a:": "",
		"https://a": "", "a/b": "", "10.0.0.0/33": "", "*.10.0.0.1": "", "127.1": "",
	} {
		rule, err := ParseRule(text)
		if (err != nil) != (want == "") || err == nil && rule.String() != want {
			t.Errorf("%q: got %s, %v", text, rule, err)
		}
		if again, _ := ParseRule(rule.String()); err == nil && (again != rule || !rule.Covers(again)) {
			t.Errorf("%q reads back as %s", text, again)
		}
	}
}
