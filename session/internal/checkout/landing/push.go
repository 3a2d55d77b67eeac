package landing

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Pushed is what berth has pushed to one branch of a remote.
type Pushed struct {
	Remote string `json:"remote"`
	Branch string `json:"branch"`
	// Tips are the commit of the last push, and that of one which has begun.
	Tips []string `json:"tips"`
	// Foreign is the last commit there that berth did not push. It must stay on the branch.
	Foreign string `json:"foreign,omitempty"`
}

// Remote is one of the user's, reached as they would reach it.
type Remote struct {
	Name string
	// URL is as the config has it.
	URL string
	// Dir is where the user's hooks and programs run, and GitDir the git directory that goes with it.
	Dir, GitDir string

	to     Destination
	git    git.Repo
	pushTo string
	warn   func(string)
}

// Remotes lists those that are not sandboxes.
func (d Destination) Remotes() []string {
	names := slices.Compact(slices.Sorted(slices.Values(d.Config.Subsections("remote"))))
	return slices.DeleteFunc(names, func(name string) bool {
		return d.Config.Get("remote."+name+".url") == "" || strings.HasPrefix(name, "berth-") && d.Config.Get("remote."+name+".uploadpack") != ""
	})
}

// ChooseRemote returns the wanted one, or else the one that git would push the target to.
func (d Destination) ChooseRemote(wanted, target string) (string, error) {
	names := d.Remotes()
	choices := []string{d.Config.Get("branch." + target + ".pushremote"), d.Config.Get("remote.pushdefault"),
		d.Config.Get("branch." + target + ".remote"), "origin"}
	if wanted != "" {
		choices = []string{wanted}
	} else if len(names) == 1 {
		choices = append(choices, names[0])
	}
	for _, name := range choices {
		if slices.Contains(names, name) {
			return name, nil
		}
	}
	if len(names) == 0 {
		return "", protocol.Errorf(protocol.KindNotFound, "the project has no remote to push to").WithHint("add one with git remote add")
	}
	return "", protocol.Errorf(protocol.KindNotFound, "the project has no remote %s", cmp.Or(wanted, "origin")).
		WithHint("--remote takes one of %s", strings.Join(names, ", "))
}

// OpenRemote prepares to reach a remote. The user's hooks run in their own tree. If a sandbox can write that, they
// run in a copy of the commit safe instead, since a hook may well call the project's scripts. The caller must call Close.
func (d Destination) OpenRemote(ctx context.Context, caller backends.Caller, name, safe string) (r *Remote, err error) {
	r = &Remote{Name: name, URL: d.Config.Get("remote." + name + ".url"), to: d, Dir: d.Tree, GitDir: project.At(d.Tree).GitDir}
	switch {
	case r.GitDir == "" || d.Tree == d.Dir:
		r.Dir, r.GitDir = "", d.Dir
	case !caller.Trusts(d.Tree) || slices.ContainsFunc(caller.Untrusted, func(dir string) bool { return backends.Within(dir, d.Tree) }):
		if err := r.copyTree(ctx, caller, safe); err != nil {
			r.Close()
			return nil, err
		}
	}
	r.git, r.warn = d.AsUser(caller, cmp.Or(r.Dir, d.Dir)), caller.Warn
	if r.Dir != d.Tree && r.Dir != "" {
		if err := r.carryConfig(ctx, caller); err != nil {
			r.Close()
			return nil, err
		}
	}
	if r.pushTo, err = r.git.Line(ctx, "remote", "get-url", "--push", "--", name); err != nil {
		r.Close()
		return nil, err
	}
	// A repository on this machine runs its hooks here.
	if dir := r.localPath(); dir != "" {
		if fileset.Exists(dir) && !caller.Trusts(dir) {
			r.Close()
			return nil, protocol.Errorf(protocol.KindRefused, "a sandbox can write the remote %s, at %s, and so could choose its hooks", name, dir)
		}
		if r.Dir != d.Tree && r.Dir != "" && dir != r.pushTo {
			r.git = r.git.WithConfig("url." + dir + ".insteadOf=" + r.pushTo) // a relative path starts at the real tree
		}
	}
	return r, nil
}

