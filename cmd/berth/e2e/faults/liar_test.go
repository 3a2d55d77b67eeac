//go:build linux

package faults_test

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/cmd/berth/e2e"
)

// The kinds of frame, as a guest that has none of berth's code would know them.
const messageFrame, replyFrame, dataFrame, stdoutFrame = 1, 2, 3, 4

func guestFrame(kind byte, payload string) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{kind}, uint32(len(payload))), payload...)
}

// lie answers a request, whose op it is given, in the guest's place.
type lie func(op string, out io.ReadWriter)

// liar stands between the host and a real guest.
type liar struct {
	lie  atomic.Pointer[lie]
	told atomic.Int64
}

// impersonate takes over a native sandbox's socket. The host must not be running.
func impersonate(w *e2e.World, id string) *liar {
	dir, err := os.Open(w.State("native/" + id + "/instance-1"))
	rig.Must(w, err)
	w.Cleanup(func() { _ = dir.Close() })
	short := fmt.Sprintf("/proc/self/fd/%d/", dir.Fd())
	rig.Must(w, os.Rename(short+"guest.sock", short+"real.sock"))
	listener, err := net.Listen("unix", short+"guest.sock")
	rig.Must(w, err)
	w.Cleanup(func() { _ = listener.Close() })
	config := yamux.DefaultConfig()
	config.LogOutput, config.InitialStreamWindowSize, config.MaxStreamWindowSize = io.Discard, 1<<20, 1<<20
	l := &liar{}
	go func() {
		for host, err := listener.Accept(); err == nil; host, err = listener.Accept() {
			if guest, err := net.Dial("unix", short+"real.sock"); err == nil {
				near, _ := yamux.Server(host, config, nil)
				far, _ := yamux.Client(guest, config, nil)
				go l.stand(w, near, far)
			}
		}
	}()
	return l
}

func (l *liar) stand(w *e2e.World, host, guest *yamux.Session) {
	defer guest.Close()
	for asked, err := host.AcceptStream(); err == nil; asked, err = host.AcceptStream() {
		go func() {
			defer asked.Close()
			var request json.RawMessage
			var head struct{ Op string }
			if stream.New(asked).Receive(&request) != nil || json.Unmarshal(request, &head) != nil {
				return
			}
			if lie := l.lie.Load(); lie != nil && head.Op != "hello" {
				l.told.Add(1)
				(*lie)(head.Op, asked)
			} else if passed, err := guest.OpenStream(w.Context()); err == nil && stream.New(passed).Send(request) == nil {
				stream.Splice(asked, passed)
			}
		}()
	}
}

func saying(frames ...[]byte) lie {
	return func(_ string, out io.ReadWriter) { _, _ = out.Write(bytes.Join(frames, nil)) }
}

// endlessly begins as the truth would, for the requests that have more than a reply.
func endlessly(frame []byte) lie {
	frames := bytes.Repeat(frame, 1+(64<<10)/len(frame))
	return func(op string, out io.ReadWriter) {
		var err error
		if op == "exec" || op == "watch" {
			_, err = out.Write(guestFrame(replyFrame, "{}"))
		}
		for err == nil {
			_, err = out.Write(frames)
		}
	}
}

func archiveOf(headers ...tar.Header) lie {
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, header := range headers {
		header.Mode = 0o777
		_ = archive.WriteHeader(&header)
	}
	_ = archive.Close()
	return saying(guestFrame(dataFrame, packed.String()), guestFrame(replyFrame, "{}"))
}

