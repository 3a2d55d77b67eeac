// Package config reads the user's config file. It knows the keys and their
// types, and nothing of what a backend makes of them.
package config

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/rpc/protocol"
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
		Mode protocol.Network `toml:"mode"`
	} `toml:"network"`
}

// Choices are the values that keys may take.
type Choices struct {
	Backends  []string
	Checkouts []protocol.Checkout
	Networks  []protocol.Network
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
		return file, explain(path, err)
	}
	return file, cmp.Or(
		checkChoice(path, text, "backend", file.Backend, choices.Backends),
		checkChoice(path, text, "checkout", file.Checkout, choices.Checkouts),
		checkChoice(path, text, "mode", file.Network.Mode, choices.Networks),
	)
}

func checkChoice[T ~string](path string, text []byte, key string, value T, choices []T) error {
	if value == "" || slices.Contains(choices, value) {
		return nil
	}
	// The decoder keeps no positions.
	line := 1
	if at := regexp.MustCompile(`(?m)^[^#\n]*\b` + key + `\b["']?\s*=`).FindIndex(text); at != nil {
		line += bytes.Count(text[:at[0]], []byte("\n"))
	}
	return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %s cannot be %q", path, line, key, value).WithHint("choose one of %q", choices)
}

// Under returns flags with the file's value for each option that they leave out. Lists add up.
func (f File) Under(flags protocol.Options) protocol.Options {
	return protocol.Options{
		Backend:  cmp.Or(flags.Backend, f.Backend),
		Checkout: cmp.Or(flags.Checkout, f.Checkout),
		Image:    cmp.Or(flags.Image, f.Image),
		Env:      protocol.Env(f.Env).With(flags.Env...),
		Network:  cmp.Or(flags.Network, f.Network.Mode),
		Mounts:   slices.Concat(f.Mounts, flags.Mounts),
		Copy:     slices.Concat(f.Copy, flags.Copy),
		Hide:     slices.Concat(f.Hide, flags.Hide),
		Private:  slices.Concat(f.Private, flags.Private),
		GitGuard: cmp.Or(flags.GitGuard, f.GitGuard),
		Limits: protocol.Limits{
			CPUs: cmp.Or(flags.CPUs, f.CPUs), Memory: cmp.Or(flags.Memory, f.Memory), Pids: cmp.Or(flags.Pids, f.Pids),
		},
	}
}

func explain(path string, err error) error {
	var unknown *toml.StrictMissingError
	if errors.As(err, &unknown) {
		first := unknown.Errors[0]
		line, _ := first.Position()
		key := strings.Join(first.Key(), ".")
		return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: unknown key %q", path, line, key).
			WithHint("the nearest known key is %q", nearest(key))
	}
	cause := strings.TrimPrefix(err.Error(), "toml: ")
	var invalid *toml.DecodeError
	if !errors.As(err, &invalid) {
		return protocol.Errorf(protocol.KindInvalidConfig, "%s: %s", path, cause)
	}
	// The library's own words for a wrong type are about Go's.
	key := strings.Join(invalid.Key(), ".")
	if want, known := Keys()[key]; known && strings.Contains(cause, "cannot decode") {
		cause = key + " must be " + want
	}
	line, _ := invalid.Position()
	return protocol.Errorf(protocol.KindInvalidConfig, "%s:%d: %s", path, line, cause)
}

// Keys describes the type of every key, by its dotted name.
func Keys() map[string]string {
	keys := map[string]string{}
	var walk func(prefix string, table reflect.Type)
	walk = func(prefix string, table reflect.Type) {
		for field := range table.Fields() {
			key := prefix + field.Tag.Get("toml")
			keys[key] = typeNames[field.Type.Kind()]
			if field.Type.Kind() == reflect.Struct {
				walk(key+".", field.Type)
			}
		}
	}
	walk("", reflect.TypeFor[File]())
	return keys
}

var typeNames = map[reflect.Kind]string{
	reflect.String: "text in quotes", reflect.Slice: `a list such as ["a", "b"]`, reflect.Pointer: "true or false",
	reflect.Float64: "a number", reflect.Int64: "a whole number", reflect.Struct: "a [table]",
}

// nearest also finds a key that was put in the wrong table.
func nearest(unknown string) string {
	leaf := func(key string) string { return key[strings.LastIndex(key, ".")+1:] }
	best, least := "", 0
	for key := range Keys() {
		distance := levenshtein.ComputeDistance(unknown, key) + 4*levenshtein.ComputeDistance(leaf(unknown), leaf(key))
		if best == "" || distance < least || distance == least && key < best {
			best, least = key, distance
		}
	}
	return best
}
