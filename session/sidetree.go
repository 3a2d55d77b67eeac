package session

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/charmbracelet/x/ansi"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/deps"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/store"
)

const (
	// maxCheckOutput is how much of a failed command's output is kept, in bytes.
	maxCheckOutput = 8 << 10
	// exitTimedOut is the exit code of a command that took too long, as timeout(1) gives it.
	exitTimedOut = 124
	// maxNeighbours bounds the directories beside a work tree that a side tree gets links to.
	maxNeighbours = 100
)

// sideTree gives a further work tree, for checks or for a task, what git does not bring, and runs commands in it.
// It holds no lock, so the sandbox can be looked at meanwhile.
type sideTree struct {
	*checkout.SideTree
	sandbox *Sandbox
	caller  Caller
	client  *guest.Client
	job     *deps.Job
	// given are the ignored files that it gets from set-up or from the user, relative to Source.
	given []string
	// sourceIsStale says that the dependencies in Source may not fit the files there.
	sourceIsStale bool
}

// newSideTree is called within an operation on c, whose main repository is at tree.Source.
func (l *Lease) newSideTree(ctx context.Context, c *checkout.Live, tree *checkout.SideTree) (*sideTree, error) {
	s, record := l.Sandbox, l.Sandbox.Record()
	t := &sideTree{SideTree: tree, sandbox: s, caller: l.Caller, client: c.Guest, job: s.depsJob(c.Guest, c.Whole().State, record.Instance)}
	t.sourceIsStale = record.Installed.MayBeStale()
	if tree.Source != tree.Main {
		t.sourceIsStale = record.TaskOn(l.Task).StaleDeps
	}
	var files []string
	for _, file := range s.checkpoints(l.Caller, c).SetUpFiles() {
		if name, ok := strings.CutPrefix(file, tree.Main+"/"); ok {
			files = append(files, path.Join(tree.Source, name))
		}
	}
	for file := range c.Ignored(ctx, files) {
		if name, ok := strings.CutPrefix(file, tree.Source+"/"); ok {
			t.given = append(t.given, name)
		}
	}
	if !c.SharesUserTree() {
		return t, ctx.Err()
	}
	file, _, err := s.registry.Settings.Load(configReader(l.Caller, record))
	if err != nil {
		return nil, err
	}
	names, err := c.UsersFiles(ctx, file.Under(record.Flags))
	t.given = append(t.given, names...)
	return t, err
}

// configReader returns the caller as one who reads a sandbox's config, wherever the request has come from.
func configReader(caller Caller, record store.Record) Caller {
	caller = caller.InTreeOf(record).Reporting(nil)
	caller.ConfigFile = cmp.Or(record.ConfigFile, caller.ConfigFile)
	return caller
}

// mirror copies packages and the given files from Source. The packages replace those that the tree has.
// It returns the absolute paths of the files and links that may be new.
func (t *sideTree) mirror(ctx context.Context, source deps.Contents, packages []string) ([]string, error) {
	spec := guest.MirrorSpec{From: t.Source, To: t.Dir, Links: t.neighbours(ctx)}
	given := slices.DeleteFunc(slices.Clone(t.given), func(name string) bool { return backends.WithinAny(name, source.Packages) })
	files := slices.Collect(maps.Keys(spec.Links))
	for _, name := range given {
		files = append(files, path.Join(t.Dir, name))
	}
	entries, err := t.client.StatFiles(ctx, files)
	if err != nil {
		return nil, err
	}
	var added []string
	for i, entry := range entries {
		if entry.Mode == 0 {
			added = append(added, files[i])
		}
	}
	spec.Synced, spec.Added = packages, given
	// In a task's worktree, such a link would count as work.
	if backends.Within(t.Dir, checkout.ChecksDir) {
		t.linkMounts(spec.Links)
	}
	return added, t.client.Mirror(ctx, spec)
}

// neighbours returns links to what lies beside the main work tree, for a project that has a dependency at ../NAME.
func (t *sideTree) neighbours(ctx context.Context) map[string]string {
	links, parent := map[string]string{}, path.Dir(t.Main)
	if parent == "/" || parent == guest.Home {
		return links
	}
	listing, _ := t.client.List(ctx, parent) // what cannot be listed cannot be used from the main work tree either
	for _, entry := range listing.Entries[:min(len(listing.Entries), maxNeighbours)] {
		if name := path.Base(entry.Name); name != path.Base(t.Main) && !strings.HasPrefix(name, ".") {
			links[path.Join(path.Dir(t.Dir), name)] = path.Join(parent, name)
		}
	}
	return links
}

// linkMounts adds links to what the user has mounted within the main work tree.
func (t *sideTree) linkMounts(links map[string]string) {
	for _, mount := range t.job.Instance.Layout.Mounts {
		if name, ok := strings.CutPrefix(mount.Target, t.Main+"/"); ok {
			links[path.Join(t.Dir, name)] = mount.Target
		}
	}
}

