// Package git runs the real git program, on the host or inside a sandbox, and
// moves history between the two. It is the only package that runs git on the
// host. It knows nothing of checkouts or of a sandbox's life.
package git

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// maxOutput bounds what is read into memory from one command, and maxStderr its error output.
	maxOutput     = 64 << 20
	maxStderr     = 8 << 10
	maxTranscript = 4 << 20
)

// command is one run of git.
type command struct {
	args           []string
	env            protocol.Env
	stdin          io.Reader
	stdout, stderr io.Writer
}

// Repo runs git on one repository. Its With methods return copies.
type Repo struct {
	// start runs a command and returns its exit code.
	start func(context.Context, command) (int, error)
	env   protocol.Env
	stdin io.Reader
}

// WithEnv adds variables.
func (r Repo) WithEnv(env ...string) Repo {
	r.env = r.env.With(env...)
	return r
}

// Literal makes git take paths as they are, and not as patterns.
func (r Repo) Literal() Repo { return r.WithEnv("GIT_LITERAL_PATHSPECS=1") }

// WithInput sets the input of one command.
func (r Repo) WithInput(text string) Repo { return r.WithReader(strings.NewReader(text)) }

// WithReader is WithInput for a stream.
func (r Repo) WithReader(input io.Reader) Repo {
	r.stdin = input
	return r
}

// Failure is a git command that ran and failed.
type Failure struct {
	Verb string
	Code int
	// Stderr is its error output. From a sandbox, it is untrusted.
	Stderr string
}

func (f *Failure) Error() string {
	var lines []string
	for line := range strings.Lines(f.Stderr) {
		if !strings.HasPrefix(line, "hint:") {
			lines = append(lines, strings.Fields(strings.TrimPrefix(strings.TrimPrefix(line, "fatal:"), "error:"))...)
		}
	}
	if len(lines) == 0 {
		return fmt.Sprintf("git %s exited with %d", f.Verb, f.Code)
	}
	message := "git " + f.Verb + ": " + strings.Join(lines, " ")
	// Git gives no reason when a write to a ref, the index or a checked-out file fails.
	if strings.Contains(message, "unable to write") || strings.Contains(message, "couldn't write") {
		message += " (the disk may be full)"
	}
	return message
}

// Exited reports whether err is git's exit with that code.
func Exited(err error, code int) bool {
	failure, ok := errors.AsType[*Failure](err)
	return ok && failure.Code == code
}

// Stream runs a command and writes its output to stdout.
func (r Repo) Stream(ctx context.Context, stdout io.Writer, args ...string) error {
	stderr := stream.NewCapped(maxStderr)
	env := protocol.Env{"LC_ALL=C", "GIT_TERMINAL_PROMPT=0", "GIT_OPTIONAL_LOCKS=0", "GIT_EDITOR=true"}.With(r.env...)
	code, err := r.start(ctx, command{args, env, r.stdin, stdout, stderr})
	if err != nil || code == 0 {
		return err
	}
	verb := args
	for len(verb) > 2 && verb[0] == "-c" {
		verb = verb[2:]
	}
	return &Failure{Verb: strings.TrimPrefix(verb[0], "berth-"), Code: code, Stderr: stderr.String()}
}

// Transcript runs a command, and returns the start of all that it printed, also if it fails.
func (r Repo) Transcript(ctx context.Context, args ...string) (string, error) {
	start := r.start
	r.start = func(ctx context.Context, c command) (int, error) {
		c.stderr = c.stdout
		return start(ctx, c)
	}
	said := stream.NewCapped(maxTranscript)
	err := r.Stream(ctx, said, args...)
	return said.String(), err
}

// Run runs a command for its effect.
func (r Repo) Run(ctx context.Context, args ...string) error {
	return r.Stream(ctx, io.Discard, args...)
}

// Output runs a command and returns its output, also if it fails.
func (r Repo) Output(ctx context.Context, args ...string) (string, error) {
	stdout := stream.NewCapped(maxOutput)
	err := r.Stream(ctx, stdout, args...)
	if stdout.Cut {
		return "", fmt.Errorf("git printed more than %d MiB", maxOutput>>20)
	}
	return stdout.String(), err
}

// Line is Output without the final newline.
func (r Repo) Line(ctx context.Context, args ...string) (string, error) {
	out, err := r.Output(ctx, args...)
	return strings.TrimSuffix(out, "\n"), err
}

// Fields is Output split at each NUL.
func (r Repo) Fields(ctx context.Context, args ...string) ([]string, error) {
	out, err := r.Output(ctx, args...)
	return slices.DeleteFunc(strings.Split(out, "\x00"), func(field string) bool { return field == "" }), err
}

