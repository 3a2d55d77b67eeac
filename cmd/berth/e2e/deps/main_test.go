//go:build linux

package deps_test

import (
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
