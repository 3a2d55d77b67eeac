package server

import (
	"cmp"
	"os"
	"strconv"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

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
	return protocol.Env{"PATH=" + defaultPath}.With(os.Environ()...).
		With("USER="+name, "LOGNAME="+name, "SHELL="+cmp.Or(shell, findShell()))
}

func findShell() string {
	for _, shell := range []string{"/bin/bash", "/usr/bin/bash", "/bin/sh", "/usr/bin/sh"} {
		if _, err := os.Stat(shell); err == nil {
			return shell
		}
	}
	return "/bin/sh"
}
