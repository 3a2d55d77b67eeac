//go:build linux

package main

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
	"github.com/berth/berth/rpc/protocol"
)

// unseenWorld lies where the engine has another directory, so that it sees none of the world's files.
func unseenWorld(t *testing.T) *world {
	t.Parallel()
	root, err := os.MkdirTemp(rig.Docker(t).Unseen, "w")
	rig.Must(t, err)
	return newWorldIn(t, root, "docker")
}

// cable carries connections, and can be pulled.
type cable struct {
	mu     sync.Mutex
	pulled bool
	conns  []*wire
}

func (w *world) layCable(listener net.Listener, network, address string) *cable {
	c := &cable{}
	w.Cleanup(func() { _ = listener.Close() })
	w.Cleanup(w.tearDown) // while the cable is still there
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
func worldOverSSH(t *testing.T) (*world, *cable, string) {
	w, sshd := unseenWorld(t), rig.StartSSHD(t)
	rig.Tool(t, "docker")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Must(t, err)
	link := w.layCable(listener, "tcp", "127.0.0.1:"+sshd.Port)
	// OpenSSH looks for its config by the account, and not by HOME.
	rig.WriteFile(t, w.home+"/ssh.conf", sshd.ClientConfig)
	rig.WriteFile(t, w.home+"/bin/ssh", "#!/bin/sh\necho \"$PATH $SSH_AUTH_SOCK\" > ~/given\nexec "+rig.Tool(t, "ssh")+` -F "$HOME/ssh.conf" "$@"`)
	address := "sshd:" + portOf(listener.Addr().String()) + strings.TrimPrefix(rig.Docker(t).Host, "unix://")
	w.setenv("PATH="+w.home+"/bin:/usr/bin:/bin", "DOCKER_HOST=ssh://"+address)
	return w, link, address
}

func TestAnEngineOverSSH(t *testing.T) {
	w, link, address := worldOverSSH(t)
	w.setenv("DOCKER_HOST=ssh://stranger@" + address)
	w.fails(1, argv("create far --checkout clone"), "cannot be reached", "Permission denied")

	w.setenv("DOCKER_HOST=ssh://" + address)
	for _, flags := range []string{"", "--checkout shared", "--checkout clone --mount README.md:/readme"} {
		w.fails(1, argv("create far "+flags), "on another machine", "clone or mountless")
	}
	equal(t, "branches after the refusals", w.git("branch", "--format=%(refname:short)"), "main")
	url := w.create("far", "clone", "--port", "3000").Ports[0].URL
	e := w.editor()
	e.call("watch/subscribe", obj{"sandbox": "far"})
	w.sh("far", "echo edited > README.md && git commit -qam Edit")
	e.awaitChange(protocol.Change{Path: "README.md", Kind: protocol.Changed})
	w.serve("far", "TCP-LISTEN:3000")

	link.pull(true)
	e.awaitState("far", protocol.StateBroken)
	wantIn(t, w.inspect("far").Problem, "cannot be reached")
	wantIn(t, w.run("doctor").stdout, "keeps trying")
	link.pull(false)
	rig.Eventually(t, "it is back by itself", func() bool { return w.inspect("far").State == protocol.StateRunning })
	w.wantAnswer("from a server that ran through the gap", url)

	w.setenv("DOCKER_HOST=unix://" + w.home + "/other.sock")
	w.killHost()
	w.ok("merge", "far", "--rm")
	equal(t, "the merged file", w.read("README.md"), "edited\n")
}

func TestASilentLinkComesBackWithNoClientThere(t *testing.T) {
	w, link, _ := worldOverSSH(t)
	const path = "/usr/bin:/bin"
	tools, first, second := w.file("tools"), w.home+"/first.sock", w.home+"/second.sock"
	for _, name := range []string{tools + "/tool", first, second} {
		rig.WriteFile(t, name, "")
	}
	w.setenv("PATH="+w.home+"/bin:"+tools+":"+path, "SSH_AUTH_SOCK="+first)
	url := w.create("far", "mountless", "--port", "3000").Ports[0].URL
	w.serve("far", "TCP-LISTEN:3000")
	equal(t, "what ssh got at first", rig.ReadFile(t, w.home+"/given"), w.home+"/bin:"+tools+":"+path+" "+first+"\n")

	// The user logs in anew, and a sandbox that can write part of that PATH comes and stops.
	rig.Must(t, os.Remove(first))
	w.setenv("SSH_AUTH_SOCK=" + second)
	w.ok("stop", w.create("near", "shared", "--backend", "native").Name)
	pid := w.host().Pid
	link.silence()
	listens := func() bool {
		conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
		return err == nil && conn.Close() == nil
	}
	rig.Eventually(t, "the loss is noticed", func() bool { return !listens() })
	time.Sleep(7 * time.Second) // longer than an idle host stays
	link.pull(false)
	rig.Eventually(t, "the port is back", listens)
	w.wantAnswer("after the gap", url)
	equal(t, "the host", w.host().Pid, pid)
	equal(t, "what ssh got at last", rig.ReadFile(t, w.home+"/given"), w.home+"/bin:"+path+" "+second+"\n")
}

func TestTheGuestIsThatOfTheImagesArchitecture(t *testing.T) {
	w := unseenWorld(t)
	other := map[bool]string{false: "amd64", true: "arm64"}[runtime.GOARCH == "amd64"]
	w.setenv("DOCKER_HOST=" + rig.Docker(t).Front(t, func(out http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, "/images/") || !strings.HasSuffix(r.URL.Path, rig.BusyboxImage+"/json") {
			return false
		}
		image, _ := rig.Docker(t).ImageInspect(r.Context(), rig.BusyboxImage)
		image.Architecture = other
		return json.NewEncoder(out).Encode(image) == nil
	}))
	w.Cleanup(w.tearDown) // while the front is still there
	w.berth = w.home + "/berth"
	rig.Must(t, os.Link(rig.Guest(t), w.berth))
	create := argv("create far --checkout mountless --image " + rig.BusyboxImage)
	w.fails(1, create, "no guest program for linux/"+other)
	// This processor must run it, so it differs only by a mark.
	rig.WriteFile(t, w.home+"/berth-guest-linux-"+other, rig.ReadFile(t, w.berth)+other)
	w.ok(create...)
	equal(t, "the mark of the guest inside", w.sh("far", "tail -c 5 /.berth/berth"), other)
}

