//go:build linux

package main

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends/backendtest/rig"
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
func (w *world) writeState() (format int) {
	// Without a template, git copies no sample hooks.
	rig.WriteFile(w, filepath.Join(w.home, ".gitconfig"), "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\ntemplateDir =\n")
	w.configure(scriptedAgents + "[services.notes]\nurl = 'http://" + fixtureUpstream + "'\nheader = 'Authorization: {key}'\n")
	w.project = w.newRepo("project")
	w.commit(".berth/config.toml", "env = ['FROM_PROJECT=trusted']\nsetup = ['true']\n")
	w.becomeOrdinary()
	w.ok("trust", "--yes")
	w.storeKey("notes", fixtureKey)

	w.create("worktree", "worktree", "--profile", "work", "--env", "FROM_FLAG=kept", "--allow", "allowed.example", "--private", "deps")
	w.create("removed", "worktree")
	for _, name := range []string{"clone", "mountless", "shared"} {
		w.create(name, name)
	}
	equal(w, "the run's status", w.agentRun("worktree", "--label", "first", "-p", commits("by-agent")+"echo all done").Status, protocol.RunSucceeded)
	for _, name := range []string{"clone", "removed"} {
		w.sh(name, commits("in-"+name))
	}
	for _, name := range fixtureSandboxes {
		w.sh(name, "echo "+name+" | tee loose > ~/note")
	}
	for _, name := range []string{"clone", "removed", "worktree"} {
		w.sh(name, "echo staged > staged; git add staged; echo edited >> README.md")
	}
	w.sh("worktree", "echo private > deps/file")
	w.rotate("worktree", token(fixtureLogin))
	w.ok("net", "allow", "worktree", "*.later.example:443")
	w.ok("net", "deny", "worktree", "denied.example")
	w.sh("worktree", "curl -s http://denied.example")
	w.ok("port", "publish", "worktree", "18080:3000")
	w.ok("pin", "clone")
	w.must(w.sshConfig()("ssh", "worktree.project.berth", "true"))
	// What an editor that manages its own known hosts would have kept.
	rig.WriteFile(w, filepath.Join(w.home, "host-key"), w.sshHostKey())

	record := w.state("sandboxes/" + w.inspect("worktree").ID + "/record.json")
	for _, name := range fixtureSandboxes {
		w.ok("stop", name)
	}
	w.ok("rm", "removed")
	w.ok("host", "stop")
	return decode[struct{ Format int }](w, rig.ReadFile(w, record)).Format
}

// wantStateWhole checks all that writeState made. It must pass for every fixture, so what is added there later is checked only if it is found.
func (w *world) wantStateWhole() {
	describe := func(sandboxes []protocol.Sandbox) string {
		var all []string
		for _, s := range sandboxes {
			all = append(all, fmt.Sprint(s.Name, " ", s.Checkout, " ", s.State, " ", s.Pinned))
		}
		slices.Sort(all)
		return strings.Join(all, ", ")
	}
	equal(w, "the sandboxes", describe(w.list()), "clone clone stopped true, mountless mountless stopped false, shared shared stopped false, worktree worktree stopped false")
	equal(w, "the removed ones", describe(w.list("--removed")), "removed worktree removed false")
	equal(w, "the project is trusted", decode[protocol.Trust](w, w.editor().call("trust/get", nil)).Trusted, true)

	runs := decode[protocol.Runs](w, w.ok("runs", "--json")).Runs
	if len(runs) != 1 {
		w.Fatalf("the runs: %+v", runs)
	}
	run := w.logs(runs[0].ID)
	equal(w, "the run in its log", fmt.Sprint(run.Label, " ", run.Status, " ", run.Text, " ", len(run.Commits)), "first succeeded all done 1")
	equal(w, "the run in the list", fmt.Sprint(runs[0].Label, " ", runs[0].Status), "first succeeded")

	w.ok("restore", "removed")
	for _, name := range fixtureSandboxes {
		equal(w, "the files and variables of "+name, w.sh(name, "cat loose ~/note; echo $FROM_PROJECT"), name+"\n"+name+"\ntrusted")
	}
	for name, commit := range map[string]string{"clone": "in-clone", "removed": "in-removed", "worktree": "by-agent"} {
		equal(w, "git in "+name, w.sh(name, "git fsck --no-dangling && git log -1 --format=%s && git status --short"), commit+"\n M README.md\nA  staged\n?? loose")
		wantIn(w, w.status(name), "changed README.md", "created "+commit, "created loose", "created staged")
	}
	equal(w, "the private directory and the flag's variable", w.sh("worktree", "cat deps/file; echo $FROM_FLAG"), "private\nkept")

	w.wantStoredKeyIsUsed("worktree")
	w.create("new", "mountless", "--profile", "work")
	equal(w, "the profile's login in a new sandbox", w.loginIn("new"), token(fixtureLogin))

	equal(w, "the network log", w.netLog("worktree", "denied.example"), "refused 1")
	rules := decode[protocol.NetRules](w, w.ok("net", "allow", "worktree", "--json"))
	equal(w, "the rules", fmt.Sprint(rules.Listed, slices.Sorted(slices.Values(rules.Allow)), rules.Deny), "true [*.later.example:443 allowed.example] [denied.example]")
	w.serve("worktree", "TCP-LISTEN:3000")
	rig.Eventually(w, "it listens", func() bool { return len(w.inspect("worktree").Listening) > 0 })
	w.wantAnswer("on the published port", "http://127.0.0.1:18080")

	equal(w, "over SSH, with the config from then", w.must(w.program("ssh", "-F", filepath.Join(w.home, "berth.conf"), "worktree.project.berth", "cat note")), "worktree")
	equal(w, "the host key", w.sshHostKey(), rig.ReadFile(w, filepath.Join(w.home, "host-key")))

	// A new instance is made from the record's flags, and not from its spec.
	w.ok("recreate", "clone")
	for name, file := range map[string]string{"clone": "in-clone", "removed": "in-removed", "worktree": "by-agent"} {
		w.ok("merge", name, "--leave-uncommitted")
		equal(w, "the file merged from "+name, w.read(file), file+"\n")
	}
	w.git("fsck", "--no-dangling")
}

// sshHostKey is the fingerprint of the key that the gateway presents.
func (w *world) sshHostKey() string {
	w.Helper()
	said := w.finish(w.program("ssh", "-v", "-F", filepath.Join(w.home, "berth.conf"), "worktree.project.berth", "true")).stderr
	_, key, _ := strings.Cut(said, "Server host key: ")
	if key, _, _ = strings.Cut(key, "\n"); key == "" {
		w.Fatalf("ssh names no host key:\n%s", said)
	}
	return strings.TrimSpace(key)
}

func (w *world) wantStoredKeyIsUsed(sandbox string) {
	w.Helper()
	listener, err := net.Listen("tcp", fixtureUpstream)
	rig.Must(w, err)
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) { // it ends with the listener
			fmt.Fprint(reply, r.Header.Get("Authorization") == fixtureKey)
		}))
	}()
	equal(w, "the service got the stored key", w.sh(sandbox, `curl -sS "$NOTES_BASE_URL/"`), "true")
}
