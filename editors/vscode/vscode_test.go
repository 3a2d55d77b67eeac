//go:build linux

// Package vscode_test runs the extension's tests, which are in test/, as part of `make test`.
package vscode_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func node(t *testing.T, env []string, args ...string) {
	t.Helper()
	bin := rig.Installed(t, "node/bin")
	cmd := exec.CommandContext(t.Context(), filepath.Join(bin, "node"), args...)
	cmd.Env = append(env, "PATH="+bin+":/usr/bin:/bin", "HOME="+rig.TempDir(t))
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	rig.Must(t, cmd.Run())
}

func TestThePartsThatNeedNoEditor(t *testing.T) {
	node(t, nil, "--no-warnings", "--test-reporter=spec", "test/units.mjs")
}

func TestThePackagedExtensionInCodeServer(t *testing.T) {
	if !rig.Exists("node_modules/playwright-core") {
		rig.Missing(t, "editors/vscode/node_modules")
	}
	for _, name := range []string{"git", "curl", "socat"} {
		rig.Tool(t, name)
	}
	dir := rig.TempDir(t)
	vsix := filepath.Join(dir, "berth.vsix")
	env := []string{
		"TEST_DIR=" + dir, "TEST_VSIX=" + vsix, "TEST_BERTH=" + rig.Berth(t),
		"TEST_CODE_SERVER=" + rig.Installed(t, "code-server"), "TEST_CHROMIUM=" + rig.Tool(t, "chromium"),
		"TEST_SCREENSHOTS=" + os.Getenv("BERTH_TEST_SCREENSHOTS"), "TEST_ONLY=" + os.Getenv("BERTH_TEST_ONLY"),
	}
	pack := []string{"scripts/package.mjs", "--out", vsix, "--berth", rig.Berth(t)}
	if rig.Guest(t) != rig.Berth(t) {
		pack = append(pack, "--guest", rig.Guest(t))
	}
	node(t, nil, pack...)
	node(t, env, "--test-reporter=spec", "test/editor.mjs")
}
