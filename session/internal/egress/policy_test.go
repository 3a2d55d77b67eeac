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

// dialled returns the addresses that a connection to target would go to. Nothing is sent anywhere.
func dialled(target string, answers ...string) ([]string, error) {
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
	_, err := n.connect(context.Background(), target)
	return tried, err
}

func TestOnlyPublicAddressesAreDialled(t *testing.T) {
	for _, address := range strings.Fields(`127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1
		169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 93.184.215.99
		:: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::ffff:93.184.215.99 ::10.0.0.1
		64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2606:2800::99 2606:2800::99%eth0`) {
		for _, target := range []string{net.JoinHostPort(address, "80"), "name.example:80"} {
			if tried, err := dialled(target, address); tried != nil || !errors.As(err, new(refusal)) {
				t.Errorf("%s as %s: dialled %v, with %v", address, target, tried, err)
			}
		}
	}
	for _, address := range strings.Fields("93.184.215.14 172.32.0.1 100.128.0.1 2606:2800::1 64:ff9b::5db8:d70e") {
		want := net.JoinHostPort(address, "443")
		if tried, _ := dialled(want); !slices.Equal(tried, []string{want}) {
			t.Errorf("%s: dialled %v", want, tried)
		}
	}
}

func TestTheAddressesThatWereCheckedAreTheOnesDialled(t *testing.T) {
	tried, _ := dialled("name.example:443", "10.0.0.1", "2606:2800::1", "127.0.0.1", "::ffff:93.184.215.14")
	if !slices.Equal(tried, []string{"[2606:2800::1]:443", "93.184.215.14:443"}) {
		t.Errorf("dialled %v", tried)
	}
}

func TestAMalformedTargetIsNotDialled(t *testing.T) {
	for _, target := range []string{"", "name.example", ":80", "name.example:http", "name.example:65616", "name.example:-1"} {
		if tried, err := dialled(target, "93.184.215.14"); tried != nil || err == nil {
			t.Errorf("%q: dialled %v, with %v", target, tried, err)
		}
	}
}
