package forge

import (
	"context"
	"fmt"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

var github = service{
	program:    "gh",
	homepage:   "https://cli.github.com",
	unattended: []string{"GH_PROMPT_DISABLED=1", "GH_PAGER=cat", "GH_NO_UPDATE_NOTIFIER=1", "GH_FORCE_TTY=", "CLICOLOR_FORCE=0"},
	list:       listOnGitHub,
	create:     createOnGitHub,
}

var pullAddress = lazy.Regexp(`^https?://([^/]+)/([^/]+/[^/]+)/pull/(\d+)$`)

func listOnGitHub(ctx context.Context, gh runner, request PullRequest) ([]existing, error) {
	var listed []struct {
		URL, Body, BaseRefName string
		IsCrossRepository      bool
		HeadRepositoryOwner    struct{ Login string }
	}
	err := gh.decode(ctx, "list the pull requests", &listed, "pr", "list", "--head="+request.Head, "--state=open", "--limit=100",
		"--json=url,body,baseRefName,isCrossRepository,headRepositoryOwner")
	if err != nil {
		return nil, err
	}
	var open []existing
	for _, pull := range listed {
		// Owners are compared only for a fork, since the URL of a repository that has moved keeps working under its old owner.
		ours := !pull.IsCrossRepository
		if request.Fork {
			ours = strings.EqualFold(pull.HeadRepositoryOwner.Login, parseRemote(request.RemoteURL).owner())
		}
		if !ours {
			continue
		}
		parts := pullAddress().FindStringSubmatch(pull.URL)
		if parts == nil {
			return nil, protocol.Errorf(protocol.KindFailed, "gh listed a pull request with the unexpected address %.200q", pull.URL).
				WithHint("update the pull request in a browser")
		}
		// Before version 2.82.1, `gh pr edit` asks for classic projects, and fails now that GitHub has removed them.
		update := []string{"api", "--hostname=" + parts[1], "--method=PATCH", "--input=-", fmt.Sprintf("repos/%s/pulls/%s", parts[2], parts[3])}
		open = append(open, existing{url: pull.URL, base: pull.BaseRefName, body: pull.Body, update: update, bodyMember: "body"})
	}
	return open, nil
}

func createOnGitHub(ctx context.Context, gh runner, request PullRequest) (string, error) {
	head := request.Head
	if request.Fork {
		head = parseRemote(request.RemoteURL).owner() + ":" + head
	}
	args := []string{"pr", "create", "--head=" + head, "--base=" + request.Base, "--title=" + title(request), "--body-file=-"}
	if request.Draft {
		args = append(args, "--draft")
	}
	return gh.run(ctx, "open the pull request", section(request), args...)
}
