// Package config reads config files, lays them over each other, and says which
// of a project's settings need trust. It knows the keys and their types, and
// nothing of what a backend makes of them.
package config

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
)

// File is the contents of a config file, or of several together. The doc tags are the schema's descriptions.
// A list adds to that of the layer below, unless it is tagged whole.
type File struct {
	protocol.Options
	backends.Tables
	// These take the place of the options of the same names. Like those, they are described in protocol.OptionSpecs.
	Setup   []Hook `toml:"setup"`
	Ports   []word `toml:"ports"`
	Network struct {
		Mode      protocol.Network `toml:"mode"`
		HostPorts []word           `toml:"host_ports"`
		Allow     []string         `toml:"allow"`
		Deny      []string         `toml:"deny"`
		CACerts   []string         `toml:"ca_certs" doc:"Files of authorities to trust, in PEM."`
	} `toml:"network" doc:"The way out of a sandbox."`

	Build        Build `toml:"build" doc:"How an image is built."`
	Devcontainer *bool `toml:"devcontainer" doc:"Whether to use the project's devcontainer.json. By default it is, if no image is named."`
	// Derived are a devcontainer's variables whose values name others.
	Derived  []string           `toml:"-"`
	Deps     Deps               `toml:"deps" doc:"Dependencies, which are installed once and copied into each new sandbox."`
	Hooks    Hooks              `toml:"hooks" doc:"Commands for other moments."`
	Services map[string]Service `toml:"services" doc:"APIs whose keys stay on the host."`
	Editor   string             `toml:"editor" doc:"The program for berth open."`

	Check []Hook `toml:"check" doc:"Commands that must succeed inside, on the revision that would land, before a run succeeds or work lands."`

	Worktrees string `toml:"worktrees" doc:"The directory for new worktrees, with PROJECT/NAME below it."`

	Branch       string   `toml:"branch" doc:"The branch of a new sandbox, with {name} for its name."`
	Base         string   `toml:"base" doc:"Where a new branch starts."`
	IncludeDirty *bool    `toml:"include_dirty" doc:"Whether your uncommitted changes come along."`
	Repos        []string `toml:"repos" doc:"URLs or paths to clone into a mountless sandbox."`

	Agent             string           `toml:"agent" doc:"The agent that works when none is named."`
	Model             string           `toml:"model" doc:"The model, as the agent names it."`
	Effort            string           `toml:"effort" doc:"How hard the model thinks, as the agent names it."`
	Prompt            string           `toml:"prompt" doc:"The task of a run that is given none."`
	PromptFile        string           `toml:"prompt_file" doc:"The prompt file of a run that is given no task."`
	Args              []string         `toml:"args" doc:"KEY=VALUE for prompt files."`
	Label             string           `toml:"label" doc:"A note that tells runs from others."`
	Workdir           string           `toml:"workdir" doc:"Where a run's agent works: absolute, or relative to the workspace."`
	Merge             *bool            `toml:"merge" doc:"Whether a run that succeeds is merged into the target branch."`
	MaxIterations     int              `toml:"max_iterations" doc:"How often the agent may start afresh."`
	CompletionSignals []string         `toml:"completion_signals" whole:"" doc:"Texts by which the agent ends the loop."`
	IdleTimeout       Duration         `toml:"idle_timeout" doc:"How long the agent may print nothing."`
	Timeout           Duration         `toml:"timeout" doc:"How long a whole run may take."`
	MaxWait           *Duration        `toml:"max_wait" doc:"How long to wait for one rate limit or outage to pass."`
	MaxFixes          *int             `toml:"max_fixes" doc:"How often a failed check or a conflict goes back to the agent."`
	MaxTokens         int64            `toml:"max_tokens" doc:"How many tokens a run may use."`
	MaxRuns           int              `toml:"max_runs" doc:"How many runs may be at work at once. More are queued."`
	Agents            map[string]Agent `toml:"agents" doc:"Agents of your own, and changes to built-in ones."`

	Prune       Prune       `toml:"prune" doc:"When old sandboxes go."`
	Checkpoints Checkpoints `toml:"checkpoints" doc:"How much history is kept."`
}

