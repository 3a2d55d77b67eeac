package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// layers say what a package may import besides rpc/protocol. The first whose name it has, or lies under, counts.
// A final slash allows all below.
var layers = [][2]string{
	{"cmd/berth/e2e", "backends/backendtest/rig"},
	{"cmd/berth/internal", "rpc/client rpc/host backends backends/guest sshgw"},
	{"cmd", "/"},
	{"docs", "rpc/client"},
	{"editors", ""},
	{"rpc/protocol", ""},
	{"rpc/client", "rpc/internal/wire backends/guest/stream"},
	{"rpc/internal", "backends/guest/stream"},
	{"rpc", "rpc rpc/internal/ session session/runs session/doctor backends backends/guest backends/guest/stream"},
	{"session/runs", "session session/internal/ backends/guest backends/guest/stream"},
	{"session/doctor", "session session/internal/ watch backends backends/guest backends/guest/stream backends/toolchain"},
	{"session", "session/internal/ watch backends backends/guest backends/guest/ backends/toolchain backends/toolchain/"},
	{"sshgw", "backends backends/guest backends/guest/stream"},
	{"watch", ""},
	{"backends/backendtest", "backends backends/guest backends/backendtest/rig"},
	{"backends", "watch backends backends/guest backends/guest/ backends/internal/ backends/toolchain backends/toolchain/"},
}

func TestImportsFollowTheArchitecture(t *testing.T) {
	const module = "github.com/berth/berth/"
	listed, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	rig.Must(t, err)
	for line := range strings.Lines(string(listed)) {
		names := strings.Fields(line)
		from := strings.TrimPrefix(names[0], module)
		layer := slices.IndexFunc(layers, func(layer [2]string) bool { return strings.HasPrefix(from+"/", layer[0]+"/") })
		if layer < 0 {
			t.Fatalf("%s is in no layer", from)
		}
		for _, name := range names[1:] {
			to, ours := strings.CutPrefix(name, module)
			if ours && to != "rpc/protocol" && !slices.ContainsFunc(strings.Fields(layers[layer][1]), func(allowed string) bool {
				return to == allowed || allowed == "/" || strings.HasSuffix(allowed, "/") && strings.HasPrefix(to, allowed)
			}) {
				t.Errorf("%s imports %s", from, to)
			}
		}
	}
}
