package git

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// TreeEntry is a path at any depth of a tree.
type TreeEntry struct {
	Entry
	Path string
	// Size is that of a blob, and -1 for anything else, also for a blob that a partial clone lacks.
	Size int64
}

// ListTree lists a tree with its subtrees. The output has no bound, so the repository must be on the host.
func (h *Host) ListTree(ctx context.Context, tree string) ([]TreeEntry, error) {
	var out bytes.Buffer
	if err := h.Stream(ctx, &out, "ls-tree", "-r", "-t", "-z", "--long", tree); err != nil {
		return nil, err
	}
	entries := make([]TreeEntry, 0, bytes.Count(out.Bytes(), []byte{0}))
	for rest := out.String(); rest != ""; {
		var line string
		line, rest, _ = strings.Cut(rest, "\x00")
		about, name, _ := strings.Cut(line, "\t")
		mode, about, _ := strings.Cut(about, " ")
		_, about, _ = strings.Cut(about, " ")
		id, about, _ := strings.Cut(about, " ")
		size, err := strconv.ParseInt(strings.TrimLeft(about, " "), 10, 64)
		if err != nil {
			size = -1
		}
		entries = append(entries, TreeEntry{Entry{mode, id}, name, size})
	}
	return entries, nil
}

// AllObjects lists every object that the repository has, reachable or not, in sorted order.
func (h *Host) AllObjects(ctx context.Context) ([]string, error) {
	var out strings.Builder
	err := h.Stream(ctx, &out, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
	return strings.Fields(out.String()), err
}

// Blobs reads the contents of many blobs with one process.
type Blobs struct {
	in     *bufio.Reader
	cancel func()
}

// ReadBlobs begins to read blobs, in the order of ids. The caller must call Close.
func (h *Host) ReadBlobs(ctx context.Context, ids []string) *Blobs {
	ctx, cancel := context.WithCancel(ctx)
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := h.WithInput(strings.Join(ids, "\n")+"\n").Stream(ctx, w, "cat-file", "--batch", "--buffer")
		_ = w.CloseWithError(cmp.Or(err, io.ErrUnexpectedEOF))
	}()
	return &Blobs{bufio.NewReaderSize(r, 64<<10), func() {
		cancel()
		_ = r.Close()
		<-done
	}}
}

// Next gives the next blob to take, which must read all of it.
func (b *Blobs) Next(take func(size int64, content io.Reader) error) error {
	header, err := b.in.ReadString('\n')
	if err != nil {
		return err
	}
	var id string
	var size int64
	if _, err := fmt.Sscanf(header, "%s blob %d", &id, &size); err != nil {
		return fmt.Errorf("git cat-file: %s", strings.TrimSpace(header))
	}
	if err := take(size, io.LimitReader(b.in, size)); err != nil {
		return err
	}
	_, err = b.in.Discard(1) // a newline
	return err
}

// Close ends the process.
func (b *Blobs) Close() { b.cancel() }
