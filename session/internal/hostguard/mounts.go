package hostguard

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/spelling"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/worktrees"
)

// EngineSocket describes such a socket in a refusal.
const EngineSocket = "a container engine's socket"

var (
	// credentials are relative to the home. Those of the agents are on their adapters.
	credentials = []string{
		".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".netrc", ".npmrc", ".pypirc",
		".git-credentials", ".config/git/credentials", ".config/gh", ".config/gcloud", ".cargo/credentials",
		".cargo/credentials.toml", ".local/share/keyrings", "Library/Keychains",
	}
	engineSockets = []string{"/var/run/docker.sock", "/run/containerd", "/run/podman"}
)

// Protected lists the paths that no mount may reveal. The first that matches a mount gives the best reason to refuse it.
func (g Guard) Protected(caller Caller) []store.Guarded {
	list := []store.Guarded{{Path: "/", What: "the whole file system", Open: true}}
	add := func(path, what string, open bool) {
		if filepath.IsAbs(path) {
			list = append(list, store.Guarded{Path: path, What: what, Open: open})
		}
	}
	home := caller.Env.Get("HOME")
	add(home, "your home directory", true)
	add(g.StateDir, "berth's own state", false)
	add(caller.ConfigFile, "berth's config", false)
	for _, dir := range append(g.worktreeDirs(), worktrees.DefaultRoot(caller.Env, caller.ConfigFile)) {
		add(dir, "the worktrees of sandboxes", false)
	}
	for _, name := range slices.Concat(credentials, agent.Credentials()) {
		add(filepath.Join(home, name), "credentials", false)
	}
	add(caller.Env.Get("DOCKER_CONFIG"), "credentials", false)
	add(caller.Env.Get("SSH_AUTH_SOCK"), "your SSH agent's socket", false)
	add(caller.Env.Get("XDG_RUNTIME_DIR"), "your session's sockets", true)
	add(strings.TrimPrefix(caller.Env.Get("DOCKER_HOST"), "unix://"), EngineSocket, false)
	for _, dir := range []string{"/proc", "/sys", "/dev"} {
		add(dir, "the kernel's view of the host", dir == "/dev")
	}
	for _, socket := range engineSockets {
		add(socket, EngineSocket, false)
	}
	return list
}

// SecretPaths picks the protected paths of which nothing at all may show, and resolves their links.
func SecretPaths(guarded []store.Guarded) []string {
	var paths []string
	resolved := realPaths{}
	for _, g := range guarded {
		if !g.Open {
			paths = append(paths, resolved.of(g.Path))
		}
	}
	return paths
}

// RealPath resolves as much of an absolute path as exists.
func RealPath(path string) string { return realPaths{}.of(path) }

// realPaths has those that have been resolved. Most protected paths do not exist, and lie in the same few directories that do.
type realPaths map[string]string

func (known realPaths) of(path string) string {
	if known[path] != "" {
		return known[path]
	}
	resolved := ""
	_, err := os.Lstat(path)
	if !errors.Is(err, fs.ErrNotExist) {
		resolved, err = spelling.Resolve(path)
	}
	if err == nil || path == filepath.Dir(path) {
		known[path] = filepath.Join("/", resolved)
	} else {
		known[path] = filepath.Join(known.of(filepath.Dir(path)), filepath.Base(path))
	}
	return known[path]
}

// CheckMounts refuses mounts that are missing or reveal a protected path. It runs before
// every start, since the host may have changed since the last.
func CheckMounts(mounts []backends.Mount, guarded []store.Guarded) error {
	for _, mount := range mounts {
		resolved, err := filepath.EvalSymlinks(mount.Source)
		if err != nil {
			return protocol.Errorf(protocol.KindNotFound, "cannot mount %s: %v", mount.Source, err).
				WithHint("put it back, or remove the sandbox")
		}
		if resolved != mount.Source {
			return protocol.Errorf(protocol.KindRefused, "refusing to mount %s: it has become a link to %s", mount.Source, resolved).
				WithHint("put the directory back, or remove the sandbox")
		}
	}
	if len(mounts) == 0 {
		return nil
	}
	known, resolved := identities{}, realPaths{}
	for _, g := range guarded {
		place := known.of(resolved.of(g.Path))
		for _, mount := range mounts {
			source, reason := known.of(mount.Source), ""
			switch {
			case place.isAt(source):
				reason = "it is " + g.What
			case place.liesIn(source):
				reason = "it contains " + g.What + " (" + g.Path + ")"
			case source.liesIn(place) && !g.Open:
				reason = "it is part of " + g.What + " (" + g.Path + ")"
			default:
				continue
			}
			refusal := protocol.Errorf(protocol.KindRefused, "refusing to mount %s: %s", mount.Source, reason)
			if IsSocket(mount.Source) {
				return refusal.WithHint("such a socket would give the sandbox all that you can do")
			}
			return refusal.WithHint("mount a directory that holds only what the sandbox needs")
		}
	}
	return nil
}

// IsSocket reports whether a path leads to one.
func IsSocket(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == os.ModeSocket
}

// sampleSize is how many of a directory's entries CheckVisible looks for.
const sampleSize = 4

// CheckVisible makes sure that each mount shows the host's files. An engine in a
// virtual machine mounts its own directory of that name without complaint.
func CheckVisible(ctx context.Context, client *guest.Client, mounts []backends.Mount) error {
	// Each question is a round trip, which may be to another machine.
	errs := make([]error, len(mounts))
	var asking sync.WaitGroup
	for i, mount := range mounts {
		asking.Go(func() {
			seen, err := isVisible(ctx, client, mount)
			if errs[i] = err; err == nil && !seen {
				errs[i] = backends.ErrUnseen(mount.Source)
			}
		})
	}
	asking.Wait()
	return cmp.Or(errs...)
}

func isVisible(ctx context.Context, client *guest.Client, mount backends.Mount) (bool, error) {
	if IsSocket(mount.Source) {
		return true, nil // it cannot be opened, and an engine that lacks it has refused the mount
	}
	source, err := os.Open(mount.Source)
	if err != nil {
		return false, err
	}
	defer source.Close()
	before, err := source.Stat()
	if err != nil {
		return false, err
	}
	names, _ := source.Readdirnames(sampleSize) // none for a file or an empty directory
	for _, name := range names {
		if !utf8.ValidString(name) {
			continue // a request cannot name it
		}
		_, err := client.Stat(ctx, path.Join(mount.Target, name))
		if _, hostErr := os.Lstat(filepath.Join(mount.Source, name)); protocol.IsKind(err, protocol.KindNotFound) && hostErr == nil {
			return false, nil
		}
	}
	if len(names) > 0 {
		return true, ctx.Err()
	}
	inside, err := client.Stat(ctx, mount.Target)
	if err != nil {
		return false, err
	}
	after, err := source.Stat()
	return err == nil && (inside.ModTime.Unix() == before.ModTime().Unix() || !after.ModTime().Equal(before.ModTime())), err
}
