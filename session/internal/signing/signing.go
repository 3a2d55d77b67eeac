// Package signing signs commits on the host, with the key and the program that the user's git config names.
package signing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// programs are the settings that name one, each with the value that holds without it. gpg.program is another name of the first.
var programs = git.Config{
	{"gpg.openpgp.program", "gpg"}, {"gpg.x509.program", "gpgsm"}, {"gpg.ssh.program", "ssh-keygen"}, {"gpg.ssh.defaultkeycommand", "false"},
}

// Signer signs as one user does in one repository.
type Signer struct {
	// pinned are the settings that were checked. They beat whatever the config has come to say since.
	pinned []string
	// public is the key of a user who signs by SSH, if it is known.
	public ssh.PublicKey
}

// New returns nil for a user who does not sign commits in that tree. checkConfig fails if a sandbox may have written the
// repository's own config.
func New(caller backends.Caller, tree string, settings git.Settings, checkConfig func() error) (*Signer, error) {
	config := settings.Config()
	if !config.Bool("commit.gpgsign") {
		off, _ := settings.Last("commit.gpgsign")
		if settings.Personal().Config().Bool("commit.gpgsign") && !isUsers(caller, off, checkConfig) {
			caller.Warn("nothing is signed, since commit.gpgSign is turned off in " + off.File + ", which a sandbox could have written")
		}
		return nil, nil
	}
	hostPath := func(value string) string {
		if rest, inHome := strings.CutPrefix(value, "~/"); inHome {
			return filepath.Join(caller.Env.Get("HOME"), rest)
		}
		return value
	}
	s, format, key := &Signer{}, cmp.Or(config.Get("gpg.format"), "openpgp"), config.Get("user.signingkey")
	for _, program := range programs {
		setting, isSet := settings.Last(program[0], strings.Replace(program[0], ".openpgp.", ".", 1))
		value := program[1]
		if isSet && strings.HasPrefix(program[0], "gpg."+format+".") {
			value = hostPath(setting.Value)
		} else {
			setting = git.Setting{Key: program[0]}
		}
		if err := checkProgram(caller, setting, value, checkConfig); err != nil {
			return nil, err
		}
		s.pinned = append(s.pinned, program[0]+"="+value)
	}
	if format == "ssh" && key != "" {
		file := hostPath(key)
		if !filepath.IsAbs(file) {
			file = filepath.Join(tree, file)
		}
		if _, err := os.Stat(file); err == nil {
			key = file
		}
		s.public = PublicKey(key, file)
	}
	s.pinned = append(s.pinned, "gpg.format="+format)
	// The identity and the key may come from a config that only the user's own tree includes.
	identity := git.Config{{"user.signingkey", key}, {"user.name", config.Get("user.name")}, {"user.email", config.Get("user.email")}}
	for _, setting := range identity {
		if setting[1] != "" {
			s.pinned = append(s.pinned, setting[0]+"="+setting[1])
		}
	}
	return s, nil
}

// checkProgram refuses a command that a sandbox could have named, or whose program or script it could have written.
func checkProgram(caller backends.Caller, setting git.Setting, command string, checkConfig func() error) error {
	const format = "berth does not sign with %s, since a sandbox could have written %s; nothing was changed"
	if !isUsers(caller, setting, checkConfig) {
		return protocol.Errorf(protocol.KindRefused, format, setting.Key, setting.File).
			WithHint("look at that setting, and move it to a config that no sandbox can write")
	}
	words := []string{command}
	if strings.HasSuffix(setting.Key, "command") {
		words = strings.Fields(strings.NewReplacer(`"`, " ", "'", " ", "~/", caller.Env.Get("HOME")+"/").Replace(command))
	}
	for _, word := range words {
		if place := exposedPlace(caller, word); place != "" {
			return protocol.Errorf(protocol.KindRefused, format, setting.Key, place).
				WithHint("name a program outside the project, by its full path")
		}
	}
	return nil
}

// isUsers reports whether no sandbox can have written a setting.
func isUsers(caller backends.Caller, setting git.Setting, checkConfig func() error) bool {
	return setting.File == "" || caller.Trusts(setting.File) || setting.Local && checkConfig() == nil
}

// exposedPlace returns a path at which a sandbox could put the program that a word names, or "".
func exposedPlace(caller backends.Caller, word string) string {
	if strings.Contains(word, "/") {
		if filepath.IsAbs(word) && isSafePlace(caller, word) {
			return ""
		}
		return word
	}
	// A directory that no sandbox can write may still hold a link into one that it can.
	found, _ := caller.LookPath(word) // without one, git tries every directory
	for _, dir := range filepath.SplitList(caller.SafePath()) {
		place := filepath.Join(dir, word)
		if place == found {
			break
		}
		if !isSafePlace(caller, place) {
			return place
		}
	}
	return ""
}

