package forgemock

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// GitHub starts a server for gh.
func GitHub(t testing.TB) *Server {
	// gh treats this one host like github.com, but without TLS.
	s := &Server{host: "github.localhost", pullPath: "/pull/"}
	s.env = []string{"GH_HOST=" + s.host, "GH_TOKEN=" + token, "GH_ENTERPRISE_TOKEN=" + token, "GH_TELEMETRY=false"}
	routes := http.NewServeMux()
	routes.HandleFunc("POST /graphql", func(w http.ResponseWriter, r *http.Request) {
		var request graphQLRequest
		if !decode(w, r, &request) {
			return
		}
		if data, err := s.answer(request); err != nil {
			reply(w, http.StatusOK, object{"errors": []object{{"message": err.Error()}}})
		} else {
			reply(w, http.StatusOK, object{"data": data})
		}
	})
	routes.HandleFunc("PATCH /repos/"+Upstream+"/app/pulls/{number}", func(w http.ResponseWriter, r *http.Request) { s.edit(w, r, "body") })
	s.start(t, routes)
	return s
}

type graphQLRequest struct {
	Query     string
	Variables struct {
		Owner, HeadBranch, HeadRefName string
		State, States                  []string
		Input                          struct {
			RepositoryID, BaseRefName, HeadRefName, Title, Body string
			Draft                                               bool
		}
	}
}

// answer recognises gh's queries by their names.
func (s *Server) answer(request graphQLRequest) (object, error) {
	has := func(text string) bool { return strings.Contains(request.Query, text) }
	variables := request.Variables
	switch {
	case has("projectCards"):
		return nil, errors.New("classic projects have been removed")
	case has("query RepositoryInfo"):
		return object{"repository": object{
			"id": variables.Owner, "name": "app", "owner": object{"login": variables.Owner},
			"viewerPermission": "WRITE", "defaultBranchRef": object{"name": "main"},
		}}, nil
	case has("query PullRequestList"), has("query PullRequestForBranch"):
		onlyOpen := slices.Equal(slices.Concat(variables.State, variables.States), []string{"OPEN"})
		nodes := []object{}
		for _, pull := range slices.Backward(s.pulls) {
			if variables.Owner == Upstream && pull.Head == variables.HeadBranch+variables.HeadRefName && (!pull.Closed || !onlyOpen) {
				nodes = append(nodes, githubPull(pull))
			}
		}
		return object{"repository": object{"pullRequests": object{"totalCount": len(nodes), "nodes": nodes}}}, nil
	case has("mutation PullRequestCreate") && variables.Input.RepositoryID == Upstream:
		input := variables.Input
		owner, head, fromFork := strings.Cut(input.HeadRefName, ":")
		if !fromFork {
			owner, head = Upstream, input.HeadRefName
		}
		pull, err := s.create(PullRequest{
			HeadOwner: owner, Head: head, Base: input.BaseRefName, Title: input.Title, Body: input.Body, Draft: input.Draft,
		})
		return object{"createPullRequest": object{"pullRequest": githubPull(pull)}}, err
	}
	return nil, fmt.Errorf("the mock cannot answer %+v", request)
}

func githubPull(pull PullRequest) object {
	state := "OPEN"
	if pull.Closed {
		state = "CLOSED"
	}
	return object{
		"id": fmt.Sprint("PR", pull.Number), "number": pull.Number, "url": pull.URL, "state": state, "title": pull.Title, "body": pull.Body,
		"baseRefName": pull.Base, "headRefName": pull.Head,
		"isCrossRepository": pull.HeadOwner != Upstream, "headRepositoryOwner": object{"login": pull.HeadOwner},
	}
}
