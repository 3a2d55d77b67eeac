package agent

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// These bound the move of one agent's conversations, whose files are the sandbox's to choose.
const (
	moveTimeout = 2 * time.Minute
	// maxListed counts the entries of all directories together.
	maxListed = 20_000
	// maxRead bounds what is held of a file, and maxTranscript one that is only passed through.
	maxRead, maxTranscript = 16 << 20, 1 << 30
	// maxHeader bounds the first line of a transcript.
	maxHeader = 1 << 20
	// maxName is the longest name that Linux gives a file.
	maxName = 255
	// maxQuoted bounds what an error repeats of a program's output.
	maxQuoted = 500
)

// clockTick is the longest that Linux gives the same time to the files that are written.
const clockTick = 10 * time.Millisecond

// StatePaths lists where the built-in agents keep their state and conversations. A path starts at the home unless
// it is absolute, and then it may end in "*".
func StatePaths() []string {
	return ofAll(func(a *Adapter) []string { return slices.Concat(a.state, a.caches) })
}

// CachePaths lists those of StatePaths that the agents make again if they are missing.
func CachePaths() []string { return ofAll(func(a *Adapter) []string { return a.caches }) }

// UnpackedFiles has patterns for the files that the agents' programs unpack at each start.
func UnpackedFiles() []string { return ofAll(func(a *Adapter) []string { return a.unpacked }) }

// MoveConversations lets the built-in agents find and resume, in the workspace to, the conversations that they held in the
// workspace from or below it. No agent may be running. A failure for one agent does not keep the others' from moving.
func MoveConversations(ctx context.Context, client *guest.Client, from, to string) error {
	if from == to {
		return nil
	}
	var failures []error
	for _, a := range BuiltIn {
		ctx, cancel := context.WithTimeout(ctx, moveTimeout)
		if err := a.move(ctx, &mover{finder: finder{client: client}, from: from, to: to}); err != nil {
			failures = append(failures, fmt.Errorf("move the conversations of %s: %w", a.Name, err))
		}
		cancel()
	}
	return errors.Join(failures...)
}

// mover changes one agent's files for a workspace that has a new path.
type mover struct {
	finder
	from, to string
}

// finder looks for an agent's files, among no more than maxListed.
type finder struct {
	client *guest.Client
	listed int
}

// moved returns the new path of something in the old workspace, and false for any other path.
func (m *mover) moved(name string) (string, bool) {
	if name != m.from && !strings.HasPrefix(name, m.from+"/") {
		return name, false
	}
	return m.to + name[len(m.from):], true
}

var jsonString = lazy.Regexp(`"(?:[^"\\]|\\.)*"`)

// movedJSON changes each key and value that is a path in the old workspace, and keeps all other bytes.
func (m *mover) movedJSON(text []byte) []byte {
	return jsonString().ReplaceAllFunc(text, func(quoted []byte) []byte {
		if name, ok := m.moved(gjson.ParseBytes(quoted).Str); ok {
			quoted, _ = json.Marshal(name) // a string cannot fail
		}
		return quoted
	})
}

// entry is a file or a directory in the sandbox.
type entry struct {
	path    string
	modTime time.Time
	size    int64
}

