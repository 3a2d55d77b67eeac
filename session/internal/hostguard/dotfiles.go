package hostguard

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// maxDotfiles bounds the files and directories that are copied, and so ends a loop of links.
const maxDotfiles = 10_000

// CleanDotfiles checks paths in the home, and returns them relative to it.
func CleanDotfiles(names []string, home string) (clean []string, err error) {
	for _, name := range names {
		below := strings.TrimPrefix(strings.TrimPrefix(name, "~/"), home+"/")
		if !filepath.IsLocal(below) || path.Clean(below) == "." || below == "~" {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "the dotfile %q is not in your home", name).WithHint("write it as in ~/.vimrc")
		}
		clean = append(clean, path.Clean(below))
	}
	return clean, nil
}

// CopyDotfiles copies the user's own files into a sandbox's home. Nothing ever comes back.
func (g Guard) CopyDotfiles(ctx context.Context, caller Caller, client *guest.Client, o protocol.Options) error {
	if len(o.Dotfiles) == 0 {
		return nil
	}
	home := RealPath(caller.Env.Get("HOME"))
	c := dotfileCopy{client: client, host: g.Host(caller), secret: SecretPaths(g.Protected(caller))}
	for _, name := range o.Dotfiles {
		if err := c.copy(ctx, filepath.Join(home, name), path.Join(guest.Home, name)); err != nil {
			return fmt.Errorf("copy ~/%s: %w", name, err)
		}
	}
	return nil
}

type dotfileCopy struct {
	client *guest.Client
	host   backends.Caller
	secret []string
	count  int
}

// copy follows links, which is how many people keep these files.
func (c *dotfileCopy) copy(ctx context.Context, from, to string) error {
	c.count++
	if c.count > maxDotfiles {
		return fmt.Errorf("there are more than %d files", maxDotfiles)
	}
	source, links, err := backends.Trace(from)
	if err != nil {
		c.host.Warn(from + " leads nowhere, so it is not copied")
		return nil // one config serves machines that have different files
	}
	planted := slices.ContainsFunc(links, func(link backends.Link) bool { return backends.WithinAny(link.Path, c.host.Untrusted) })
	if planted && !backends.WithinAny(source, c.host.Untrusted) {
		return protocol.Errorf(protocol.KindRefused, "a sandbox could have made %s lead to %s", from, source)
	}
	if backends.WithinAny(source, c.secret) {
		return protocol.Errorf(protocol.KindRefused, "%s holds credentials or berth's own state", source).
			WithHint("name only files that the sandbox may read")
	}
	top := filepath.Dir(source)
	if i := slices.IndexFunc(c.host.Untrusted, func(dir string) bool { return backends.Within(top, dir) }); i >= 0 {
		top = c.host.Untrusted[i]
	}
	root, err := os.OpenRoot(top)
	if err != nil {
		return err
	}
	file, err := root.OpenFile(path.Join(".", source[len(top):]), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err := errors.Join(err, root.Close()); err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil && info.Mode().IsRegular() {
		_, err = c.client.WriteWith(ctx, to, file, guest.WriteOptions{Mode: uint32(info.Mode().Perm() | 0o600)})
	}
	var entries []fs.DirEntry
	if err == nil && info.IsDir() {
		entries, err = file.ReadDir(-1)
	}
	for _, entry := range entries {
		if err == nil && entry.Name() != ".git" && entry.Type()&^(fs.ModeDir|fs.ModeSymlink) == 0 {
			err = c.copy(ctx, filepath.Join(source, entry.Name()), path.Join(to, entry.Name()))
		}
	}
	return err
}