// Build says how a Dockerfile, or the built-in one, is built.
type Build struct {
	Context string   `toml:"context" doc:"The directory that COPY reads."`
	Target  string   `toml:"target" doc:"The stage to build."`
	Args    []string `toml:"args" doc:"Build arguments: NAME=VALUE, or NAME to pass your value."`
	Agents  []string `toml:"agents" whole:"" doc:"The agents to install in the built-in image."`
}

// Deps says how the project's dependencies are installed.
type Deps struct {
	Install []Hook        `toml:"install" doc:"Run inside, once for each content of the inputs, and before setup."`
	Build   []Hook        `toml:"build" doc:"Run after install, to warm the build caches. A failure only warns."`
	Inputs  []string      `toml:"inputs" doc:"Globs for the files that decide what is installed."`
	Reuse   *bool         `toml:"reuse" doc:"Whether to start from a copy of your own installed dependencies where they fit. On by default."`
	MaxSize protocol.Size `toml:"max_size" doc:"The room for a project's prepared dependencies and their spares."`
}

// Hooks are the commands beside setup.
type Hooks struct {
	Start         []Hook   `toml:"start" doc:"Run inside at every start."`
	HostReady     []Hook   `toml:"host_ready" doc:"Run on the host once a new checkout is ready."`
	HostRunEnd    []Hook   `toml:"host_run_end" doc:"Run on the host when a run ends."`
	HostAttention []Hook   `toml:"host_attention" doc:"Run on the host when a sandbox comes to need you."`
	Timeout       Duration `toml:"timeout" doc:"How long each command may take, unless it says."`
}

// Prune has the rules of pruning.
type Prune struct {
	Idle        Duration `toml:"idle" doc:"Remove a sandbox that has not been used for this long."`
	MaxAge      Duration `toml:"max_age" doc:"Remove a sandbox that was created this long ago."`
	Merged      *bool    `toml:"merged" doc:"Remove a sandbox whose work is all merged."`
	Automatic   *bool    `toml:"automatic" doc:"Whether the host expires removed sandboxes and follows these rules by itself. On by default."`
	KeepRemoved Duration `toml:"keep_removed" doc:"How long a removed sandbox keeps its volumes, its worktree and its whole history."`
	KeepDeps    Duration `toml:"keep_deps" doc:"How long unused dependencies are kept: prepared ones, and those of a stopped sandbox."`
	KeepRuns    Duration `toml:"keep_runs" doc:"How long a run's log is kept."`
}

// Checkpoints bounds a project's checkpoints.
type Checkpoints struct {
	MaxSize protocol.Size `toml:"max_size" doc:"The room for a project's checkpoints. Automatic ones are thinned to fit."`
}

// Agent adds an agent, or changes a built-in one.
type Agent struct {
	Command     []string `toml:"command" whole:"" doc:"The program and its arguments."`
	Interactive []string `toml:"interactive" whole:"" doc:"The command for berth agent, if that is another."`
	Adapter     string   `toml:"adapter" doc:"The built-in agent that this one speaks like."`
	Env         []string `toml:"env" doc:"Variables for this agent alone."`
	Model       string   `toml:"model" doc:"Its default model."`
	Effort      string   `toml:"effort" doc:"Its default effort."`
}

// Service is an API whose key stays on the host.
type Service struct {
	URL    string `toml:"url" doc:"The upstream."`
	Header string `toml:"header" doc:"The header that carries the key, with {key} for it."`
	KeyEnv string `toml:"key_env" doc:"The variable for the key."`
	URLEnv string `toml:"url_env" doc:"The variable for the base URL inside."`
}