// EachField is Fields for output of any length.
func (r Repo) EachField(ctx context.Context, visit func(field string) error, args ...string) error {
	return r.Read(ctx, func(out *bufio.Reader) error {
		for {
			field, err := out.ReadSlice(0)
			if errors.Is(err, io.EOF) {
				return nil
			}
			if err == nil {
				err = visit(string(field[:len(field)-1]))
			}
			if err != nil {
				return err
			}
		}
	}, args...)
}

// Read gives a command's output to read. If the command fails, so does the reading.
func (r Repo) Read(ctx context.Context, read func(*bufio.Reader) error, args ...string) error {
	out, stop := r.open(ctx, args...)
	defer stop()
	return read(out)
}

// open starts a command whose output is to be read. stop ends it.
func (r Repo) open(ctx context.Context, args ...string) (out *bufio.Reader, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	reader, writer := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = writer.CloseWithError(r.Stream(ctx, writer, args...))
	}()
	return bufio.NewReaderSize(reader, 64<<10), func() {
		cancel()
		_ = reader.Close()
		<-done
	}
}

// Script runs shell commands as one process, in which git has the same settings. It stops at the first that fails.
// Text from outside goes in args, and never in the script.
func (r Repo) Script(ctx context.Context, script string, args ...string) error {
	return r.Run(ctx, append([]string{"-c", "alias.berth-script=!set -e; run() { " + script + "\n}; run", "berth-script"}, args...)...)
}

// WithIndex returns git that uses a scratch index.
func (r Repo) WithIndex(index string) Repo {
	// A split index would write its other half among the real ones, and a hook would run for each write.
	return r.WithEnv("GIT_INDEX_FILE="+index).WithConfig("core.splitIndex=false", "core.hooksPath=/dev/null")
}

// WithConfig adds settings, each as KEY=VALUE.
func (r Repo) WithConfig(settings ...string) Repo {
	all := r.env.Get("GIT_CONFIG_PARAMETERS")
	for _, setting := range settings {
		all += " '" + strings.ReplaceAll(setting, "'", `'\''`) + "'"
	}
	return r.WithEnv("GIT_CONFIG_PARAMETERS=" + strings.TrimSpace(all))
}

// Quote writes a path as git reads one on a line or in a list.
func Quote(name string) string {
	quoted := []byte{'"'}
	for _, b := range []byte(name) {
		if b < ' ' || b == '"' || b == '\\' {
			quoted = append(quoted, '\\', '0'+b>>6, '0'+b>>3&7, '0'+b&7)
		} else {
			quoted = append(quoted, b)
		}
	}
	return string(quoted) + `"`
}

// IsID reports whether text is a full object id, and so safe to pass to git.
func IsID(text string) bool {
	return (len(text) == 40 || len(text) == 64) && strings.Trim(text, "0123456789abcdef") == ""
}

// ID is Line for a command that prints one object id.
func (r Repo) ID(ctx context.Context, args ...string) (string, error) {
	id, err := r.Line(ctx, args...)
	if err == nil && !IsID(id) {
		return "", fmt.Errorf("git %s printed %.80q in place of an object id", args[0], id)
	}
	return id, err
}

// ErrNotInside is the error of any command in a sandbox that lacks git.
var ErrNotInside error = protocol.Errorf(protocol.KindUnavailable, "the sandbox has no git").WithHint("use an image that has it")

// Inside returns the repository whose work tree is dir in a sandbox. All that it says is untrusted.
func Inside(client *guest.Client, dir string) Repo {
	return Repo{start: func(ctx context.Context, cmd command) (int, error) {
		args := slices.Concat([]string{
			// A monitor that git started would outlive the command.
			"git", "-c", "core.fsmonitor=false", "-c", "gc.auto=0", "-c", "maintenance.auto=false",
			// In a shared checkout the repository is the user's, whose refs other sandboxes change too.
			"-c", "reftable.lockTimeout=" + refLockTimeout,
		}, cmd.args)
		p, err := client.Start(ctx, guest.Command{Args: args, Dir: dir, Env: cmd.env})
		if err != nil {
			return 0, err
		}
		// SIGTERM lets git remove its lock files.
		defer context.AfterFunc(ctx, func() {
			defer p.Close()
			_ = p.Signal("SIGTERM")
			_ = p.Hangup()
		})()
		// This ends with the process, or with the input's own source.
		go func() {
			if cmd.stdin != nil {
				_, _ = io.Copy(p.Stdin(), cmd.stdin)
			}
			_ = p.Stdin().Close()
		}()
		status, err := p.Wait(cmd.stdout, cmd.stderr)
		switch {
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case status.ExitCode == 127:
			return 0, ErrNotInside
		}
		return status.ExitCode, err
	}}
}