// find returns what matches a pattern that starts at dir, oldest first. Each part of the pattern is as for path.Match.
func (f *finder) find(ctx context.Context, dir, pattern string, kind protocol.FileType) (found []entry, err error) {
	listing, err := f.client.List(ctx, dir)
	if protocol.IsKind(err, protocol.KindNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	f.listed += len(listing.Entries)
	if listing.Truncated || f.listed > maxListed {
		return nil, fmt.Errorf("it has more than %d files", maxListed)
	}
	first, rest, deeper := strings.Cut(pattern, "/")
	for _, file := range listing.Entries {
		// No part of a pattern matches a name with a slash.
		if matches, _ := path.Match(first, file.Name); !matches || file.Name == ".." || len(file.Name) > maxName {
			continue
		}
		name := path.Join(dir, file.Name)
		if !deeper && file.Type == kind {
			found = append(found, entry{name, file.ModTime, file.Size})
		} else if deeper && file.Type == protocol.FileDirectory {
			more, err := f.find(ctx, name, rest, kind)
			if err != nil {
				return nil, err
			}
			found = append(found, more...)
		}
	}
	slices.SortStableFunc(found, func(a, b entry) int { return a.modTime.Compare(b.modTime) })
	return found, nil
}

// FirstLineReader returns a function that reads the first line of the latest file that matches a pattern below dir, or else gives nil.
func FirstLineReader(ctx context.Context, client *guest.Client) func(dir, pattern string) []byte {
	return func(dir, pattern string) []byte {
		found, err := (&finder{client: client}).find(ctx, dir, pattern, protocol.FileRegular)
		if err != nil || len(found) == 0 {
			return nil
		}
		start, _ := client.Read(ctx, found[len(found)-1].path, 0, maxHeader) // the agent could not read it either
		line, _, _ := bytes.Cut(start.Data, []byte("\n"))
		return line
	}
}

// edit changes a small file, if it is there.
func (m *mover) edit(ctx context.Context, name string, change func([]byte) []byte) error {
	old, err := m.client.Read(ctx, name, 0, maxRead)
	switch {
	case protocol.IsKind(err, protocol.KindNotFound):
		return nil
	case err != nil:
		return err
	case !old.EOF:
		return fmt.Errorf("%q is larger than %d MiB", name, maxRead>>20)
	}
	if changed := change(old.Data); !bytes.Equal(changed, old.Data) {
		_, err = m.client.Write(ctx, name, bytes.NewReader(changed))
	}
	return err
}

// editHeader changes the first line of a transcript, unless that line is too long or unfinished. Agents take the file that
// was written last for the latest conversation, so the caller must edit the oldest first.
func (m *mover) editHeader(ctx context.Context, name string, change func([]byte) []byte) error {
	file := bufio.NewReaderSize(&fileReader{ctx: ctx, client: m.client, name: name}, maxHeader)
	header, err := file.ReadSlice('\n')
	if errors.Is(err, io.EOF) || errors.Is(err, bufio.ErrBufferFull) {
		return nil
	} else if err != nil {
		return err
	}
	changed := change(header)
	if bytes.Equal(changed, header) {
		return nil
	}
	time.Sleep(clockTick)
	_, err = m.client.Write(ctx, name, io.MultiReader(bytes.NewReader(changed), file))
	return err
}

// fileReader reads a transcript in the sandbox.
type fileReader struct {
	ctx    context.Context
	client *guest.Client
	name   string
	offset int64
}

func (r *fileReader) Read(p []byte) (int, error) {
	part, err := r.client.Read(r.ctx, r.name, r.offset, int64(len(p)))
	r.offset += int64(len(part.Data))
	switch {
	case err != nil:
		return 0, err
	case r.offset > maxTranscript:
		return 0, fmt.Errorf("%q is larger than %d MiB", r.name, maxTranscript>>20)
	case part.EOF:
		err = io.EOF
	}
	return copy(p, part.Data), err
}

// moveClaude renames the directory that claude has for each working directory, with its transcripts and memory.
func moveClaude(ctx context.Context, m *mover) error {
	const projects = guest.Home + "/.claude/projects"
	// The name of a directory below the workspace starts as the workspace's does.
	prefix := claudeName(m.from)
	dirs, err := m.find(ctx, projects, prefix[:min(len(prefix), claudeNameLength)]+"*", protocol.FileDirectory)
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		old, err := claudeWorkingDir(ctx, m, dir.path)
		if err != nil {
			return err
		}
		if now, ok := m.moved(old); ok && claudeName(now) != claudeName(old) {
			if err := m.client.Rename(ctx, dir.path, path.Join(projects, claudeName(now)), false); err != nil {
				return err
			}
		}
	}
	// This file has each working directory's own settings, such as its MCP servers.
	return m.edit(ctx, guest.Home+"/.claude.json", m.movedJSON)
}

// claudeWorkingDir returns the working directory that dir is named after, or "". The name has lost too much to tell.
func claudeWorkingDir(ctx context.Context, m *mover, dir string) (string, error) {
	if path.Base(dir) == claudeName(m.from) {
		return m.from, nil
	}
	transcripts, err := m.find(ctx, dir, "*.jsonl", protocol.FileRegular)
	if err != nil {
		return "", err
	}
	for _, transcript := range transcripts {
		start, err := m.client.Read(ctx, transcript.path, 0, maxRead)
		if err != nil {
			return "", err
		}
		for line := range bytes.Lines(start.Data) {
			if cwd := gjson.GetBytes(line, "cwd").Str; claudeName(cwd) == path.Base(dir) {
				return cwd, nil
			}
		}
	}
	return "", nil
}

// claudeNameLength is where claude cuts a name off and adds a hash of the path.
const claudeNameLength = 200

// claudeName is claude's name for a working directory. As a JavaScript program, it counts in UTF-16.
func claudeName(dir string) string {
	var name []byte
	var hash int32
	for _, unit := range utf16.Encode([]rune(dir)) {
		hash = hash*31 + int32(unit)
		if (unit < '0' || unit > '9') && (unit < 'A' || unit > 'Z') && (unit < 'a' || unit > 'z') {
			unit = '-'
		}
		name = append(name, byte(unit))
	}
	if len(name) <= claudeNameLength {
		return string(name)
	}
	return string(name[:claudeNameLength]) + "-" + strconv.FormatInt(max(int64(hash), -int64(hash)), 36)
}