// isSafePlace reports whether no sandbox can write or create the file at an absolute path. For a file that is missing, that
// depends on the last part of the path which exists.
func isSafePlace(caller backends.Caller, file string) bool {
	if backends.WithinAny(filepath.Clean(file), caller.Untrusted) {
		return false
	}
	for file != "" {
		if _, err := os.Lstat(file); err == nil {
			break
		}
		file = file[:strings.LastIndex(file, "/")] // filepath.Dir would take a ".." back through a link
	}
	return caller.Trusts(cmp.Or(file, "/"))
}

// PublicKey returns the SSH key that a value of user.signingkey stands for, or nil. file is that value as a path.
func PublicKey(value, file string) ssh.PublicKey {
	for _, text := range []string{strings.TrimPrefix(value, "key::"), project.Read(file), project.Read(file + ".pub")} {
		if key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(text)); err == nil {
			return key
		}
	}
	private, err := ssh.ParsePrivateKey([]byte(project.Read(file)))
	if locked, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
		return locked.PublicKey
	}
	if err != nil {
		return nil
	}
	return private.PublicKey()
}

// NewCommit is git.Repo.NewCommit, with a signature unless s is nil.
func (s *Signer) NewCommit(ctx context.Context, repo git.Repo, tree, message string, parents ...string) (string, error) {
	if s == nil {
		return repo.NewCommit(ctx, tree, message, parents...)
	}
	return s.commit(ctx, repo, tree, message+"\n", parents)
}

func (s *Signer) commit(ctx context.Context, repo git.Repo, tree, message string, parents []string) (string, error) {
	args := []string{"commit-tree", "-S", tree}
	for _, parent := range parents {
		if parent != "" {
			args = append(args, "-p", parent)
		}
	}
	id, err := repo.WithConfig(s.pinned...).WithInput(message).ID(ctx, args...)
	if errors.As(err, new(*git.Failure)) {
		return "", protocol.Errorf(protocol.KindFailed, "your git could not sign a commit, and nothing was changed: %v", err).
			WithHint("berth cannot ask for a passphrase, so unlock the key in your SSH or GPG agent, and try again")
	}
	return id, err
}

// Copy is a commit, and the signed one that has taken its place.
type Copy struct {
	Of     string `json:"of"`
	Signed string `json:"signed"`
}

// History is a range of commits to be signed.
type History struct {
	Head string
	// Except are arguments of `git rev-list` for the history that others have, and that must therefore stay as it is.
	Except []string
	// Mixed are commits whose history others than the sandbox may have written. In it, a commit whose committer is not the user
	// stays as it is, and so do those that it builds on.
	Mixed []string
	// Landed is the last commit that has landed already, or "".
	Landed string
	// Earlier are copies that stand for their commits.
	Earlier []Copy
	// Scratch is a directory that no sandbox can write.
	Scratch string
}

// Result is what has become of a History.
type Result struct {
	Head string
	// Replaced counts the commits that have got signed copies, and Unsigned those that land without the user's signature.
	Replaced, Unsigned int
}

// maxVerified bounds the signatures that are checked only to be counted. Further commits count as unsigned.
const maxVerified = 100

// Sign returns a head whose commits have the same trees, messages, authors and dates, and the user's signature.
// A commit that has that already stays as it is, unless one before it has changed.
func (s *Signer) Sign(ctx context.Context, repo git.Repo, h History) (result Result, err error) {
	others, err := s.byOthers(ctx, repo, h)
	if err != nil {
		return result, err
	}
	out, err := listCommits(ctx, repo, append(others, h.Head), h.Except, "--topo-order", "--reverse", "--parents")
	if err != nil {
		return result, err
	}
	if result.Unsigned, err = s.countUnsigned(ctx, repo, h, out); err != nil {
		return result, err
	}
	copies := map[string]string{}
	for _, earlier := range h.Earlier {
		if has, _ := repo.Has(ctx, []string{earlier.Signed}); strings.Contains(out, earlier.Of) && len(has) > 0 {
			copies[earlier.Of] = earlier.Signed
		}
	}
	for _, ids := range needed(out, h.Head, copies) {
		id, parents := ids[0], slices.Clone(ids[1:])
		for i, parent := range parents {
			parents[i] = cmp.Or(copies[parent], parent)
		}
		object, err := repo.Output(ctx, "cat-file", "commit", id)
		if err != nil {
			return result, err
		}
		if slices.Equal(parents, ids[1:]) && s.isSigned(ctx, repo, id, object, h.Scratch) {
			continue
		}
		if copies[id], err = s.signCopy(ctx, repo, object, parents); err != nil {
			return result, err
		}
		result.Replaced++
	}
	result.Head = cmp.Or(copies[h.Head], h.Head)
	return result, nil
}

