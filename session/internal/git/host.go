package git

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// keptVariables are the only ones of git's own that the caller passes on.
var keptVariables = []string{
	"GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM",
	"GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL",
}

// Essentials is the part of an environment that host git needs when no caller is there. It holds no secret.
func Essentials(env protocol.Env) protocol.Env {
	return slices.DeleteFunc(slices.Clone(env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name != "PATH" && name != "HOME" && name != "XDG_CONFIG_HOME" && !slices.Contains(keptVariables, name)
	})
}

// disarmed turns off every way in which git would start a program because of what a repository holds.
var disarmed = [][2]string{
	{"core.hooksPath", os.DevNull}, {"core.fsmonitor", "false"}, {"core.alternateRefsCommand", "true"},
	{"submodule.recurse", "false"}, {"diff.ignoreSubmodules", "dirty"}, {"status.submoduleSummary", "false"},
	{"gc.auto", "0"}, {"maintenance.auto", "false"}, {"log.showSignature", "false"}, {"merge.verifySignatures", "false"},
	{"protocol.ext.allow", "never"},
}

// plainChanges keeps git from marking the files that it checks out as unchanged for good, which would hide every edit.
var plainChanges = [][2]string{{"core.ignoreStat", "false"}}

// refLockTimeout, in milliseconds, is the wait for a lock that covers all of a repository's refs. Sandboxes that are made or
// removed together queue for it, for longer than the second or less that git waits by itself. It is well below the
// two minutes that a step may take, so that the error for a stale lock is git's, which names the file.
const refLockTimeout = "30000"

var refLockTimeouts = [][2]string{{"core.packedRefsTimeout", refLockTimeout}, {"reftable.lockTimeout", refLockTimeout}}

// Host is a repository on the host. As a Repo it has no work tree.
type Host struct {
	Repo
	// Dir is the common directory: what all of its worktrees share.
	Dir    string
	Config Config
	// Settings are the same, with where each comes from.
	Settings Settings
	// LFS says that git-lfs is installed, and so is the one filter that runs.
	LFS bool

	program string
	env     protocol.Env
	umask   *uint32
	// scratch is the directory for temporary indexes. Only an overlay has one.
	scratch string
}

// Open prepares to run the caller's git on the repository whose common directory is dir.
func Open(ctx context.Context, caller backends.Caller, dir string) (*Host, error) {
	if err := checkNotRedirected(dir, caller.Untrusted); err != nil {
		return nil, err
	}
	program, err := caller.LookPath("git")
	if err != nil {
		return nil, err
	}
	clearDeadLock(dir)
	h := &Host{Dir: dir, program: program, umask: caller.Umask}
	h.env = slices.DeleteFunc(caller.Env.With("PATH="+caller.SafePath()), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return strings.HasPrefix(name, "GIT_") && !slices.Contains(keptVariables, name)
	})
	// Fetching a missing object obeys the repository's config, as does git-lfs.
	exposed := backends.WithinAny(dir, caller.Untrusted)
	if exposed {
		h.env = append(h.env, "GIT_NO_LAZY_FETCH=1", "GIT_ALLOW_PROTOCOL=")
	}
	if h.Settings, err = readSettings(ctx, h.armed(dir, "")); err != nil {
		return nil, err
	}
	h.Config = h.Settings.Config()
	_, err = caller.LookPath("git-lfs")
	h.LFS = err == nil && (!exposed || !h.Config.hasLFSPrograms())
	h.Repo = h.At(dir, "")
	return h, nil
}

