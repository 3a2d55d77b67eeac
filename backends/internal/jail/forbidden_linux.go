package jail

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

func readSysctl(name string) string {
	value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/")) // most kernels lack some of them
	return strings.TrimSpace(string(value))
}

// explain turns a refusal of user namespaces into an error with the command that lifts it.
func explain(err error, sysctl func(name string) string) error {
	var f *failure
	if errors.As(err, &f) {
		if !f.Denied {
			return err
		}
	} else if !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EACCES) && !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EINVAL) {
		return err
	}
	forbidden := func(by string) *protocol.Error {
		return protocol.Errorf(protocol.KindUnavailable, "the native backend needs user namespaces, which %s forbids (%v)", by, err)
	}
	switch {
	case sysctl("user.max_user_namespaces") == "0":
		return forbidden("the kernel").WithHint("allow them with:\n%s", sysctlCommand("user.max_user_namespaces=15000"))
	case sysctl("kernel.unprivileged_userns_clone") == "0":
		return forbidden("the kernel").WithHint("allow them with:\n%s", sysctlCommand("kernel.unprivileged_userns_clone=1"))
	case sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
		executable, exeErr := os.Executable()
		if exeErr != nil {
			return errors.Join(err, exeErr)
		}
		return forbidden("AppArmor").WithHint("allow them for berth alone with:\n%s", appArmorCommand(executable))
	default:
		return forbidden("this system").WithHint("if berth runs in a container, run it outside; or use --backend docker")
	}
}

func sysctlCommand(setting string) string {
	return fmt.Sprintf("echo %s | sudo tee /etc/sysctl.d/90-berth.conf && sudo sysctl -p /etc/sysctl.d/90-berth.conf", setting)
}

// appArmorCommand installs a profile that adds the one right to one program. A
// profile attaches when a program starts, so the running host has to go.
func appArmorCommand(executable string) string {
	sum := sha256.Sum256([]byte(executable))
	name := fmt.Sprintf("berth-%x", sum[:4])
	var pattern strings.Builder
	for _, c := range []byte(executable) {
		if strings.IndexByte(`\"*?[]{}^@,`, c) >= 0 || c < ' ' {
			fmt.Fprintf(&pattern, `\%03o`, c)
		} else {
			pattern.WriteByte(c)
		}
	}
	profile := fmt.Sprintf(`abi <abi/4.0>, profile %s "%s" flags=(unconfined) { userns, }`, name, pattern.String())
	file := "/etc/apparmor.d/" + name
	return fmt.Sprintf(`printf '%%s\n' %s | sudo tee %s && sudo apparmor_parser -r %s && %s host stop`,
		backends.ShellQuote(profile), file, file, backends.ShellQuote(executable))
}