// listCommits runs `git rev-list` on revisions, of which there may be many, without the history that except names.
func listCommits(ctx context.Context, repo git.Repo, revisions, except []string, options ...string) (string, error) {
	args := slices.Concat([]string{"rev-list", "--ignore-missing"}, options, []string{"--stdin", "--not"}, except, []string{"--"})
	return repo.WithInput(strings.Join(revisions, "\n")+"\n").Output(ctx, args...)
}

// byOthers returns the commits of h.Mixed whose committer is not the user, each as ^ID.
func (s *Signer) byOthers(ctx context.Context, repo git.Repo, h History) (excluded []string, err error) {
	if len(h.Mixed) == 0 {
		return nil, nil
	}
	out, err := listCommits(ctx, repo, h.Mixed, h.Except, "--format=%H <%ce>")
	if err != nil || out == "" {
		return nil, err
	}
	user, err := repo.WithConfig(s.pinned...).Line(ctx, "var", "GIT_COMMITTER_IDENT")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(strings.ToLower(out)) {
		id, email, _ := strings.Cut(strings.TrimSpace(line), " ")
		if git.IsID(id) && !strings.Contains(strings.ToLower(user), email) {
			excluded = append(excluded, "^"+id)
		}
	}
	return excluded, nil
}

// countUnsigned counts the commits that land, are not in the listing of those to be signed, and lack the user's signature.
func (s *Signer) countUnsigned(ctx context.Context, repo git.Repo, h History, listing string) (count int, err error) {
	landing, err := listCommits(ctx, repo, []string{h.Head}, strings.Fields(h.Landed))
	if err != nil {
		return 0, err
	}
	listed := map[string]bool{}
	for line := range strings.Lines(listing) {
		listed[strings.Fields(line)[0]] = true
	}
	left := slices.DeleteFunc(strings.Fields(landing), func(id string) bool { return listed[id] })
	count = len(left)
	for _, id := range left[:min(len(left), maxVerified)] {
		object, err := repo.Output(ctx, "cat-file", "commit", id)
		if err != nil {
			return 0, err
		}
		if s.isSigned(ctx, repo, id, object, h.Scratch) {
			count--
		}
	}
	return count, nil
}

// needed returns the commits of a listing, each with its parents, to which head leads without passing one that has a copy.
func needed(listing, head string, copies map[string]string) (commits [][]string) {
	reached := map[string]bool{head: true}
	for _, line := range slices.Backward(strings.Split(listing, "\n")) {
		if ids := strings.Fields(line); len(ids) > 0 && reached[ids[0]] && copies[ids[0]] == "" {
			commits = append(commits, ids)
			for _, parent := range ids[1:] {
				reached[parent] = true
			}
		}
	}
	slices.Reverse(commits)
	return commits
}

// isSigned reports whether a commit has a good signature, by the user's SSH key or by a key in their key ring.
func (s *Signer) isSigned(ctx context.Context, repo git.Repo, id, object, scratch string) bool {
	if header, _, _ := strings.Cut(object, "\n\n"); !strings.Contains(header, "\ngpgsig") {
		return false
	}
	repo = repo.WithConfig(s.pinned...).WithConfig("gpg.ssh.program=ssh-keygen")
	if s.public != nil {
		signers := filepath.Join(scratch, "allowed_signers")
		if os.WriteFile(signers, append([]byte("user "), ssh.MarshalAuthorizedKey(s.public)...), 0o600) != nil {
			return false
		}
		repo = repo.WithConfig("gpg.ssh.allowedSignersFile=" + signers)
	}
	return repo.Run(ctx, "verify-commit", id) == nil
}

// signCopy makes the user the committer, as a rebase does, since a forge checks the key against that name.
func (s *Signer) signCopy(ctx context.Context, repo git.Repo, object string, parents []string) (string, error) {
	header, message, _ := strings.Cut(object, "\n\n")
	fields := map[string]string{}
	for _, line := range slices.Backward(strings.Split(header, "\n")) {
		name, value, _ := strings.Cut(line, " ")
		fields[name] = value
	}
	name, rest, _ := strings.Cut(fields["author"], "<")
	email, date, _ := strings.Cut(rest, "> ")
	_, committed, _ := strings.Cut(fields["committer"], "> ")
	if !git.IsID(fields["tree"]) {
		return "", fmt.Errorf("a commit names %.80q as its tree", fields["tree"])
	}
	repo = repo.WithConfig("i18n.commitEncoding="+cmp.Or(fields["encoding"], "UTF-8")).WithEnv(
		"GIT_AUTHOR_NAME="+name, "GIT_AUTHOR_EMAIL="+email, "GIT_AUTHOR_DATE=@"+date, "GIT_COMMITTER_DATE=@"+committed)
	return s.commit(ctx, repo, fields["tree"], message, parents)
}