// checkNotRedirected stops at metadata that would send git to a directory of a sandbox's choosing.
func checkNotRedirected(dir string, untrusted []string) error {
	refuse := func(what string) error {
		return protocol.Errorf(protocol.KindRefused, "the repository %s has been redirected: %s", dir, what).
			WithHint("a sandbox may have done that; undo it before you run git there")
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return protocol.Errorf(protocol.KindNotFound, "the repository %s is gone", dir)
	}
	if resolved != dir {
		return refuse("it has become a link to " + resolved)
	}
	if _, err := os.Lstat(filepath.Join(dir, "commondir")); err == nil {
		return refuse("it has a file named commondir")
	}
	for _, name := range []string{"objects", "objects/pack", "refs", "refs/heads", "packed-refs", "logs", "worktrees", "config", "lfs"} {
		if target, err := os.Readlink(filepath.Join(dir, name)); err == nil && backends.WithinAny(dir, untrusted) {
			return refuse(name + " is a link to " + target)
		}
	}
	return nil
}

// CheckOwner refuses a work tree that the user's own git refuses, since it belongs to someone else and no safe.directory names it.
// Git makes that check only where it finds a repository by itself, which berth never lets it do otherwise.
func (h *Host) CheckOwner(ctx context.Context, caller backends.Caller, tree, gitDir string) error {
	isForeign := func(name string) bool {
		info, err := os.Lstat(name)
		return err == nil && int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid()
	}
	if !slices.ContainsFunc([]string{tree, filepath.Join(tree, ".git"), gitDir}, isForeign) {
		return nil
	}
	err := h.runIn(tree, userEnv(caller)).Run(ctx, "rev-parse", "--git-dir")
	if err != nil && strings.Contains(err.Error(), "safe.directory") {
		return protocol.Errorf(protocol.KindRefused, "%s belongs to another user, so your git refuses it, and so does berth", tree).
			WithHint("if you trust that user, run `git config --global --add safe.directory %s`", backends.ShellQuote(tree))
	}
	return err
}

// namedPrograms are the settings that start a program under a name of the user's choosing, by section and last part,
// each with a value that turns it off. An empty event takes a hook off every event.
var namedPrograms = map[[2]string]string{
	{"hook", "event"}:   "",
	{"filter", "clean"}: "", {"filter", "smudge"}: "", {"filter", "process"}: "", {"filter", "required"}: "false",
	{"merge", "driver"}: "git merge-file --marker-size %L %A %O %B",
}

