package onhost

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
)

// shownToolsFile has what the instance's last start found of the user's tools. It is read only after a start, so never half written.
const shownToolsFile = "tools.json"

// PresentTools returns the user's tools as they are now, for an instance that was created with others and is about to start.
func (s Store) PresentTools(spec backends.Spec, created toolchain.Tools, untrusted []string) (toolchain.Tools, error) {
	tools := created.Refreshed(untrusted)
	// What changes in a mount shows at once, and may be the sandbox's own doing.
	dirs := slices.DeleteFunc(slices.Clone(tools.Dirs), func(dir string) bool {
		return slices.ContainsFunc(spec.Mounts, func(m backends.Mount) bool { return backends.Within(dir, m.Source) })
	})
	text, err := json.Marshal(backends.ShownTools{Stamp: backends.StampDirs(dirs), Lost: created.Lost()})
	if err != nil {
		return tools, err
	}
	return tools, os.WriteFile(s.Instance(spec).Path(shownToolsFile), text, 0o600)
}

// ShownTools implements backends.ToolShower. An instance with an image has none.
func (s Store) ShownTools(spec backends.Spec) (shown backends.ShownTools, err error) {
	text, err := os.ReadFile(s.Instance(spec).Path(shownToolsFile))
	if errors.Is(err, fs.ErrNotExist) {
		return shown, nil
	} else if err != nil {
		return shown, err
	}
	err = json.Unmarshal(text, &shown)
	return shown, err
}
