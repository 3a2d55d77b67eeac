package sbx_test

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/sbx"
	"github.com/berth/berth/rpc/protocol"
)

func TestMain(m *testing.M) { rig.Main(m) }

func suite(env ...string) backendtest.Suite {
	return backendtest.Suite{
		New: func(state string) backends.Backend { return sbx.New(filepath.Join(state, "sbx")) },
		Env: protocol.Env(env), OwnKernel: true, ForeignInit: true,
	}
}
