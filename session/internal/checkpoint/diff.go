package checkpoint

import (
	"context"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint/objects"
)

// Diff shows how the workspace changed from one checkpoint to another, or to the present if to is zero. It covers the absolute paths,
// or else everything. As in any other diff, the files that git ignores are left out.
// of is the sandbox's checkout, or that of a task, whose worktree then stands for the workspace.
func (l Live) Diff(ctx context.Context, of *checkout.Live, from, to Entry, paths []string, show func(checkout.View) error) error {
	top := workspaceRoot
	if of.Whole() != of {
		top = homeRoot + strings.TrimPrefix(of.Workspace, guest.Home)
	}
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return err
	}
	defer r.objects.Close()
	im, err := r.objects.Import(ctx)
	if err != nil {
		return err
	}
	defer im.Close()
	old, err := r.tree(ctx, from.Tree)
	if err != nil {
		return err
	}
	next, err := l.treeForDiff(ctx, r, rootOf(top), to, im)
	if err != nil {
		return err
	}
	if missing := l.unknown(paths, old, next); len(missing) > 0 {
		return fileset.Errorf(protocol.KindNotFound, missing, "%s had no file at %s, and has none now", l.Checkout.Name)
	}
	keys := l.keysForDiff(ctx, of, top, old, next, paths)
	for _, side := range []tree{old, next} {
		edits, err := r.importFiles(ctx, im, top, side, keys)
		if err != nil {
			return err
		}
		im.Tree("", edits)
	}
	trees, err := im.Finish()
	if err != nil {
		return err
	}
	return show(checkout.ViewOf(im.Scratch.Repo, trees[0], trees[1]))
}

// unknown returns those of paths at which neither tree has anything.
func (l Live) unknown(paths []string, trees ...tree) []string {
	s, missing := l.scope(), slices.Clone(paths)
	for _, t := range trees {
		for key := range t {
			if len(missing) == 0 {
				return nil
			}
			file := s.abs(key)
			missing = slices.DeleteFunc(missing, func(name string) bool { return backends.Within(file, name) })
		}
	}
	return missing
}

// treeForDiff reads the present state into an import that is never kept, so that looking adds nothing to the store.
func (l Live) treeForDiff(ctx context.Context, r *reader, wanted string, to Entry, im *objects.Import) (tree, error) {
	if to.ID != "" {
		return r.tree(ctx, to.Tree)
	}
	k, err := l.newLookIn(ctx, r, l.scope().only(func(root string) bool { return root == wanted }), im.Blob)
	if err != nil {
		return nil, err
	}
	err = k.run(ctx)
	return k.now, err
}

// keysForDiff lists the files that differ in the work tree whose key is top.
func (l Live) keysForDiff(ctx context.Context, of *checkout.Live, top string, old, next tree, paths []string) []string {
	s := l.scope()
	var files []string
	keys := slices.DeleteFunc(differences(old, next), func(key string) bool {
		_, inWorkTree := fileBelow(top, key)
		isKnown := func(t tree) bool { return t[key].isHeld() || t[key].Mode == 0 && !t.hasAbove(key, dependency) }
		wanted := inWorkTree && isKnown(old) && isKnown(next) && (old[key].Mode.HasContent() || next[key].Mode.HasContent()) &&
			(len(paths) == 0 || backends.WithinAny(s.abs(key), paths))
		if wanted {
			files = append(files, s.abs(key))
		}
		return !wanted
	})
	ignored := of.Ignored(ctx, files)
	return slices.DeleteFunc(keys, func(key string) bool { return ignored[s.abs(key)] })
}

// importFiles returns the edits that give a tree those files, under their real names. It copies the original ones from their pools.
func (r *reader) importFiles(ctx context.Context, im *objects.Import, top string, t tree, keys []string) (edits []objects.Edit, err error) {
	originals := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return t[key].Kind != original })
	c, err := r.openContents(ctx, t, originals)
	if err != nil {
		return nil, err
	}
	defer c.close()
	for _, key := range keys {
		n := t[key]
		if !n.Mode.HasContent() {
			continue
		}
		name, _ := fileBelow(top, key)
		edit := objects.Edit{Path: path.Clean(name), ID: n.ID}
		if n.Mode.Type() == snapshot.Link {
			edit.Mode = "120000"
		} else if n.Mode&0o100 != 0 {
			edit.Mode = "100755"
		}
		if blobs := c.from[key]; blobs != nil {
			err := blobs.Next(func(size int64, content io.Reader) error {
				hasher := newStoreHasher(size)
				defer func() { edit.ID = hasher.id() }()
				return im.Blob(size, io.TeeReader(content, hasher))
			})
			if err != nil {
				return nil, err
			}
		}
		edits = append(edits, edit)
	}
	return edits, nil
}
