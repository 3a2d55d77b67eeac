package docker

import (
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

func TestWhichEnginesAreRemote(t *testing.T) {
	for _, c := range []struct {
		host, tls, want string
		remote          bool
	}{
		{"unix:///run/docker.sock", "1", "unix:///run/docker.sock", false},
		{"tcp://127.0.0.1:1", "", "tcp://127.0.0.1:1", false},
		{"tcp://[::1]", "", "tcp://[::1]:2375", false},
		{"tcp://:1", "", "tcp://localhost:1", false},
		{"tcp://engine.example", "1", "tcp://engine.example:2376", true},
		{"tcp://192.0.2.1:1/", "", "tcp://192.0.2.1:1", true},
	} {
		at, err := callersEndpoint(backends.Caller{Env: protocol.Env{"DOCKER_HOST=" + c.host, "DOCKER_TLS_VERIFY=" + c.tls}})
		if err != nil || at.Engine != c.want || at.isRemote() != c.remote {
			t.Errorf("%+v: got %s, remote %v: %v", c, at.Engine, at.isRemote(), err)
		}
	}
}
