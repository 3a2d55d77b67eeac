package egress

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// PlaceholderPrefix begins every placeholder.
const PlaceholderPrefix = "berth-placeholder-"

// Grant lets a sandbox use a key that it never sees.
type Grant struct {
	// Route is the prefix of the paths inside that lead to Upstream. No route is a prefix of another.
	Route    string
	Upstream *url.URL
	// Others take the place of Upstream for the paths with their prefixes, where a service has several APIs.
	Others map[string]*url.URL
	// Paths, if there are any, are the only prefixes for which the key is added.
	Paths []string
	// Placeholder is what the sandbox has in place of the key. With Always, a request need not show it.
	Placeholder string
	Always      bool
	// Header is written as in "Authorization: Bearer {key}". Without it, the key goes in whichever of keyHeaders had the placeholder.
	Header string
	Key    func(context.Context) (string, error)
	// Extra are headers that go with the key.
	Extra map[string]string
	// Refused, if set, hears that the upstream did not accept the key.
	Refused func(key string)
}

// BaseURL is the upstream's address inside.
func (g Grant) BaseURL() string { return "http://" + guest.ServiceAddress + "/" + g.Route }

// ParseUpstream reads a service's address. what says where it was written.
func ParseUpstream(what, text string) (*url.URL, error) {
	address, err := url.Parse(strings.TrimRight(strings.TrimSpace(text), "/"))
	if err == nil {
		_, err = TargetOf(address)
	}
	if err != nil || address.Scheme != "http" && address.Scheme != "https" || address.User != nil ||
		address.RawQuery+address.Fragment != "" {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s must be like https://HOST/PATH, with no password or query", what)
	}
	return address, nil
}

// Broker stands between one sandbox and the services whose keys stay on the host.
type Broker struct {
	server
	gate      *Gate
	transport http.RoundTripper
	// credential answers git's question about a host and a path.
	credential func(ctx context.Context, host, path string) (guest.Credential, error)
	awaited    *AwaitedGrants

	mu     sync.Mutex
	grants []*Grant
}

// StartBroker starts a broker that ends with ctx, and its connections with it.
func StartBroker(
	ctx context.Context, gate *Gate, awaited *AwaitedGrants, credential func(ctx context.Context, host, path string) (guest.Credential, error),
) *Broker {
	b := &Broker{gate: gate, transport: newTransport(ctx, gate, true), credential: credential, awaited: awaited}
	if gate.TestServer.IsValid() {
		b.transport = testTransport{b.transport, gate.TestServer}
	}
	b.server = startServer(ctx, b.serveHTTP)
	return b
}

// Transport is the way to services, for the host's own requests on behalf of the sandbox.
func (b *Broker) Transport() http.RoundTripper { return b.transport }

// testTransport sends a request for https://HOST/PATH to http://SERVER/HOST/PATH.
type testTransport struct {
	http.RoundTripper
	server netip.AddrPort
}

func (t testTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Scheme == "https" {
		request = request.Clone(request.Context())
		to := request.URL
		to.Scheme, to.Host, to.Path, to.RawPath = "http", t.server.String(), "/"+to.Host+to.Path, ""
	}
	return t.RoundTripper.RoundTrip(request)
}

// Serve takes over a connection from the sandbox.
func (b *Broker) Serve(conn net.Conn) { b.serve(conn) }

// Add puts a grant in force until revoke is called.
func (b *Broker) Add(g Grant) (revoke func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.grants = append(b.grants, &g)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.grants = slices.DeleteFunc(b.grants, func(other *Grant) bool { return other == &g })
	}
}

func (b *Broker) routed(path string) []*Grant {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.grants), func(g *Grant) bool { return !strings.HasPrefix(path+"/", "/"+g.Route+"/") })
}

// fail answers in the shape that the model APIs share, so that agents show the message.
func (b *Broker) fail(w http.ResponseWriter, status int, err error) {
	text, flat := b.gate.explain(err), protocol.AsError(err)
	if _, ours := errors.AsType[*protocol.Error](err); ours && flat.Hint != "" {
		text += "; " + flat.Hint
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"type": "error",
		"error": map[string]any{"type": "berth", "code": status, "message": text}})
}

