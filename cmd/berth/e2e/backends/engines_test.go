//go:build linux

package backends_test

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// unseenWorld lies where the engine has another directory, so that it sees none of the world's files.
func unseenWorld(t *testing.T) *e2e.World {
	t.Parallel()
	root, err := os.MkdirTemp(rig.Docker(t).Unseen, "w")
	rig.Must(t, err)
	return e2e.NewWorldIn(t, root, "docker")
}

// cable carries connections, and can be pulled.
type cable struct {
	mu     sync.Mutex
	pulled bool
	conns  []*wire
}

func layCable(w *e2e.World, listener net.Listener, network, address string) *cable {
	c := &cable{}
	w.Cleanup(func() { _ = listener.Close() })
	w.Cleanup(w.TearDown) // while the cable is still there
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			c.mu.Lock()
			if far, err := net.Dial(network, address); err != nil {
				_ = near.Close()
			} else if c.pulled {
				_, _ = near.Close(), far.Close()
			} else {
				a, b := &wire{Duplex: near.(stream.Duplex)}, &wire{Duplex: far.(stream.Duplex)}
				c.conns = append(c.conns, a, b)
				go stream.Splice(a, b)
			}
			c.mu.Unlock()
		}
	}()
	return c
}

func (c *cable) pull(pulled bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pulled = pulled
	for _, conn := range c.conns {
		_ = conn.Close()
	}
}

// silence makes the open connections lose all that is sent on them, as a link that has gone without a word does.
func (c *cable) silence() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pulled = true
	for _, conn := range c.conns {
		conn.silent.Store(true)
	}
}

type wire struct {
	stream.Duplex
	silent atomic.Bool
}

func (w *wire) Write(p []byte) (int, error) {
	if w.silent.Load() {
		return len(p), nil
	}
	return w.Duplex.Write(p)
}

// worldOverSSH returns the engine's address too. Its ssh notes the PATH and the agent that it gets.
func worldOverSSH(t *testing.T) (*e2e.World, *cable, string) {
	w, sshd := unseenWorld(t), rig.StartSSHD(t)
	rig.Tool(t, "docker")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Must(t, err)
	link := layCable(w, listener, "tcp", "127.0.0.1:"+sshd.Port)
	// OpenSSH looks for its config by the account, and not by HOME.
	rig.WriteFile(t, w.Home+"/ssh.conf", sshd.ClientConfig)
	rig.WriteFile(t, w.Home+"/bin/ssh",
		"#!/bin/sh\necho \"$PATH $SSH_AUTH_SOCK\" > ~/given\nexec "+rig.Tool(t, "ssh")+` -F "$HOME/ssh.conf" "$@"`)
	address := "sshd:" + e2e.PortOf(listener.Addr().String()) + strings.TrimPrefix(rig.Docker(t).Host, "unix://")
	w.AddEnv("PATH="+w.Home+"/bin:/usr/bin:/bin", "DOCKER_HOST=ssh://"+address)
	return w, link, address
}

func TestAnEngineOverSSH(t *testing.T) {
	w, link, address := worldOverSSH(t)
	w.AddEnv("DOCKER_HOST=ssh://stranger@" + address)
	w.Fails(1, e2e.Argv("create far --checkout clone"), "cannot be reached", "Permission denied")

	w.AddEnv("DOCKER_HOST=ssh://" + address)
	for _, flags := range []string{"", "--checkout shared", "--checkout clone --mount README.md:/readme"} {
		w.Fails(1, e2e.Argv("create far "+flags), "on another machine", "clone or mountless")
	}
	e2e.Equal(t, "branches after the refusals", w.Git("branch", "--format=%(refname:short)"), "main")
	url := w.Create("far", "clone", "--port", "3000").Ports[0].URL
	e := w.Editor()
	e.Call("watch/subscribe", e2e.Obj{"sandbox": "far"})
	w.Sh("far", "echo edited > README.md && git commit -qam Edit")
	e.AwaitChange(protocol.Change{Path: "README.md", Kind: protocol.Changed})
	w.Serve("far", "tcp4 :3000")

	link.pull(true)
	e.AwaitState("far", protocol.StateBroken)
	e2e.WantIn(t, w.Inspect("far").Problem, "cannot be reached")
	e2e.WantIn(t, w.Run("doctor").Stdout, "keeps trying")
	link.pull(false)
	rig.Eventually(t, "it is back by itself", func() bool { return w.Inspect("far").State == protocol.StateRunning })
	w.WantAnswer("from a server that ran through the gap", url)

	w.AddEnv("DOCKER_HOST=unix://" + w.Home + "/other.sock")
	w.KillHost()
	w.OK("merge", "far", "--rm")
	e2e.Equal(t, "the merged file", w.Read("README.md"), "edited\n")
}

