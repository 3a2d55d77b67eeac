package git

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/backends"
)

// Config is a list of settings, as key and value. Git gives a key's first and last part in lower case.
type Config [][2]string

// ReadConfig returns every setting that holds in a repository.
func ReadConfig(ctx context.Context, r Repo) (Config, error) { return listConfig(ctx, r) }

// ParseConfig returns the settings in the text of one config file, without those that it includes.
func ParseConfig(ctx context.Context, caller backends.Caller, text string) (Config, error) {
	h, err := OpenPrivate(caller, "/")
	if err != nil {
		return nil, err
	}
	return listConfig(ctx, h.WithInput(text), "--no-includes", "--file", "-")
}

func listConfig(ctx context.Context, r Repo, source ...string) (Config, error) {
	entries, err := r.Fields(ctx, slices.Concat([]string{"config", "--list", "-z"}, source)...)
	config := make(Config, len(entries))
	for i, entry := range entries {
		config[i] = parseEntry(entry)
	}
	return config, err
}

func parseEntry(entry string) [2]string {
	key, value, hasValue := strings.Cut(entry, "\n")
	if !hasValue {
		value = "true"
	}
	return [2]string{key, value}
}

// Get returns a key's last value, or "".
func (c Config) Get(key string) string {
	for _, setting := range slices.Backward(c) {
		if setting[0] == key {
			return setting[1]
		}
	}
	return ""
}

// Own is Get for a key that berth overrides: the value that holds for the user's own git.
func (c Config) Own(key string) string {
	return slices.DeleteFunc(slices.Clone(c), func(setting [2]string) bool {
		return strings.EqualFold(setting[0], "core.hooksPath") && setting[1] == os.DevNull
	}).Get(key)
}

// Bool reads a key as git does.
func (c Config) Bool(key string) bool {
	return slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(c.Get(key)))
}

// SplitKey takes a key apart. The subsection may hold dots, or be "".
func SplitKey(key string) (section, subsection, name string) {
	section, rest, _ := strings.Cut(key, ".")
	if i := strings.LastIndex(rest, "."); i >= 0 {
		return section, rest[:i], rest[i+1:]
	}
	return section, "", rest
}

