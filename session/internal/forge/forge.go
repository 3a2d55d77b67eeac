// Package forge opens and updates pull requests through the user's own gh or glab, so berth never holds their tokens.
package forge

import (
	"context"
	"encoding/json"
	"errors"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

const (
	// publishTimeout leaves the user time to unlock a key ring.
	publishTimeout = 2 * time.Minute
	// maxOutput holds a page of pull requests with the longest bodies that GitHub allows.
	maxOutput = 32 << 20
	maxErrors = 4 << 10
)

// PullRequest describes a branch that has been pushed. Its title, task, summary and commits are untrusted text.
type PullRequest struct {
	// RemoteURL is that of the remote that the branch was pushed to, as in git's config.
	RemoteURL string
	// Fork says that the remote is a fork of the repository that gets the pull request.
	Fork       bool
	Head, Base string
	Title      string
	// Task is the user's prompt, and Summary the agent's last message. Either may be empty.
	Task, Summary string
	// Commits are subjects, oldest first.
	Commits []string
	Draft   bool
}

// Client is the program that Find chose.
type Client struct {
	service service
	path    string
}

// service is what differs between GitHub and GitLab.
type service struct {
	program, homepage string
	// unattended turns off prompts, pagers, update checks, and the formatting that is meant for a terminal.
	unattended []string
	// list returns the open pull requests for the head branch of this remote, and none from other forks.
	list func(context.Context, runner, PullRequest) ([]existing, error)
	// create returns what the program printed.
	create func(context.Context, runner, PullRequest) (string, error)
}

// existing is an open pull request.
type existing struct {
	url, base, body string
	// update holds the arguments of a command that reads a JSON object, and sets the body to the member named bodyMember.
	update     []string
	bodyMember string
}

// Find chooses gh or glab for a remote, and fails if that program is not installed.
func Find(caller backends.Caller, remoteURL string) (Client, error) {
	host := parseRemote(remoteURL).host
	candidates := []service{github, gitlab}
	switch {
	case strings.Contains(host, "gitlab"), host != "" && host == hostOf(caller.Env.Get("GITLAB_HOST")):
		candidates = []service{gitlab}
	case host == "github.com", strings.HasSuffix(host, ".github.com"):
		candidates = []service{github}
	}
	for _, candidate := range candidates {
		if path, err := caller.LookPath(candidate.program); err == nil {
			return Client{service: candidate, path: path}, nil
		}
	}
	wanted := candidates[0]
	return Client{}, protocol.Errorf(protocol.KindUnavailable, "a pull request needs %s, which is not on the PATH", wanted.program).
		WithHint("install it from %s, outside the directories that sandboxes can write, and run `%s auth login`", wanted.homepage, wanted.program)
}

// Publish opens a pull request, or refreshes berth's part of the body of the one that is open, and returns its address.
// The program runs in dir with env, and finds the repository that gets the pull request from the git remotes there.
func (c Client) Publish(ctx context.Context, dir string, env protocol.Env, request PullRequest) (url string, err error) {
	if request.Fork && parseRemote(request.RemoteURL).owner() == "" {
		return "", protocol.Errorf(protocol.KindInvalidParams, "the URL of the remote does not say who owns the fork").
			WithHint("give the remote a URL like https://HOST/OWNER/REPOSITORY")
	}
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	program := runner{Client: c, dir: dir, env: env.With(c.service.unattended...)}
	open, err := c.service.list(ctx, program, request)
	if err != nil {
		return "", err
	}
	if len(open) == 0 {
		printed, err := c.service.create(ctx, program, request)
		if err != nil {
			return "", err
		}
		return program.address(printed)
	}
	// One with another base counts too, since a reviewer may have changed it.
	found := open[max(0, slices.IndexFunc(open, func(pull existing) bool { return pull.base == request.Base }))]
	if body := replaceSection(found.body, section(request)); body != found.body {
		input, err := json.Marshal(map[string]string{found.bodyMember: body})
		if err != nil {
			return "", err
		}
		if _, err := program.run(ctx, "update the pull request", string(input), found.update...); err != nil {
			return "", err
		}
	}
	return program.address(found.url)
}

// runner runs the program for one call of Publish.
type runner struct {
	Client
	dir string
	env protocol.Env
}

// run returns what the program prints. purpose completes the sentence "gh could not".
func (r runner) run(ctx context.Context, purpose, input string, args ...string) (string, error) {
	stdout, stderr := stream.NewCapped(maxOutput), stream.NewCapped(maxErrors)
	cmd := exec.CommandContext(ctx, r.path, args...)
	cmd.Dir, cmd.Env = r.dir, r.env
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), stdout, stderr
	// In a session of its own it has no terminal to ask on, and can be killed with its children.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second // A key ring's daemon that it starts may keep its output open.
	err := cmd.Run()
	switch {
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return "", protocol.Errorf(protocol.KindUnavailable, "%s could not %s in time", r.service.program, purpose).
			WithHint("check the network, and try again")
	case err != nil && ctx.Err() != nil:
		return "", ctx.Err()
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return "", r.failure(purpose, stderr.String(), err)
	case stdout.Cut:
		return "", r.failure(purpose, "", errors.New("it printed too much"))
	}
	return stdout.String(), nil
}

// decode is run for a command that prints JSON.
func (r runner) decode(ctx context.Context, purpose string, result any, args ...string) error {
	printed, err := r.run(ctx, purpose, "", args...)
	if err != nil {
		return err
	}
	if err := json.Unmarshal([]byte(printed), result); err != nil {
		return protocol.Errorf(protocol.KindFailed, "%s could not %s: its output is not the expected JSON: %v", r.service.program, purpose, err).
			WithHint("install a current version from %s", r.service.homepage)
	}
	return nil
}

var loggedOut = lazy.Regexp(`auth login|HTTP 401|\b401 (Unauthorized|\{)`)

func (r runner) failure(purpose, stderr string, cause error) error {
	said := oneLine(stderr)
	if said == "" {
		said = cause.Error()
	}
	name := r.service.program
	if loggedOut().MatchString(said) {
		return protocol.Errorf(protocol.KindPermissionDenied, "%s could not %s: %s", name, purpose, said).
			WithHint("run `%s auth login` for the remote's host, and try again", name)
	}
	return protocol.Errorf(protocol.KindFailed, "%s could not %s: %s", name, purpose, said).
		WithHint("try again, or open the pull request in a browser")
}

var webAddress = lazy.Regexp(`(?m)^ *(https?://[!-~]{1,1000}) *$`)

// address returns the last line of text that is a web address.
func (r runner) address(text string) (string, error) {
	found := webAddress().FindAllStringSubmatch(text, -1)
	if found == nil {
		return "", protocol.Errorf(protocol.KindFailed, "%s did not print the address of the pull request", r.service.program).
			WithHint("look for it in a browser")
	}
	return found[len(found)-1][1], nil
}
