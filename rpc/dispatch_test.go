package rpc

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestEveryRequestOfTheProtocolIsRouted(t *testing.T) {
	for _, signature := range protocol.Catalog() {
		if signature.Result != nil && routes[signature.Method] == nil {
			t.Errorf("nothing handles %s", signature.Method)
		}
	}
}
