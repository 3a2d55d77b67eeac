// Package githelper has the roles in which a sandbox's git, gh and ssh run the guest program, to reach the host's proxy
// and the credentials that the host keeps.
package githelper

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/backends/guest"
)

// Connect is ssh's ProxyCommand.
func Connect(args []string) error {
	if len(args) != 2 {
		return errors.New("this role needs a host and a port")
	}
	target := net.JoinHostPort(args[0], args[1])
	conn, err := net.Dial("tcp", guest.ProxyAddress)
	var from io.Reader
	if err == nil {
		from, err = askProxy(conn, target)
	} else if conn, err = net.DialTimeout("tcp", target, 30*time.Second); err == nil {
		from = conn
	}
	if err != nil {
		return err
	}
	// This ends with the process.
	go func() {
		_, _ = io.Copy(conn, os.Stdin) // a failure shows in the other direction
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(os.Stdout, from)
	return err
}

func askProxy(conn net.Conn, target string) (io.Reader, error) {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target}
	if err := request.Write(conn); err != nil {
		return nil, err
	}
	from := bufio.NewReader(conn)
	reply, err := http.ReadResponse(from, request) //nolint:bodyclose // the body is the tunnel
	if err == nil && reply.StatusCode != http.StatusOK {
		err = errorOf(reply)
	}
	return from, err
}

func errorOf(reply *http.Response) error {
	text, _ := io.ReadAll(reply.Body) // any part of it helps
	return errors.New(strings.TrimPrefix(strings.TrimSpace(string(text)), "berth: "))
}

func fetchCredential(host, path string) (credential guest.Credential, err error) {
	direct := http.Client{Transport: &http.Transport{}}
	query := url.Values{"host": {host}, "path": {path}}
	reply, err := direct.Get("http://" + guest.ServiceAddress + guest.CredentialPath + "?" + query.Encode())
	if err != nil {
		return credential, fmt.Errorf("ask berth's host for the credential of %s: %w", host, err)
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return credential, errorOf(reply)
	}
	return credential, json.NewDecoder(reply.Body).Decode(&credential)
}

// Credential is a credential helper for git. It answers only "get": a sandbox neither stores nor erases the user's credentials.
func Credential(args []string) error {
	asked := map[string]string{}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan() && lines.Text() != ""; {
		key, value, _ := strings.Cut(lines.Text(), "=")
		asked[key] = value
	}
	if !slices.Equal(args, []string{"get"}) || asked["protocol"] != "https" {
		return nil
	}
	credential, err := fetchCredential(asked["host"], asked["path"])
	if err == nil {
		_, err = fmt.Printf("username=%s\npassword=%s\n", credential.Username, credential.Password)
	}
	return err
}

// findGH returns the real gh, and not the script that starts this role, under whatever name the PATH has that.
// It returns "" if there is no other.
func findGH() string {
	script, _ := os.Stat(guest.ToolsDir + "/gh") // if it is missing, no file is the same
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if found, err := exec.LookPath(filepath.Join(dir, "gh")); err == nil {
			if info, err := os.Stat(found); err == nil && !os.SameFile(info, script) {
				return found
			}
		}
	}
	return ""
}

// GH runs gh, which asks no credential helper, with a token in its environment.
func GH(args []string) error {
	if len(args) == 0 {
		return errors.New("this role needs the hosts that have a credential")
	}
	hosts, program := strings.Split(args[0], ","), findGH()
	if program == "" {
		return errors.New("gh is not installed in the sandbox")
	}
	env := os.Environ()
	host := os.Getenv("GH_HOST")
	if host == "" && !slices.Contains(hosts, "github.com") {
		host, env = hosts[0], append(env, "GH_HOST="+hosts[0])
	}
	// gh sends each variable to a whole class of hosts, so only that of the chosen host is set.
	variable := "GH_ENTERPRISE_TOKEN"
	if host = cmp.Or(host, "github.com"); host == "github.com" || strings.HasSuffix(host, ".ghe.com") {
		variable = "GH_TOKEN"
	}
	if slices.Contains(hosts, host) && os.Getenv(variable) == "" {
		if credential, err := fetchCredential(host, ""); err == nil {
			env = append(env, variable+"="+credential.Password)
		} else {
			fmt.Fprintln(os.Stderr, "berth:", err)
		}
	}
	return syscall.Exec(program, append([]string{"gh"}, args[1:]...), env)
}
