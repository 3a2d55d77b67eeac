// Package config reads the user's config file. It knows the keys and their
// types, and nothing of what a backend makes of them.
package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/vault"
)

// File is the config file's contents.
type File struct {
	Backend  string            `toml:"backend"`
	Checkout protocol.Checkout `toml:"checkout"`
	Image    string            `toml:"image"`
	Env      []string          `toml:"env"`
	Mounts   []string          `toml:"mounts"`
	Copy     []string          `toml:"copy"`
	Hide     []string          `toml:"hide"`
	Private  []string          `toml:"private"`
	GitGuard *bool             `toml:"git_guard"`
	CPUs     float64           `toml:"cpus"`
	Memory   protocol.Size     `toml:"memory"`
	Pids     int64             `toml:"pids"`
	Network  struct {
		Mode      protocol.Network `toml:"mode"`
		HostPorts []word           `toml:"host_ports"`
		Allow     []string         `toml:"allow"`
		Deny      []string         `toml:"deny"`
		CACerts   []string         `toml:"ca_certs"`
	} `toml:"network"`
	Services       map[string]Service `toml:"services"`
	GitCredentials []string           `toml:"git_credentials"`
	Ports          []word             `toml:"ports"`
	SSHAgent       *bool              `toml:"ssh_agent"`
	Editor         string             `toml:"editor"`
	Profile        string             `toml:"profile"`
	ShareConfig    *bool              `toml:"share_config"`
	Dotfiles       []string           `toml:"dotfiles"`

	Agent             string           `toml:"agent"`
	Model             string           `toml:"model"`
	Effort            string           `toml:"effort"`
	MaxIterations     int              `toml:"max_iterations"`
	CompletionSignals []string         `toml:"completion_signals"`
	IdleTimeout       Duration         `toml:"idle_timeout"`
	Timeout           Duration         `toml:"timeout"`
	MaxWait           *Duration        `toml:"max_wait"`
	Agents            map[string]Agent `toml:"agents"`
}

// Agent adds an agent, or changes a built-in one.
type Agent struct {
	Command     []string `toml:"command"`
	Interactive []string `toml:"interactive"`
	Adapter     string   `toml:"adapter"`
	Env         []string `toml:"env"`
	Model       string   `toml:"model"`
	Effort      string   `toml:"effort"`
}

// Service is an API whose key stays on the host.
type Service struct {
	URL    string `toml:"url"`
	Header string `toml:"header"`
	KeyEnv string `toml:"key_env"`
	URLEnv string `toml:"url_env"`
}

// Choices are the values that keys may take.
type Choices struct {
	Backends  []string
	Checkouts []protocol.Checkout
	Networks  []protocol.Network
	Adapters  []string
	// Services are those that need no url.
	Services []string
}

// Load reads the file at path. One that does not exist is empty.
func Load(path string, choices Choices) (File, error) {
	var file File
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return file, nil
	}
	if err != nil {
		return file, protocol.Errorf(protocol.KindInvalidConfig, "read the config: %v", err)
	}
	if bytes.HasPrefix(text, []byte("\xff\xfe")) || bytes.HasPrefix(text, []byte("\xfe\xff")) {
		return file, protocol.Errorf(protocol.KindInvalidConfig, "%s:1: the file is UTF-16", path).WithHint("save it as UTF-8")
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	if err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&file); err != nil {
		return file, explain(path, text, err)
	}
	return file, cmp.Or(
		checkChoice(path, text, "backend", file.Backend, choices.Backends),
		checkChoice(path, text, "checkout", file.Checkout, choices.Checkouts),
		checkChoice(path, text, "mode", file.Network.Mode, choices.Networks),
		checkChoice(path, text, "agent", file.Agent, slices.Concat(choices.Adapters, slices.Sorted(maps.Keys(file.Agents)))),
		checkAgents(path, text, file.Agents, choices.Adapters),
		checkServices(path, text, file.Services, choices.Services),
		checkRules(path, text, slices.Concat(file.Network.Allow, file.Network.Deny)),
	)
}

var (
	keyHeader    = regexp.MustCompile(`^[\w-]+:[ -~]*\{key\}[ -~]*$`)
	variableName = regexp.MustCompile(`^([A-Za-z_]\w*)?$`)
)

