package forge

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/forgemock"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// user has a home, a repository whose origin is team/app on a mock forge, and one real program.
type user struct {
	*testing.T
	forge *forgemock.Server
	dir   string
	env   protocol.Env
}

func withEachProgram(t *testing.T, test func(*user)) {
	t.Parallel()
	for _, name := range []string{"system gh", "gh", "glab"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var program string
			if name == "system gh" {
				program = rig.Tool(t, "gh")
			} else {
				program = rig.Installed(t, "forges") + "/bin/" + name
			}
			start := forgemock.GitHub
			if name == "glab" {
				start = forgemock.GitLab
			}
			u := &user{T: t, forge: start(t), dir: t.TempDir()}
			bin := t.TempDir()
			rig.Must(t, os.Symlink(program, filepath.Join(bin, filepath.Base(program))))
			u.env = u.forge.Env().With("HOME="+t.TempDir(), "PATH="+bin+":"+rig.Path(t), "GIT_CONFIG_NOSYSTEM=1")
			u.git("init", "-q", "-b", "main")
			u.git("remote", "add", "origin", u.forge.RemoteURL("team"))
			u.git("config", "remote.origin.pushurl", t.TempDir())
			test(u)
		})
	}
}

func (u *user) git(args ...string) {
	u.Helper()
	cmd := exec.Command(rig.Tool(u, "git"), args...)
	cmd.Dir, cmd.Env = u.dir, u.env
	if output, err := cmd.CombinedOutput(); err != nil {
		u.Fatalf("git %q: %v: %s", args, err, output)
	}
}

func (u *user) request() PullRequest {
	return PullRequest{RemoteURL: u.forge.RemoteURL("team"), Head: "berth/fix", Base: "main", Title: "Fix it", Task: "first task"}
}

func (u *user) try(request PullRequest) (string, error) {
	client, err := Find(backends.Caller{Env: u.env}, request.RemoteURL)
	rig.Must(u, err)
	return client.Publish(u.Context(), u.dir, u.env, request)
}

// publish returns the pull request at the address that Publish gave, and checks how many there are.
func (u *user) publish(request PullRequest, total int) forgemock.PullRequest {
	u.Helper()
	url, err := u.try(request)
	rig.Must(u, err)
	all := u.forge.PullRequests()
	for _, pull := range all {
		if pull.URL == url && len(all) == total {
			return pull
		}
	}
	u.Fatalf("want %s among %d pull requests, have %+v", url, total, all)
	return forgemock.PullRequest{}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func wantError(t testing.TB, err error, kind protocol.Kind, text string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", text)
	}
	if flat := protocol.AsError(err); flat.Kind != kind || flat.Hint == "" || !strings.Contains(flat.Message+flat.Hint, text) {
		t.Errorf("got %#v, want kind %s, a hint and %q", flat, kind, text)
	}
}

func TestAnUpdateKeepsWhatPeopleWrote(t *testing.T) {
	withEachProgram(t, func(u *user) {
		u.env = u.env.With("GH_FORCE_TTY=80", "CLICOLOR_FORCE=1", "PAGER=false")
		config := rig.ReadFile(u, u.dir+"/.git/config")
		request := u.request()
		want := u.publish(request, 1)
		equal(u, "the new pull request", want, forgemock.PullRequest{
			Number: 1, URL: want.URL, HeadOwner: "team", Head: "berth/fix", Base: "main", Title: "Fix it", Body: section(request),
		})

		const before, after = "Closes #7\r\n", "\r\n@reviewer, <b>please</b> look: \"é\" \\n"
		want.Title, want.Base, want.Body = "A better title", "release", before+want.Body+after
		u.forge.Put(want)
		request.Title, request.Summary, request.Draft = "Another title", "done", true
		want.Body = before + section(request) + after
		equal(u, "the updated pull request", u.publish(request, 1), want)

		want.Body = "All my own words"
		u.forge.Put(want)
		equal(u, "a pull request without markers", u.publish(request, 1), want)
		equal(u, "git's config", rig.ReadFile(u, u.dir+"/.git/config"), config)
	})
}

func TestOtherPullRequestsAreLeftAlone(t *testing.T) {
	withEachProgram(t, func(u *user) {
		body := section(PullRequest{Task: "theirs"})
		others := []forgemock.PullRequest{
			u.forge.Put(forgemock.PullRequest{HeadOwner: "stranger", Head: "berth/fix", Base: "main", Body: body}),
			u.forge.Put(forgemock.PullRequest{HeadOwner: "team", Head: "berth/fix", Base: "main", Body: body, Closed: true}),
			u.forge.Put(forgemock.PullRequest{HeadOwner: "team", Head: "berth/other", Base: "main", Body: body}),
		}
		equal(u, "the number", u.publish(u.request(), 4).Number, 4)
		others = append(others, u.forge.PullRequests()[3])

		u.git("remote", "rename", "origin", "upstream")
		u.git("remote", "add", "origin", u.forge.RemoteURL("me"))
		request := u.request()
		request.RemoteURL, request.Fork, request.Task = u.forge.RemoteURL("me"), true, "from the fork"
		equal(u, "the owner", u.publish(request, 5).HeadOwner, "me")
		request.Task = "again"
		equal(u, "the body", u.publish(request, 5).Body, section(request))
		for i, other := range others {
			equal(u, "another pull request", u.forge.PullRequests()[i], other)
		}
	})
}

