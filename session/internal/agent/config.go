package agent

import (
	"path"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
)

// Config is what an agent's settings say. A later file goes before an earlier one.
type Config struct {
	Files []ConfigFile
	// Env has the variables of its .env files.
	Env protocol.Env
}

// ConfigFile is one file of settings, as JSON.
type ConfigFile struct {
	// Name is the base name that it has inside.
	Name string
	JSON gjson.Result
	// Enforced says that it is the machine's, and goes before all others.
	Enforced bool
}

// get returns the setting at a path of gjson's from the last file that has it.
func (c Config) get(setting string) gjson.Result {
	for _, file := range slices.Backward(c.Files) {
		if value := file.JSON.Get(setting); value.Exists() {
			return value
		}
	}
	return gjson.Result{}
}

// members returns the keys that an object has in any file.
func (c Config) members(object string) (names []string) {
	for _, file := range c.Files {
		for name := range file.JSON.Get(object).Map() {
			names = append(names, name)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// variables returns an object of variables.
func (c Config) variables(object string) (env protocol.Env) {
	for _, name := range c.members(object) {
		env = append(env, name+"="+c.get(object+"."+gjson.Escape(name)).String())
	}
	return env
}

// only leaves the files whose names are wanted.
func (c Config) only(wanted func(name string) bool) Config {
	c.Files = slices.DeleteFunc(slices.Clone(c.Files), func(file ConfigFile) bool { return !wanted(file.Name) })
	return c
}

func (c Config) has(name string) bool {
	return slices.ContainsFunc(c.Files, func(file ConfigFile) bool { return file.Name == name })
}

// enforced leaves the files that the machine enforces.
func (c Config) enforced() Config {
	return Config{Files: slices.DeleteFunc(slices.Clone(c.Files), func(file ConfigFile) bool { return !file.Enforced })}
}

// Decided returns the keys of each setting in which the machine enforces a provider.
func (s Setup) Decided(own Config) (all [][]string) {
	enforced := own.enforced()
	var find func(keys, patterns []string)
	find = func(keys, patterns []string) {
		if len(patterns) == 0 {
			all = append(all, keys)
			return
		}
		for _, name := range enforced.members(settingAt(keys)) {
			if matched, _ := path.Match(patterns[0], name); matched { // the patterns are well-formed
				find(append(slices.Clip(keys), name), patterns[1:])
			}
		}
	}
	for _, pattern := range s.Deciding {
		find(nil, strings.Split(pattern, "."))
	}
	return all
}

// settingAt returns gjson's path for keys.
func settingAt(keys []string) string {
	escaped := []string{"@this"}
	for _, key := range keys {
		escaped = append(escaped, gjson.Escape(key))
	}
	return strings.Join(escaped, ".")
}
