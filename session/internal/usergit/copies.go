package usergit

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
)

// Digests has those of each hook and file of rules that a sandbox has been given, the latest last, since a rewind brings an earlier
// one back. "" stands for a removal. A key is the repository's number and a path in it, which also holds in a fork.
type Digests map[string][]string

// maxDigests bounds those of one file.
const maxDigests = 16

func (d Digests) last(key string) string {
	if all := d[key]; len(all) > 0 {
		return all[len(all)-1]
	}
	return ""
}

func (d Digests) add(key, digest string) {
	all := append(slices.DeleteFunc(slices.Clone(d[key]), func(old string) bool { return old == digest }), digest)
	d[key] = all[max(0, len(all)-maxDigests):]
}

// Update is what brings the files outside Dir up to date.
type Update struct {
	Files Files
	// Outdated are to be removed first.
	Outdated []string
	// Untracked are those of Files that lie in a work tree, relative to it.
	Untracked []string
	// Given is what the sandbox will then have been given.
	Given Digests
	// kept are the copies that the user has changed, and the sandbox too.
	kept []string
}

func (f File) digest() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%t\x00%s\x00%s", f.Executable, f.Link, f.Content))
	return fmt.Sprintf("%x", sum[:12])
}

// PlanUpdate finds the hooks, rules and includes that the sandbox lacks, and the copies whose originals have changed or gone.
// A copy that the sandbox has changed or committed is its own, and stays.
func (s *Setup) PlanUpdate(ctx context.Context) (Update, error) {
	u, err := s.planCopies(ctx)
	if len(s.unfollowed) > 0 {
		s.Caller.Warn(unfollowedDetail(s.unfollowed...))
	}
	maps.Copy(u.Files, s.MissingInHome(ctx))
	// The user's own .gitconfig may have been copied over berth's.
	if text, ok := s.lacks(ctx, ".gitconfig", globalConfig); ok {
		u.Files[inHome(".gitconfig")] = textFile(text + "\n" + Preamble.String())
	}
	if err != nil {
		return u, err
	}
	return u, ctx.Err()
}

func (s *Setup) planCopies(ctx context.Context) (Update, error) {
	u := Update{Files: Files{}, Given: Digests{}}
	maps.Copy(u.Given, s.Given)
	for i := range s.Repos {
		if err := s.planCopiesOf(ctx, i, &u); err != nil {
			return u, err
		}
	}
	return u, nil
}

func (s *Setup) planCopiesOf(ctx context.Context, i int, u *Update) error {
	if s.Shared {
		return nil
	}
	r, prefix := s.Repos[i], fmt.Sprint(i, "/")
	wanted, tracked := s.wantedCopies(ctx, i)
	names := slices.Collect(maps.Keys(wanted))
	for key := range s.Given {
		if name, isOwn := strings.CutPrefix(key, prefix); isOwn && !tracked[name] {
			names = append(names, name)
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		key, inside, inTree := prefix+name, r.insidePath(name), !strings.HasPrefix(name, ".git/")
		file, isWanted := wanted[name]
		want := ""
		if isWanted {
			want = file.digest()
		}
		has, err := s.digestInside(ctx, inside)
		switch {
		case err != nil:
			return err
		// In a work tree, the user may have their file from the sandbox.
		case has == want && inTree && s.Given[key] == nil:
			continue
		case has == want:
			u.Given.add(key, want)
			continue
		case has == "":
		case !slices.Contains(s.Given[key], has) || inTree && s.tracksInside(ctx, r, name):
			if want != s.Given.last(key) {
				u.kept = append(u.kept, inside)
			}
			continue
		default:
			u.Outdated = append(u.Outdated, inside)
		}
		u.Given.add(key, want)
		if isWanted {
			u.Files[inside] = file
		}
		if isWanted && inTree {
			u.Untracked = append(u.Untracked, name)
		}
	}
	return nil
}

// tracksInside is true if git cannot say.
func (s *Setup) tracksInside(ctx context.Context, r Repo, name string) bool {
	names, err := git.Inside(s.Guest, r.InsideTree).Literal().Fields(ctx, "ls-files", "-z", "--cached", "--", name)
	return err != nil || len(names) > 0
}

// wantedCopies returns the hooks and rules of the i-th repository, by their paths in it as if it had a directory .git.
// A tracked hook is left to the commit that the sandbox is at.
func (s *Setup) wantedCopies(ctx context.Context, i int) (wanted Files, tracked map[string]bool) {
	r, wanted := s.Repos[i], Files{}
	var inTree []string
	for inside, file := range s.hookFiles(i) {
		name := strings.TrimPrefix(inside, r.InsideTree+"/")
		target, leadsIntoTree := r.below(file.source)
		if !backends.Within(inside, r.InsideGitDir) {
			inTree = append(inTree, name)
		} else if name = ".git" + inside[len(r.InsideGitDir):]; leadsIntoTree && s.hasOwn(ctx, r, target) {
			file.File = File{Link: s.relocate(file.source)}
		}
		wanted[name] = file.File
	}
	for _, name := range git.RuleFiles {
		if file, ok := s.read(s.resolve(filepath.Join(r.Host.Dir, name))); ok && len(file.Content) > 0 {
			wanted[".git/"+name] = File{Content: file.Content}
		}
	}
	if len(inTree) > 0 {
		tracked = r.tracked(ctx, inTree...)
	}
	maps.DeleteFunc(wanted, func(name string, _ File) bool { return tracked[name] })
	return wanted, tracked
}

// hasOwn reports whether a sandbox has a file of the work tree, or will get it from set-up.
func (s *Setup) hasOwn(ctx context.Context, r Repo, name string) bool {
	return installed().MatchString(name) || s.exists(ctx, path.Join(r.InsideTree, name))
}

func (r Repo) insidePath(name string) string {
	if below, inGitDir := strings.CutPrefix(name, ".git/"); inGitDir {
		return path.Join(r.InsideGitDir, below)
	}
	return path.Join(r.InsideTree, name)
}

// digestInside is "" if the sandbox has nothing at the path.
func (s *Setup) digestInside(ctx context.Context, name string) (string, error) {
	info, err := s.Guest.Stat(ctx, name)
	switch {
	case protocol.IsKind(err, protocol.KindNotFound):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("look at %s: %w", name, err)
	case info.Type == protocol.FileSymlink:
		return File{Link: info.Target}.digest(), nil
	}
	read, _ := s.Guest.Read(ctx, name, 0, maxFile) // what cannot be read is not berth's
	return File{Content: read.Data, Executable: info.Mode&0o111 != 0}.digest(), nil
}

// compareCopies finds the hooks and rules that the user has changed since the sandbox got them.
func (s *Setup) compareCopies(ctx context.Context) error {
	u, err := s.planCopies(ctx)
	changed := u.Outdated
	for name := range u.Files {
		// compareHooks names a hook that is missing.
		if path.Base(path.Dir(name)) == "info" && !slices.Contains(changed, name) {
			changed = append(changed, name)
		}
	}
	for i, name := range changed {
		changed[i] = path.Join(path.Base(path.Dir(name)), path.Base(name))
	}
	slices.Sort(changed)
	if len(changed) > 0 {
		s.leaveOut("git settings", "you have changed "+fileset.Summary(changed)+" since the sandbox got yours", s.recreateHint())
	}
	for _, name := range u.kept {
		s.leaveOut("git settings", "the sandbox has a "+name+" of its own", "to have yours, delete it inside and run `"+s.recreateHint()+"`")
	}
	return err
}
