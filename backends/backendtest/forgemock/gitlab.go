package forgemock

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// GitLab starts a server for glab.
func GitLab(t testing.TB) *Server {
	s := &Server{host: "gitlab.localhost", pullPath: "/-/merge_requests/"}
	s.env = []string{"GITLAB_HOST=http://" + s.host, "API_PROTOCOL=http", "GITLAB_TOKEN=" + token, "GLAB_SEND_TELEMETRY=false"}
	const project = "/api/v4/projects/{project}"
	routes := http.NewServeMux()
	routes.HandleFunc("GET "+project, func(w http.ResponseWriter, r *http.Request) {
		owner := projectOwner(r)
		reply(w, http.StatusOK, object{
			"id": s.projectID(owner), "path": "app", "path_with_namespace": owner + "/app", "web_url": s.webURL(owner),
			"http_url_to_repo": s.RemoteURL(owner), "default_branch": "main", "merge_requests_enabled": true,
		})
	})
	routes.HandleFunc("GET "+project+"/merge_requests", s.listMergeRequests)
	routes.HandleFunc("POST "+project+"/merge_requests", s.createMergeRequest)
	routes.HandleFunc(fmt.Sprintf("PUT /api/v4/projects/%d/merge_requests/{number}", s.projectID(Upstream)),
		func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Content-Type") != "application/json" {
				reply(w, http.StatusUnsupportedMediaType, object{"error": "the content type is not supported"})
				return
			}
			s.edit(w, r, "description")
		})
	s.start(t, routes)
	return s
}

func projectOwner(r *http.Request) string { return strings.TrimSuffix(r.PathValue("project"), "/app") }

func (s *Server) projectID(owner string) int {
	if !slices.Contains(s.owners, owner) {
		s.owners = append(s.owners, owner)
	}
	return slices.Index(s.owners, owner) + 1
}

func (s *Server) listMergeRequests(w http.ResponseWriter, r *http.Request) {
	listed := []object{}
	for _, pull := range slices.Backward(s.pulls) {
		if projectOwner(r) == Upstream && pull.Head == r.FormValue("source_branch") && (!pull.Closed || r.FormValue("state") != "opened") {
			listed = append(listed, s.mergeRequest(pull))
		}
	}
	reply(w, http.StatusOK, listed)
}

func (s *Server) createMergeRequest(w http.ResponseWriter, r *http.Request) {
	var input struct {
		Title, Description string
		Head               string `json:"source_branch"`
		Base               string `json:"target_branch"`
		TargetProject      int    `json:"target_project_id"`
	}
	if !decode(w, r, &input) {
		return
	}
	if input.TargetProject != s.projectID(Upstream) {
		http.NotFound(w, r)
		return
	}
	pull, err := s.create(PullRequest{
		HeadOwner: projectOwner(r), Head: input.Head, Base: input.Base, Title: input.Title, Body: input.Description,
		Draft: strings.HasPrefix(strings.ToLower(input.Title), "draft:"),
	})
	if err != nil {
		reply(w, http.StatusUnprocessableEntity, object{"message": err.Error()})
		return
	}
	reply(w, http.StatusCreated, s.mergeRequest(pull))
}

func (s *Server) mergeRequest(pull PullRequest) object {
	return object{
		"id": 1000 + pull.Number, "iid": pull.Number, "web_url": pull.URL, "title": pull.Title, "description": pull.Body,
		"source_branch": pull.Head, "target_branch": pull.Base,
		"source_project_id": s.projectID(pull.HeadOwner), "target_project_id": s.projectID(Upstream),
	}
}
