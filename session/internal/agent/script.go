package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// CheckFile has the lines of Typed.Check inside. A Script runs them first.
func (a *Adapter) CheckFile() string { return guest.OwnDir + "/" + a.Name + ".check" }

// Typed is what decides whether an agent whose name is typed in a shell would use the provider that the user has chosen.
type Typed struct {
	// The fields are as in Sources. Given has only what every command of the sandbox gets.
	Caller, Given protocol.Env
	Own, Inside   Config
	// Unusable says that settings which may choose a provider could not be used.
	Unusable bool
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

func refuse(format string, args ...any) string {
	return "refuse " + quote(fmt.Sprintf(format, args...)) + "\n"
}

// Check returns the lines that end a Script where its login or key would take the prompt to another provider, or "".
func (t Typed) Check(a *Adapter) string {
	if t.Unusable {
		return refuse("berth cannot use settings that may choose the provider of %s", a.Name)
	}
	t.Caller = t.Own.Env.With(t.Caller...)
	return a.typed(t, a)
}

// checkSelectors is for the variables that the shell lacks. One that has the user's switch needs nothing of the script's.
func (t Typed) checkSelectors(a *Adapter) string {
	for _, name := range a.Setup.Selectors {
		refusal := refuse("your %s chooses the provider of %s, and this shell lacks it", name, a.Name)
		switch value := t.Caller.Get(name); {
		case t.Given.Get(name) != "":
		case isTrue(value):
			return fmt.Sprintf(`[ "$%s" != %s ] || exec %s "$@"`+"\n%s", name, quote(value), a.Name, refusal)
		case strings.Contains(value, "://"):
			return refusal
		}
	}
	return ""
}

func typedClaude(t Typed, a *Adapter) string {
	t.Caller, t.Given = t.Caller.With(t.Own.variables("env")...), t.Given.With(t.Inside.variables("env")...)
	return t.checkSelectors(a)
}

func typedCodex(t Typed, a *Adapter) string {
	own, inside := codexSettings(Agent{}, t.Own), codexSettings(Agent{}, t.Inside)
	for _, setting := range []string{"model_provider", "openai_base_url"} {
		if value := own(setting).Str; value != "" && value != openAI.name && inside(setting).Str == "" {
			return refuse("your %s chooses the provider of codex, and the sandbox's settings lack it", setting)
		}
	}
	return t.checkSelectors(a)
}

func typedGemini(t Typed, a *Adapter) string {
	switch geminiAuthType(t.Own, t.Inside) {
	case "vertex-ai":
		t.Caller = t.Caller.With(geminiVertexSwitch + "=true")
	case "oauth-personal":
		return ""
	}
	return t.checkSelectors(a)
}

func typedPi(t Typed, a *Adapter) string {
	c := &chooser{Sources: Sources{Caller: t.Caller, Given: t.Given, Own: t.Own, Inside: t.Inside}, agent: Agent{Adapter: a}}
	c.Stores = func(string) bool { return false }
	names := []string{""}
	if err := choosePiDefault(c); err == nil {
		names[0] = c.provider
	} else {
		// None of its enabled models has a key, so a login for any of them will do.
		names = nil
		for _, pattern := range (Config{Files: slices.Concat(t.Own.Files, t.Inside.Files)}).get("enabledModels").Array() {
			name, _, _ := strings.Cut(pattern.Str, "/")
			names = append(names, name)
		}
	}
	check := t.checkGateways(a) + "named '--model|--model=*|--models|--provider' \"$@\""
	isShared := t.Inside.get("defaultProvider").Exists() || t.Inside.get("enabledModels").Exists()
	switch {
	case names[0] == "":
		return t.checkGateways(a)
	case !isShared:
		return check + " || " + refuse("your settings choose %s for pi, and the sandbox does not have them", names[0])
	}
	return check + " || " + t.requireOne(a, names)
}

func typedOpencode(t Typed, a *Adapter) string {
	own, inside := withContent(t.Own, t.Caller), withContent(t.Inside, t.Given)
	model := func(settings Config) string {
		recent := settings.get("recent.0.providerID").Str
		return cmp.Or(opencodeModel(Agent{}, settings), recent)
	}
	name, _, _ := strings.Cut(model(inside), "/")
	enforced, _, _ := strings.Cut(model(own.enforced()), "/")
	table := "provider." + gjson.Escape(name)
	check := "case $1 in auth|providers|models|mcp|session|stats|export|debug) return;; esac\n" + t.checkGateways(a)
	unnamed := check + "named '--model|--model=*|-m' \"$@\" || "
	switch {
	case name == "":
		return unnamed + refuse("opencode has no model here, and would pick a provider by itself")
	case enforced != "" && enforced != name, opencodeModel(Agent{}, own) != "" && opencodeModel(Agent{}, inside) == "":
		return unnamed + refuse("your settings choose another model for opencode than the sandbox's")
	// It offers its makers' service, and a provider that its settings describe, without a key.
	case name == opencodeHosted || inside.get(table).Exists():
		return check
	}
	return unnamed + t.requireOne(a, []string{name})
}

// checkGateways refuses if the user's environment has a gateway for a provider that the sandbox has a login for.
func (t Typed) checkGateways(a *Adapter) (check string) {
	for _, p := range a.providers() {
		if !p.listed && t.Caller.Get(p.address) != "" && t.Given.Get(p.address) == "" {
			check += "! lent " + quote(p.name) + " || " + refuse("your %s chooses the provider of %s, and this shell lacks it", p.address, a.Name)
		}
	}
	return check
}

// requireOne refuses unless the shell has a login or a key for one of the providers, since the agent would fall back to another.
func (t Typed) requireOne(a *Adapter, names []string) (check string) {
	for _, name := range names {
		check += "lent " + quote(name) + " || "
		for _, key := range find(a.providers(), name).keys {
			check += `[ -n "$(printenv ` + quote(key) + `)" ] || `
		}
	}
	return check + refuse("your settings choose %s for %s, and this shell has no key for it", names[0], a.Name)
}

// runCheck defines what the lines of a Check call, and runs them unless the arguments send no prompt.
const runCheck = `refuse() { printf '%%s\n' "berth: $1; start %[1]s with 'berth agent'" >&2; exit 1; }
lent() { case %[2]s in *" $1 "*) ;; *) return 1;; esac; }
named() { berth_names=$1; shift; for berth_word; do eval "case \$berth_word in $berth_names) return 0;; esac"; done; return 1; }
case $1 in %[3]s) ;; *) [ ! -r %[4]s ] || . %[4]s;; esac`

// HasBrokeredKey reports whether env has a placeholder for a key of one of the agent's providers.
func (a *Adapter) HasBrokeredKey(env protocol.Env) bool {
	return slices.ContainsFunc(a.providers(), func(p provider) bool { return p.hasKey(env) && p.brokerURL(env) != "" })
}

// Script is a shell script that starts the program of a placed agent with env, for a user who types its name. dir is the script's own,
// and logins names the providers that the sandbox has a login for.
func (a Agent) Script(dir string, env protocol.Env, logins []string) string {
	lines := []string{
		"#!/bin/sh", "set -f; IFS=:; rest=",
		`for dir in $PATH; do [ "$dir" = ` + quote(dir) + ` ] || rest=$rest:$dir; done`, "PATH=${rest#:}",
	}
	unchecked := strings.Join(append(strings.Fields("-v -V --version -h --help"), a.Adapter.subcommands...), "|")
	lines = append(lines, fmt.Sprintf(runCheck, a.Adapter.Name, quote(" "+strings.Join(logins, " ")+" "), unchecked, a.Adapter.CheckFile()))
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
