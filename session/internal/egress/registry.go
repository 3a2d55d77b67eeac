package egress

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/session/internal/lazy"
)

// RegistryCredential is a secret of one of the user's package managers.
type RegistryCredential struct {
	// Host is the registry's HOST[:PORT]. If it is "", the secret serves every lent registry.
	Host string
	// Path is the directory on the server for which it serves, beside the packages' own files.
	Path string
	// Header is the value of Authorization for a request that has none.
	Header string
	// Without that, Secret takes the place of Placeholder in a header, or with InPath in the path.
	Placeholder, Secret string
	InPath              bool
	// IsUser says that Secret is the first half of a login.
	IsUser bool
}

// Registries let a sandbox download from the user's package registries, at their own addresses. The host reads each
// request, so it can reach one on a private network without opening that, and add a token without showing it.
type Registries struct {
	gate *Gate
	// credentials returns those that are lent, as they are now.
	credentials func() []RegistryCredential
	// trusted is the way for downloads, and ordinary that for all else.
	trusted, ordinary http.RoundTripper
	byTarget          map[Target]*registry
}

type registry struct {
	origin *url.URL
	// host is as in RegistryCredential.
	host string
	lent bool
	// tls is nil for plain HTTP.
	tls    *tls.Config
	server func() server
}

// NewRegistries serves origins until ctx ends. lent are as RegistryCredential.Host, and authority is what NewAuthority has made.
func NewRegistries(
	ctx context.Context, gate *Gate, origins, lent []string, authority string, credentials func() []RegistryCredential,
) *Registries {
	rs := &Registries{
		gate: gate, credentials: credentials, byTarget: map[Target]*registry{},
		trusted: newTransport(ctx, gate, true), ordinary: newTransport(ctx, gate, false),
	}
	for _, text := range origins {
		origin, err := url.Parse(text)
		if err != nil {
			continue
		}
		target, err := TargetOf(origin)
		r := &registry{origin: origin, host: strings.TrimSuffix(strings.TrimSuffix(origin.Host, ":443"), ":80")}
		if origin.Scheme == "https" {
			r.tls = serverConfig(authority, target.Host)
		}
		if err != nil || origin.Scheme == "https" && r.tls == nil {
			continue
		}
		r.lent = slices.Contains(lent, r.host)
		r.server = sync.OnceValue(func() server {
			return startServer(ctx, func(w http.ResponseWriter, request *http.Request) { rs.serveHTTP(r, w, request) })
		})
		rs.byTarget[target] = r
	}
	return rs
}

// IsLoopback reports whether a host's name means the machine itself.
func IsLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

// OnLoopback returns, by address inside, the handlers for those on the host's loopback, which programs reach without the proxy.
func (rs *Registries) OnLoopback() map[string]func(net.Conn) {
	handlers := map[string]func(net.Conn){}
	for target, r := range rs.byTarget {
		if IsLoopback(target.Host) {
			if target.Host == "localhost" {
				target.Host = "127.0.0.1"
			}
			handlers[target.String()] = r.serve
		}
	}
	return handlers
}

// find returns the registry whose requests the host must read, or nil. One that is not lent and is open anyway is left alone.
func (rs *Registries) find(ctx context.Context, target Target) *registry {
	if rs == nil {
		return nil
	}
	r := rs.byTarget[target]
	if r == nil || r.lent {
		return r
	}
	_, err := rs.gate.decide(ctx, target, r.origin.Scheme, false)
	if _, isClosed := errors.AsType[*Refusal](err); !isClosed || !rs.opensOwn(ctx, r) {
		return nil
	}
	return r
}

// opensOwn reports whether a registry that is not lent is open for downloads. An allow list must have the preset for that.
func (rs *Registries) opensOwn(ctx context.Context, r *registry) bool {
	rs.gate.mu.Lock()
	policy := rs.gate.policy
	rs.gate.mu.Unlock()
	if policy.Listed && !slices.ContainsFunc(policy.Allow, func(rule Rule) bool { return rule.name == "*" || presets[rule.name] != nil }) {
		return false
	}
	target, _ := TargetOf(r.origin) // it has been parsed before
	route, err := rs.gate.decide(ctx, target, r.origin.Scheme, true)
	// The owner of a name chooses where it leads, and no registry is where a cloud has its metadata.
	return err == nil && !slices.ContainsFunc(route.addrs, func(addr netip.Addr) bool { return plain(addr).IsLinkLocalUnicast() })
}

