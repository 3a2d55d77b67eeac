package git

import (
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/lazy"
)

// Setting is one of a Config, with where it comes from.
type Setting struct {
	Key, Value string
	// File is the config file that has it, and Local says that this belongs to the repository.
	File  string
	Local bool
}

// Settings are in the order in which git reads them.
type Settings []Setting

func readSettings(ctx context.Context, r Repo) (settings Settings, err error) {
	fields, err := r.Fields(ctx, "config", "--list", "-z", "--show-scope", "--show-origin")
	for ; len(fields) >= 3; fields = fields[3:] {
		entry := parseEntry(fields[2])
		setting := Setting{Key: entry[0], Value: entry[1], Local: fields[0] == "local" || fields[0] == "worktree"}
		if file, isFile := strings.CutPrefix(fields[1], "file:"); isFile {
			setting.File = file
		}
		settings = append(settings, setting)
	}
	return settings, err
}

// SettingsAt returns those that hold for the user's own git in the worktree with that git directory, which may be "".
func (h *Host) SettingsAt(ctx context.Context, gitDir string) (Settings, error) {
	if gitDir == h.Dir || gitDir == "" {
		return h.Settings, nil
	}
	return readSettings(ctx, h.armed(gitDir, ""))
}

// Config drops where they come from.
func (s Settings) Config() Config {
	config := make(Config, len(s))
	for i, setting := range s {
		config[i] = [2]string{setting.Key, setting.Value}
	}
	return config
}

// Personal returns those that are not the repository's.
func (s Settings) Personal() Settings {
	return slices.DeleteFunc(slices.Clone(s), func(setting Setting) bool { return setting.Local })
}

// Last returns the setting that holds for a key, which may have several names.
func (s Settings) Last(keys ...string) (_ Setting, isSet bool) {
	for _, setting := range slices.Backward(s) {
		if slices.Contains(keys, setting.Key) {
			return setting, true
		}
	}
	return Setting{}, false
}

// encrypting matches the names that tools which encrypt files give their filters. Git itself does not say what a filter is for.
var encrypting = lazy.Regexp(`(?i)crypt|sops|secret|vault|gpg|\bage\b`)

// Encrypts reports whether a filter is taken to keep files secret.
func Encrypts(filter string) bool { return encrypting().MatchString(filter) }
