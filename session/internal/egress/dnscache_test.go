package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func TestANamesAddressesAreKeptForAMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queries byte
		var failure error
		cache := &dnsCache{lookUp: func(context.Context, string) ([]netip.Addr, error) {
			queries++
			return []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, queries})}, failure
		}}
		want := func(host, want string) {
			t.Helper()
			if got := fmt.Sprint(cache.resolve(t.Context(), host)); got != want {
				t.Fatalf("%s: got %s, want %s", host, got, want)
			}
		}
		for range 400 {
			want("registry.example", "[192.0.2.1] <nil>")
		}
		want("other.example", "[192.0.2.2] <nil>")

		time.Sleep(dnsLifetime)
		failure = errors.New("timeout")
		want("registry.example", "[] timeout")
		failure = nil
		want("registry.example", "[192.0.2.4] <nil>")

		for i := range 3 * maxDNSNames {
			_, _ = cache.resolve(t.Context(), fmt.Sprint(i, ".example"))
		}
		if len(cache.answers) > maxDNSNames {
			t.Fatalf("%d names are kept", len(cache.answers))
		}
	})
}