func TestASilentLinkComesBackWithNoClientThere(t *testing.T) {
	w, link, _ := worldOverSSH(t)
	const path = "/usr/bin:/bin"
	tools, first, second := w.File("tools"), w.Home+"/first.sock", w.Home+"/second.sock"
	for _, name := range []string{tools + "/tool", first, second} {
		rig.WriteFile(t, name, "")
	}
	w.AddEnv("PATH="+w.Home+"/bin:"+tools+":"+path, "SSH_AUTH_SOCK="+first)
	url := w.Create("far", "mountless", "--port", "3000").Ports[0].URL
	w.Serve("far", "tcp4 :3000")
	e2e.Equal(t, "what ssh got at first", rig.ReadFile(t, w.Home+"/given"), w.Home+"/bin:"+tools+":"+path+" "+first+"\n")

	// The user logs in anew, and a sandbox that can write part of that PATH comes and stops.
	rig.Must(t, os.Remove(first))
	w.AddEnv("SSH_AUTH_SOCK=" + second)
	w.OK("stop", w.Create("near", "shared", "--backend", "native").Name)
	pid := w.Host().Pid
	link.silence()
	listens := func() bool {
		conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
		return err == nil && conn.Close() == nil
	}
	rig.Eventually(t, "the loss is noticed", func() bool { return !listens() })
	time.Sleep(7 * time.Second) // longer than an idle host stays
	link.pull(false)
	rig.Eventually(t, "the port is back", listens)
	w.WantAnswer("after the gap", url)
	e2e.Equal(t, "the host", w.Host().Pid, pid)
	e2e.Equal(t, "what ssh got at last", rig.ReadFile(t, w.Home+"/given"), w.Home+"/bin:"+path+" "+second+"\n")
}

func TestTheGuestIsThatOfTheImagesArchitecture(t *testing.T) {
	w := unseenWorld(t)
	other := map[bool]string{false: "amd64", true: "arm64"}[runtime.GOARCH == "amd64"]
	w.AddEnv("DOCKER_HOST=" + rig.Docker(t).Front(t, func(out http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, "/images/") || !strings.HasSuffix(r.URL.Path, rig.BusyboxImage+"/json") {
			return false
		}
		image, _ := rig.Docker(t).ImageInspect(r.Context(), rig.BusyboxImage)
		image.Architecture = other
		return json.NewEncoder(out).Encode(image) == nil
	}))
	w.Cleanup(w.TearDown) // while the front is still there
	w.Berth = w.Home + "/berth"
	rig.Must(t, os.Link(rig.Guest(t), w.Berth))
	create := e2e.Argv("create far --checkout mountless --image " + rig.BusyboxImage)
	w.Fails(1, create, "no guest program for linux/"+other)
	// This processor must run it, so it differs only by a mark.
	rig.WriteFile(t, w.Home+"/berth-guest-linux-"+other, rig.ReadFile(t, w.Berth)+other)
	w.OK(create...)
	e2e.Equal(t, "the mark of the guest inside", w.Sh("far", "tail -c 5 /.berth/berth"), other)
}

