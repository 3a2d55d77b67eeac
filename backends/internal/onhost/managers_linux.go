package onhost

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
)

// maxCopied is the size above which a file of a manager's root is a program, and no state that the manager rewrites.
const maxCopied = 64 << 10

// addManagerRoot shows the user's versions in a manager's directory, read-only. Given own, the directory itself is the
// sandbox's, with copies of the shims and the settings, so the manager can take its locks and install other versions.
func (s *screen) addManagerRoot(root toolchain.ShownRoot, own string) error {
	info, err := os.Lstat(root.Path)
	if s.isMounted(root.Path) || err != nil || !info.IsDir() {
		return nil //nolint:nilerr // it has been uninstalled
	}
	isOwn := own != "" && isUsers(info)
	var shown, copied, trees []string
	for _, part := range root.Parts() {
		path := filepath.Join(root.Path, part)
		info, err := os.Lstat(path)
		switch {
		case err != nil || isSecretPart(path, info):
			continue
		case info.Mode().Type() == fs.ModeSymlink:
			s.show(listing{links: []string{path}})
		case isOwn && info.Mode().IsRegular() && info.Size() <= maxCopied:
			copied = append(copied, part)
		default:
			s.Binds, trees = append(s.Binds, hostBind(path)), append(trees, path)
		}
		shown = append(shown, part)
	}
	s.screenPackages(trees...)
	s.maskPrivateFiles(trees)
	if !isOwn {
		return nil
	}
	dir := filepath.Join(own, root.Manager)
	s.Bind(backends.Mount{Source: dir, Target: root.Path})
	return updateOwnRoot(dir, root.Path, shown, copied)
}

// isSecretPart is true for a socket, and for a file that is named like a credential.
func isSecretPart(path string, info fs.FileInfo) bool {
	if info.IsDir() || info.Mode().Type() == fs.ModeSymlink {
		return false
	}
	return !info.Mode().IsRegular() || isCredentialName(filepath.Base(path)) && !toolchain.IsProgram(path)
}

// placedPart says of a part what an earlier start has put in the sandbox's directory for it.
type placedPart struct {
	// Modified is the time of the user's file, if it was copied. Otherwise there is a link or a mount point.
	Modified int64 `json:"modified,omitempty"`
}

// updateOwnRoot makes the sandbox's directory ready for the parts of the user's. What the sandbox has installed stays.
// The sandbox can write the directory, so its obstacles are no errors: they only keep a part from it.
func updateOwnRoot(dir, users string, shown, copied []string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	own, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer own.Close()
	record, before, now := dir+".json", map[string]placedPart{}, map[string]placedPart{}
	recorded, _ := os.ReadFile(record)    // there is none at the first start
	_ = json.Unmarshal(recorded, &before) // without one, an uninstalled version leaves an empty directory
	for _, part := range shown {
		now[part] = placedPart{}
	}
	for _, part := range copied {
		if info, err := os.Lstat(filepath.Join(users, part)); err == nil {
			now[part] = placedPart{Modified: info.ModTime().UnixNano()}
		}
	}
	for part, was := range before {
		// A link may lead elsewhere now. A directory goes only if it is empty.
		if was.Modified == 0 || was != now[part] {
			_ = own.Remove(part)
		}
	}
	for _, part := range slices.DeleteFunc(copied, func(part string) bool { return before[part] == now[part] }) {
		_ = copyPart(own, users, part)
	}
	text, err := json.Marshal(now)
	if err != nil || string(text) == string(recorded) {
		return err
	}
	return os.WriteFile(record, text, 0o600)
}

func copyPart(own *os.Root, users, part string) error {
	text, err := os.ReadFile(filepath.Join(users, part))
	mode := fs.FileMode(0o644)
	if toolchain.IsProgram(filepath.Join(users, part)) {
		mode = 0o755
	}
	if err := errors.Join(err, own.MkdirAll(filepath.Dir(part), 0o755)); err != nil {
		return err
	}
	// The sandbox may have left a pipe there, which would block the write.
	file, err := own.OpenFile(part, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Close())
}

// maskPrivateFiles hides the files of installations in which the table knows of secrets.
func (s *screen) maskPrivateFiles(prefixes []string) {
	private := toolchain.All(func(m toolchain.Manager) string { return m.Private })
	for _, prefix := range prefixes {
		for _, entry := range slices.Concat(private, toolchain.ActivationScripts(prefix)) {
			name, empty, _ := strings.Cut(entry, "=")
			// fnm has a version's files one level down.
			for _, path := range []string{filepath.Join(prefix, name), filepath.Join(prefix, "installation", name)} {
				switch info, err := os.Lstat(path); {
				case err != nil || s.isMounted(path):
				case empty != "" && info.Mode().IsRegular():
					s.Replace(path, empty)
				default:
					s.Masks = append(s.Masks, path)
				}
			}
		}
	}
}
