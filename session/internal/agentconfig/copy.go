package agentconfig

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkpoint"
)

// change is a write or, without a mode, a removal. Its stamp is that of the file which it may replace.
type change struct {
	snapshot.Entry
	content []byte
}

// copier is one pass over a sandbox's copies.
type copier struct {
	*Setup
	sandbox checkpoint.Live
	client  *guest.Client
	ledger  ledger
	changes []change
	// dryRun keeps plan from preparing the workspace.
	dryRun bool
}

// Copy brings a sandbox's copies up to date. It replaces or removes only a file that is still as it was copied, and merges
// settings. What it writes is not the sandbox's work. It returns a line for the user if something is newly left out, or "".
func (s *Setup) Copy(ctx context.Context, sandbox checkpoint.Live) (warning string, err error) {
	c, err := s.open(ctx, sandbox)
	if err != nil {
		return "", err
	}
	before, _ := json.Marshal(c.ledger) // it has only strings
	if err := c.plan(ctx); err != nil {
		return "", err
	}
	warning = c.warning()
	after, _ := json.Marshal(c.ledger)
	if len(c.changes) == 0 && bytes.Equal(before, after) {
		return warning, nil
	}
	return warning, sandbox.NoteSetUp(ctx, func() error {
		if err := c.write(ctx); err != nil {
			return err
		}
		after, _ := json.Marshal(c.ledger)
		_, err := c.client.Write(ctx, ledgerFile, bytes.NewReader(after))
		return err
	})
}

// Check returns all that a Copy would leave out, or else the finding that nothing is. It changes nothing.
func (s *Setup) Check(ctx context.Context, sandbox checkpoint.Live) ([]protocol.Check, error) {
	c, err := s.open(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		_, _ = s.files[name].content() // this finds the secrets, and plan reports a failure
	}
	c.dryRun = true
	if err := c.plan(ctx); err != nil {
		return nil, err
	}
	if len(s.LeftOut) == 0 {
		const detail = "your instructions, skills and settings are copied at each start"
		return []protocol.Check{{Name: s.agent, Status: protocol.CheckOK, Detail: detail}}, nil
	}
	return s.LeftOut, nil
}

// key is a file's name in the ledger. In the workspace it is relative, since a fork has that elsewhere.
func (c *copier) key(name string) string {
	return strings.TrimPrefix(name, c.sandbox.Checkout.Workspace+"/")
}

func (c *copier) isInWorkspace(name string) bool { return c.key(name) != name }

