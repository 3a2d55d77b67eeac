//go:build linux

package checks_test

import (
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