// localPath returns the directory that the remote is, or "" if it is on another machine.
func (r *Remote) localPath() string {
	if parsed, err := url.Parse(r.pushTo); err == nil && parsed.Scheme == "file" {
		return parsed.Path
	}
	if host, _, found := strings.Cut(r.pushTo, ":"); found && !strings.Contains(host, "/") {
		return ""
	}
	if filepath.IsAbs(r.pushTo) {
		return r.pushTo
	}
	return filepath.Join(cmp.Or(r.to.Tree, r.to.Dir), r.pushTo)
}

func (r *Remote) copyDir() string { return filepath.Join(r.to.OwnDir, "push") }

// copyTree makes that copy. It stays empty if there is no hook to run.
func (r *Remote) copyTree(ctx context.Context, caller backends.Caller, safe string) error {
	d := r.to
	r.Dir = filepath.Join(r.copyDir(), "tree")
	// The copy is a work tree of the repository with an index and a HEAD of its own, of which the repository knows nothing.
	gitDir := filepath.Join(r.Dir, ".git")
	if err := errors.Join(
		backends.RemoveTree(r.copyDir()), os.MkdirAll(gitDir, 0o700),
		os.WriteFile(gitDir+"/commondir", []byte(d.Dir+"\n"), 0o600),
		os.WriteFile(gitDir+"/HEAD", []byte(cmp.Or(safe, "ref: refs/heads/berth-none")+"\n"), 0o600),
	); err != nil {
		return err
	}
	hooks := strings.Replace(d.Config.Own("core.hookspath"), "~/", caller.Env.Get("HOME")+"/", 1)
	own := filepath.Join(cmp.Or(hooks, filepath.Join(d.Dir, "hooks")), "pre-push")
	copied := own
	if !filepath.IsAbs(own) {
		own, copied = filepath.Join(d.Tree, own), filepath.Join(r.Dir, own)
	}
	if safe != "" && (hooks != "" || fileset.Exists(own) || len(d.Config.Subsections("hook")) > 0) {
		repo := d.At(gitDir, r.Dir).WithConfig("core.sparseCheckout=false")
		if err := repo.WithEnv("GIT_LFS_SKIP_SMUDGE=1").Run(ctx, "read-tree", "--reset", "-u", safe); err != nil {
			return err
		}
	}
	if stub := filepath.Join(".husky", "_", "pre-push"); strings.HasSuffix(own, "/"+stub) && copied != own && fileset.Exists(own) {
		if err := r.writeHuskyStub(copied); err != nil {
			return err
		}
		// The stub is generated, and only calls the hook in the directory above.
		own, copied = filepath.Join(own, "../../pre-push"), filepath.Join(copied, "../../pre-push")
	}
	// The guard keeps a sandbox from the repository's own hooks, but not from what a link among them leads to.
	resolved, err := filepath.EvalSymlinks(copied)
	isSafe := err == nil && (caller.Trusts(copied) || resolved == copied && filepath.Dir(copied) == filepath.Join(d.Dir, "hooks"))
	if !isSafe && (err == nil || fileset.Exists(own)) {
		return protocol.Errorf(protocol.KindRefused, "a sandbox can write your hook %s, and no commit of yours has a copy of it", own).
			WithHint("look at it and push with git, or remove the sandboxes that share this tree")
	}
	return nil
}

// huskyStub does what husky's own does, which no commit holds.
const huskyStub = `#!/bin/sh
hook="${0%/*}/../pre-push"
[ -f "$hook" ] && [ "${HUSKY-}" != 0 ] || exit 0
exec sh -e "$hook" "$@"
`

