// Package boot gets a guest going in an image that was not made for it: it adds the sandbox's user, gives up root, and
// relays the host's connections. It serves no request.
package boot

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/environ"
	"github.com/berth/berth/backends/internal/privilege"
	"github.com/berth/berth/backends/internal/stale"
	"github.com/berth/berth/rpc/protocol"
)

// Become gives up root, and runs the guest again in a role. It returns only if it fails.
func Become(user privilege.User, role string, args ...string) error {
	runtime.LockOSThread()
	if err := privilege.Drop(&user); err != nil {
		return err
	}
	env := append(slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "HOME=")
	}), "HOME="+guest.Home)
	return syscall.Exec(guest.Path, append([]string{guest.Path, guest.Verb, role}, args...), env)
}

// Prepare makes any image fit for the user that its argument, a guest.ContainerSetup, names. It runs at every start,
// before any other process.
func Prepare(args []string) (setup guest.ContainerSetup, err error) {
	// Outside a sandbox it would rewrite the machine's own files.
	if len(args) != 1 || json.Unmarshal([]byte(args[0]), &setup) != nil || os.Args[0] != guest.Path {
		return setup, errors.New("this role is for a sandbox, and needs its setup")
	}
	// The sandbox's user could not remove what root's servers have left.
	stale.Clear()
	if err := prepareImage(setup); err != nil {
		return setup, fmt.Errorf("prepare the image for uid %d: %w", setup.UID, err)
	}
	return setup, nil
}

func prepareImage(setup guest.ContainerSetup) error {
	if err := os.Mkdir("/tmp", 0o777); err == nil {
		if err := os.Chmod("/tmp", fs.ModeSticky|0o777); err != nil {
			return err
		}
	}
	for _, dir := range setup.Volumes {
		if err := os.Lchown(dir, setup.UID, setup.GID); err != nil {
			return err
		}
	}
	// Without the directory, the image has no profile that would read it.
	for name, text := range map[string]string{profileScript: restorePath, lastProfileScript: restoreRest} {
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	_ = nameLoopback()     // an image with something else at /etc/hosts keeps that
	_ = writeNodePreload() // without it Node only warns
	_ = configureSSH()     // an image with something else in that place can still do without ssh
	_ = configureGit()     // git then works only for the sandbox's user, whose own config says the same
	uid, gid := strconv.Itoa(setup.UID), strconv.Itoa(setup.GID)
	return errors.Join(
		editTable("/etc/passwd", []string{"root", "x", "0", "0", "root", "/root", "/bin/sh"}, uid, func(name string) []string {
			return []string{name, "x", uid, gid, "", guest.Home, findShell()}
		}),
		editTable("/etc/group", []string{"root", "x", "0", ""}, gid, func(name string) []string {
			return []string{name, "x", gid, ""}
		}),
	)
}

func writeNodePreload() error {
	if err := os.MkdirAll(filepath.Dir(guest.NodePreload), 0o755); err != nil {
		return err
	}
	return os.WriteFile(guest.NodePreload, []byte(guest.NodePreloadText), 0o644)
}

// editTable sets the row for id in a passwd or group file. A row that the image
// has for that id keeps its name.
func editTable(path string, root []string, id string, row func(name string) []string) error {
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	rows := parseTable(old)
	if len(rows) == 0 {
		rows = append(rows, root)
	}
	if i := slices.IndexFunc(rows, func(r []string) bool { return len(r) > 2 && r[2] == id }); i >= 0 {
		rows[i] = row(rows[i][0])
	} else if slices.ContainsFunc(rows, func(r []string) bool { return r[0] == guest.UserName }) {
		rows = append(rows, row(guest.UserName+id))
	} else {
		rows = append(rows, row(guest.UserName))
	}
	var text strings.Builder
	for _, r := range rows {
		text.WriteString(strings.Join(r, ":") + "\n")
	}
	if text.String() == string(old) {
		return nil
	}
	return os.WriteFile(path, []byte(text.String()), 0o644)
}

func parseTable(text []byte) [][]string {
	var rows [][]string
	for line := range strings.Lines(string(text)) {
		rows = append(rows, strings.Split(strings.TrimSuffix(line, "\n"), ":"))
	}
	return rows
}

// nameLoopback adds to /etc/hosts, which an image has empty, unless an engine has put the machine's name there.
func nameLoopback() error {
	name, err := os.Hostname()
	text, _ := os.ReadFile("/etc/hosts") // there may be none
	if err != nil || slices.Contains(strings.Fields(string(text)), name) {
		return err
	}
	return os.WriteFile("/etc/hosts", append([]byte(guest.Hosts(name)), text...), 0o644)
}

// configureSSH changes the main file only if an installed ssh would not look further, since the package that owns it would stop to ask.
func configureSSH() error {
	const main, more = "/etc/ssh/ssh_config", "/etc/ssh/ssh_config.d"
	if err := os.MkdirAll(more, 0o755); err != nil {
		return err
	}
	text, _ := os.ReadFile(main) // there may be none
	_, missing := exec.LookPath("ssh")
	if missing == nil && !strings.Contains(string(text), more) && !strings.Contains(string(text), guest.SSHConfig) {
		if err := os.WriteFile(main, append(text, "\n"+guest.SSHConfig...), 0o644); err != nil {
			return err
		}
	}
	return os.WriteFile(more+"/berth.conf", []byte(guest.SSHConfig), 0o644)
}

// configureGit lets root use the repositories of the sandbox's user.
func configureGit() error {
	const file, setting = "/etc/gitconfig", "\n[safe]\n\tdirectory = *\n"
	text, _ := os.ReadFile(file) // there may be none
	if strings.Contains(string(text), setting) {
		return nil
	}
	return os.WriteFile(file, append(text, setting...), 0o644)
}

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Most images' /etc/profile sets PATH anew, which would hide their own tools from a login shell. So the first script in
// profile.d restores it from PathVariable, for the others to add to. The last one restores whatever else was replaced.
const (
	PathVariable                     = "BERTH_PATH"
	profileScript, lastProfileScript = "/etc/profile.d/00-berth.sh", "/etc/profile.d/zz-berth.sh"
	restorePath                      = `[ -z "$` + PathVariable + `" ] || export PATH="$` + PathVariable + "\"\n"
	restoreRest                      = `[ -z "$` + PathVariable + `" ] || eval "umask 022; $(` + guest.Path + " " + guest.Verb + " " +
		environ.RoleRestore + ` $$)"` + "\n" + guest.ReadBashrc
)

// UserEnv is the environment that the backend or image gave the guest, with
// what a login adds from the user's passwd entry.
func UserEnv() protocol.Env {
	name, shell := guest.UserName, ""
	table, _ := os.ReadFile("/etc/passwd") // without an entry, the defaults hold
	for _, row := range parseTable(table) {
		if len(row) == 7 && row[2] == strconv.Itoa(os.Getuid()) {
			name, shell = row[0], row[6]
			break
		}
	}
	env := protocol.Env{"PATH=" + defaultPath}.With(os.Environ()...)
	if _, err := os.Stat(profileScript); err == nil {
		env = env.With(PathVariable + "=" + env.Get("PATH"))
	}
	return env.With("USER="+name, "LOGNAME="+name, "SHELL="+cmp.Or(shell, findShell()))
}

func findShell() string {
	for _, shell := range []string{"/bin/bash", "/usr/bin/bash", "/bin/sh", "/usr/bin/sh"} {
		if _, err := os.Stat(shell); err == nil {
			return shell
		}
	}
	return "/bin/sh"
}
