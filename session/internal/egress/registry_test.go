package egress

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// requestOf takes "METHOD TARGET", and then perhaps a header's name and its value.
func requestOf(text string) *http.Request {
	words := append(strings.SplitN(text, " ", 4), "", "")
	request := httptest.NewRequest(words[0], words[1], nil)
	if words[2] != "" {
		request.Header.Set(words[2], words[3])
	}
	return request
}

func TestWhatIsADownload(t *testing.T) {
	for want, requests := range map[bool][]string{
		true: {
			"GET /@acme%2flib", "HEAD /simple/dep/", "POST /-/npm/v1/security/advisories/bulk", "POST /index.git/git-upload-pack",
			"GET /user-home/-/user-home-2.0.0.tgz", "GET /user/-/user-1.0.0.tgz", "GET /api/v1/metadata", "GET /v2/tokenizer",
			"GET /methods", "GET /-/v1/search?text=method", "GET /a Range bytes=0-9",
			"GET /maven/com/acme/api/security/1.0/security-1.0.jar", "GET /maven/com/acme/service/rest/maven-metadata.xml.sha1",
		},
		false: {
			"PUT /@acme%2flib", "DELETE /lib/-rev/1", "POST /legacy/", "PATCH /a", "TRACE /a", "POST /index.git/git-receive-pack",
			"POST /upload;/git-upload-pack/x", "GET /a X-HTTP-Method-Override DELETE", "GET /a x_http_method_override DELETE",
			"GET /a?_method=DELETE", "GET /a?b=c&_METHOD=PUT", "GET /a?_%6dethod=PUT", "GET /a Upgrade websocket",
			"GET /-/npm/v1/tokens", "GET /npm/-/npm/v1/user", "GET /-/user/org.couchdb.user:dev", "GET /-//npm/./v1/%74okens",
			"GET /api/v1/api_key.json", "GET /api/v1/me", "GET /artifactory/api/npm/auth", "GET /api/npm/repo/auth/acme", "GET /jwt/auth",
			"GET /artifactory/api/security/apiKey", "GET /api;v=1/security/apiKey", "GET /api/security/apiKey;a-1.jar",
			"GET /access/api/v1/tokens", "GET /service/rest/v1/security/users", "GET /npm/../other", "GET /npm/%2e%2e/other", "GET /npm/..;/other",
		},
	} {
		for _, text := range requests {
			if isDownload(requestOf(text)) != want {
				t.Errorf("%s is a download: %v, want %v", text, !want, want)
			}
		}
	}
}

func basicOf(login string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(login)) }

