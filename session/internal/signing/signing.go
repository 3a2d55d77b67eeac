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
			if err := checkProgram(caller, setting, value, checkConfig); err != nil {
				return nil, err
			}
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
	if setting.File != "" && !caller.Trusts(setting.File) {
		if !setting.Local || checkConfig() != nil {
			return protocol.Errorf(protocol.KindRefused, format, setting.Key, setting.File).
				WithHint("look at that setting, and move it to a config that no sandbox can write")
		}
	}
	words := []string{command}
	if strings.HasSuffix(setting.Key, "command") {
		words = strings.Fields(strings.NewReplacer(`"`, " ", "'", " ", "~/", caller.Env.Get("HOME")+"/").Replace(command))
	}
	for _, word := range words {
		_, err := os.Lstat(word)
		if isAbsolute := filepath.IsAbs(word); isAbsolute && err == nil && !caller.Trusts(word) || !isAbsolute && strings.Contains(word, "/") {
			return protocol.Errorf(protocol.KindRefused, format, setting.Key, word).
				WithHint("name a program outside the project, by its full path")
		}
	}
	return nil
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
	// Unpublished are the commits that the sandbox has neither fetched nor pushed. No other gets a signature for its own sake.
	Unpublished map[string]bool
	// Earlier are copies that stand for their commits.
	Earlier []Copy
	// Scratch is a directory that no sandbox can write.
	Scratch string
}

// Sign returns a head whose commits have the same trees, messages, authors and dates, and the user's signature.
// A commit that has that already stays as it is, unless one before it has changed.
func (s *Signer) Sign(ctx context.Context, repo git.Repo, h History) (string, error) {
	args := slices.Concat([]string{"rev-list", "--ignore-missing", "--topo-order", "--reverse", "--parents", h.Head, "--not"}, h.Except)
	out, err := repo.Output(ctx, append(args, "--")...)
	if err != nil {
		return "", err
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
			return "", err
		}
		if slices.Equal(parents, ids[1:]) && (!h.Unpublished[id] || s.isSigned(ctx, repo, id, object, h.Scratch)) {
			continue
		}
		if copies[id], err = s.signCopy(ctx, repo, object, parents); err != nil {
			return "", err
		}
	}
	return cmp.Or(copies[h.Head], h.Head), nil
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
