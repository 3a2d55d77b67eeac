package guard

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/watch"
)

const maxConfig = 16 << 20

// ReadConfig reads a config file of git's, through no link. A missing one is empty.
func ReadConfig(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxConfig+1))
	if len(text) > maxConfig {
		return "", fmt.Errorf("%s is larger than %d MiB", path, maxConfig>>20)
	}
	return string(text), err
}

// IsUnreadConfig reports whether the rule is for a config.worktree, and the extension with which git reads that is off.
func (r Rule) IsUnreadConfig() bool {
	// A submodule's config is beside it, and a linked worktree has its repository's.
	return filepath.Base(r.Path) == "config.worktree" && !r.Included &&
		!slices.ContainsFunc([]string{filepath.Dir(r.Path), r.Repo}, func(dir string) bool {
			text, _ := ReadConfig(filepath.Join(dir, "config")) // git cannot read it either
			return strings.Contains(strings.ToLower(text), "worktreeconfig")
		})
}

// storeFile matches a credential helper that keeps its passwords in a file of the user's choice.
var storeFile = lazy.Regexp(`^store\s+--file[=\s]\s*["']?([^"']+)`)

// NamedFiles returns the files that a config file includes, under any condition, and those in which it has git store credentials.
// Such a store is no config that git can parse, so a Config rule shows it as empty. tree is where git runs.
// A config that cannot be read or parsed names none.
func NamedFiles(ctx context.Context, caller backends.Caller, path, tree string) (files []string, err error) {
	text, _ := ReadConfig(path)
	if lower := strings.ToLower(text); !strings.Contains(lower, "include") && !strings.Contains(lower, "--file") {
		return nil, nil
	}
	config, err := git.ParseConfig(ctx, caller, text)
	if _, isMalformed := errors.AsType[*git.Failure](err); isMalformed {
		return nil, nil
	}
	add := func(dir, file string) {
		if rest, inHome := strings.CutPrefix(file, "~/"); inHome {
			dir, file = caller.Env.Get("HOME"), rest
		} else if filepath.IsAbs(file) {
			dir = ""
		}
		files = append(files, filepath.Join(dir, file))
	}
	for _, setting := range config {
		section, _, name := git.SplitKey(setting[0])
		if (section == "include" || section == "includeif") && name == "path" {
			add(filepath.Dir(path), setting[1])
		} else if store := storeFile().FindStringSubmatch(setting[1]); section == "credential" && store != nil {
			add(tree, store[1])
		}
	}
	return files, err
}

var (
	// secretKey matches the settings whose whole value is a credential, or a command that may quote one.
	secretKey = lazy.Regexp(`(?i)^credential\..*helper$|\.[^.]*(extraheader|token|pass|password|passwd|passphrase|secret|apikey|api-key)$`)
	// mayHoldSecret matches the text of every config with such a setting or URL, and spares most others a run of git.
	mayHoldSecret = lazy.Regexp(`(?i)credential|extraheader|token|pass|secret|api-?key|://\S*[@?]|\\\r?\n|proxy`)
	urlInText     = lazy.Regexp(`[a-zA-Z][a-zA-Z0-9+.-]*://[^\s"']+`)
)

// ConfigCover returns the mount for a Config rule whose file has that text, and the keys that lose a credential in it.
// It brings the rule's copy up to date, also one that is not needed any more, since that may still be mounted.
func (r Rule) ConfigCover(ctx context.Context, caller backends.Caller, text string) (_ backends.Cover, stripped []string, err error) {
	cover := backends.Cover{Target: r.Target, ReadOnly: true}
	if mayHoldSecret().MatchString(text) {
		config, err := git.ParseConfig(ctx, caller, text)
		switch _, isMalformed := errors.AsType[*git.Failure](err); {
		case isMalformed:
			// The user may be in the middle of an edit. Nothing tells what is secret in it, so the sandbox gets none of it.
			cover.Source, text = r.Source, ""
		case err != nil:
			return cover, nil, fmt.Errorf("look for credentials in %s: %w", r.Path, err)
		default:
			if config, stripped = withoutSecrets(config); len(stripped) > 0 {
				cover.Source, text = r.Source, config.String()
			}
		}
	}
	if old, err := os.ReadFile(r.Source); err != nil && cover.Source == "" || err == nil && string(old) == text {
		return cover, stripped, nil
	}
	// The file is written in place, since a new one would not be the one that is mounted.
	return cover, stripped, os.WriteFile(r.Source, []byte(text), 0o644)
}

