package checkout

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/guard"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/watch"
)

// maxRiskyFile bounds what is read of one inside, as guard.Digest does on the host.
const maxRiskyFile = 1 << 20

// NoteSetUpRisks calls setUp, and notes the risky files that it writes, such as the hooks that husky generates.
// While one has that content it raises no alert, unless it would land.
func (c *Live) NoteSetUpRisks(ctx context.Context, setUp func() error) error {
	// A scan that fails only means that the files raise alerts.
	spec := c.WatchSpec()
	digests := func() map[string]string {
		found, _ := scan(ctx, c.Guest, spec, c.Populated)
		digests := map[string]string{}
		for _, risk := range found.Risks[:min(len(found.Risks), maxAlerts)] {
			digests[risk.Path] = c.digest(ctx, risk.Path)
		}
		return digests
	}
	before := digests()
	if err := setUp(); err != nil {
		return err
	}
	written := digests()
	// One that raised an alert before goes on doing so, whatever set-up has done to it.
	maps.DeleteFunc(written, func(name, _ string) bool {
		old, wasThere := before[name]
		return wasThere && (old == "" || old != c.SetUpRisks[name])
	})
	return c.noteRisks(written)
}

// NoteCopiedHooks is NoteSetUpRisks for hooks that berth has just put in the workspace, given by their absolute paths.
func (c *Live) NoteCopiedHooks(ctx context.Context, files []string) error {
	written := map[string]string{}
	for _, file := range files {
		if name, below := strings.CutPrefix(file, c.Workspace+"/"); below && !strings.Contains("/"+name, "/.git/") {
			written[name], c.Copied = c.digest(ctx, name), true
		}
	}
	return c.noteRisks(written)
}

// NoteCopies is NoteSetUpRisks for files that berth is about to copy from the user's tree. hashes has the SHA-256 of each,
// by its path in the workspace.
func (c *Live) NoteCopies(hashes map[string]string) error {
	spec, risky := c.WatchSpec(), maps.Clone(hashes)
	maps.DeleteFunc(risky, func(name, _ string) bool { return spec.Reason(name, false) == "" })
	return c.noteRisks(risky)
}

func (c *Live) noteRisks(written map[string]string) error {
	noted := map[string]string{}
	maps.Copy(noted, c.SetUpRisks)
	maps.Copy(noted, written)
	maps.DeleteFunc(noted, func(_, digest string) bool { return digest == "" })
	if maps.Equal(noted, c.SetUpRisks) || len(noted) > maxAlerts {
		return nil
	}
	c.SetUpRisks = noted
	return c.Save(c.State)
}

// digest is "" for anything but a small regular file. The host reads a file itself if it can, since it might then run it.
func (c *Live) digest(ctx context.Context, name string) string {
	if c.FilesOnHost() {
		return guard.Digest(c.HostPath, name)
	}
	if !filepath.IsLocal(name) {
		return ""
	}
	read, err := c.Guest.Read(ctx, path.Join(c.Workspace, name), 0, maxRiskyFile+1)
	if err != nil || len(read.Data) > maxRiskyFile {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256(read.Data))
}

// WithoutSetUpRisks returns risks without the files that are as set-up wrote them.
func (c *Live) WithoutSetUpRisks(ctx context.Context, risks []watch.Risk) []watch.Risk {
	return slices.DeleteFunc(slices.Clone(risks), func(risk watch.Risk) bool {
		// A copy has such a name for a moment, under which no program looks for it.
		isStaged := len(c.SetUpRisks) > 0 && stagedName().MatchString(path.Base(risk.Path))
		return isStaged || c.SetUpRisks[risk.Path] != "" && c.SetUpRisks[risk.Path] == c.digest(ctx, risk.Path)
	})
}

var stagedName = lazy.Regexp(`^` + regexp.QuoteMeta(snapshot.StagedPrefix) + `\w+-\d+$`)
