package checkout

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/native"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/layout"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/worktrees"
)

func TestMain(m *testing.M) { rig.Main(m) }

// helpers come before every script: `commit NAME [TEXT]` commits one file, with its name as the subject.
const helpers = `commit() { echo "${2:-$1}" >"$1"; git add -f "$1"; git commit -qm "$1"; }; `

var errDiskFull = errors.New("the disk is full")

// lab is a project with the files "base" and ".gitignore" on main, and one native sandbox named box.
type lab struct {
	*testing.T
	home, tree, stateDir, id string
	env                      protocol.Env
	// state is what has been saved. While failSave is set, nothing is.
	state    State
	failSave bool
	// others are the branches of other sandboxes.
	others  []string
	backend *native.Backend
	spec    backends.Spec
	client  *guest.Client
}

func onKinds(t *testing.T, kinds []protocol.Checkout, test func(*lab)) {
	t.Parallel()
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) {
			l := newLab(t)
			l.create(kind, protocol.Source{}, protocol.Options{})
			test(l)
		})
	}
}

// withBranch runs a test on each kind that has a branch of its own.
func withBranch(t *testing.T, test func(*lab)) {
	onKinds(t, []protocol.Checkout{protocol.CheckoutWorktree, protocol.CheckoutClone}, test)
}