// plan works out the changes, and the ledger after them.
func (c *copier) plan(ctx context.Context) error {
	if err := c.recordCopies(); err != nil {
		return err
	}
	names := slices.Collect(maps.Keys(c.files))
	for key, was := range c.ledger.Copies {
		name := key
		if !path.IsAbs(key) {
			name = path.Join(c.sandbox.Checkout.Workspace, key)
		}
		if was.Agent == c.agent && c.files[name] == nil && len(names) < 2*maxFiles && path.Clean(name) == name {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	slices.Sort(names)
	entries, err := c.client.StatFiles(ctx, names)
	if err != nil {
		return err
	}
	due := map[string]snapshot.Entry{}
	for i, name := range names {
		if f := c.files[name]; f == nil || entries[i].Mode == 0 || c.ledger.Copies[c.key(name)].Stamp != f.stamp {
			due[name] = entries[i]
		}
	}
	if err := c.keepFromGit(ctx, due); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(due)) {
		if err := c.planFile(ctx, name, due[name]); err != nil {
			return err
		}
	}
	return nil
}

// recordCopies has the host record the copies in the workspace before they are there, so that they raise no alert.
func (c *copier) recordCopies() error {
	hashes, count := map[string]string{}, 0
	for _, name := range slices.Sorted(maps.Keys(c.files)) {
		if !c.isInWorkspace(name) {
			continue
		}
		count++
		if count > maxProjectFiles {
			c.leaveOut(c.key(name), fmt.Sprintf("a project has at most %d untracked files for an agent", maxProjectFiles), "commit them")
			delete(c.files, name)
		} else if content, err := c.files[name].content(); err == nil {
			hashes[c.key(name)] = hash(content)
		}
	}
	if c.dryRun {
		return nil
	}
	return c.sandbox.Checkout.NoteCopies(hashes)
}

// keepFromGit has git ignore the files in the workspace, and takes out of due those that it would show as a change all the same.
func (c *copier) keepFromGit(ctx context.Context, due map[string]snapshot.Entry) error {
	var names []string
	for name := range due {
		if c.isInWorkspace(name) {
			names = append(names, c.key(name))
		}
	}
	if len(names) == 0 || c.dryRun {
		return nil
	}
	slices.Sort(names)
	var showing []string
	err := c.sandbox.NoteSetUp(ctx, func() (err error) {
		showing, err = c.sandbox.Checkout.IgnoreUntracked(ctx, names)
		return err
	})
	for _, key := range showing {
		name := path.Join(c.sandbox.Checkout.Workspace, key)
		if c.files[name] != nil && due[name].Mode == 0 {
			c.leaveOut(key, "git would show its copy as the sandbox's work", "commit it, or have the project's .gitignore ignore it")
		}
		delete(due, name)
		delete(c.ledger.Copies, key)
	}
	return err
}

// planFile decides between the user's version of a file and the sandbox's, which now describes.
func (c *copier) planFile(ctx context.Context, name string, now snapshot.Entry) error {
	f, key := c.files[name], c.key(name)
	was := c.ledger.Copies[key]
	var content []byte
	next := change{Entry: snapshot.Entry{Path: name, Stamp: now.Stamp, ModTime: -1}}
	delete(c.ledger.Copies, key)
	if f != nil {
		var err error
		if content, err = f.content(); err != nil {
			c.leaveOut(key, "it cannot be read: "+err.Error(), "")
			c.ledger.Copies[key] = was
			return nil //nolint:nilerr // the user is told, and the agent can do without one file
		}
		next.Mode, next.content = snapshot.File|0o644, content
		if f.executable {
			next.Mode |= 0o111
		}
		entry := copied{Agent: c.agent, Stamp: f.stamp, Hash: hash(content)}
		if f.isSettings {
			entry.Settings = string(content)
		}
		c.ledger.Copies[key] = entry
	}
	if now.Mode == 0 {
		if f != nil {
			c.changes = append(c.changes, next)
		}
		return nil
	}
	var inside protocol.ReadResult
	if now.Mode.Type() == snapshot.File && now.Size <= maxFile {
		var err error
		if inside, err = c.client.ReadHashed(ctx, name, 0, maxSettings); err != nil && ctx.Err() != nil {
			return err
		}
	}
	isSettings := was.Settings != "" || f != nil && f.isSettings
	switch {
	case inside.Hash != "" && inside.Hash == was.Hash:
		c.changes = append(c.changes, next)
	case f != nil && inside.Hash == hash(content):
	case isSettings && inside.EOF && c.planMerge(next, was, inside.Data):
	case f != nil:
		// The old entry stays, so the user's version arrives if the change inside is undone.
		c.ledger.Copies[key] = copied{Agent: c.agent, Stamp: was.Stamp, Hash: was.Hash, Settings: was.Settings}
		c.leaveOut("your version of "+strings.Replace(key, guest.Home, "~", 1), "the sandbox has one of its own", "delete that inside")
	}
	return nil
}

// planMerge reports false if the settings inside cannot be written again without a loss.
func (c *copier) planMerge(next change, was copied, text []byte) bool {
	base, baseErr := parse(next.Path, []byte(was.Settings))
	users, usersErr := parse(next.Path, next.content)
	inside, insideErr := parse(next.Path, text)
	if baseErr != nil || usersErr != nil || insideErr != nil {
		return false
	}
	merged := merge(base, users, inside)
	if equal(merged, inside) {
		return true
	}
	content, err := merged.format(next.Path)
	if err != nil || hasComments(next.Path, text) {
		return false
	}
	next.Mode, next.content = snapshot.File|0o644, content
	c.changes = append(c.changes, next)
	return true
}

// write sends the changes in one exchange, in which the guest spares each file that was written since it was looked at.
func (c *copier) write(ctx context.Context) error {
	dirs := map[string]bool{}
	for _, next := range c.changes {
		if next.Mode != 0 {
			dirs[path.Dir(next.Path)] = true
		}
	}
	for dir := range dirs {
		_ = c.client.Mkdir(ctx, dir) // a failure shows in the files
	}
	applied, err := c.client.WriteFiles(ctx, func(out *bufio.Writer) error {
		for _, next := range c.changes {
			next.Size = int64(len(next.content))
			if err := snapshot.Write(out, next.Entry); err != nil {
				return err
			}
			if _, err := io.Copy(out, bytes.NewReader(next.content)); err != nil {
				return err
			}
		}
		return nil
	})
	for _, name := range slices.Concat(applied.Changed, applied.Failed) {
		delete(c.ledger.Copies, c.key(name))
	}
	return err
}
