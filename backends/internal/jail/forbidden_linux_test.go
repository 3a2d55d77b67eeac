package jail

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/rpc/protocol"
)

func TestARefusalNamesTheSettingBehindIt(t *testing.T) {
	for _, c := range []struct {
		err                  error
		setting, value, want string
	}{
		{unix.ENOSPC, "user.max_user_namespaces", "0", "user.max_user_namespaces=15000"},
		{unix.EPERM, "kernel.unprivileged_userns_clone", "0", "kernel.unprivileged_userns_clone=1"},
		{unix.EACCES, "kernel.apparmor_restrict_unprivileged_userns", "1", "apparmor_parser -r"},
		{&failure{Denied: true}, "kernel.apparmor_restrict_unprivileged_userns", "1", "apparmor_parser -r"},
		{unix.EPERM, "", "", "--backend docker"},
	} {
		err := explain(c.err, func(name string) string { return map[string]string{c.setting: c.value}[name] })
		if flat := protocol.AsError(err); flat.Kind != protocol.KindUnavailable || !strings.Contains(flat.Hint, c.want) {
			t.Errorf("%v with %s: %+v", c.err, c.setting, flat)
		}
	}
	other := &failure{Message: "mount /x: no such file"}
	if err := explain(other, func(string) string { return "1" }); !errors.Is(err, other) {
		t.Errorf("another failure was blamed on AppArmor: %v", err)
	}
}

// sudo is a script here that notes what it is asked, so the command changes nothing.
func TestTheAppArmorCommandCanBePasted(t *testing.T) {
	dir := t.TempDir()
	berth := filepath.Join(dir, "it's {my} berth")
	for path, script := range map[string]string{
		filepath.Join(dir, "sudo"): `echo "sudo $*"; [ "$1" != tee ] || cat`, berth: `echo "berth $*"`,
	} {
		if err := os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.Command("sh", "-c", appArmorCommand(berth))
	cmd.Env = []string{"PATH=" + dir + ":/usr/bin:/bin"}
	output, err := cmd.CombinedOutput()
	for _, want := range []string{
		"sudo tee /etc/apparmor.d/berth-", `/it's \173my\175 berth" flags=(unconfined) { userns, }`,
		"sudo apparmor_parser -r", "berth host stop",
	} {
		if err != nil || !strings.Contains(string(output), want) {
			t.Errorf("no %q in (%v):\n%s", want, err, output)
		}
	}
}