func TestAnEngineThatIsNotYetReadyIsTriedAgain(t *testing.T) {
	w := parallelWorld(t, "docker")
	var refusals atomic.Int32
	w.setenv("DOCKER_HOST=" + rig.Docker(t).Front(t, func(out http.ResponseWriter, _ *http.Request) bool {
		refused := refusals.Add(-1) >= 0
		if refused {
			http.Error(out, "starting", http.StatusServiceUnavailable)
		}
		return refused
	}))
	w.Cleanup(w.tearDown) // while the front is still there
	w.create("fix", "mountless")
	w.killHost()
	refusals.Store(3)
	w.editor().awaitState("fix", protocol.StateRunning)
	equal(t, "all refusals were met", refusals.Load() < 0, true)
}

func TestAnEngineOverTLS(t *testing.T) {
	w := unseenWorld(t)
	id := fmt.Sprintf("%x", sha256.Sum256([]byte("far")))
	certs, strangers := w.home+"/.docker/contexts/tls/"+id+"/docker", w.home+"/strangers"
	for _, dir := range []string{certs, strangers} {
		rig.Must(t, os.MkdirAll(dir, 0o700))
		w.must(w.in(dir).program("openssl", argv("req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem")...))
		rig.Must(t, os.Link(dir+"/cert.pem", dir+"/ca.pem"))
	}
	pair, err := tls.LoadX509KeyPair(certs+"/cert.pem", certs+"/key.pem")
	rig.Must(t, err)
	clients := x509.NewCertPool()
	clients.AddCert(pair.Leaf)
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: clients})
	rig.Must(t, err)
	w.layCable(listener, "unix", strings.TrimPrefix(rig.Docker(t).Host, "unix://"))
	address := "tcp://" + listener.Addr().String()

	w.setenv("DOCKER_HOST="+address, "DOCKER_TLS_VERIFY=1", "DOCKER_CERT_PATH="+strangers)
	w.fails(1, argv("create far --checkout mountless"), "cannot be reached", "unknown authority")
	w.setenv("DOCKER_CERT_PATH=" + certs)
	w.create("far", "mountless", "--repo", w.project)
	equal(t, "the file inside", w.sh("far", "cat */README.md"), "# A project")

	rig.WriteFile(t, w.home+"/.docker/contexts/meta/"+id+"/meta.json", `{"Name":"far","Metadata":{},"Endpoints":{"docker":{"Host":"`+address+`"}}}`)
	w.setenv("DOCKER_HOST=", "DOCKER_TLS_VERIFY=", "DOCKER_CERT_PATH=", "DOCKER_CONTEXT=far")
	w.create("by-context", "clone")
	w.fails(1, argv("create near --checkout shared"), "cannot see", "clone")
}

func TestTheJourneyInAStandInForSBX(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("backend = 'sbx'")
	wantIn(t, w.run("doctor").stdout, "sbx is not on the PATH", "not been run against the real program")
	w.setenv("PATH=" + rig.SBX(t, "v0.54.1") + ":/usr/bin:/bin")
	w.Cleanup(w.tearDown) // while the stand-in is still there
	wantIn(t, w.run("doctor").stdout, "sbx v0.54.1; this backend has not been run against the real program")
	url := w.create("fix", "worktree", "--port", "3000", "--cpus", "1", "--memory", "512m").Ports[0].URL
	w.sh("fix", "echo edited > README.md && git commit -qam Edit")
	w.serve("fix", "TCP-LISTEN:3000")
	w.killHost()
	rig.Eventually(t, "it listens", func() bool { return len(w.inspect("fix").Listening) > 0 })
	w.wantAnswer("under the next host", url)
	w.ok("merge", "fix", "--rm")
	equal(t, "the merged file", w.read("README.md"), "edited\n")

	w.create("small", "mountless", "--image", rig.BusyboxImage)
	w.sh("small", "test -e /bin/busybox && echo kept > file")
	w.ok("recreate", "small")
	equal(t, "the file after a recreate", w.sh("small", "cat file"), "kept")
}