func checkServices(path string, text []byte, services map[string]Service, builtIn []string) error {
	for _, name := range slices.Sorted(maps.Keys(services)) {
		s := services[name]
		invalid := func(format string, args ...any) *protocol.Error {
			return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %s", path, lineOf(text, `services\W+`+regexp.QuoteMeta(name)), fmt.Sprintf(format, args...))
		}
		switch _, err := egress.ParseUpstream("the url of "+name, s.URL); {
		case !vault.ValidName.MatchString(name):
			return invalid("%q is not a valid name for a service", name).WithHint("use letters, digits, '-' and '_'")
		case err != nil && (s.URL != "" || !slices.Contains(builtIn, name)):
			return invalid("%v", err)
		case s.Header != "" && !keyHeader.MatchString(s.Header):
			return invalid("the header of %s must have a name, a colon and {key}", name).WithHint(`write it as in "Authorization: Bearer {key}", and store the key with `+"`berth secret set %s`", name)
		case !variableName.MatchString(s.KeyEnv) || !variableName.MatchString(s.URLEnv):
			return invalid("key_env and url_env of %s must be names of variables", name)
		}
	}
	return nil
}

func checkRules(path string, text []byte, rules []string) error {
	for _, rule := range rules {
		if _, err := egress.ParseRule(rule); err != nil {
			line := 1 + bytes.Count(text[:max(0, bytes.Index(text, []byte(rule)))], []byte("\n"))
			return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %v", path, line, err).WithHint("%s", protocol.AsError(err).Hint)
		}
	}
	return nil
}

var agentName = regexp.MustCompile(`^[A-Za-z0-9][\w-]*$`)

func checkAgents(path string, text []byte, agents map[string]Agent, adapters []string) error {
	for _, name := range slices.Sorted(maps.Keys(agents)) {
		a, line := agents[name], lineOf(text, `agents\W+`+regexp.QuoteMeta(name))
		switch {
		case !agentName.MatchString(name):
			return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %q is not a valid name for an agent", path, line, name).WithHint("use letters, digits, '-' and '_'")
		case a.Adapter != "" && !slices.Contains(adapters, a.Adapter):
			return checkChoice(path, text, "adapter", a.Adapter, adapters)
		case len(a.Interactive) > 0 && a.Interactive[0] == "":
			return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: the interactive command of %s names no program", path, line, name).WithHint("name one, or leave the key out")
		case len(a.Command) > 0 && a.Command[0] == "" || len(a.Command) == 0 && !slices.Contains(adapters, cmp.Or(a.Adapter, name)):
			return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: the agent %s has no command", path, line, name).WithHint(`add one, as in command = ["my-agent", "--yes"]`)
		}
	}
	return nil
}

// lineOf finds a pattern outside comments, since the decoder keeps no positions.
func lineOf(text []byte, pattern string) int {
	if at := regexp.MustCompile(`(?m)^[^#\n]*\b` + pattern).FindIndex(text); at != nil {
		return 1 + bytes.Count(text[:at[0]], []byte("\n"))
	}
	return 1
}

func checkChoice[T ~string](path string, text []byte, key string, value T, choices []T) error {
	if value == "" || slices.Contains(choices, value) {
		return nil
	}
	line := lineOf(text, key+`\b["']?\s*=`)
	return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %s cannot be %q", path, line, key, value).WithHint("choose one of %q", choices)
}

// Under returns flags with the file's value for each option that they leave out. Lists add up.
func (f File) Under(flags protocol.Options) protocol.Options {
	// An allow list that is there and empty allows nothing.
	allow := slices.Concat(f.Network.Allow, flags.Allow)
	if allow == nil && (f.Network.Allow != nil || flags.Allow != nil) {
		allow = []string{}
	}
	return protocol.Options{
		Allow:          allow,
		Deny:           slices.Concat(f.Network.Deny, flags.Deny),
		GitCredentials: slices.Concat(f.GitCredentials, flags.GitCredentials),
		Backend:        cmp.Or(flags.Backend, f.Backend),
		Checkout:       cmp.Or(flags.Checkout, f.Checkout),
		Image:          cmp.Or(flags.Image, f.Image),
		Env:            protocol.Env(f.Env).With(flags.Env...),
		Network:        cmp.Or(flags.Network, f.Network.Mode),
		Mounts:         slices.Concat(f.Mounts, flags.Mounts),
		Copy:           slices.Concat(f.Copy, flags.Copy),
		Hide:           slices.Concat(f.Hide, flags.Hide),
		Private:        slices.Concat(f.Private, flags.Private),
		GitGuard:       cmp.Or(flags.GitGuard, f.GitGuard),
		HostPorts:      slices.Concat(texts(f.Network.HostPorts), flags.HostPorts),
		Ports:          slices.Concat(texts(f.Ports), flags.Ports),
		SSHAgent:       cmp.Or(flags.SSHAgent, f.SSHAgent),
		Profile:        cmp.Or(flags.Profile, f.Profile),
		ShareConfig:    cmp.Or(flags.ShareConfig, f.ShareConfig),
		Dotfiles:       slices.Concat(f.Dotfiles, flags.Dotfiles),
		Limits: protocol.Limits{
			CPUs: cmp.Or(flags.CPUs, f.CPUs), Memory: cmp.Or(flags.Memory, f.Memory), Pids: cmp.Or(flags.Pids, f.Pids),
		},
	}
}

