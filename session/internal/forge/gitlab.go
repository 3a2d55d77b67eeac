package forge

import (
	"context"
	"fmt"
	"net/url"
)

var gitlab = service{
	program:    "glab",
	homepage:   "https://gitlab.com/gitlab-org/cli",
	unattended: []string{"GLAB_NO_PROMPT=true", "GLAB_PAGER=cat", "GLAB_CHECK_UPDATE=false", "CLICOLOR_FORCE=0"},
	list:       listOnGitLab,
	create:     createOnGitLab,
}

func listOnGitLab(ctx context.Context, glab runner, request PullRequest) ([]existing, error) {
	var listed []struct {
		IID           int64
		Description   string
		URL           string `json:"web_url"`
		TargetBranch  string `json:"target_branch"`
		SourceProject int64  `json:"source_project_id"`
		TargetProject int64  `json:"target_project_id"`
	}
	err := glab.decode(ctx, "list the merge requests", &listed,
		"mr", "list", "--source-branch="+request.Head, "--per-page=100", "--output=json")
	if err != nil || len(listed) == 0 {
		return nil, err
	}
	source := struct{ ID int64 }{listed[0].TargetProject}
	if request.Fork {
		if err := glab.decode(ctx, "find the fork", &source, "api", "projects/"+url.PathEscape(parseRemote(request.RemoteURL).path)); err != nil {
			return nil, err
		}
	}
	var open []existing
	for _, merge := range listed {
		if merge.SourceProject != source.ID {
			continue
		}
		// `glab mr update` takes the description as an argument, and what people have added may be too long for one.
		endpoint := fmt.Sprintf("projects/%d/merge_requests/%d", merge.TargetProject, merge.IID)
		update := []string{"api", "--method=PUT", "--header=Content-Type: application/json", "--input=-", endpoint}
		open = append(open, existing{
			url: merge.URL, base: merge.TargetBranch, body: merge.Description, update: update, bodyMember: "description",
		})
	}
	return open, nil
}

func createOnGitLab(ctx context.Context, glab runner, request PullRequest) (string, error) {
	args := []string{
		"mr", "create", "--yes", "--source-branch=" + request.Head, "--target-branch=" + request.Base,
		"--title=" + title(request), "--description=" + section(request),
	}
	// Without this, glab guesses which remote has the branch. A bare path with a subgroup would be taken to start with a host.
	if source := parseRemote(request.RemoteURL); source.owner() != "" {
		args = append(args, "--head=https://"+source.host+"/"+source.path)
	}
	if request.Draft {
		args = append(args, "--draft")
	}
	return glab.run(ctx, "open the merge request", "", args...)
}
