//go:build linux

package upgrade_test

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// fixtureUpstream is where the fixture's service is, on the loopback of the test's own network namespace.
	fixtureUpstream = "127.0.0.1:18081"
	fixtureKey      = "dummy-key-of-the-fixture"
	fixtureLogin    = "dummy-token-of-the-fixture"
)

// fixtureSandboxes have a checkout of their name, apart from "removed", which is a worktree.
var fixtureSandboxes = []string{"clone", "mountless", "removed", "shared", "worktree"}

// writeState uses berth as a user would, ends its host, and returns the format of its records.
func writeState(w *e2e.World) (format int) {
	// Without a template, git copies no sample hooks.
	rig.WriteFile(w, filepath.Join(w.Home, ".gitconfig"), "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\ntemplateDir =\n")
	w.Configure(e2e.ScriptedAgents + "[services.notes]\nurl = 'http://" + fixtureUpstream + "'\nheader = 'Authorization: {key}'\n")
	w.Project = w.NewRepo("project")
	w.Commit(".berth/config.toml", "env = ['FROM_PROJECT=trusted']\nsetup = ['true']\n")
	w.BecomeOrdinary()
	w.OK("trust", "--yes")
	w.StoreKey("notes", fixtureKey)

	w.Create("worktree", "worktree", "--profile", "work", "--env", "FROM_FLAG=kept", "--allow", "allowed.example", "--private", "deps")
	w.Create("removed", "worktree")
	for _, name := range []string{"clone", "mountless", "shared"} {
		w.Create(name, name)
	}
	e2e.Equal(w, "the run's status", w.AgentRun("worktree", "--label", "first", "-p", e2e.Commits("by-agent")+"echo all done").Status, protocol.RunSucceeded)
	for _, name := range []string{"clone", "removed"} {
		w.Sh(name, e2e.Commits("in-"+name))
	}
	for _, name := range fixtureSandboxes {
		w.Sh(name, "echo "+name+" | tee loose > ~/note")
	}
	for _, name := range []string{"clone", "removed", "worktree"} {
		w.Sh(name, "echo staged > staged; git add staged; echo edited >> README.md")
	}
	w.Sh("worktree", "echo private > deps/file")
	w.Rotate("worktree", e2e.Token(fixtureLogin))
	w.OK("net", "allow", "worktree", "*.later.example:443")
	w.OK("net", "deny", "worktree", "denied.example")
	w.Sh("worktree", "curl -s http://denied.example")
	w.OK("port", "publish", "worktree", "18080:3000")
	w.OK("pin", "clone")
	w.Must(w.SSHConfig()("ssh", "worktree.project.berth", "true"))
	// What an editor that manages its own known hosts would have kept.
	rig.WriteFile(w, filepath.Join(w.Home, "host-key"), sshHostKey(w))

	record := w.State("sandboxes/" + w.Inspect("worktree").ID + "/record.json")
	for _, name := range fixtureSandboxes {
		w.OK("stop", name)
	}
	w.OK("rm", "removed")
	w.OK("host", "stop")
	return e2e.Decode[struct{ Format int }](w, rig.ReadFile(w, record)).Format
}