func TestThePullRequestWithTheSameBaseIsPreferred(t *testing.T) {
	withEachProgram(t, func(u *user) {
		for _, base := range []string{"old", "main", "new"} {
			u.forge.Put(forgemock.PullRequest{HeadOwner: "team", Head: "berth/fix", Base: base})
		}
		equal(u, "the base", u.publish(u.request(), 3).Base, "main")
	})
}

func TestATitleIsOnlyText(t *testing.T) {
	withEachProgram(t, func(u *user) {
		request := u.request()
		request.Title, request.Task = "Draft: --web @all", strings.Repeat("/merge\n", 50000)
		pull := u.publish(request, 1)
		equal(u, "the title", visible(pull.Title), "--web @all")
		equal(u, "draft", pull.Draft, false)

		request.Head, request.Title, request.Draft = "123", "-", true
		equal(u, "draft", u.publish(request, 2).Draft, true)
	})
}

func TestGitDirMayNameTheRepository(t *testing.T) {
	withEachProgram(t, func(u *user) {
		u.env, u.dir = u.env.With("GIT_DIR="+u.dir+"/.git"), u.TempDir()
		request := u.request()
		u.publish(request, 1)
		request.Task = "again"
		equal(u, "the body", u.publish(request, 1).Body, section(request))
	})
}

func TestARemoteMayUseSSH(t *testing.T) {
	withEachProgram(t, func(u *user) {
		request := u.request()
		request.RemoteURL = "git@" + parseRemote(request.RemoteURL).host + ":team/app.git"
		u.git("remote", "set-url", "origin", request.RemoteURL)
		equal(u, "the owner", u.publish(request, 1).HeadOwner, "team")
	})
}

func TestFailuresSayWhatToDo(t *testing.T) {
	withEachProgram(t, func(u *user) {
		request := u.request()
		request.Base = forgemock.MissingBranch
		_, err := u.try(request)
		wantError(u, err, protocol.KindFailed, "no such branch")

		request.RemoteURL, request.Fork = u.TempDir(), true
		_, err = u.try(request)
		wantError(u, err, protocol.KindInvalidParams, "who owns the fork")

		for _, token := range []string{"expired", ""} {
			u.env = u.env.With("GH_TOKEN="+token, "GH_ENTERPRISE_TOKEN="+token, "GITLAB_TOKEN="+token)
			_, err = u.try(u.request())
			wantError(u, err, protocol.KindPermissionDenied, "auth login")
		}
		equal(u, "pull requests", len(u.forge.PullRequests()), 0)
	})
}

func TestAProgramThatMisbehaves(t *testing.T) {
	dir := t.TempDir()
	client := Client{service: github, path: dir + "/gh"}
	publish := func(ctx context.Context, script string) error {
		rig.WriteFile(t, client.path, "#!/bin/sh\n"+script)
		_, err := client.Publish(ctx, dir, protocol.Env{"PATH=" + rig.Path(t)}, PullRequest{})
		return err
	}
	for script, want := range map[string]string{
		"echo []": "did not print the address", "echo hello": "not the expected JSON", "exit 3": "exit status 3",
		"head -c 40000000 /dev/zero": "printed too much", `echo '[{"url": "x"}]'`: "unexpected address",
	} {
		wantError(t, publish(t.Context(), script), protocol.KindFailed, want)
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- publish(ctx, "touch started; sleep 600") }()
	rig.Eventually(t, "the program has started", func() bool { return rig.Exists(dir + "/started") })
	cancel()
	equal(t, "cancelled", errors.Is(<-done, context.Canceled), true)
}

func TestFindChoosesByHost(t *testing.T) {
	for _, c := range []struct{ installed, url, want string }{
		{"gh glab", "https://github.com/gitlab/gitlab.git", "gh"},
		{"gh glab", "git@GitLab.example:a/b", "glab"},
		{"gh glab", "ssh://git@code.example:2222/a/b", "glab"},
		{"gh glab", "https://gitlab-ci-token:x@other.example/a/b", "gh"},
		{"gh glab", "/srv/gitlab:1/a", "gh"},
		{"glab", "https://other.example/a/b", "glab"},
		{"glab", "git@github.com:a/b", "needs gh"},
		{"gh", "https://gitlab.com/a/b", "needs glab"},
		{"", "https://other.example/a/b", "needs gh"},
	} {
		bin := t.TempDir()
		for name := range strings.FieldsSeq(c.installed) {
			rig.WriteFile(t, bin+"/"+name, "#!/bin/sh\n")
		}
		caller := backends.Caller{Env: protocol.Env{"PATH=" + bin, "GITLAB_HOST=code.example:8443"}}
		client, err := Find(caller, c.url)
		if strings.HasPrefix(c.want, "needs") {
			wantError(t, err, protocol.KindUnavailable, c.want)
			continue
		}
		equal(t, c.url, client.path, bin+"/"+c.want)

		resolved, err := filepath.EvalSymlinks(bin)
		rig.Must(t, err)
		caller.Untrusted = []string{resolved}
		_, err = Find(caller, c.url)
		wantError(t, err, protocol.KindUnavailable, "not on the PATH")
	}
}

func TestRemotes(t *testing.T) {
	for address, want := range map[string]remote{
		"https://me:secret@Host.example:8443/a/b.git/": {"host.example", "a/b"},
		"ssh://git@host.example:22/a/b/c.git":          {"host.example", "a/b/c"},
		"git@host.example:a/b.git":                     {"host.example", "a/b"},
		"alias:/a/b":                                   {"alias", "a/b"},
		"file:///a/b":                                  {}, "../a:b/c": {}, "": {}, "https://%": {},
	} {
		equal(t, address, parseRemote(address), want)
	}
}