// serve takes over a connection that is meant for the registry.
func (r *registry) serve(conn net.Conn) {
	if r.tls != nil {
		conn = tls.Server(conn, r.tls)
	}
	r.server().serve(conn)
}

var (
	// readingPost matches the questions that are asked by POST: npm's audit, and git's fetch of an index.
	readingPost = lazy.Regexp(`/-/npm/v1/security/(advisories/bulk|audits(/quick)?)$|/git-upload-pack$`)
	// accountPath matches where registries tell of an account, or trade one token for another. Its names must be whole, since
	// npm has the package user-home at /user-home/-/user-home-2.0.0.tgz.
	accountPath = lazy.Regexp(`(?i)/-/(user|v1/login|npm/v1/(tokens|user))(/|$)|/api/(npm/auth|v1/(api_keys?|me))([/.]|$)|` +
		`/api/npm/[^/]+/auth/|^/(v2/token|jwt/auth)(/|$)`)
	// adminPath matches the interfaces of Artifactory and Nexus. A group in Maven may be named so too, and then has mavenFiles.
	adminPath  = lazy.Regexp(`(?i)/(api/security|access/api|service/rest)(/|$)`)
	mavenFiles = lazy.Regexp(`(/maven-metadata\.xml|\d[^/]*\.(jar|aar|war|pom|module))(\.(sha\d+|md5|asc))?$`)
	// pathParameter is what servers in Java leave out of a path.
	pathParameter = lazy.Regexp(`;[^/]*`)
	// methodOverride matches the name of a header or a parameter by which some servers let a request stand for another method.
	methodOverride = lazy.Regexp(`(?i)(^|[&;])[^&;=]*method`)
	// packageFile matches the files that a registry may keep outside its index's directory.
	packageFile = lazy.Regexp(`\.(tgz|tar\.(gz|bz2|xz|zst)|zip|whl|metadata|crate|gem|jar|pom|conda)$|/download$`)
	// forgeFile matches where GitLab, Gitea and GitHub serve a repository's source and its jobs' files, which are no packages.
	forgeFile = lazy.Regexp(`(?i)/api/v\d/(projects|repos)/.*/(repository|archive|raw|media|jobs|actions)[/.]|/-/(archive|raw|jobs)/|` +
		`^/[^/]+/[^/]+/(archive|raw|media|actions)/`)
)