func TestWhichCredentialARequestGets(t *testing.T) {
	all := []RegistryCredential{
		{Host: "other.example", Path: "/", Header: "Bearer others"},
		{Host: "other.example", Path: "/", Placeholder: "berth-other", Secret: "others"},
		{Host: "corp.example", Path: "/npm", Header: "Bearer wide"},
		{Host: "corp.example", Path: "/npm/team", Header: "Bearer deep"},
		{Host: "corp.example", Path: "/maven", Placeholder: "berth-user", Secret: "dev"},
		{Host: "corp.example", Path: "/maven", Placeholder: "berth-password", Secret: "hunter2"},
		{Host: "corp.example", Placeholder: "berth-path", Secret: "path token", InPath: true},
		{Placeholder: "berth-any", Secret: "anywhere"},
	}
	for text, want := range map[string]string{
		"GET /npm":             "/npm map[Authorization:[Bearer wide]]",
		"GET /npm/team/lib":    "/npm/team/lib map[Authorization:[Bearer deep]]",
		"GET /npm/teams":       "/npm/teams map[Authorization:[Bearer wide]]",
		"GET /files/lib-1.tgz": "/files/lib-1.tgz map[Authorization:[Bearer wide]]",
		"GET /api/v4/projects/7/repository/archive.zip":   "/api/v4/projects/7/repository/archive.zip map[]",
		"GET /team/app/archive/main.tar.gz":               "/team/app/archive/main.tar.gz map[]",
		"GET /api/v4/projects/7/packages/npm/a/-/a-1.tgz": "/api/v4/projects/7/packages/npm/a/-/a-1.tgz map[Authorization:[Bearer wide]]",
		"GET /npmjs":              "/npmjs map[]",
		"GET /projects;a.tgz":     "/projects;a.tgz map[]",
		"GET /t/berth-path/a%2Fb": "/t/path%20token/a%2Fb map[]",
		"GET /t/**********/a":     "/t/path%20token/a map[]",

		"GET /npm/lib Authorization Bearer mine":                             "/npm/lib map[Authorization:[Bearer mine]]",
		"GET /npm/lib X-Original-Url /admin":                                 "/npm/lib map[Authorization:[Bearer wide]]",
		"GET /maven/a Authorization " + basicOf("berth-user:berth-password"): "/maven/a map[Authorization:[" + basicOf("dev:hunter2") + "]]",
		"GET /maven/a Private-Token berth-password":                          "/maven/a map[Private-Token:[hunter2]]",
		"GET /maven/a User-Agent berth-password":                             "/maven/a map[User-Agent:[berth-password]]",
		"GET /elsewhere Private-Token berth-password":                        "/elsewhere map[Private-Token:[berth-password]]",
		"GET /maven/a Authorization berth-other":                             "/maven/a map[Authorization:[berth-other]]",
		"GET /elsewhere Authorization Bearer berth-any":                      "/elsewhere map[Authorization:[Bearer anywhere]]",
	} {
		request := requestOf(text)
		addCredentials(request, "corp.example", all)
		if got := fmt.Sprint(request.URL.EscapedPath(), " ", request.Header); got != want {
			t.Errorf("%s became %s, want %s", text, got, want)
		}
	}
}

func TestASecretIsMaskedWhateverTheHeadersShape(t *testing.T) {
	all := []RegistryCredential{{Placeholder: "berth-user", Secret: "developer", IsUser: true}, {Placeholder: "berth-any", Secret: "hunter2"}}
	for _, value := range []string{"Bearer berth-any x", "xberth-anyx", basicOf("berth-any:x"), basicOf("berth-user:berth-any")} {
		secrets := addCredentials(requestOf("GET /a Authorization "+value), "corp.example", all)
		if !slices.Contains(secrets, "hunter2") || slices.Contains(secrets, "developer") {
			t.Errorf("of %s, %q are masked", value, secrets)
		}
	}
}

const registryToken = "a-token-of-the-user"

// registryWorld is a proxy for which every host is one server on loopback. corp.example is lent, own.example is only in the
// user's settings, and both have a private address. files.example is public.
type registryWorld struct {
	*testing.T
	client *http.Client
	// seen gets the host, the path and the Authorization of each request that arrives.
	seen chan string
}

func newRegistryWorld(t *testing.T, policy Policy) registryWorld {
	w := registryWorld{T: t, seen: make(chan string, 10)}
	upstream := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		w.seen <- strings.TrimSpace(r.Host + r.URL.Path + " " + r.Header.Get("Authorization"))
		reply.Header().Set("Set-Cookie", "session=1")
		reply.Header().Set("Quoted", r.Header.Get("Authorization"))
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(reply, r, strings.ReplaceAll(to, "TOKEN", registryToken), http.StatusFound)
			return
		}
		fmt.Fprint(reply, r.Header.Get("Authorization"))
	}))
	t.Cleanup(upstream.Close)
	gate := &Gate{Report: func(Target, error) {}, Advice: func(rule string) string { return rule }, Network: Network{
		Resolve: func(_ context.Context, host string) ([]netip.Addr, error) {
			if host == "files.example" {
				return []netip.Addr{netip.MustParseAddr("93.184.215.14")}, nil
			}
			return []netip.Addr{netip.MustParseAddr("10.1.2.3")}, nil
		},
		Dial: func(context.Context, netip.AddrPort) (net.Conn, error) {
			return net.Dial("tcp", upstream.Listener.Addr().String())
		},
		Own: func() ([]netip.Addr, error) { return nil, nil },
	}}
	gate.SetPolicy(policy)
	origins := []string{"http://corp.example", "http://own.example"}
	proxy := StartProxy(t.Context(), gate, NewRegistries(t.Context(), gate, origins, []string{"corp.example"}, "", func() []RegistryCredential {
		return []RegistryCredential{
			{Host: "corp.example", Path: "/npm", Header: "Bearer " + registryToken},
			{Host: "corp.example", Placeholder: "berth-path", Secret: registryToken, InPath: true},
			{Placeholder: "berth-any", Secret: registryToken},
		}
	}))
	front := httptest.NewServer(http.HandlerFunc(proxy.serveHTTP))
	t.Cleanup(front.Close)
	w.client = &http.Client{Transport: &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "http", Host: front.Listener.Addr().String()})}}
	return w
}

