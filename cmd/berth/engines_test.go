//go:build linux

package main

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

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
	conns  []net.Conn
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
			} else if c.conns = append(c.conns, near, far); c.pulled {
				_, _ = near.Close(), far.Close()
			} else {
				go stream.Splice(near.(stream.Duplex), far.(stream.Duplex))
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

func TestAnEngineOverSSH(t *testing.T) {
	w, sshd := unseenWorld(t), rig.StartSSHD(t)
	rig.Tool(t, "docker")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Must(t, err)
	link := w.layCable(listener, "tcp", "127.0.0.1:"+sshd.Port)
	// OpenSSH looks for its config by the account, and not by HOME.
	rig.WriteFile(t, w.home+"/ssh.conf", sshd.ClientConfig)
	rig.WriteFile(t, w.home+"/bin/ssh", "#!/bin/sh\nexec "+rig.Tool(t, "ssh")+` -F "$HOME/ssh.conf" "$@"`)
	address := "sshd:" + portOf(listener.Addr().String()) + strings.TrimPrefix(rig.Docker(t).Host, "unix://")
	w.setenv("PATH="+w.home+"/bin:/usr/bin:/bin", "DOCKER_HOST=ssh://stranger@"+address)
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
	link.pull(false)
	rig.Eventually(t, "it is back by itself", func() bool { return w.inspect("far").State == protocol.StateRunning })
	w.wantAnswer("from a server that ran through the gap", url)

	w.setenv("DOCKER_HOST=unix://" + w.home + "/other.sock")
	w.killHost()
	w.ok("merge", "far", "--rm")
	equal(t, "the merged file", w.read("README.md"), "edited\n")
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
