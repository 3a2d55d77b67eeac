//go:build linux

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// ServeBehindProxy listens on an address of the loopback that no_proxy does not name.
func ServeBehindProxy(t testing.TB, handler http.HandlerFunc) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	rig.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	server.Start()
	t.Cleanup(server.Close)
	return listener.Addr().String()
}

// Greet sends a line at once, and at /endless keeps the reply open.
func Greet(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintln(w, "hello")
	if _ = http.NewResponseController(w).Flush(); r.URL.Path == "/endless" {
		<-r.Context().Done()
	}
}

// FirstLine starts a script and waits for a line. end waits for its exit.
func (w *World) FirstLine(sandbox, script string) (line string, end func() error) {
	w.Helper()
	cmd := w.Command("exec", sandbox, "--timeout", "1m", "--", "sh", "-c", script)
	out, err := cmd.StdoutPipe()
	rig.Must(w, err)
	rig.Must(w, cmd.Start())
	line, _ = bufio.NewReader(out).ReadString('\n')
	return line, func() error {
		_, _ = io.Copy(io.Discard, out)
		return cmd.Wait()
	}
}

// NetLog is a sandbox's network log, as "verdict count" in one line.
func (w *World) NetLog(args ...string) string {
	w.Helper()
	var all []string
	for _, e := range Decode[protocol.NetEntries](w, w.OK(append([]string{"net", "log", "--json"}, args...)...)).Entries {
		all = append(all, fmt.Sprint(e.Verdict, " ", e.Count))
	}
	return strings.Join(all, ", ")
}

// Serve starts a server in a sandbox, for WantAnswer to reach. listen is a network and an address, as in "tcp4 :3000".
func (w *World) Serve(sandbox, listen string) {
	w.Helper()
	if w.Sh(sandbox, "ls /tmp/shout 2>/dev/null; true") == "" {
		w.OK("cp", rig.Shout(w), sandbox+":/tmp/shout")
	}
	w.OK(append([]string{"exec", sandbox, "--detach", "--", "/tmp/shout"}, Argv(listen)...)...)
}

// WantAnswer checks that the server of Serve answers at a URL.
func (w *World) WantAnswer(when, url string) {
	w.Helper()
	Equal(w, "the answer "+when, Ask(w, Dialer("tcp", strings.TrimPrefix(url, "http://"))), "HELLO")
}

// PortOf returns the port at the end of a URL or an address.
func PortOf(url string) string { return url[strings.LastIndex(url, ":")+1:] }
