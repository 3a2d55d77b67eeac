package hostguard

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// programTimeout leaves the user time to unlock a key ring.
const programTimeout = 2 * time.Minute

// sessionVariable matches what password managers and credential helpers find their stores and the user's desktop by.
var sessionVariable = lazy.Regexp(`^(USER|LOGNAME|LANG|TMPDIR|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|DBUS_SESSION_BUS_ADDRESS|XDG_\w+|` +
	`GNUPGHOME|SSH_AUTH_SOCK|WSL\w+|PASSWORD_STORE_DIR|GH_CONFIG_DIR|GCM_\w+|OP_ACCOUNT|VAULT_ADDR|` +
	`AWS_(PROFILE|REGION)|CLOUDSDK_CONFIG|(?i:(https?|all|no)_proxy))=`)

// HelperEnv is the part of an environment that is kept for a password manager or a credential helper.
func HelperEnv(env protocol.Env) protocol.Env {
	session := slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return !sessionVariable().MatchString(entry) })
	return git.Essentials(env).With(session...)
}

// ProgramError is the failure of a host program that was asked for a secret. Only the user may see what it said.
type ProgramError struct{ error }

func (e *ProgramError) Unwrap() error { return e.error }

// Output runs a program of the user's on the host, in no project and with no terminal, and returns what it prints.
func (g Guard) Output(ctx context.Context, command []string, env protocol.Env, input string) (string, error) {
	host := g.Host(Caller{Env: env})
	program, err := host.LookPath(command[0])
	if filepath.IsAbs(command[0]) {
		program, err = command[0], nil
	}
	for _, word := range append([]string{program}, command[1:]...) {
		if _, _, missing := backends.Trace(word); err == nil && filepath.IsAbs(word) && missing == nil && !host.Trusts(word) {
			err = protocol.Errorf(protocol.KindRefused, "%s lies where a sandbox can write", word).WithHint("move it elsewhere")
		}
	}
	if err != nil {
		return "", &ProgramError{err}
	}
	ctx, cancel := context.WithTimeout(ctx, programTimeout)
	defer cancel()
	stdout, stderr := stream.NewCapped(64<<10), stream.NewCapped(1<<10)
	cmd := hostCommand(ctx, "/", env.With("PATH="+host.SafePath()), program, command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), stdout, stderr
	if err := cmd.Run(); err != nil && (cmd.ProcessState == nil || !cmd.ProcessState.Success()) {
		reason := strings.TrimSuffix(fmt.Sprint(err, ": ", strings.TrimSpace(stderr.String())), ": ")
		return "", &ProgramError{fmt.Errorf("%s: %s", command[0], reason)}
	}
	return stdout.String(), nil
}

// Ask runs a program on the user's PATH in dir, and returns all that it prints.
func (g Guard) Ask(ctx context.Context, env protocol.Env, dir string, command []string) (string, error) {
	host := g.Host(Caller{Env: env})
	program, err := host.LookPath(command[0])
	if err != nil {
		return "", err
	}
	said := stream.NewCapped(64 << 10)
	cmd := hostCommand(ctx, dir, env.With("PATH="+host.SafePath(), "PWD="+dir), program, command[1:]...)
	cmd.Stdout, cmd.Stderr = said, said
	err = cmd.Run()
	return said.String(), err
}

// hostCommand has no terminal, and is killed with its process group when ctx ends.
func hostCommand(ctx context.Context, dir string, env protocol.Env, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = dir, env, &syscall.SysProcAttr{Setsid: true}
	// A daemon that it starts may keep its output open.
	cmd.Cancel, cmd.WaitDelay = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }, time.Second
	return cmd
}