func lies(outside string) map[string]lie {
	const escapes = `../../outside/planted\u001b]0;title\u0007`
	ok, top := guestFrame(replyFrame, "{}"), tar.Header{Name: "./", Typeflag: tar.TypeDir}
	paths := `"path":"` + escapes + `","name":"` + escapes + `"`
	everything := `{` + paths + `,"entries":[{` + paths + `}],"changes":[{` + paths + `,"kind":"created"}],"risks":[{` + paths + `}]}`
	return map[string]lie{
		"silence":                func(_ string, out io.ReadWriter) { _, _ = io.Copy(io.Discard, out) },
		"a huge length":          saying([]byte{replyFrame, 0xff, 0xff, 0xff, 0xff}),
		"a reply of many values": saying(guestFrame(replyFrame, `{"result":{"entries":[`+strings.Repeat("{},", 2<<20)+`{}]}}`)),
		"endless data":           endlessly(guestFrame(dataFrame, strings.Repeat("\x01", 1000))),
		"endless empty data":     endlessly(guestFrame(dataFrame, "")),
		"endless output":         endlessly(guestFrame(stdoutFrame, strings.Repeat("x", 1000))),
		"endless messages":       endlessly(guestFrame(messageFrame, `{"changes":[{"path":"a","kind":"changed"}]}`)),
		"errors with escapes": saying(guestFrame(replyFrame,
			`{"error":{"message":"`+escapes+`","kind":"`+escapes+`","hint":"`+escapes+`"}}`)),
		"paths that lead out":   saying(guestFrame(replyFrame, `{"result":`+everything+`}`), guestFrame(messageFrame, everything), ok),
		"a git that names them": saying(ok, guestFrame(stdoutFrame, "../../outside/planted\x00"), ok),
		"an archive with ..":    archiveOf(top, tar.Header{Name: "../../outside/planted"}, tar.Header{Name: outside + "/planted"}),
		"an archive with a link": archiveOf(top, tar.Header{Name: "way", Typeflag: tar.TypeSymlink, Linkname: outside},
			tar.Header{Name: "way/planted"}),
		"a hard link": archiveOf(top, tar.Header{Name: "way", Typeflag: tar.TypeLink, Linkname: outside + "/own"}, tar.Header{Name: "way"}),
	}
}

func TestFaultAGuestThatLies(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	outside := w.Home + "/outside"
	rig.WriteFile(t, outside+"/own", "own")
	id := w.Create("liar", "clone").ID
	work := w.Sh("liar", e2e.Commits("work")+"git rev-parse HEAD")
	w.Create("honest", "mountless")
	w.OK("host", "stop")
	l := impersonate(w, id)
	e := w.Editor()
	e.ExecTrue("liar")
	pid, repo := w.Host().Pid, w.RepoState()

	for name, lie := range lies(outside) {
		l.lie.Store(&lie)
		l.told.Store(0)
		var verbs []*exec.Cmd
		var ended sync.WaitGroup
		for _, args := range []string{
			"status liar", "diff liar", "apply liar", "merge liar", "watch liar", "exec liar -- true",
			"cp liar:src " + filepath.Base(rig.TempDir(t)),
		} {
			cmd, said := w.Command(e2e.Argv(args)...), stream.NewCapped(1<<20)
			if cmd.Stderr = said; args == "status liar" || args == "watch liar" {
				cmd.Stdout = said
			}
			rig.Must(t, cmd.Start())
			verbs = append(verbs, cmd)
			ended.Go(func() {
				if _ = cmd.Wait(); strings.ContainsAny(said.String(), "\x1b\a") || strings.Contains(said.String(), "panic") {
					t.Errorf("with %s, %s printed %.300q", name, args, said.String())
				}
			})
		}
		requests := []int{
			e.Request("fs/list", e2e.Obj{"sandbox": "liar", "path": "."}), e.Request("fs/read", e2e.Obj{"sandbox": "liar", "path": "a"}),
		}
		// The verbs that use git take turns.
		rig.Eventually(t, "the lie has been told", func() bool { return l.told.Load() >= 5 })
		for deadline := time.Now().Add(time.Duration(rounds(300, 5000)) * time.Millisecond); time.Now().Before(deadline); {
			e2e.Equal(t, "with "+name+", another sandbox", e.Exec("honest", "echo served").Stdout, "served\n")
		}
		e2e.Equal(t, "with "+name+", the list", len(w.List()), 2)
		for _, cmd := range verbs {
			_ = cmd.Process.Kill()
		}
		for _, request := range requests {
			e.Notify("$/cancelRequest", e2e.Obj{"id": request})
			e.Reply(request)
		}
		ended.Wait()
		e.Kept = nil
		t.Log("after", name)
		wantBounded(w, pid)
	}

	e2e.Equal(t, "what lies outside", w.Must(w.Program("sh", "-c", "cd ~/outside; ls; cat own; stat -c %h own")), "own\nown1")
	e2e.Equal(t, "your repository", w.RepoState(), repo)
	// A guest that stays silent must not keep its sandbox.
	l.lie.Store(new(lies(outside)["silence"]))
	e2e.WantIn(t, w.Run("rm", "liar").Stderr, "liar")
	w.OK("restore", "liar")
	e2e.Equal(t, "its work", w.Sh("liar", "git rev-parse HEAD"), work)
}
