package backendtest

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

func lifecycle(b *Box) {
	ctx := b.Context()
	if check := b.Backend.Check(ctx, b.Caller); check.Status != protocol.CheckOK {
		b.Errorf("Check: %+v", check)
	}
	b.wantStatus(backends.Missing)
	rig.Must(b, b.Backend.Create(ctx, b.Caller, b.Spec))
	b.wantStatus(backends.Stopped)
	for range 2 {
		b.Start()
		b.wantStatus(backends.Running)
		if name := b.Sh("uname -n"); name != "box" && !b.suite.ForeignInit {
			b.Errorf("its host name is %s", name)
		}
	}
	for range 2 {
		rig.Must(b, b.Backend.Stop(ctx, b.Spec))
		b.wantStatus(backends.Stopped)
	}
	<-b.Guest.Done()
	if _, err := b.Backend.Connect(ctx, b.Spec, nil); err == nil {
		b.Error("connected to a stopped sandbox")
	}
	b.Start()
	for range 2 {
		rig.Must(b, b.Backend.Discard(ctx, b.Spec))
		b.wantStatus(backends.Missing)
	}
	<-b.Guest.Done()
	rig.Must(b, b.Backend.Stop(ctx, b.Spec))
	if err := b.Backend.Start(ctx, b.Spec); !errors.Is(err, backends.ErrMissing) {
		b.Errorf("starting a missing instance: %v", err)
	}
}

func adoption(b *Box) {
	b.Up()
	pid := b.Sh("sleep 1000 >/dev/null 2>&1 & echo $!")
	rig.Must(b, b.Guest.Close())
	rig.Must(b, b.Backend.Close())

	b.Backend = b.suite.New(b.State)
	b.wantStatus(backends.Running)
	b.Guest = b.connect(protocol.Env{"FROM_HOST=yes"})
	b.Sh(`kill -0 "$1" && test "$FROM_HOST" = yes`, pid)
}

func persistence(b *Box) {
	ctx := b.Context()
	b.Spec.Volumes = append(b.Spec.Volumes, backends.Volume{Name: "work", Target: "/work/here"})
	b.Up()
	// Go's module cache has directories like this one.
	b.Sh("echo a > ~/a; mkdir /work/here/locked; echo b > /work/here/locked/b; chmod 555 /work/here/locked")
	const both = "cat ~/a /work/here/locked/b"

	rig.Must(b, b.Backend.Stop(ctx, b.Spec))
	b.Start()
	b.Want(both, "a\nb")

	old := b.Spec
	b.Spec.Instance++
	rig.Must(b, b.Backend.Create(ctx, b.Caller, b.Spec))
	rig.Must(b, b.Backend.Discard(ctx, old))
	b.Start()
	b.Want(both, "a\nb")

	rig.Must(b, b.Backend.Purge(ctx, old))
	b.wantStatus(backends.Missing)
	b.Up()
	b.Want("ls -A ~; ls -A /work/here", "")
}

func newGuest(b *Box) { NewGuest(b, rig.TempDir(b), func() {}) }

// NewGuest checks that each start runs the guest of its spec, in the instance that is there. It keeps its guests in dir,
// and calls started after the first start.
func NewGuest(b *Box, dir string, started func()) {
	ctx := b.Context()
	// A program runs the same with text after its end, which tells these apart.
	install := func(version string) string {
		path := filepath.Join(dir, "berth-"+version)
		rig.Must(b, exec.Command("sh", "-c", `cat "$1" >"$2" && echo "$3" >>"$2" && chmod 555 "$2"`,
			"sh", rig.Guest(b), path, "\n"+version).Run())
		return path
	}
	const state = "tail -n 1 " + guest.Path + "; cat /tmp/note"
	b.Spec.Guest = install("old")
	b.Up()
	b.Sh("echo kept > /tmp/note")
	started()

	running := "old"
	for _, version := range []string{"newer", "the-newest"} {
		b.Spec.Guest = install(version)
		b.Start()
		b.Want(state, running+"\nkept")
		rig.Must(b, b.Backend.Stop(ctx, b.Spec))
		b.Start()
		b.Want(state, version+"\nkept")
		running = version
	}

	// A later host has none of the earlier guests, and knows nothing of the earlier starts.
	rig.Must(b, b.Backend.Stop(ctx, b.Spec))
	rig.Must(b, errors.Join(os.Remove(filepath.Join(dir, "berth-old")), os.Remove(filepath.Join(dir, "berth-newer")), b.Backend.Close()))
	b.Backend = b.suite.New(b.State)
	b.Start()
	b.Want(state, running+"\nkept")
}