// withoutSecrets also returns the keys that it has changed or left out.
func withoutSecrets(config git.Config) (clean git.Config, keys []string) {
	for _, setting := range config {
		section, subsection, name := git.SplitKey(setting[0])
		key, value := setting[0], urlInText().ReplaceAllStringFunc(setting[1], git.WithoutCredentials)
		if subsection != "" {
			key = section + "." + git.WithoutCredentials(subsection) + "." + name
		}
		// A proxy's address may lack a scheme.
		if name == "proxy" && !strings.Contains(value, "://") {
			value = value[strings.LastIndex(value, "@")+1:]
		}
		isSecret := secretKey().MatchString(key) && !isPlainWord(key, value)
		if !isSecret {
			clean = append(clean, [2]string{key, value})
		}
		if isSecret || [2]string{key, value} != setting {
			keys = append(keys, key)
		}
	}
	return clean, slices.Compact(keys)
}

// isPlainWord reports whether a value is empty, a truth value, or only the name of a credential helper.
func isPlainWord(key, value string) bool {
	return value == "" || value == "true" || value == "false" || strings.HasPrefix(key, "credential.") && !strings.ContainsAny(value, " !")
}

var (
	// harmlessKey matches what git and editors write in daily work, none of which can name a program.
	harmlessKey = lazy.Regexp(`^(user\.(name|email|signingkey)|(color|gui|advice|pull|push|fetch|init|rerere|gitflow)\..*|` +
		`branch\..*\.(merge|rebase|description|vscode-.*|g[hk]-.*|github-pr-.*)|` +
		`remote\..*\.(fetch|push|tagopt|gh-resolved|glab-resolved)|lfs\..*\.(access|locksverify)|core\.(autocrlf|eol))$`)
	// harmlessValue matches a switch or a number. For a pathKey that is the name of a file, which a sandbox could make.
	harmlessValue = lazy.Regexp(`^(true|false|[0-9]+)$`)
	pathKey       = lazy.Regexp(`(path|dir|file|\.worktree|url|remote|pushdefault|insteadof)$`)
	// placeKey matches the settings that say where git pushes. A path there would run the hooks of the repository at it.
	placeKey = lazy.Regexp(`^((remote|submodule)\..*\.(push)?url|branch\..*\.(push)?remote|remote\.pushdefault)$`)
	network  = lazy.Regexp(`^((https?|ssh|git)://|[\w.-]+@)\w`)
)

// RiskyChanges lists the keys whose new values could make the user's git run a program.
// isOwn picks the settings that berth itself has added.
func RiskyChanges(before, after git.Config, isOwn func(key, value string) bool) (keys []string) {
	known := map[[2]string]bool{}
	for _, setting := range before {
		known[setting] = true
	}
	remotes := append(after.Subsections("remote"), ".")
	for _, setting := range after {
		key, value := setting[0], setting[1]
		isSafePlace := placeKey().MatchString(key) && (network().MatchString(value) || slices.Contains(remotes, value))
		isSwitch := harmlessValue().MatchString(value) && !pathKey().MatchString(key)
		isWatched := key == "core.hookspath" && filepath.IsLocal(value) && watch.IsHooksDir(filepath.Clean(value))
		if !known[setting] && !harmlessKey().MatchString(key) && !isSwitch && !isSafePlace && !isWatched && !isOwn(key, value) {
			section, subsection, name := git.SplitKey(key)
			keys = append(keys, strings.Replace(section+"."+git.WithoutCredentials(subsection)+"."+name, "..", ".", 1))
		}
	}
	return slices.Compact(keys)
}
