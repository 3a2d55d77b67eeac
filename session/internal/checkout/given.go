package checkout

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
)

// maxGiven is the size of the largest uncommitted file that is recorded, since that puts a copy in the user's repository.
const maxGiven = 8 << 20

// recordGiven notes the user's uncommitted files that a new sandbox has been given, so that its work on them can land.
func (c *Host) recordGiven(ctx context.Context, names []string) error {
	names = slices.DeleteFunc(names, func(name string) bool {
		info, err := os.Lstat(filepath.Join(c.Tree, name))
		return err == nil && (info.IsDir() || info.Size() > maxGiven)
	})
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(names) == 0 {
		return err
	}
	dir := filepath.Join(c.revisionsDir(), "given")
	defer os.RemoveAll(dir)
	overlay, err := h.Overlay(dir, c.Tree)
	if err != nil {
		return err
	}
	record, err := c.landingIn(h).RecordFiles(ctx, overlay, c.Repos[0].Base, names)
	if err != nil || record == "" {
		return err
	}
	c.Repos = slices.Clone(c.Repos)
	c.Repos[0].Given = record
	if err := c.Save(c.State); err != nil {
		return err
	}
	return setRef(ctx, h.Repo, c.pins().Given(), record)
}

// stillGiven says which of the uncommitted files are the user's own, as the sandbox was given them, or is "".
func (r *Review) stillGiven(ctx context.Context) string {
	if r.main == nil || r.main.Given == "" {
		return ""
	}
	p := r.main
	given := landing.Remembered(ctx, p.Git, p.Given)
	names := slices.DeleteFunc(p.Uncommitted(), func(name string) bool { return !given.Has(name) })
	files, err := p.Git.FilesAt(ctx, p.Work, names)
	names = slices.DeleteFunc(names, func(name string) bool { return files[name] != given[name] })
	if err != nil || len(names) == 0 {
		return ""
	}
	return "these are your own uncommitted changes, which " + r.live.Name + " started with: " + fileset.Summary(names)
}