func newLab(t *testing.T) *lab {
	t.Parallel()
	l := &lab{T: t, home: rig.TempDir(t), stateDir: rig.TempDir(t), id: strings.ToLower(rand.Text()[:12])}
	l.tree = l.home + "/project"
	l.env = protocol.Env{"PATH=" + filepath.Dir(rig.Tool(t, "git")) + ":/usr/bin:/bin", "HOME=" + l.home, "GIT_CONFIG_NOSYSTEM=1"}
	rig.WriteFile(t, l.home+"/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
	rig.WriteFile(t, l.tree+"/.gitignore", "*.env\n")
	l.user("git init -qb main; git add .; commit base")
	return l
}

func (l *lab) create(kind protocol.Checkout, source protocol.Source, options protocol.Options) {
	ctx, c, at := l.Context(), l.host(), project.At(l.tree)
	rig.Must(l, os.Mkdir(c.Dir, 0o700))
	rig.Must(l, c.Place(kind, at, source, map[protocol.Checkout]string{protocol.CheckoutWorktree: l.stateDir + "/worktrees/box"}[kind]))
	rig.Must(l, c.Plan(ctx, at, source))
	written, err := c.Attach(ctx, layout.Options{})
	rig.Must(l, err)
	rig.Must(l, written())
	layout, err := c.Layout(ctx, layout.Options{})
	rig.Must(l, err)

	guests := guest.NewBinaries(l.stateDir+"/guests", rig.Guest(l))
	l.backend = native.New(l.stateDir+"/native", guests)
	resolved, err := l.backend.Resolve(ctx, c.Caller, backends.Request{Code: backends.Code{Project: l.tree}})
	rig.Must(l, err)
	l.spec = backends.Spec{ID: l.id, Instance: 1, Hostname: "box", Placement: resolved.Placement}
	l.spec.Mounts, l.spec.Volumes = layout.Mounts, layout.Volumes
	l.spec.Guest, err = guests.Install(resolved.Arch)
	rig.Must(l, err)
	l.Cleanup(func() {
		rig.Must(l, l.backend.Purge(context.Background(), l.spec))
		rig.Must(l, l.backend.Close())
	})
	rig.Must(l, l.backend.Create(ctx, c.Caller, l.spec))
	l.start()
	rig.Must(l, c.With(l.client).Populate(ctx, source, options, c.Survey(ctx)))
	l.state = c.State
}

func (l *lab) start() {
	rig.Must(l, l.backend.Start(l.Context(), l.spec))
	client, err := l.backend.Connect(l.Context(), l.spec, nil)
	rig.Must(l, err)
	l.client = client
	l.Cleanup(func() { _ = client.Close() })
}

// host returns the checkout for one operation, from the saved state.
func (l *lab) host() *Host {
	return &Host{
		State: l.state, ID: l.id, Name: "box", Dir: l.stateDir + "/box", Caller: backends.Caller{Env: l.env},
		Others: Others{
			Worktrees: worktrees.Owner(l.stateDir), UploadPack: []string{"false"}, Branches: l.others,
			IsSandboxTree: func(tree string) bool { return backends.Within(tree, l.stateDir) },
			Sharing:       func(string) *guest.Client { return nil },
		},
		BeforeOverwrite: func(context.Context, *Live, string, ...string) (string, error) { return "", nil },
		Save: func(state State) error {
			if l.failSave {
				return errDiskFull
			}
			l.state = state
			return nil
		},
	}
}

func (l *lab) live() *Live { return l.host().With(l.client) }

// user runs a script in the user's tree, and returns the words of its output.
func (l *lab) user(script string) string {
	l.Helper()
	cmd := exec.Command("sh", "-ec", helpers+script)
	cmd.Dir, cmd.Env = l.tree, l.env
	output, err := cmd.CombinedOutput()
	if err != nil {
		l.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}

// inWorktree is user in the sandbox's worktree on the host.
func (l *lab) inWorktree(script string) string {
	l.Helper()
	return l.user("cd " + backends.ShellQuote(l.state.HostPath) + "; " + script)
}

// agent is user in the sandbox.
func (l *lab) agent(script string) string {
	l.Helper()
	args := []string{"sh", "-ec", "exec 2>&1; " + helpers + script}
	p, err := l.client.Start(l.Context(), guest.Command{Args: args, Dir: l.state.Workspace})
	rig.Must(l, err)
	var output strings.Builder
	if status, err := p.Wait(&output, &output); err != nil || status.ExitCode != 0 {
		l.Fatalf("%s: %+v, %v\n%s", script, status, err, &output)
	}
	return strings.Join(strings.Fields(output.String()), " ")
}

// sync returns the notes.
func (l *lab) sync() string {
	l.Helper()
	notes, err := l.live().Sync(l.Context(), false)
	rig.Must(l, err)
	return strings.Join(notes, "\n")
}

func (l *lab) merge(params protocol.MergeParams) {
	l.Helper()
	_, err := l.live().Merge(l.Context(), project.At(l.tree), params, nil)
	rig.Must(l, err)
}

func (l *lab) apply(paths ...string) (string, error) {
	result, err := l.live().Apply(l.Context(), project.At(l.tree), protocol.ApplyParams{Paths: paths})
	return strings.Join(result.Paths, " "), err
}

func (l *lab) review() *Review {
	l.Helper()
	r, err := l.live().Review(l.Context(), ReviewOptions{})
	rig.Must(l, err)
	return r
}

func (l *lab) diff() string {
	l.Helper()
	view, err := l.review().View(l.Context(), nil)
	rig.Must(l, err)
	var patch strings.Builder
	rig.Must(l, view.Patch(l.Context(), &patch))
	return patch.String()
}

// changes returns the changed paths.
func (l *lab) changes() string {
	l.Helper()
	work, err := l.review().Status(l.Context())
	rig.Must(l, err)
	var paths []string
	for _, change := range work.Changes {
		paths = append(paths, change.Path)
	}
	return strings.Join(paths, " ")
}

func (l *lab) unsaved() string { return strings.Join(l.live().SurveyGit(l.Context()).Pending, "; ") }

// remove returns the branch that was kept.
func (l *lab) remove() string {
	l.Helper()
	l.unsaved()
	rig.Must(l, l.backend.Stop(l.Context(), l.spec))
	kept, err := l.host().Detach(l.Context())
	rig.Must(l, err)
	return kept
}

func (l *lab) restore() {
	l.Helper()
	rig.Must(l, l.host().Reattach(l.Context(), false, nil))
	l.start()
}

// log returns the subjects on one of the host's branches, newest first.
func (l *lab) log(branch string) string { return l.user("git log --format=%s " + branch + " --") }

func (l *lab) files(branch string) string { return l.user("git ls-tree --name-only " + branch) }

func (l *lab) branches() string { return l.user("git branch --format='%(refname:short)'") }

func (l *lab) want(got, want any) {
	l.Helper()
	if got != want {
		l.Fatalf("got %#v, want %#v", got, want)
	}
}

func (l *lab) wantIn(text string, parts ...string) {
	l.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			l.Fatalf("no %q in %q", part, text)
		}
	}
}

func (l *lab) wantError(err error, kind protocol.Kind, parts ...string) {
	l.Helper()
	if !protocol.IsKind(err, kind) {
		l.Fatalf("got %v, want an error of the kind %s", err, kind)
	}
	l.wantIn(err.Error()+" "+protocol.AsError(err).Hint, parts...)
}