func upkeep(b *Box) {
	ctx := b.Context()
	b.Up()
	b.Sh("head -c 100000 /dev/zero > ~/file")
	if sizes, err := b.Backend.Sizes(ctx, []backends.Spec{b.Spec}); err != nil || sizes[b.Spec.ID] < 100000 {
		b.Errorf("Sizes: %v, %v", sizes, err)
	}
	forgotten := func(keys ...string) []backends.Leftover {
		found, err := b.Backend.Leftovers(ctx, b.Caller, backends.Known{Has: func(key string) bool { return !slices.Contains(keys, key) }})
		rig.Must(b, err)
		return found
	}
	if found := forgotten(); len(found) > 0 {
		b.Errorf("these are known: %+v", found)
	}
	for _, precious := range []bool{false, true} {
		for _, left := range forgotten(b.Spec.ID) {
			if left.Precious == precious {
				rig.Must(b, left.Remove(ctx))
			}
		}
		b.wantStatus(backends.Missing)
		if (len(forgotten(b.Spec.ID)) == 0) != precious {
			b.Errorf("volumes go only as precious; left: %+v", forgotten(b.Spec.ID))
		}
	}
}

func gracefulStop(b *Box) {
	out := b.Mount("/out", false)
	b.Up()
	b.Sh(`setsid sh -c 'trap "sleep 0.3; echo saved > /out/saved; exit" TERM
		touch /out/up; while :; do sleep 0.05; done' >/dev/null 2>&1 &`)
	rig.Eventually(b, "the process is up", func() bool { return rig.Exists(filepath.Join(out, "up")) })
	rig.Must(b, b.Backend.Stop(b.Context(), b.Spec))
	if !rig.Exists(filepath.Join(out, "saved")) {
		b.Error("the process got no chance to save its work")
	}
}

func mounts(b *Box) {
	work, reference := b.Mount("/my work", false), b.Mount("/reference", true)
	rig.WriteFile(b, filepath.Join(work, "guarded/file"), "guarded")
	rig.WriteFile(b, filepath.Join(work, "single"), "single")
	rig.WriteFile(b, filepath.Join(reference, "file"), "reference")
	// The deeper mounts come first, so that the order cannot matter.
	b.Spec.Mounts = append([]backends.Mount{
		{Source: filepath.Join(work, "guarded"), Target: "/my work/guarded", ReadOnly: true},
		{Source: filepath.Join(work, "single"), Target: "/my work/single", ReadOnly: true},
	}, b.Spec.Mounts...)
	b.Up()

	b.Sh("echo inside > '/my work/new'")
	if got := rig.ReadFile(b, filepath.Join(work, "new")); got != "inside\n" {
		b.Errorf("the host reads %q", got)
	}
	rig.WriteFile(b, filepath.Join(work, "new"), "outside")
	b.Want("cat '/my work/new'", "outside")

	for _, file := range []string{"/reference/file", "/my work/guarded/file", "/my work/single"} {
		b.Sh(`test -s "$1"`, file)
		for _, change := range []string{`echo x > "$1"`, `rm -f "$1"`, `chmod 777 "$1"`, `mv "$1" "$1.old"`} {
			b.Fails(change, file)
		}
	}
	b.Fails("touch /reference/new")
	b.Fails("mv '/my work/guarded' '/my work/moved'")
}

func ownership(b *Box) {
	work := b.Mount("/work", false)
	b.Up()
	b.Sh("touch /work/file ~/file /tmp/file")
	info, err := os.Stat(filepath.Join(work, "file"))
	rig.Must(b, err)
	if owner := info.Sys().(*syscall.Stat_t); int(owner.Uid) != os.Geteuid() || int(owner.Gid) != os.Getegid() {
		b.Errorf("on the host the file belongs to %d:%d", owner.Uid, owner.Gid)
	}
	b.Sh(`test "$(id -un)" = "$USER" && id -gn && test -x "$SHELL" && grep "^$USER:x:$(id -u):.*:$HOME:" /etc/passwd`)
}
