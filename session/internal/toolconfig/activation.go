package toolconfig

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// assignment matches a variable as a shell script, a TOML file or a JSON file sets it.
var assignment = lazy.Regexp(`(?m)(?:^\s*|export\s+|[{,]\s*)"?([A-Z][A-Z0-9_]*)(?:\s*=|"\s*:)`)

// bookkeeping are the variables that an activation keeps for itself.
const bookkeeping = "PS1 VIRTUAL_ENV* CONDA_* *_BACKUP"

// MissingVariables finds those that a manager such as mise or direnv has set in the user's shell, and that a sandbox lacks.
// They are not carried unasked, since that is where people keep their keys.
func MissingVariables(ctx context.Context, client *guest.Client, env protocol.Env, tree string) []protocol.Check {
	var names []string
	places := toolchain.All(func(m toolchain.Manager) string {
		if m.ActiveIf != "" && env.Get(m.ActiveIf) == "" {
			return ""
		}
		return m.Activation
	})
	for _, place := range places {
		for _, found := range assignment().FindAllStringSubmatch(readActivation(place, env, tree), -1) {
			if env.Get(found[1]) != "" && !toolchain.Matches(bookkeeping, found[1]) && !slices.Contains(names, found[1]) {
				names = append(names, found[1])
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	inside, err := client.Variables(ctx, nil, names...)
	names = slices.DeleteFunc(names, func(name string) bool { _, isSet := inside.Lookup(name); return isSet })
	if err != nil || len(names) == 0 {
		return nil
	}
	// The project chooses the names, so berth offers no line that would hand over a key.
	hint := "env passes a variable on by its name, for the sandbox to read"
	if plain := slices.DeleteFunc(slices.Clone(names), redact.NamesSecret); len(plain) > 0 {
		hint = fmt.Sprintf(`env = ["%s"] passes your values on`, strings.Join(plain, `", "`))
	}
	return []protocol.Check{Difference("variables", hint, "the sandbox lacks %s of your shell's environment", fileset.Summary(names))}
}

// readActivation returns the text of the files at a place.
func readActivation(place string, env protocol.Env, tree string) (text string) {
	dir, pattern := tree, place
	if variable, rest, _ := strings.Cut(place, "/"); strings.HasPrefix(variable, "$") {
		dir, pattern = env.Get(variable[1:]), rest
	}
	if !filepath.IsAbs(dir) {
		return ""
	}
	names, _ := fs.Glob(os.DirFS(dir), pattern) // the table's patterns are well formed
	for _, name := range names {
		data, _ := readBelow(dir, name) // one that cannot be read sets nothing that is known
		text += string(data) + "\n"
	}
	return text
}