// servedPath is a request's path as the most lenient server reads it.
func servedPath(r *http.Request) string {
	return path.Clean("/" + pathParameter().ReplaceAllString(strings.ReplaceAll(r.URL.Path, `\`, "/"), ""))
}

func isDownload(r *http.Request) bool {
	name := servedPath(r)
	reads := r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodPost && readingPost().MatchString(name)
	for header := range r.Header {
		reads = reads && !methodOverride().MatchString(header) && header != "Upgrade"
	}
	query, err := url.QueryUnescape(r.URL.RawQuery)
	isAccounts := accountPath().MatchString(name) || adminPath().MatchString(name) && !mavenFiles().MatchString(name)
	return reads && err == nil && !methodOverride().MatchString(query) && !hasDotDot(r.URL.Path) && !isAccounts
}

// serveHTTP sends what is no download as the proxy would: without a credential, and only where the rules allow it.
func (rs *Registries) serveHTTP(r *registry, w http.ResponseWriter, request *http.Request) {
	downloads := isDownload(request)
	transport, secrets := rs.ordinary, []string(nil)
	if downloads && (r.lent || rs.opensOwn(request.Context(), r)) {
		transport = rs.trusted
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // a server may answer before it has read all
	(&httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorLog: quiet,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = r.origin.Scheme, r.origin.Host, p.In.URL.RawQuery
			if downloads && r.lent {
				secrets = addCredentials(p.Out, r.host, rs.credentials())
			}
		},
		ModifyResponse: func(reply *http.Response) error {
			// A session that the credential has opened would serve for more than downloads.
			if len(secrets) > 0 {
				reply.Header.Del("Set-Cookie")
			}
			maskReply(reply, secrets)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if !downloads {
				err = fmt.Errorf("%s is open for downloads alone: %w", r.host, err)
			}
			http.Error(w, maskText(rs.gate.explain(err), secrets), statusOf(err))
		},
	}).ServeHTTP(w, request)
}

// tokenHeaders are those in which registries take a token. In any other, a server might send it back.
var tokenHeaders = []string{"Authorization", "Private-Token", "Deploy-Token", "Job-Token", "X-Jfrog-Art-Api", "X-Api-Key"}

// addCredentials returns the secrets that it has put in the request.
func addCredentials(request *http.Request, host string, all []RegistryCredential) (secrets []string) {
	var best RegistryCredential
	// A credential for the request's own directory beats one that serves only for a package's file, and the deepest wins.
	rank := func(c RegistryCredential) int {
		if c.Path == "" || c.Path == "/" || strings.HasPrefix(request.URL.Path+"/", c.Path+"/") {
			return len(c.Path) + 2
		}
		if name := servedPath(request); packageFile().MatchString(name) && !forgeFile().MatchString(name) {
			return 1
		}
		return 0
	}
	for _, c := range all {
		switch {
		case c.Host != host && c.Host != "":
		case c.InPath:
			secrets = append(secrets, replaceInPath(request.URL, c)...)
		case rank(c) == 0:
		case c.Header == "":
			secrets = append(secrets, replacePlaceholder(request.Header, c)...)
		case best.Header == "" || rank(c) > rank(best):
			best = c
		}
	}
	if best.Header != "" && request.Header.Get("Authorization") == "" {
		request.Header.Set("Authorization", best.Header)
		secrets = append(secrets, secretsOf(best.Header)...)
	}
	if len(secrets) > 0 {
		for _, name := range misleading {
			request.Header.Del(name)
		}
	}
	return secrets
}

// replaceInPath returns the secret if it has put that in. The registry's own links and redirects have it masked, so the mask
// stands for it too.
func replaceInPath(address *url.URL, c RegistryCredential) []string {
	segments := strings.Split(address.EscapedPath(), "/")
	i := slices.IndexFunc(segments, func(segment string) bool {
		segment, _ = url.PathUnescape(segment) // EscapedPath is well formed
		return segment == c.Placeholder || segment == strings.Repeat("*", len(c.Secret))
	})
	if i < 0 {
		return nil
	}
	segments[i] = url.PathEscape(c.Secret)
	address.RawPath = strings.Join(segments, "/")
	address.Path, _ = url.PathUnescape(address.RawPath) // each segment is well formed
	return []string{c.Secret}
}

// replacePlaceholder returns the secrets that it has put in.
func replacePlaceholder(header http.Header, c RegistryCredential) (secrets []string) {
	for _, name := range tokenHeaders {
		value := header.Get(name)
		encoded, isBasic := strings.CutPrefix(value, "Basic ")
		if login, err := base64.StdEncoding.DecodeString(encoded); isBasic && err == nil && strings.Contains(string(login), c.Placeholder) {
			value = "Basic " + base64.StdEncoding.EncodeToString([]byte(strings.Replace(string(login), c.Placeholder, c.Secret, 1)))
		} else if strings.Contains(value, c.Placeholder) {
			value = strings.Replace(value, c.Placeholder, c.Secret, 1)
		} else {
			continue
		}
		header.Set(name, value)
		// The sandbox chooses the header's shape, so that cannot tell which part is the secret.
		secrets = append(secrets, secretsOf(value)...)
		if !c.IsUser || mayBeToken(c.Secret) {
			secrets = append(secrets, c.Secret)
		}
	}
	return secrets
}

// secretsOf returns what a reply must not quote of a header. A user's name is left out, since packages are named after it.
func secretsOf(value string) []string {
	token := value[strings.LastIndex(value, " ")+1:]
	login, err := base64.StdEncoding.DecodeString(token)
	if err != nil || !strings.HasPrefix(value, "Basic ") {
		return []string{token}
	}
	user, password, _ := strings.Cut(string(login), ":")
	switch {
	case password == "" || password == "x-oauth-basic":
		return []string{token, user}
	case mayBeToken(user):
		return []string{token, user, password}
	}
	return []string{token, password}
}

// mayBeToken reports whether what stands for a user is too long for a name.
func mayBeToken(user string) bool { return len(user) >= 20 && !strings.Contains(user, "@") }