func (b *Broker) serveHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == guest.CredentialPath {
		credential, err := b.credential(r.Context(), r.URL.Query().Get("host"), r.URL.Query().Get("path"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
			return
		}
		_ = json.NewEncoder(w).Encode(credential)
		return
	}
	switch grants := b.grantsFor(r); {
	case len(grants) == 0:
		b.fail(w, http.StatusUnauthorized,
			fmt.Errorf("the sandbox has no service at %.80q; an agent is lent its key by `berth run` or `berth agent`", r.URL.Path))
	case r.Method == http.MethodTrace || r.Method == http.MethodConnect || hasDotDot(r.URL.Path):
		b.fail(w, http.StatusBadRequest, errors.New("a service takes no TRACE, CONNECT or path with .. in it"))
	default:
		b.forward(w, r, grants)
	}
}

// hasDotDot reports whether some server might take a path for one outside the service's own.
func hasDotDot(path string) bool {
	return slices.ContainsFunc(strings.FieldsFunc(path, func(r rune) bool { return strings.ContainsRune(`/\;`, r) }),
		func(part string) bool { return part == ".." })
}

// misleading are the headers by which a request could ask for another site or path, or for an encoding that the mask cannot read.
var misleading = []string{"X-Host", "X-Original-Url", "X-Rewrite-Url", "Accept-Encoding"}