// Under returns flags with the file's value for each option that they leave out. Lists add up.
// Setup stays the flags' own, since the file's commands have more to them.
func (f File) Under(flags protocol.Options) protocol.Options {
	o := f.Options
	o.Network, o.Allow, o.Deny, o.HostPorts = f.Network.Mode, f.Network.Allow, f.Network.Deny, texts(f.Network.HostPorts)
	o.Ports = texts(f.Ports)
	if flags.Image != "" || flags.Dockerfile != "" {
		o.Image, o.Dockerfile = "", ""
	}
	for _, spec := range protocol.OptionSpecs {
		// A list that is there and empty stays so, since such an allow list allows nothing.
		if value, flag := spec.In(&o), spec.In(&flags); value.Kind() == reflect.Slice && (!value.IsNil() || !flag.IsNil()) {
			value.Set(reflect.AppendSlice(reflect.AppendSlice(reflect.MakeSlice(value.Type(), 0, 0), value), flag))
		} else if !flag.IsZero() {
			value.Set(flag)
		}
	}
	o.Env = f.Env.With(flags.Env...)
	return o
}

// UnderSource is Under for what a sandbox starts with. Keys that do not apply to the checkout are ignored.
func (f File) UnderSource(flags protocol.Source, name protocol.Checkout) protocol.Source {
	switch kind := (checkout.State{Checkout: name}); {
	case !kind.ComesFromProject():
		flags.Repos = slices.Concat(f.Repos, flags.Repos)
	case kind.HasOwnBranch():
		// A branch or a base that is named for one sandbox says where it starts, whatever the rule is for others.
		if flags.Branch == "" && flags.Base == "" {
			flags.IncludeDirty = cmp.Or(flags.IncludeDirty, f.IncludeDirty)
		}
		if flags.Branch == "" {
			flags.Branch = f.Branch
			if !protocol.On(flags.IncludeDirty) {
				flags.Base = cmp.Or(flags.Base, f.Base)
			}
		}
	}
	return flags
}

// Duration is written as protocol.ParseDuration reads it.
type Duration = backends.Duration

// Hook is a shell command. It is written as text, or as a table that has more.
type Hook struct {
	Run     string   `toml:"run" doc:"The shell command."`
	Root    bool     `toml:"root" doc:"Whether it runs as root."`
	Timeout Duration `toml:"timeout" doc:"How long it may take."`
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *Hook) UnmarshalText(text []byte) error {
	*h = Hook{Run: string(text)}
	return nil
}

// MarshalJSON gives the form that it is written in.
func (h Hook) MarshalJSON() ([]byte, error) {
	if h == (Hook{Run: h.Run}) {
		return []byte(Show(h.Run)), nil
	}
	return []byte(Show(struct {
		Run     string   `json:"run"`
		Root    bool     `json:"root,omitempty"`
		Timeout Duration `json:"timeout,omitzero"`
	}(h))), nil
}

// word is text that may be written as a number.
type word struct{ text string }

func (w *word) UnmarshalText(text []byte) error {
	w.text = string(text)
	return nil
}

func (w word) MarshalText() ([]byte, error) { return []byte(w.text), nil }

func texts(words []word) (all protocol.Ports) {
	for _, w := range words {
		all = append(all, w.text)
	}
	return all
}

// ErrChoice is the error for a value that is not one of the choices.
func ErrChoice[T ~string](what string, got T, choices []T) error {
	return protocol.Errorf(protocol.KindInvalidParams, "there is no %s %q", what, got).
		WithHint("choose one of: %s", strings.Join(asTexts(choices), ", "))
}

// Union returns a copy of first, followed by those items of the others that are new.
func Union[T comparable](first []T, others ...[]T) []T {
	all, seen := slices.Clone(first), Set(first)
	for _, item := range slices.Concat(others...) {
		if !seen[item] {
			all, seen[item] = append(all, item), true
		}
	}
	return all
}

// Set is for looking up many items in a list that may be long.
func Set[T comparable](items []T) map[T]bool {
	set := make(map[T]bool, len(items))
	for _, item := range items {
		set[item] = true
	}
	return set
}