func TestAnEngineThatIsNotYetReadyIsTriedAgain(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	var refusals atomic.Int32
	w.AddEnv("DOCKER_HOST=" + rig.Docker(t).Front(t, func(out http.ResponseWriter, _ *http.Request) bool {
		refused := refusals.Add(-1) >= 0
		if refused {
			http.Error(out, "starting", http.StatusServiceUnavailable)
		}
		return refused
	}))
	w.Cleanup(w.TearDown) // while the front is still there
	w.Create("fix", "mountless")
	w.KillHost()
	refusals.Store(3)
	w.Editor().AwaitState("fix", protocol.StateRunning)
	e2e.Equal(t, "all refusals were met", refusals.Load() < 0, true)
}

func TestAnEngineOverTLS(t *testing.T) {
	w := unseenWorld(t)
	id := fmt.Sprintf("%x", sha256.Sum256([]byte("far")))
	certs, strangers := w.Home+"/.docker/contexts/tls/"+id+"/docker", w.Home+"/strangers"
	for _, dir := range []string{certs, strangers} {
		rig.Must(t, os.MkdirAll(dir, 0o700))
		w.Must(w.In(dir).Program("openssl",
			e2e.Argv("req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem")...))
		rig.Must(t, os.Link(dir+"/cert.pem", dir+"/ca.pem"))
	}
	pair, err := tls.LoadX509KeyPair(certs+"/cert.pem", certs+"/key.pem")
	rig.Must(t, err)
	clients := x509.NewCertPool()
	clients.AddCert(pair.Leaf)
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: clients,
	})
	rig.Must(t, err)
	layCable(w, listener, "unix", strings.TrimPrefix(rig.Docker(t).Host, "unix://"))
	address := "tcp://" + listener.Addr().String()

	w.AddEnv("DOCKER_HOST="+address, "DOCKER_TLS_VERIFY=1", "DOCKER_CERT_PATH="+strangers)
	w.Fails(1, e2e.Argv("create far --checkout mountless"), "cannot be reached", "unknown authority")
	w.AddEnv("DOCKER_CERT_PATH=" + certs)
	w.Create("far", "mountless", "--repo", w.Project)
	e2e.Equal(t, "the file inside", w.Sh("far", "cat */README.md"), "# A project")

	rig.WriteFile(t, w.Home+"/.docker/contexts/meta/"+id+"/meta.json",
		`{"Name":"far","Metadata":{},"Endpoints":{"docker":{"Host":"`+address+`"}}}`)
	w.AddEnv("DOCKER_HOST=", "DOCKER_TLS_VERIFY=", "DOCKER_CERT_PATH=", "DOCKER_CONTEXT=far")
	w.Create("by-context", "clone")
	w.Fails(1, e2e.Argv("create near --checkout shared"), "cannot see", "clone")
}

func TestTheJourneyInAStandInForSBX(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("backend = 'sbx'")
	e2e.WantIn(t, w.Run("doctor").Stdout, "sbx is not on the PATH", "not been run against the real program")
	w.AddEnv("PATH=" + rig.SBX(t, "v0.54.1") + ":/usr/bin:/bin")
	w.Cleanup(w.TearDown) // while the stand-in is still there
	e2e.WantIn(t, w.Run("doctor").Stdout, "sbx v0.54.1; this backend has not been run against the real program")
	url := w.Create("fix", "worktree", "--port", "3000", "--cpus", "1", "--memory", "512m").Ports[0].URL
	w.Sh("fix", "echo edited > README.md && git commit -qam Edit")
	w.Serve("fix", "tcp4 :3000")
	w.KillHost()
	rig.Eventually(t, "it listens", func() bool { return len(w.Inspect("fix").Listening) > 0 })
	w.WantAnswer("under the next host", url)
	w.OK("merge", "fix", "--rm")
	e2e.Equal(t, "the merged file", w.Read("README.md"), "edited\n")

	w.Create("small", "mountless", "--image", rig.BusyboxImage)
	w.Sh("small", "test -e /bin/busybox && echo kept > file")
	w.OK("recreate", "small")
	e2e.Equal(t, "the file after a recreate", w.Sh("small", "cat file"), "kept")
}