func (r *Remote) writeHuskyStub(file string) error {
	root, err := os.OpenRoot(r.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	name := strings.TrimPrefix(file, r.Dir+"/")
	return errors.Join(root.MkdirAll(filepath.Dir(name), 0o700), root.WriteFile(name, []byte(huskyStub), 0o700))
}

// carryConfig gives the copy the settings that hold only in the user's own tree, such as those of an includeIf.
func (r *Remote) carryConfig(ctx context.Context, caller backends.Caller) error {
	own, err := git.ReadConfig(ctx, r.to.AsUser(caller, r.to.Dir).WithEnv("GIT_DIR="+r.GitDir))
	if err != nil {
		return err
	}
	copied, err := git.ReadConfig(ctx, r.git)
	for _, setting := range own {
		if !slices.Contains(copied, setting) {
			r.git = r.git.WithConfig(setting[0] + "=" + setting[1])
		}
	}
	return err
}

// Close deletes the copy.
func (r *Remote) Close() { _ = backends.RemoveTree(r.copyDir()) } // the next push tries again

// Tips returns the commits that the remote's branches are at now, by name.
func (r *Remote) Tips(ctx context.Context) (map[string]string, error) {
	out, err := r.git.Output(ctx, "ls-remote", "--heads", "--", r.pushTo)
	if failure, failed := errors.AsType[*git.Failure](err); failed {
		return nil, r.explain(failure.Stderr)
	}
	if err != nil {
		return nil, err
	}
	tips := map[string]string{}
	for line := range strings.Lines(out) {
		if id, ref, found := strings.Cut(strings.TrimSpace(line), "\t"); found && git.IsID(id) {
			tips[strings.TrimPrefix(ref, git.Heads)] = id
		}
	}
	return tips, nil
}

// Push moves a branch that must still be at old, or must not exist if that is "". own are local branches that may be at commit.
func (r *Remote) Push(ctx context.Context, branch, old, commit string, own ...string) error {
	source, remove := r.localBranch(ctx, commit, branch, own)
	defer remove()
	said, err := r.git.Transcript(ctx, "push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no",
		"--force-with-lease="+git.Heads+branch+":"+old, "--", r.Name, source+":"+git.Heads+branch)
	if strings.Contains(said, "(stale info)") {
		return protocol.Errorf(protocol.KindConflict, "%s has just moved on %s, and nothing was pushed", branch, r.Name).WithHint("try again")
	}
	if errors.As(err, new(*git.Failure)) {
		return r.explain(said)
	}
	for _, line := range r.lastLines(said) {
		// What is not git's own report comes from the hook or the server.
		if !strings.Contains(line, "\t"+source+":") && line != "Done" && !strings.HasPrefix(line, "To ") && strings.TrimSpace(line) != "remote:" {
			r.warn(line)
		}
	}
	return err
}

// localBranch returns the name to push a commit by. A hook expects a branch, so one is made for the moment if none is at that commit.
func (r *Remote) localBranch(ctx context.Context, commit, branch string, own []string) (source string, remove func()) {
	for _, name := range append([]string{branch}, own...) {
		if at, _ := r.to.Commit(ctx, git.Heads+name); name != "" && at == commit {
			return git.Heads + name, func() {}
		}
	}
	name, err := hostrepo.FreeBranch(ctx, r.to.Host, branch)
	made := git.Ref{Name: git.Heads + name, ID: commit}
	if err != nil || r.to.UpdateRefs(ctx, "push", git.Move(made.Name, "", commit)) != nil {
		return commit, func() {}
	}
	return made.Name, func() { _ = r.to.UpdateRefs(context.WithoutCancel(ctx), "push", git.Delete(made)) } // it does no harm if it stays
}

// maxDetails bounds the lines of git's output that are passed on.
const maxDetails = 20

func (r *Remote) lastLines(said string) []string {
	if strings.Contains(r.pushTo, "@") {
		said = strings.ReplaceAll(said, r.pushTo, r.Name) // such a URL may hold a token
	}
	lines := strings.FieldsFunc(said, func(r rune) bool { return r == '\n' || r == '\r' })
	return lines[max(0, len(lines)-maxDetails):]
}

func (r *Remote) explain(said string) error {
	explained := protocol.Errorf(protocol.KindFailed, "git could not push to %s", r.Name)
	explained.Details = r.lastLines(said)
	if strings.Contains(said, "terminal prompts disabled") || strings.Contains(said, "Permission denied (") {
		return explained.WithHint("berth cannot ask for a password, so set up a credential helper or an SSH agent")
	}
	return explained
}