// moveCodex lets codex list its conversations in the new workspace, which it does by each transcript's first line when its
// database has none for a directory. The adapter's arguments make a resumed one act there.
func moveCodex(ctx context.Context, m *mover) error {
	transcripts, err := m.find(ctx, guest.Home+"/.codex/sessions", "*/*/*/*.jsonl", protocol.FileRegular)
	if err != nil {
		return err
	}
	for _, transcript := range transcripts {
		if err := m.editHeader(ctx, transcript.path, m.movedCodexHeader); err != nil {
			return err
		}
	}
	return nil
}

// movedCodexHeader keeps the line's length, because codex's databases hold offsets into the file. If the new path is
// longer, an optional list that repeats it gives up its room. A line that still does not fit stays as it is.
func (m *mover) movedCodexHeader(header []byte) []byte {
	line := bytes.TrimSpace(m.movedJSON(header))
	if roots := gjson.GetBytes(line, "payload.runtime_workspace_roots"); len(line) >= len(header) && roots.IsArray() {
		line = slices.Concat(line[:roots.Index], []byte("null"), line[roots.Index+len(roots.Raw):])
	}
	if len(line) >= len(header) {
		return header
	}
	return slices.Concat(line, bytes.Repeat([]byte(" "), len(header)-len(line)-1), []byte("\n"))
}

// moveGemini hands gemini's directories to the new paths. A registry and a marker in each say whose they are.
func moveGemini(ctx context.Context, m *mover) error {
	for _, dir := range below(guest.Home+"/.gemini", "tmp", "history") {
		markers, err := m.find(ctx, dir, "*/.project_root", protocol.FileRegular)
		if err != nil {
			return err
		}
		for _, marker := range markers {
			err := m.edit(ctx, marker.path, func(owner []byte) []byte {
				now, _ := m.moved(string(owner))
				return []byte(now)
			})
			if err != nil {
				return err
			}
		}
	}
	return m.edit(ctx, guest.Home+"/.gemini/projects.json", m.movedJSON)
}

// moveOpencode has opencode change its own database. It acts in a session's stored directory whatever its arguments say,
// and so does a fork of that session.
func moveOpencode(ctx context.Context, m *mover) error {
	databases, err := m.find(ctx, guest.Home+"/.local/share/opencode", "opencode.db", protocol.FileRegular)
	if err != nil || len(databases) == 0 {
		return err
	}
	process, err := m.client.Start(ctx, guest.Command{
		Args: []string{"opencode", "db", opencodeUpdate(m.from, m.to)}, Sweep: true,
		Env: protocol.Env{"OPENCODE_DISABLE_AUTOUPDATE=1", "OPENCODE_DISABLE_MODELS_FETCH=1"},
	})
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = process.Close() })()
	said := stream.NewCapped(maxQuoted)
	status, err := process.Wait(io.Discard, said)
	if err == nil && status.ExitCode != 0 {
		err = fmt.Errorf("`opencode db` exited with %d: %q", status.ExitCode, strings.TrimSpace(said.String()))
	}
	return errors.Join(ctx.Err(), err)
}

func opencodeUpdate(from, to string) string {
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
	return fmt.Sprintf("UPDATE session SET directory = %[2]s || substr(directory, length(%[1]s) + 1) "+
		"WHERE instr(directory || '/', %[1]s || '/') = 1", quote(from), quote(to))
}

// movePi changes the working directory in each transcript's first line, and files the transcript under the new one.
func movePi(ctx context.Context, m *mover) error {
	const sessions = guest.Home + "/.pi/agent/sessions"
	transcripts, err := m.find(ctx, sessions, "*/*.jsonl", protocol.FileRegular)
	if err != nil {
		return err
	}
	for _, transcript := range transcripts {
		dir := path.Dir(transcript.path)
		err := m.editHeader(ctx, transcript.path, func(header []byte) []byte {
			if now, ok := m.moved(gjson.GetBytes(header, "cwd").Str); ok {
				dir = path.Join(sessions, piName(now))
			}
			return m.movedJSON(header)
		})
		if err != nil {
			return err
		}
		if dir == path.Dir(transcript.path) {
			continue
		}
		if err := m.client.Mkdir(ctx, dir); err != nil {
			return err
		}
		if err := m.client.Rename(ctx, transcript.path, path.Join(dir, path.Base(transcript.path)), false); err != nil {
			return err
		}
	}
	return nil
}

// piName is pi's name for a working directory.
func piName(dir string) string {
	return "--" + strings.NewReplacer("/", "-", `\`, "-", ":", "-").Replace(strings.TrimPrefix(dir, "/")) + "--"
}
