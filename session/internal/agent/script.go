package agent

import (
	"fmt"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// Selector returns the name of the variable with which a user has chosen another provider than the agent's usual one, or "".
func (a *Adapter) Selector(user protocol.Env) string {
	for _, name := range a.Setup.Selectors {
		if value := user.Get(name); isTrue(value) || strings.Contains(value, "://") {
			return name
		}
	}
	return ""
}

// SelectorFile has the user's Selector inside, on a line, if they have one.
func (a *Adapter) SelectorFile() string { return guest.OwnDir + "/" + a.Name + ".selector" }

// checkSelector ends a Script in a shell that lacks the user's Selector. The lent login would take the prompt to the usual provider.
const checkSelector = `if read -r name 2>/dev/null < %[1]s && [ -z "$(printenv "$name")" ]; then
  case $1 in -v|-V|--version|-h|--help) ;; *)
    echo "berth: your $name chooses the provider of %[2]s, and this shell lacks it; start %[2]s with 'berth agent'" >&2
    exit 1;;
  esac
fi`

// Script is a shell script that starts the program of a placed agent with env, for a user who types its name. dir is the script's own.
func (a Agent) Script(dir string, env protocol.Env) string {
	quote := func(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
	lines := []string{
		"#!/bin/sh", "set -f; IFS=:; rest=",
		`for dir in $PATH; do [ "$dir" = ` + quote(dir) + ` ] || rest=$rest:$dir; done`, "PATH=${rest#:}",
	}
	if len(a.Adapter.Setup.Selectors) > 0 {
		lines = append(lines, fmt.Sprintf(checkSelector, a.Adapter.SelectorFile(), a.Adapter.Name))
	}
	for _, entry := range env {
		lines = append(lines, "export "+quote(entry))
	}
	start := "exec " + a.Adapter.Name
	if words := a.Adapter.subcommands; words != nil {
		lines = append(lines, `case $1 in `+strings.Join(words, "|")+`) `+start+` "$@";; esac`)
	}
	for _, option := range a.options {
		start += " " + quote(option)
	}
	return strings.Join(append(lines, start+` "$@"`), "\n") + "\n"
}
