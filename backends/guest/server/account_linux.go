package server

import (
	"cmp"
	"os"
	"strconv"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Most images' /etc/profile sets PATH anew, which would hide their own tools from a login shell.
const (
	pathVariable  = "BERTH_PATH"
	profileScript = "/etc/profile.d/00-berth.sh"
	restorePath   = `[ -z "$` + pathVariable + `" ] || export PATH="$` + pathVariable + "\"\n"
)

// userEnv is the environment that the backend or image gave the guest, with
// what a login adds from the user's passwd entry.
func userEnv() protocol.Env {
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
		env = env.With(pathVariable + "=" + env.Get("PATH"))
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
