package runs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"strconv"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/agent"
)

// A message has at most so many attachments, of so many bytes together.
const maxAttachments, maxAttached = 20, 32 << 20

// attachment is a file of the user's that goes with a message.
type attachment struct {
	name string
	data []byte
}

// readAttachments reads the files at once, so that the agent gets them as they were when they were sent.
func (m *Manager) readAttachments(caller session.Caller, names []string) (all []attachment, err error) {
	if len(names) > maxAttachments {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "a message has at most %d attachments", maxAttachments)
	}
	room := maxAttached
	for _, name := range names {
		data, err := m.readFile("the attachment", caller.Absolute(name), room+1)
		if err != nil {
			return nil, err
		}
		if room -= len(data); room < 0 {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "with %s, the attachments are larger than %d MiB", name, maxAttached>>20).
				WithHint("put it in the sandbox with `berth cp`, and name it in the prompt")
		}
		all = append(all, attachment{filepath.Base(name), data})
	}
	return all, nil
}

// readFile reads the start of a file of the user's. what names it in an error.
func (m *Manager) readFile(what, name string, limit int) ([]byte, error) {
	file, err := m.sandboxes.Guard.OpenFile(name)
	if err != nil {
		return nil, fmt.Errorf("read %s %s: %w", what, name, cmp.Or(errors.Unwrap(err), err))
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s %s is not a regular file", what, name)
	}
	return io.ReadAll(io.LimitReader(file, int64(limit)))
}

// placeAttachments writes the files into a sandbox, and returns their paths there. Each has a directory, since names may repeat.
func placeAttachments(ctx context.Context, client *guest.Client, run string, all []attachment) (paths []string, err error) {
	batch := session.NewID()[:4]
	for i, file := range all {
		name := path.Join(agent.AttachmentsDir, run, batch+strconv.Itoa(i), file.name)
		if _, err := client.Write(ctx, name, bytes.NewReader(file.data)); err != nil {
			return nil, fmt.Errorf("copy the attachment %s: %w", file.name, err)
		}
		paths = append(paths, name)
	}
	return paths, nil
}
