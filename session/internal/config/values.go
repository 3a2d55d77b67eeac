package config

import (
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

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
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return protocol.Errorf(protocol.KindInvalidParams, "there is no %s %q", what, got).WithHint("choose one of: %s", strings.Join(names, ", "))
}

// Union returns a copy of first, followed by those items of the others that are new.
func Union[T comparable](first []T, others ...[]T) []T {
	all := slices.Clone(first)
	for _, item := range slices.Concat(others...) {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}
