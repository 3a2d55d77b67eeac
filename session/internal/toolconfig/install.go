package toolconfig

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// TextFor returns the file's content for a sandbox, which is "" if it needs none.
func (f File) TextFor(ctx context.Context, client *guest.Client, workspace string) string {
	if f.InProject != "" {
		if _, err := client.Stat(ctx, path.Join(workspace, f.InProject)); protocol.IsKind(err, protocol.KindNotFound) {
			return f.WithProject
		}
	}
	return f.Text
}

// ReadInside returns the content that a sandbox has at a file's path, and whether it has anything there.
func (f File) ReadInside(ctx context.Context, client *guest.Client) (string, bool) {
	read, err := client.Read(ctx, path.Join(guest.Home, f.Path), 0, maxFile)
	return string(read.Data), !protocol.IsKind(err, protocol.KindNotFound)
}

// WasWritten reports whether text is what berth has put at the file's path, given the files that it had then.
func (f File) WasWritten(text string, old []File) bool {
	return text != "" && slices.ContainsFunc(old, func(o File) bool { return o.Path == f.Path && (text == o.Text || text == o.WithProject) })
}

// Install writes the files in a sandbox's home. One that is no longer as it was in old is the sandbox's own, and stays.
func Install(ctx context.Context, client *guest.Client, workspace string, files, old []File) error {
	files = slices.Clone(files)
	for _, file := range old {
		if !slices.ContainsFunc(files, func(f File) bool { return f.Path == file.Path }) {
			files = append(files, File{Path: file.Path})
		}
	}
	for _, file := range files {
		text, name := file.TextFor(ctx, client, workspace), path.Join(guest.Home, file.Path)
		has, exists := file.ReadInside(ctx, client)
		var err error
		switch {
		case has == text || exists && !file.WasWritten(has, old):
		case text == "":
			err = client.Remove(ctx, name, false)
		default:
			_, err = client.Write(ctx, name, strings.NewReader(text))
		}
		if err != nil {
			return fmt.Errorf("write ~/%s: %w", file.Path, err)
		}
	}
	return nil
}

// Plant writes those seeds that a sandbox lacks.
func Plant(ctx context.Context, client *guest.Client, seeds []backends.Seed) error {
	for _, seed := range seeds {
		if _, err := client.Stat(ctx, path.Join(seed.Dir, seed.Unless)); !protocol.IsKind(err, protocol.KindNotFound) {
			continue
		}
		if err := client.WriteTree(ctx, seed.Dir, seed.Files); err != nil {
			return fmt.Errorf("make %s: %w", seed.Dir, err)
		}
	}
	return nil
}