func explain(path string, text []byte, err error) error {
	var unknown *toml.StrictMissingError
	if errors.As(err, &unknown) {
		first := unknown.Errors[0]
		line, _ := first.Position()
		key := strings.Join(first.Key(), ".")
		known, where := nearest(anyName(key)), ""
		if strings.HasSuffix(key, "."+known) {
			where = ", which goes above the first [table]"
		}
		return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: unknown key %q", path, line, key).WithHint("the nearest known key is %q%s", known, where)
	}
	cause := strings.TrimPrefix(err.Error(), "toml: ")
	var invalid *toml.DecodeError
	if !errors.As(err, &invalid) {
		// A number that one of our types refused comes without a position, but is quoted first.
		if quoted, err := strconv.QuotedPrefix(cause); err == nil {
			path += fmt.Sprint(":", lineOf(text, `\w+\s*=\s*`+regexp.QuoteMeta(strings.Trim(quoted, `"`))))
		}
		return protocol.Errorf(protocol.KindInvalidConfig, "%s: %s", path, cause)
	}
	// The library's own words for a wrong type are about Go's.
	key := strings.Join(invalid.Key(), ".")
	if want, known := Keys()[anyName(key)]; known && strings.Contains(cause, "cannot decode") {
		cause = key + " must be " + want
	}
	if strings.Contains(cause, "array table") {
		cause = "a table is written with single brackets, as in [agents.NAME]"
	}
	line, column := invalid.Position()
	// It names the first byte of a character, as Â for a no-break space.
	if lines := bytes.Split(text, []byte("\n")); strings.Contains(cause, "U+") && line <= len(lines) && column <= len(lines[line-1]) {
		if r, size := utf8.DecodeRune(lines[line-1][column-1:]); size > 1 {
			cause = fmt.Sprintf("%#U is not allowed here; use plain spaces and quotes", r)
		}
	}
	return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %s", path, line, cause)
}

var ownName = regexp.MustCompile(`^(agents|services)\.[^.]+\.`)

func anyName(key string) string { return ownName.ReplaceAllString(key, "$1.NAME.") }

// Keys describes the type of every key, by its dotted name.
func Keys() map[string]string {
	keys := map[string]string{}
	var walk func(prefix string, table reflect.Type)
	walk = func(prefix string, table reflect.Type) {
		for field := range table.Fields() {
			key := prefix + field.Tag.Get("toml")
			switch keys[key] = typeNames[field.Type.Kind()]; {
			case field.Type == reflect.TypeFor[Duration]() || field.Type == reflect.TypeFor[*Duration]():
				keys[key] = `a duration such as "10m"`
			case field.Type.Kind() == reflect.Struct:
				walk(key+".", field.Type)
			case field.Type.Kind() == reflect.Map:
				walk(key+".NAME.", field.Type.Elem())
			}
		}
	}
	walk("", reflect.TypeFor[File]())
	return keys
}

var typeNames = map[reflect.Kind]string{
	reflect.String: "text in quotes", reflect.Slice: `a list such as ["a", "b"]`, reflect.Pointer: "true or false",
	reflect.Float64: "a number", reflect.Int64: "a whole number", reflect.Int: "a whole number", reflect.Struct: "a [table]", reflect.Map: "a [table]",
}

// nearest also finds a key that was put in the wrong table.
func nearest(unknown string) string {
	leaf := func(key string) string { return key[strings.LastIndex(key, ".")+1:] }
	best, least := "", 0
	for key := range Keys() {
		distance := levenshtein.ComputeDistance(unknown, key) + 4*levenshtein.ComputeDistance(leaf(unknown), leaf(key))
		if leaf(unknown) != leaf(key) {
			distance += 8
		}
		if best == "" || distance < least || distance == least && key < best {
			best, least = key, distance
		}
	}
	return best
}
