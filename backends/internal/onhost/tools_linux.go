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

// toolStampFile has the stamp of the directories in which the instance's last start found the user's tools.
const toolStampFile = "tools.json"

// NoteTools records which tools an instance is about to be started with. mounts are those of its Spec.
func (in Instance) NoteTools(tools toolchain.Tools, mounts []backends.Mount) error {
	// What changes in a mount shows at once, and may be the sandbox's own doing.
	dirs := slices.DeleteFunc(slices.Clone(tools.Dirs), func(dir string) bool {
		return slices.ContainsFunc(mounts, func(m backends.Mount) bool { return backends.Within(dir, m.Source) })
	})
	text, err := json.Marshal(backends.StampDirs(dirs))
	if err != nil {
		return err
	}
	// It is read only while the instance runs, so after a write that was whole.
	return os.WriteFile(in.Path(toolStampFile), text, 0o600)
}

// ToolStamp implements backends.ToolShower.
func (s Store) ToolStamp(spec backends.Spec) (stamp backends.DirStamp, err error) {
	text, err := os.ReadFile(s.Instance(spec).Path(toolStampFile))
	if errors.Is(err, fs.ErrNotExist) {
		return stamp, nil
	} else if err != nil {
		return stamp, err
	}
	err = json.Unmarshal(text, &stamp)
	return stamp, err
}