// forward replaces a request's placeholders with keys and sends it upstream. One that has no placeholder, such as one
// with an agent's own login, is sent as it is.
func (b *Broker) forward(w http.ResponseWriter, r *http.Request, grants []*Grant) {
	route, upstream, sent := grants[0].Route, grants[0].Upstream, r.Header.Clone()
	path := strings.TrimPrefix(r.URL.Path, "/"+route)
	isBelow := func(prefix string) bool { return strings.HasPrefix(path, prefix) }
	for prefix, other := range grants[0].Others {
		if isBelow(prefix) {
			upstream = other
		}
	}
	grants = slices.DeleteFunc(grants, func(g *Grant) bool { return !takePlaceholder(r, g.Placeholder) && !g.Always })
	added, keys := http.Header{}, []string{}
	for _, g := range grants {
		if g.Paths != nil && !slices.ContainsFunc(g.Paths, isBelow) {
			b.fail(w, http.StatusForbidden, fmt.Errorf("the login is lent for the use of models, and not for %.80q", path))
			return
		}
		key, err := g.Key(r.Context())
		if protocol.IsKind(err, protocol.KindUnavailable) {
			b.fail(w, http.StatusServiceUnavailable, err)
			return
		} else if err != nil {
			b.fail(w, http.StatusUnauthorized, err)
			return
		}
		for _, header := range g.headers(sent) {
			name, value, _ := strings.Cut(header, ":")
			added.Set(name, strings.ReplaceAll(strings.TrimSpace(value), "{key}", key))
		}
		for name, value := range g.Extra {
			added.Set(name, value)
		}
		keys = append(keys, key)
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // a server may answer before it has read all
	(&httputil.ReverseProxy{
		Transport: b.transport, FlushInterval: -1, ErrorLog: quiet,
		Rewrite: func(p *httputil.ProxyRequest) {
			out := *upstream
			out.Path += path
			out.RawPath, out.RawQuery = upstream.EscapedPath()+strings.TrimPrefix(p.In.URL.EscapedPath(), "/"+route), p.In.URL.RawQuery
			p.Out.URL = &out
			for _, name := range misleading {
				p.Out.Header.Del(name)
			}
			for name, values := range added {
				p.Out.Header[name] = values
			}
		},
		ModifyResponse: func(reply *http.Response) error {
			for i, g := range grants {
				if reply.StatusCode == http.StatusUnauthorized && g.Refused != nil {
					g.Refused(keys[i])
				}
			}
			// The client follows a redirect by itself, past the broker and so without the key.
			if location, err := reply.Location(); err == nil {
				reply.Header.Set("Location", location.String())
			}
			maskReply(reply, keys)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			b.fail(w, statusOf(err), errors.New(maskText(err.Error(), keys)))
		},
	}).ServeHTTP(w, r)
}

// keyHeaders are the ways in which model APIs take a key. In any other header, a server might send it back.
var keyHeaders = []string{"Authorization: Bearer {key}", "X-Api-Key: {key}", "X-Goog-Api-Key: {key}", "Api-Key: {key}"}

// headers returns those that carry the key, for a request that was sent with these.
func (g Grant) headers(sent http.Header) []string {
	if g.Header != "" {
		return []string{g.Header}
	}
	return slices.DeleteFunc(slices.Clone(keyHeaders), func(header string) bool {
		name, _, _ := strings.Cut(header, ":")
		return !strings.Contains(sent.Get(name), g.Placeholder)
	})
}

// takePlaceholder removes the headers and the query parameters that hold a placeholder, and reports whether there were any.
func takePlaceholder(r *http.Request, placeholder string) (found bool) {
	holds := func(value string) bool {
		if encoded, ok := strings.CutPrefix(value, "Basic "); ok {
			decoded, _ := base64.StdEncoding.DecodeString(encoded)
			value = string(decoded)
		}
		held := strings.Contains(value, placeholder)
		found = found || held
		return held
	}
	for name, values := range r.Header {
		if slices.ContainsFunc(values, holds) {
			delete(r.Header, name)
		}
	}
	r.URL.RawQuery = strings.Join(slices.DeleteFunc(strings.Split(r.URL.RawQuery, "&"), holds), "&")
	return found
}

// minMasked is the length below which a key would also match ordinary text.
const minMasked = 8

// spellings returns the keys as they are, and as a server would quote them in JSON or in an address.
func spellings(keys []string) (all []string) {
	for _, key := range keys {
		if len(key) < minMasked {
			continue
		}
		quoted, _ := json.Marshal(key) // a string never fails
		inJSON := string(quoted[1 : len(quoted)-1])
		all = append(all, key, inJSON, strings.ReplaceAll(inJSON, "/", `\/`), url.QueryEscape(key), url.PathEscape(key))
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func maskText(text string, keys []string) string {
	for _, key := range spellings(keys) {
		text = strings.ReplaceAll(text, key, strings.Repeat("*", len(key)))
	}
	return text
}

// maskReply hides the keys from a sandbox if the upstream quotes them. Lengths stay as they are.
func maskReply(reply *http.Response, keys []string) {
	for _, values := range reply.Header {
		for i, value := range values {
			values[i] = maskText(value, keys)
		}
	}
	for _, key := range spellings(keys) {
		// After a switch of protocols the body is a connection.
		if reply.StatusCode != http.StatusSwitchingProtocols {
			reply.Body = &masked{ReadCloser: reply.Body, key: []byte(key)}
		}
	}
}

// masked delays only those bytes that may be the beginning of the key, so a stream stays one.
type masked struct {
	io.ReadCloser
	key []byte
	// Of held, the first clear bytes may be passed on.
	held  []byte
	clear int
	err   error
}

func (m *masked) Read(p []byte) (int, error) {
	for m.clear == 0 && m.err == nil && len(p) > 0 {
		var n int
		n, m.err = m.ReadCloser.Read(p)
		m.held = append(m.held, p[:n]...)
		if bytes.Contains(m.held, m.key) {
			m.held = bytes.ReplaceAll(m.held, m.key, bytes.Repeat([]byte("*"), len(m.key)))
		}
		m.clear = max(0, len(m.held)-len(m.key)+1)
		for m.clear < len(m.held) && (m.err != nil || !bytes.HasPrefix(m.key, m.held[m.clear:])) {
			m.clear++
		}
	}
	n := copy(p, m.held[:m.clear])
	m.held, m.clear = m.held[:copy(m.held, m.held[n:])], m.clear-n
	if len(m.held) == 0 {
		return n, m.err
	}
	return n, nil
}
