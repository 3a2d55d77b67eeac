package sbx_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/sbx"
	"github.com/berth/berth/rpc/protocol"
)

func TestTheStandIn(t *testing.T) {
	suite("PATH="+rig.SBX(t, "v0.54.1")+":/usr/bin:/bin", "SSH_AUTH_SOCK=/dummy").Run(t)
}

func TestAnExecThatFailsAndAProgramThatASandboxCanWrite(t *testing.T) {
	dir := rig.TempDir(t)
	rig.WriteFile(t, dir+"/sbx", "#!/bin/sh\n[ $1 != exec ] || { echo log in first >&2; exit 125; }\nexec "+rig.SBX(t, "1.0.0")+`/sbx "$@"`)
	b := suite("PATH=" + dir + ":/usr/bin:/bin").Box(t)
	rig.Must(t, b.Backend.Create(t.Context(), b.Caller, b.Spec))
	rig.Must(t, b.Backend.Start(t.Context(), b.Spec))
	if _, err := b.Backend.Connect(t.Context(), b.Spec, nil); err == nil || !strings.Contains(err.Error(), "log in first") {
		t.Errorf("connecting: %v", err)
	}
	rig.Must(t, b.Backend.Purge(t.Context(), b.Spec))

	runner := sbx.New(rig.TempDir(t))
	runner.SetUntrusted(func() []string { return []string{dir} })
	if _, err := runner.Status(t.Context(), b.Spec); err == nil || !strings.Contains(err.Error(), "a sandbox can now write it") {
		t.Errorf("asking such an sbx: %v", err)
	}
}

func TestWhatSBXCannotDoIsRefused(t *testing.T) {
	b := suite("PATH=" + rig.SBX(t, "1.0.0") + ":/usr/bin:/bin").Box(t)
	for want, spoil := range map[string]func(*backends.Spec){
		"no pid limit": func(spec *backends.Spec) { spec.Limits = protocol.Limits{Pids: 100} },
		"from 512m":    func(spec *backends.Spec) { spec.Limits = protocol.Limits{Memory: 256 << 20} },
		"a colon":      func(spec *backends.Spec) { spec.Mounts = []backends.Mount{{Source: b.Home, Target: "/a:ro"}} },
	} {
		spec := b.Spec
		spoil(&spec)
		if err := b.Backend.Create(t.Context(), b.Caller, spec); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	old := backends.Caller{Env: protocol.Env{"PATH=" + rig.SBX(t, "v0.47.2") + ":/usr/bin:/bin"}}
	if _, err := b.Backend.Resolve(t.Context(), old, backends.Request{}); err == nil || !strings.Contains(err.Error(), "0.53 or later") {
		t.Errorf("with an old one: %v", err)
	}
}
