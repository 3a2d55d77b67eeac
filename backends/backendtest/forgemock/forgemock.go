// Package forgemock serves as much of GitHub and GitLab on loopback as the real gh and glab need for pull requests.
//
// Every owner has a repository named app. That of Upstream gets the pull requests, and the others are its forks.
package forgemock

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"unicode/utf8"

	"github.com/berth/berth/rpc/protocol"
)

const (
	// Upstream owns the repository that gets the pull requests.
	Upstream = "team"
	// MissingBranch is the one base that a pull request cannot have.
	MissingBranch = "missing"

	token = "dummy-forge-token"
)

// PullRequest is a pull request or a merge request.
type PullRequest struct {
	Number                int
	URL                   string
	HeadOwner, Head, Base string
	Title, Body           string
	Draft, Closed         bool
}

// Server is a forge that lasts until the end of a test.
type Server struct {
	host string
	// pullPath comes between the repository and the number in the address of a pull request.
	pullPath string
	env      protocol.Env

	// mu guards what follows, and is held while a request is served.
	mu    sync.Mutex
	pulls []PullRequest
	// owners gives each repository that was mentioned an ID, which is its index plus one.
	owners []string
}

type object = map[string]any

// start serves routes as an HTTP proxy, so the host needs no address and the programs can reach nothing else.
func (s *Server) start(t testing.TB, routes http.Handler) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		switch {
		case strings.TrimPrefix(r.Host, "api.") != s.host:
			t.Logf("the mock forge refused %s %s", r.Method, r.RequestURI)
			http.Error(w, "only the mock forge is reachable", http.StatusForbidden)
		case !strings.HasSuffix(r.Header.Get("Authorization")+r.Header.Get("Private-Token"), token):
			reply(w, http.StatusUnauthorized, object{"message": "401 Unauthorized"})
		default:
			routes.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	s.env = s.env.With("HTTP_PROXY="+server.URL, "HTTPS_PROXY="+server.URL, "NO_PROXY=", "no_proxy=")
}

// Env leads the program to this server, with a dummy token. It sets HTTP_PROXY and HTTPS_PROXY.
func (s *Server) Env() protocol.Env { return slices.Clone(s.env) }

// RemoteURL is the URL of an owner's repository. The server does not speak git, so a remote needs a pushurl too.
func (s *Server) RemoteURL(owner string) string { return s.webURL(owner) + ".git" }

func (s *Server) webURL(owner string) string { return "http://" + s.host + "/" + owner + "/app" }

// PullRequests returns all of them, oldest first.
func (s *Server) PullRequests() []PullRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.pulls)
}

// Put replaces the pull request with that number, as a person's edit would, or adds one that has no number yet.
func (s *Server) Put(pull PullRequest) PullRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	if pull.Number == 0 {
		return s.add(pull)
	}
	s.pulls[pull.Number-1] = pull
	return pull
}

func (s *Server) add(pull PullRequest) PullRequest {
	pull.Number = len(s.pulls) + 1
	pull.URL = fmt.Sprint(s.webURL(Upstream), s.pullPath, pull.Number)
	s.pulls = append(s.pulls, pull)
	return pull
}

// create is add with the checks of a forge.
func (s *Server) create(pull PullRequest) (PullRequest, error) {
	switch {
	case pull.Base == MissingBranch:
		return pull, errors.New("no such branch")
	case pull.Title == "" || utf8.RuneCountInString(pull.Title) > 255 || utf8.RuneCountInString(pull.Body) > 65536:
		return pull, errors.New("the title or the body has a wrong length")
	case slices.ContainsFunc(s.pulls, func(other PullRequest) bool {
		return !other.Closed && other.HeadOwner == pull.HeadOwner && other.Head == pull.Head && other.Base == pull.Base
	}):
		return pull, errors.New("a pull request already exists")
	}
	return s.add(pull), nil
}

// edit serves a request that changes the pull request whose number is in the path.
func (s *Server) edit(w http.ResponseWriter, r *http.Request, bodyMember string) {
	index := slices.IndexFunc(s.pulls, func(pull PullRequest) bool { return fmt.Sprint(pull.Number) == r.PathValue("number") })
	if index < 0 {
		http.NotFound(w, r)
		return
	}
	var input map[string]string
	if !decode(w, r, &input) {
		return
	}
	for member, field := range map[string]*string{bodyMember: &s.pulls[index].Body, "title": &s.pulls[index].Title} {
		if value, given := input[member]; given {
			*field = value
		}
	}
	reply(w, http.StatusOK, object{})
}

func decode(w http.ResponseWriter, r *http.Request, input any) bool {
	err := json.NewDecoder(r.Body).Decode(input)
	if err != nil {
		reply(w, http.StatusBadRequest, object{"message": err.Error()})
	}
	return err == nil
}

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only if the client has gone.
}
