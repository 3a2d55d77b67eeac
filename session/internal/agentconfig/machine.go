package agentconfig

import (
	"encoding/base64"
	"encoding/json"
	"io/fs"
	"os"
	"os/user"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"howett.net/plist"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// addMachineSettings lays the settings for the whole machine under and over the user's, in the Config and in the copy.
func (g *gatherer) addMachineSettings() {
	inside := path.Join(guest.Home, g.setup.MachineCopy)
	var defaults, enforced []agent.ConfigFile
	under, over := newObject(), newObject()
	for _, from := range g.setup.Machine {
		for _, name := range g.locate(from.Place) {
			at := location{host: name, inside: inside}
			settings := g.readMachineFile(from, at)
			if settings == nil {
				continue
			}
			file, clean := configFile(inside, settings), (&cleaner{gatherer: g, at: at}).cleanSettings(settings)
			file.Enforced = from.Enforced
			if from.Enforced {
				enforced, over = append(enforced, file), overlay(over, clean, false)
			} else {
				defaults, under = append(defaults, file), overlay(under, clean, false)
			}
		}
	}
	if len(defaults)+len(enforced) == 0 {
		return
	}
	g.result.Config.Files = slices.Concat(defaults, g.result.Config.Files, enforced)
	g.dropOverruled()
	g.replaceCopy(inside, overlay(overlay(under, g.copyAt(inside), false), over, false))
}

// locate returns the files that exist at a place, in the order of their names.
func (g *gatherer) locate(place string) (found []string) {
	if strings.Contains(place, "{user}") {
		account, err := user.Current()
		if err != nil {
			return nil // macOS, which alone has such files, knows the name of every user
		}
		place = strings.ReplaceAll(place, "{user}", account.Username)
	}
	dir, pattern := filepath.Split(g.root + toolchain.Locate(place, g.Caller.Env))
	names := []string{pattern}
	if strings.Contains(pattern, "*") {
		names, _ = fs.Glob(os.DirFS(dir), pattern) // a pattern that is wrong matches nothing
		names = slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, ".") })
	}
	for _, name := range names {
		if fileset.Exists(dir + name) {
			found = append(found, dir+name)
		}
	}
	return found
}

// readMachineFile returns nil for a file that cannot be used, and says why.
func (g *gatherer) readMachineFile(from agent.MachineFile, at location) *object {
	text, ok := g.readChecked(at.host, g.forbidden)
	if !ok {
		g.refuseIfItChoosesProvider(candidate{location: at}, "berth cannot use it", "`berth doctor NAME` says why")
		return nil
	}
	var err error
	if path.Ext(at.host) == ".plist" {
		text, err = fromPropertyList(text, from.Encoded)
	}
	var settings *object
	if err == nil {
		settings, err = parse(at.inside, text)
	}
	if err != nil {
		const remedy = "have an administrator correct that file"
		g.leaveOut(g.displayName(at.host), err.Error(), remedy)
		g.result.Refusal = protocol.Errorf(protocol.KindRefused, "%s may choose the provider of %s, and %v",
			g.displayName(at.host), g.result.agent, err).WithHint(remedy)
		return nil
	}
	for _, name := range slices.Clone(settings.names) {
		if from.Only != nil && !slices.Contains(from.Only, name) {
			settings.remove([]string{name})
		}
	}
	return settings
}

// fromPropertyList returns one as JSON, or else the text that it has in base64 under the name encoded.
func fromPropertyList(text []byte, encoded string) ([]byte, error) {
	var members map[string]any
	if _, err := plist.Unmarshal(text, &members); err != nil {
		return nil, errNoPropertyList
	}
	if encoded != "" {
		value, _ := members[encoded].(string)
		return base64.StdEncoding.DecodeString(strings.Join(strings.Fields(value), ""))
	}
	// These describe the profile, and opencode refuses a setting that it does not know.
	for name := range members {
		if strings.HasPrefix(name, "Payload") || name == "_manualProfile" {
			delete(members, name)
		}
	}
	return json.Marshal(members)
}

// dropOverruled takes the settings in which the machine enforces a provider out of the copies, where they would go before it.
func (g *gatherer) dropOverruled() {
	decided := g.setup.Decided(g.result.Config)
	for _, inside := range slices.Clone(g.added) {
		if !g.result.files[inside].isSettings {
			continue
		}
		settings, changed := g.copyAt(inside), false
		for _, keys := range decided {
			changed = settings.remove(keys) || changed
		}
		if changed {
			g.replaceCopy(inside, settings)
		}
	}
}

// copyAt returns the settings in a copy, which are none if there is no such copy.
func (g *gatherer) copyAt(inside string) *object {
	var settings *object
	if f := g.result.files[inside]; f != nil {
		text, _ := f.content()            // it is in memory
		settings, _ = parse(inside, text) // berth has written it
	}
	return orEmpty(settings)
}

func (g *gatherer) replaceCopy(inside string, settings *object) {
	text, err := settings.format(inside)
	if err != nil {
		g.leaveOut(inside, err.Error(), "")
		return
	}
	if old := g.result.files[inside]; old != nil {
		delete(g.result.files, inside)
		g.added, g.size = slices.DeleteFunc(g.added, func(name string) bool { return name == inside }), g.size-old.size
	}
	g.putText(location{host: inside, inside: inside}, text, true)
}

// addingTables are those whose lists add up over an agent's files. Any other list, such as a command's words, is replaced.
var addingTables = []string{"permissions", "hooks"}

// overlay lays strong settings over weak ones, key by key. With adds, their lists add up.
func overlay(weak, strong *object, adds bool) *object {
	merged := newObject()
	for _, name := range weak.names {
		merged.set(name, weak.values[name])
	}
	for _, name := range strong.names {
		switch value := strong.values[name].(type) {
		case *object:
			below, _ := weak.values[name].(*object)
			merged.set(name, overlay(orEmpty(below), value, adds || slices.Contains(addingTables, name)))
		case []any:
			if below, isList := weak.values[name].([]any); isList && adds {
				value = slices.Concat(below, value)
			}
			merged.set(name, value)
		default:
			merged.set(name, value)
		}
	}
	return merged
}
