package toolconfig

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/redact"
)

// isSecretLocator reports whether a variable that describes the user's tools has a secret in it, as CFLAGS may in a -D option.
func isSecretLocator(entry string) bool {
	name, value, _ := strings.Cut(entry, "=")
	isLocator := slices.ContainsFunc(toolchain.Table, func(m toolchain.Manager) bool { return toolchain.Matches(m.Locators, name) })
	return isLocator && slices.ContainsFunc(strings.Fields(value), func(word string) bool {
		option, argument, _ := strings.Cut(strings.TrimPrefix(word, "-D"), "=")
		return redact.HoldsSecret(word) || redact.IsSecretSetting(option, strings.Trim(argument, `"'\`))
	})
}

// WithoutSecretLocators is the environment from which a backend may take the variables that it passes on and records.
func WithoutSecretLocators(env protocol.Env) protocol.Env {
	return slices.DeleteFunc(slices.Clone(env), isSecretLocator)
}

func (r *reader) noteSecretLocators() {
	for _, entry := range r.Host.Env {
		if name, _, _ := strings.Cut(entry, "="); r.HostTools && isSecretLocator(entry) {
			r.noteFailure(name, errors.New("it holds a secret"))
		}
	}
}

// VersionEnv is the part of the user's environment with which a tool can be asked for its version on the host. It has the variables
// that choose a version, and none by which the tool could load code from the tree or from a place that a sandbox can write.
func VersionEnv(host backends.Caller, tree string) protocol.Env {
	ofManagers := toolchain.All(func(m toolchain.Manager) string { return m.Locators + " " + m.Root.Variable + " " + m.Settings })
	names := strings.Join(ofManagers, " ") + " XDG_*_HOME CARGO_HOME MISE_CONFIG_DIR MISE_GLOBAL_CONFIG_FILE"
	isHarmless := func(part string) bool {
		if !filepath.IsAbs(part) {
			return matches(`^\w[\w.+-]*$`, part)
		}
		resolved, _, _ := backends.Trace(part) // Trusts fails for what is not there
		return host.Trusts(part) && (tree == "" || !backends.Within(resolved, tree))
	}
	env := protocol.Env{"HOME=" + host.Env.Get("HOME"), "PATH=" + host.Env.Get("PATH")}
	for _, entry := range host.Env {
		name, value, _ := strings.Cut(entry, "=")
		isRisky := slices.ContainsFunc(filepath.SplitList(value), func(part string) bool { return !isHarmless(part) })
		if toolchain.Matches(names, name) && !isRisky {
			env = append(env, entry)
		}
	}
	return env
}