// want checks a request's status and what has arrived upstream, and that the reply has no token. It returns the reply's headers.
func (w registryWorld) want(text string, status int, arrived ...string) http.Header {
	w.Helper()
	request := requestOf(text)
	request.RequestURI = ""
	reply, err := w.client.Do(request)
	if err != nil {
		w.Fatal(err)
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	var seen []string
	for len(w.seen) > 0 {
		seen = append(seen, <-w.seen)
	}
	all := fmt.Sprint(reply.Request.URL, reply.Header, string(body))
	if reply.StatusCode != status || fmt.Sprint(seen) != fmt.Sprint(arrived) || strings.Contains(all, registryToken) {
		w.Errorf("%s: got %d and %s after %q, want %d after %q", text, reply.StatusCode, all, seen, status, arrived)
	}
	return reply.Header
}

func TestALentTokenGoesToItsRegistryForDownloadsAlone(t *testing.T) {
	w := newRegistryWorld(t, Policy{})
	const sent = "corp.example/npm/lib Bearer " + registryToken
	if cookie := w.want("GET http://corp.example/npm/lib", 200, sent).Get("Set-Cookie"); cookie != "" {
		t.Errorf("the sandbox has got the session %s", cookie)
	}
	w.want("PUT http://corp.example/npm/lib", 403)
	w.want("GET http://corp.example/npm/-/npm/v1/tokens", 403)
	w.want("GET http://corp.example:8080/npm/lib", 403)
	w.want("GET http://corp.example/other", 200, "corp.example/other")
	w.want("GET http://corp.example/npm/lib?to=http://files.example/npm/lib.tgz", 200, sent, "files.example/npm/lib.tgz")
	w.want("GET http://corp.example/t/berth-path/a?to=/t/TOKEN/b", 200, "corp.example/t/"+registryToken+"/a", "corp.example/t/"+registryToken+"/b")
	for _, host := range []string{"own.example", "files.example"} {
		w.want("GET http://"+host+"/npm/berth-path Authorization berth-any", 200, host+"/npm/berth-path berth-any")
	}
}

func TestTheRulesForTheUsersOwnRegistries(t *testing.T) {
	rules := func(texts ...string) []Rule {
		parsed, err := ParseRules(texts)
		if err != nil {
			t.Fatal(err)
		}
		return parsed
	}
	w := newRegistryWorld(t, Policy{Listed: true})
	w.want("GET http://own.example/a", 403)
	w.want("GET http://corp.example/a", 200, "corp.example/a")

	w = newRegistryWorld(t, Policy{Listed: true, Allow: rules("@packages")})
	w.want("GET http://own.example/a", 200, "own.example/a")
	w.want("PUT http://own.example/a", 403)

	w = newRegistryWorld(t, Policy{Deny: rules("*.example")})
	w.want("GET http://own.example/a", 403)
	w.want("GET http://corp.example/npm/lib", 403)

	// A rule that opens the address lets an upload through, without the token.
	w = newRegistryWorld(t, Policy{Allow: rules("10.1.2.3")})
	w.want("PUT http://corp.example/npm/lib", 200, "corp.example/npm/lib")
}
