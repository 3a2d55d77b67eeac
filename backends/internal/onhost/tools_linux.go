package onhost

import (
	"encoding/json"
	"os"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
)

// shownToolsFile has what the instance's last start found of the user's tools.
const shownToolsFile = "tools.json"

// PresentTools returns the user's tools as they are now, for an instance that was created with others and is about to start.
func (s Store) PresentTools(spec backends.Spec, created toolchain.Tools, untrusted []string) toolchain.Tools {
	tools, writable := created.Refreshed(untrusted), slices.Clone(untrusted)
	for _, mount := range spec.Mounts {
		writable = append(writable, mount.Source)
	}
	shown := backends.DescribeTools(tools.UsersDirs(writable))
	shown.Lost = created.Lost()
	text, _ := json.Marshal(shown) // it has only text
	// A user with a full disk must be able to start a sandbox and make room. It then keeps these tools until it is stopped.
	_ = os.WriteFile(s.Instance(spec).Path(shownToolsFile), text, 0o600)
	return tools
}

// ShownTools implements backends.ToolReporter.
func (s Store) ShownTools(spec backends.Spec) (shown backends.ShownTools) {
	text, _ := os.ReadFile(s.Instance(spec).Path(shownToolsFile)) // an instance with an image has none
	_ = json.Unmarshal(text, &shown)                              // it may have been cut short
	return shown
}