// Subsections lists the names that appear under a section.
func (c Config) Subsections(wanted string) (names []string) {
	for _, setting := range c {
		if section, name, _ := SplitKey(setting[0]); section == wanted && name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

func (c Config) hasIncludes() bool {
	return slices.ContainsFunc(c, func(setting [2]string) bool {
		return setting[0] == "include.path" || strings.HasPrefix(setting[0], "includeif.")
	})
}

func (c Config) hasLFSPrograms() bool {
	return slices.ContainsFunc(c, func(setting [2]string) bool {
		return strings.HasPrefix(setting[0], "lfs.extension.") || strings.HasPrefix(setting[0], "lfs.customtransfer.")
	})
}

var configEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// String is the settings as a config file.
func (c Config) String() string {
	var text strings.Builder
	last := ""
	for _, setting := range c {
		header, subsection, name := SplitKey(setting[0])
		if subsection != "" {
			header += ` "` + configEscapes.Replace(subsection) + `"`
		}
		if header != last {
			fmt.Fprintf(&text, "[%s]\n", header)
		}
		fmt.Fprintf(&text, "\t%s = \"%s\"\n", name, configEscapes.Replace(setting[1]))
		last = header
	}
	return text.String()
}

// AddSection appends settings, all of one section, to the repository's config.
func (h *Host) AddSection(ctx context.Context, settings Config) error {
	return h.editConfig(ctx, func(old []byte) ([]byte, error) {
		// A file that lacks a final newline is given one, which RemoveSection cannot tell from the user's.
		if len(old) > 0 && !bytes.HasSuffix(old, []byte("\n")) {
			old = append(old, '\n')
		}
		return append(old, settings.String()...), nil
	})
}

// RemoveSection removes a section from the repository's config, if it is there.
func (h *Host) RemoveSection(ctx context.Context, section string) error {
	return h.editConfig(ctx, func(old []byte) ([]byte, error) {
		// The copy is outside the repository, where a killed host would leave it for good.
		dir, err := os.MkdirTemp("", "berth-config-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		scratch := filepath.Join(dir, "config")
		if err := os.WriteFile(scratch, old, 0o600); err != nil {
			return nil, err
		}
		if err := h.Run(ctx, "config", "--file", scratch, "--remove-section", section); err != nil {
			if strings.Contains(err.Error(), "no such section") {
				return old, nil
			}
			return nil, err
		}
		return os.ReadFile(scratch)
	})
}

// lockTimeout is how long another git may hold the config's lock.
const lockTimeout = 3 * time.Second

// lockMark begins the target of the link that is berth's lock. Git takes it for any
// other lock, and the pid after it tells one that a killed berth left.
const lockMark = "held-by-berth-"

func clearDeadLock(dir string) {
	lock := filepath.Join(dir, "config.lock")
	target, _ := os.Readlink(lock) // empty unless it is berth's
	if digits, ok := strings.CutPrefix(target, lockMark); ok {
		if pid, err := strconv.Atoi(digits); err == nil && hasEnded(pid) {
			_ = os.Remove(lock)
		}
	}
}

// hasEnded also holds, on Linux, for a process that its parent has not reaped yet.
func hasEnded(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // empty if it has gone, and on other systems
	return bytes.Contains(status, []byte("\nState:\tZ")) || errors.Is(syscall.Kill(pid, 0), syscall.ESRCH)
}

// configEditors holds a *sync.Mutex for each repository. berth's own edits take turns, or each would make all others start again.
var configEditors sync.Map

// editConfig works the edit out first, so that the lock is held for one write only.
func (h *Host) editConfig(ctx context.Context, edit func(old []byte) ([]byte, error)) error {
	turn, _ := configEditors.LoadOrStore(h.Dir, &sync.Mutex{})
	turn.(*sync.Mutex).Lock()
	defer turn.(*sync.Mutex).Unlock()
	path := filepath.Join(h.Dir, "config")
	for deadline := time.Now().Add(lockTimeout); ; time.Sleep(5 * time.Millisecond) {
		clearDeadLock(h.Dir)
		old, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		edited, err := edit(slices.Clone(old))
		if err != nil || bytes.Equal(edited, old) {
			return err
		}
		if err = rewrite(path, old, edited); !errors.Is(err, os.ErrExist) {
			return err
		}
		if time.Now().After(deadline) || ctx.Err() != nil {
			return fmt.Errorf("lock the repository's config: another git holds %s.lock", path)
		}
	}
}

// rewrite takes git's lock, but writes the file in place: replacing it, as git does, would lift the
// read-only mount that guards it in a shared sandbox, and stop one that cannot get it back.
// It returns os.ErrExist if another got there first.
func rewrite(path string, old, edited []byte) error {
	err := os.Symlink(lockMark+strconv.Itoa(os.Getpid()), path+".lock")
	if err != nil && !errors.Is(err, os.ErrExist) {
		// The file system has no links.
		var lock *os.File
		if lock, err = os.OpenFile(path+".lock", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_ = lock.Close()
		}
	}
	if err != nil {
		return err
	}
	defer os.Remove(path + ".lock")
	if now, err := os.ReadFile(path); err != nil || !bytes.Equal(now, old) {
		return cmp.Or(err, os.ErrExist)
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// With the padding, the file is valid after the one write, whatever comes next.
	_, err = file.Write(append(edited, bytes.Repeat([]byte("\n"), max(0, len(old)-len(edited)))...))
	return errors.Join(err, file.Truncate(int64(len(edited))), file.Close())
}

// RuleFiles are those of a git directory that say which files are ignored, and which have a filter.
var RuleFiles = []string{"info/exclude", "info/attributes"}
