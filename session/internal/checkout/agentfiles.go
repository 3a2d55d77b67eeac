package checkout

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/watch"
)

// This file has what the checkout does for the copies of the user's untracked files for agents.

// maxVouchedSize bounds what is read of a file that may be such a copy.
const maxVouchedSize = 16 << 20

// UsersUntracked lists what git does not track in the user's tree of a repository, ignored or not. A directory without
// a tracked file is one entry, which ends in a slash.
func (c *Host) UsersUntracked(ctx context.Context, r Repo) ([]string, error) {
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return nil, err
	}
	tree, err := hostrepo.OpenTree(ctx, h, r.Tree, c.Sharing)
	if err != nil {
		return nil, err
	}
	return tree.Fields(ctx, "ls-files", "-z", "--others", "--directory", "--no-empty-directory")
}

// IgnoreUntracked is IgnorePaths for files that may not exist yet. It returns those that git would still show, since it tracks
// them or the project's own rules take them back in.
func (c *Live) IgnoreUntracked(ctx context.Context, names []string) (showing []string, err error) {
	showing = slices.Clone(names)
	for _, r := range c.Repos {
		var own []string
		for _, name := range names {
			if rest, within := strings.CutPrefix("/"+name, strings.TrimSuffix(path.Join("/", r.Path), "/")+"/"); within && !r.Submodule {
				own = append(own, rest)
			}
		}
		if len(own) == 0 {
			continue
		}
		if err := c.IgnorePaths(ctx, own); err != nil {
			return nil, err
		}
		input := "./" + strings.Join(own, "\x00./") + "\x00"
		ignored, err := c.inside(r).WithInput(input).Output(ctx, "check-ignore", "-z", "--stdin")
		// Git ends at a path beyond a link, and the rest count as showing.
		if _, isGits := errors.AsType[*git.Failure](err); err != nil && !isGits && !errors.Is(err, git.ErrNotInside) {
			return nil, err
		}
		for name := range strings.SplitSeq(ignored, "\x00") {
			showing = slices.DeleteFunc(showing, func(other string) bool { return other == path.Join(r.Path, name) })
		}
	}
	return showing, nil
}

// VouchFor records the SHA-256 of files that berth copies from the user's tree, by their paths in the workspace.
// While a risky one has that content, it raises no alert.
func (c *Host) VouchFor(hashes map[string]string) error {
	spec, next := c.WatchSpec(), maps.Clone(c.Vouched)
	if next == nil || len(next) > maxAlerts {
		next = map[string]string{}
	}
	for name, sum := range hashes {
		if spec.Reason(name, false) != "" {
			next[name] = sum
		}
	}
	if maps.Equal(next, c.Vouched) {
		return nil
	}
	c.Vouched = next
	return c.Save(c.State)
}

// WithoutVouched takes out the risks that are copies of the user's own files, and unchanged.
func (s State) WithoutVouched(ctx context.Context, client *guest.Client, risks []watch.Risk) []watch.Risk {
	return slices.DeleteFunc(slices.Clone(risks), func(risk watch.Risk) bool {
		// A copy has such a name for a moment, under which no program looks for it.
		isStaged := len(s.Vouched) > 0 && stagedName().MatchString(path.Base(risk.Path))
		return isStaged || s.Vouched[risk.Path] != "" && s.Vouched[risk.Path] == s.hashOf(ctx, client, risk.Path)
	})
}

var stagedName = lazy.Regexp(`^` + regexp.QuoteMeta(snapshot.StagedPrefix) + `\w+-\d+$`)

// hashOf is "" for what is no regular file. It takes the guest's word only for a file that the host could not run anyway.
func (s State) hashOf(ctx context.Context, client *guest.Client, name string) string {
	if !s.FilesOnHost() {
		read, _ := client.ReadHashed(ctx, path.Join(s.Workspace, name), 0, 0)
		return read.Hash
	}
	root, err := os.OpenRoot(s.HostPath)
	if err != nil {
		return ""
	}
	defer root.Close()
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	if info, err := root.Lstat(name); err != nil || !info.Mode().IsRegular() || info.Size() > maxVouchedSize {
		return ""
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, io.LimitReader(file, maxVouchedSize+1)); err != nil {
		return ""
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}