// overrides returns berth's own settings, and those that turn off the programs that config names.
// They go in the environment, where they beat every config file and need no quoting.
func (h *Host) overrides(config Config) []string {
	settings := slices.Concat(disarmed, plainChanges, refLockTimeouts)
	for _, setting := range config {
		section, _, name := SplitKey(setting[0])
		if off, found := namedPrograms[[2]string{section, name}]; found {
			settings = append(settings, [2]string{setting[0], off})
		}
	}
	if h.LFS {
		settings = append(settings, LFSFilter...)
	}
	env := []string{fmt.Sprint("GIT_CONFIG_COUNT=", len(settings))}
	for i, setting := range settings {
		env = append(env, fmt.Sprintf("GIT_CONFIG_KEY_%d=%s", i, setting[0]), fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s", i, setting[1]))
	}
	return env
}

// LFSFilter is the config that `git lfs install` writes. With the last setting, a file that cannot be downloaded stays a pointer.
var LFSFilter = [][2]string{
	{"filter.lfs.clean", "git-lfs clean -- %f"}, {"filter.lfs.smudge", "git-lfs smudge -- %f"},
	{"filter.lfs.process", "git-lfs filter-process"}, {"filter.lfs.required", "true"}, {"lfs.skipDownloadErrors", "true"},
}

// Worktree is At for a worktree that berth did not make. That may have config of its own, which is returned.
func (h *Host) Worktree(ctx context.Context, gitDir, tree string) (Repo, Config, error) {
	if gitDir == h.Dir {
		return h.At(gitDir, tree), h.Config, nil
	}
	config, err := ReadConfig(ctx, h.armed(gitDir, tree))
	return h.disarm(gitDir, tree, config), config, err
}

// At runs git on one worktree of the repository. Its directories are named
// outright, so git follows no pointer file to find them. tree may be "".
func (h *Host) At(gitDir, tree string) Repo { return h.disarm(gitDir, tree, h.Config) }

// disarm runs git with the programs of config turned off. If that config may not be all that holds for a command,
// it is read again before each: an include can depend on the worktree or its branch, or name a file that a merge writes.
func (h *Host) disarm(gitDir, tree string, config Config) Repo {
	armed, known := h.armed(gitDir, tree), h.overrides(config)
	mayDiffer := config.hasIncludes() || gitDir != h.Dir && config.Bool("extensions.worktreeconfig")
	return Repo{start: func(ctx context.Context, c command) (int, error) {
		overrides := known
		if mayDiffer {
			present, err := ReadConfig(ctx, armed.WithEnv(c.env...))
			if err != nil {
				return 0, err
			}
			overrides = h.overrides(present)
		}
		c.env = c.env.With(overrides...)
		return armed.start(ctx, c)
	}}
}

// armed runs git with its config as it is. That is safe only for reading the config.
func (h *Host) armed(gitDir, tree string) Repo {
	dir, env := h.Dir, h.env.With("GIT_DIR="+gitDir, "GIT_COMMON_DIR="+h.Dir)
	if tree != "" {
		dir, env = tree, append(env, "GIT_WORK_TREE="+tree)
	}
	return h.runIn(dir, env)
}

func (h *Host) runIn(dir string, env protocol.Env) Repo {
	return Repo{start: func(ctx context.Context, c command) (int, error) {
		args := withUmask(h.umask, append([]string{h.program}, c.args...))
		cmd := exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = dir, env.With(c.env...), c.stdin, c.stdout, c.stderr
		// SIGTERM lets git remove its lock files.
		cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, 5*time.Second
		err := cmd.Run()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && ctx.Err() == nil {
			return exit.ExitCode(), nil
		}
		if err != nil && ctx.Err() != nil {
			err = ctx.Err()
		}
		return 0, err
	}}
}

// withUmask returns a command that runs args under a umask, which a child process can only be given by a program before it.
func withUmask(umask *uint32, args []string) []string {
	if umask == nil || int(*umask) == hostUmask {
		return args
	}
	return append([]string{"/bin/sh", "-c", fmt.Sprintf(`umask %03o && exec "$@"`, *umask), "sh"}, args...)
}

// hostUmask is read while no other goroutine runs, since reading it means setting it.
var hostUmask = syscall.Umask(0o077)

func init() { syscall.Umask(hostUmask) }

// Umask returns the one under which files are made for the caller.
func (h *Host) Umask() uint32 { return *cmp.Or(h.umask, new(uint32(hostUmask))) }

// AsUser runs git in a directory as the caller would: with their hooks, their credentials and all their variables. Git finds the
// repository by itself, since a hook would inherit GIT_DIR. No sandbox may be able to write that directory, or the repository's config.
func (h *Host) AsUser(caller backends.Caller, dir string) Repo {
	// A hook may run the project's tests, which should not meet the locale and the options that berth reads git's output with.
	return h.runIn(dir, userEnv(caller)).WithEnv("LC_ALL="+caller.Env.Get("LC_ALL"), "GIT_OPTIONAL_LOCKS=1")
}

// EnvForTool is the environment of a program of the user's that looks at the repository with git. That git is disarmed.
func (h *Host) EnvForTool(caller backends.Caller, gitDir, tree string) protocol.Env {
	env := userEnv(caller).With("GIT_DIR="+gitDir, "GIT_OPTIONAL_LOCKS=0").With(h.overrides(h.Config)...)
	if tree != "" {
		env = env.With("GIT_WORK_TREE=" + tree)
	}
	return env
}

// userEnv is the caller's environment with a safe PATH, and without what ties git to the repository that they were in.
func userEnv(caller backends.Caller) protocol.Env {
	local := strings.Fields(`GIT_DIR GIT_WORK_TREE GIT_COMMON_DIR GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES
		GIT_PREFIX GIT_NAMESPACE`)
	return slices.DeleteFunc(caller.Env.With("PATH="+caller.SafePath()), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(local, name)
	})
}