// needsInstall reports whether the dependencies of Source would not fit the tree. inputs stands for the tree's lock files and the like.
func (t *sideTree) needsInstall(ctx context.Context) (needs bool, inputs string, err error) {
	if t.job.Instance.NeverSetUp {
		return false, "", nil
	}
	if inputs, err = t.job.In(t.Dir).Watched(ctx); err != nil || inputs == "" {
		return false, "", err
	}
	theirs, err := t.job.In(t.Source).Watched(ctx)
	return theirs != inputs || t.sourceIsStale, inputs, err
}

// install runs the commands that install the dependencies, and returns the result of the first that fails, if any.
func (t *sideTree) install(ctx context.Context) (failed *protocol.CheckResult, err error) {
	commands, err := t.job.In(t.Dir).InstallCommands(ctx)
	if err != nil {
		return nil, err
	}
	for _, command := range commands {
		result, err := t.run(ctx, "install", command)
		if err != nil {
			return nil, err
		}
		if result.ExitCode != 0 {
			return &result, nil
		}
	}
	return nil, nil
}

// searchPaths are the variables that the user's tools may have been given with a directory of the project.
var searchPaths = strings.Fields("PATH VIRTUAL_ENV PYTHONPATH NODE_PATH CONDA_PREFIX")

// movedEnv returns the sandbox's variables that name a place in one work tree, with the same place in another.
func (s *Sandbox) movedEnv(ctx context.Context, client *guest.Client, move relocate.Move) (moved protocol.Env, err error) {
	if move.From == move.To {
		return nil, nil
	}
	secrets, err := s.Secrets()
	if err != nil {
		return nil, err
	}
	found, err := client.Variables(ctx, nil, searchPaths...)
	for _, entry := range secrets.Env.With(found...) {
		name, value, _ := strings.Cut(entry, "=")
		paths := strings.Split(value, ":")
		for i := range paths {
			paths[i] = relocate.Link(paths[i], []relocate.Move{move})
		}
		if next := strings.Join(paths, ":"); next != value {
			moved = append(moved, name+"="+next)
		}
	}
	return moved, err
}

// run runs one command in the tree, and ends all that it has started. A failure or a timeout is a result, and not an error.
func (t *sideTree) run(ctx context.Context, kind string, command store.Hook) (result protocol.CheckResult, err error) {
	moved, err := t.sandbox.movedEnv(ctx, t.client, relocate.Move{From: t.Main, To: t.Dir})
	if err != nil {
		return result, err
	}
	t.caller.Progress(kind + ": " + command.Run)
	env := moved.With(hostguard.HookEnv(kind, t.sandbox.Record())...).With("BERTH_WORKSPACE=" + t.Dir)
	timed, cancel := context.WithTimeoutCause(ctx, command.Timeout, ErrTimedOut)
	defer cancel()
	began := time.Now()
	// The two streams share one pipe, so that their lines stay in order.
	args := []string{"sh", "-c", `exec sh -c "$1" 2>&1`, "sh", command.Run}
	p, err := startProcess(timed, t.client, guest.Command{Args: args, Dir: t.Dir, Env: env, Sweep: true})
	if err != nil {
		return result, err
	}
	_ = p.Stdin().Close() // a failure shows in Wait
	output := &tailBuffer{size: 2 * maxCheckOutput}
	status, err := p.Wait(output, output)
	if err != nil {
		return result, err
	}
	result = protocol.CheckResult{Command: command.Run, ExitCode: status.ExitCode, DurationMs: time.Since(began).Milliseconds()}
	if status.TimedOut {
		result.ExitCode = exitTimedOut
		output.kept = append(output.kept, "\nberth: this timed out after "+command.Timeout.String()...)
	}
	if result.ExitCode != 0 {
		result.Output, err = t.sandbox.redactedTail(string(output.kept))
	}
	return result, err
}

// redactedTail cuts the text only after its secrets have gone, so that no half of one is left at its start.
func (s *Sandbox) redactedTail(text string) (string, error) {
	secrets, err := s.Secrets()
	if err != nil {
		return "", err
	}
	cut := max(0, len(text)-maxCheckOutput)
	text = redact.Text(ansi.Strip(text), redact.InEnv(secrets.Env), s.registry.Logins.Secrets(), s.registry.Network.GitTokens())
	if cut > 0 {
		text = text[max(0, len(text)-maxCheckOutput):]
		if _, rest, found := strings.Cut(text, "\n"); found && strings.TrimSpace(rest) != "" {
			text = rest
		}
	}
	return strings.TrimSpace(strings.ToValidUTF8(text, "?")), nil
}

// tailBuffer keeps at least the last size bytes that are written to it, and at most twice as many.
type tailBuffer struct {
	size int
	kept []byte
}

func (b *tailBuffer) Write(p []byte) (int, error) {
	b.kept = append(b.kept, p...)
	if len(b.kept) > 2*b.size {
		b.kept = append(b.kept[:0], b.kept[len(b.kept)-b.size:]...)
	}
	return len(p), nil
}