// wantStateWhole checks all that writeState made. It must pass for every fixture, so what is added there later is checked only if it is found.
func wantStateWhole(w *e2e.World) {
	describe := func(sandboxes []protocol.Sandbox) string {
		var all []string
		for _, s := range sandboxes {
			all = append(all, fmt.Sprint(s.Name, " ", s.Checkout, " ", s.State, " ", s.Pinned))
		}
		slices.Sort(all)
		return strings.Join(all, ", ")
	}
	e2e.Equal(w, "the sandboxes", describe(w.List()), "clone clone stopped true, mountless mountless stopped false, shared shared stopped false, worktree worktree stopped false")
	e2e.Equal(w, "the removed ones", describe(w.List("--removed")), "removed worktree removed false")
	e2e.Equal(w, "the project is trusted", e2e.Decode[protocol.Trust](w, w.Editor().Call("trust/get", nil)).Trusted, true)

	runs := e2e.Decode[protocol.Runs](w, w.OK("runs", "--json")).Runs
	if len(runs) != 1 {
		w.Fatalf("the runs: %+v", runs)
	}
	run := w.Logs(runs[0].ID)
	e2e.Equal(w, "the run in its log", fmt.Sprint(run.Label, " ", run.Status, " ", run.Text, " ", len(run.Commits)), "first succeeded all done 1")
	e2e.Equal(w, "the run in the list", fmt.Sprint(runs[0].Label, " ", runs[0].Status), "first succeeded")

	w.OK("restore", "removed")
	for _, name := range fixtureSandboxes {
		e2e.Equal(w, "the files and variables of "+name, w.Sh(name, "cat loose ~/note; echo $FROM_PROJECT"), name+"\n"+name+"\ntrusted")
	}
	for name, commit := range map[string]string{"clone": "in-clone", "removed": "in-removed", "worktree": "by-agent"} {
		e2e.Equal(w, "git in "+name, w.Sh(name, "git fsck --no-dangling && git log -1 --format=%s && git status --short"), commit+"\n M README.md\nA  staged\n?? loose")
		e2e.WantIn(w, w.Status(name), "changed README.md", "created "+commit, "created loose", "created staged")
	}
	e2e.Equal(w, "the private directory and the flag's variable", w.Sh("worktree", "cat deps/file; echo $FROM_FLAG"), "private\nkept")

	wantStoredKeyIsUsed(w, "worktree")
	w.Create("new", "mountless", "--profile", "work")
	e2e.Equal(w, "the profile's login in a new sandbox", w.LoginIn("new"), e2e.Token(fixtureLogin))

	e2e.Equal(w, "the network log", w.NetLog("worktree", "denied.example"), "refused 1")
	rules := e2e.Decode[protocol.NetRules](w, w.OK("net", "allow", "worktree", "--json"))
	e2e.Equal(w, "the rules", fmt.Sprint(rules.Listed, slices.Sorted(slices.Values(rules.Allow)), rules.Deny), "true [*.later.example:443 allowed.example] [denied.example]")
	w.Serve("worktree", "TCP-LISTEN:3000")
	rig.Eventually(w, "it listens", func() bool { return len(w.Inspect("worktree").Listening) > 0 })
	w.WantAnswer("on the published port", "http://127.0.0.1:18080")

	e2e.Equal(w, "over SSH, with the config from then", w.Must(w.Program("ssh", "-F", filepath.Join(w.Home, "berth.conf"), "worktree.project.berth", "cat note")), "worktree")
	e2e.Equal(w, "the host key", sshHostKey(w), rig.ReadFile(w, filepath.Join(w.Home, "host-key")))

	// A new instance is made from the record's flags, and not from its spec.
	w.OK("recreate", "clone")
	for name, file := range map[string]string{"clone": "in-clone", "removed": "in-removed", "worktree": "by-agent"} {
		w.OK("merge", name, "--leave-uncommitted")
		e2e.Equal(w, "the file merged from "+name, w.Read(file), file+"\n")
	}
	w.Git("fsck", "--no-dangling")
}

// sshHostKey is the fingerprint of the key that the gateway presents.
func sshHostKey(w *e2e.World) string {
	w.Helper()
	said := w.Finish(w.Program("ssh", "-v", "-F", filepath.Join(w.Home, "berth.conf"), "worktree.project.berth", "true")).Stderr
	_, key, _ := strings.Cut(said, "Server host key: ")
	if key, _, _ = strings.Cut(key, "\n"); key == "" {
		w.Fatalf("ssh names no host key:\n%s", said)
	}
	return strings.TrimSpace(key)
}

func wantStoredKeyIsUsed(w *e2e.World, sandbox string) {
	w.Helper()
	listener, err := net.Listen("tcp", fixtureUpstream)
	rig.Must(w, err)
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) { // it ends with the listener
			fmt.Fprint(reply, r.Header.Get("Authorization") == fixtureKey)
		}))
	}()
	e2e.Equal(w, "the service got the stored key", w.Sh(sandbox, `curl -sS "$NOTES_BASE_URL/"`), "true")
}
