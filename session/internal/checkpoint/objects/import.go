package objects

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
)

// scratchPrefix begins the name of an import's own repository.
const scratchPrefix = "import-"

// EmptyBlob is the id of the blob with no bytes, which every import has.
const EmptyBlob = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"

// Import writes objects with one `git fast-import`. It works in a scratch repository that borrows from the real one,
// so a failure, a full disk or a crash leaves that as it was.
type Import struct {
	// Scratch has the new objects and the old ones, from Finish until Close.
	Scratch *git.Host

	session *Session
	out     *bufio.Writer
	input   *io.PipeWriter
	// done is closed when git has ended, with that outcome.
	done   chan struct{}
	output string
	err    error
}

// Import begins one. The caller must call Close.
func (s *Session) Import(ctx context.Context) (*Import, error) {
	dir, err := os.MkdirTemp(s.Dir, scratchPrefix)
	if err != nil {
		return nil, err
	}
	im := &Import{session: s, done: make(chan struct{})}
	im.Scratch, err = git.OpenPrivate(s.caller, dir)
	err = errors.Join(err, git.InitPrivate(dir, settings), os.Mkdir(filepath.Join(dir, "objects", "info"), 0o700),
		os.WriteFile(filepath.Join(dir, "objects", "info", "alternates"), []byte("../../objects\n"), 0o600))
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	r, w := io.Pipe()
	im.input, im.out = w, bufio.NewWriterSize(w, 64<<10)
	go func() {
		defer close(im.done)
		im.output, im.err = im.Scratch.WithReader(r).Output(ctx, "fast-import", "--quiet", "--done", "--depth=0")
		_ = r.CloseWithError(cmp.Or(im.err, io.ErrClosedPipe))
	}()
	return im, im.Blob(0, strings.NewReader(""))
}

// Blob adds content of exactly that size.
func (im *Import) Blob(size int64, content io.Reader) error {
	fmt.Fprintf(im.out, "blob\ndata %d\n", size)
	if _, err := io.CopyN(im.out, content, size); err != nil {
		return err
	}
	return im.out.WriteByte('\n')
}

// Edit sets a path in a tree to a blob, or deletes it if ID is "".
type Edit struct {
	Path, ID string
	// Mode is git's. It may be "" for a plain file.
	Mode string
}

// Tree adds a tree, which is the tree from with edits. from may be "". A failure to write shows in Finish.
func (im *Import) Tree(from string, edits []Edit) {
	fmt.Fprint(im.out, "commit refs/scratch\ncommitter berth <berth@localhost> 0 +0000\ndata 0\n")
	if from != "" {
		fmt.Fprintf(im.out, "M 040000 %s \"\"\n", from)
	}
	for _, edit := range edits {
		if edit.ID == "" {
			fmt.Fprintf(im.out, "D %s\n", quote(edit.Path))
		} else {
			fmt.Fprintf(im.out, "M %s %s %s\n", cmp.Or(edit.Mode, "100644"), edit.ID, quote(edit.Path))
		}
	}
	// Resetting the branch makes the next tree start empty, and leaves no ref.
	fmt.Fprint(im.out, "ls \"\"\n\nreset refs/scratch\n\n")
}

var escapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func quote(name string) string { return `"` + escapes.Replace(name) + `"` }

// Finish ends the input, and returns the ids of the trees in order.
func (im *Import) Finish() (trees []string, err error) {
	fmt.Fprint(im.out, "done\n")
	err = errors.Join(im.out.Flush(), im.input.Close())
	<-im.done
	if err := cmp.Or(im.err, err); err != nil {
		return nil, err
	}
	for line := range strings.Lines(im.output) {
		fields := strings.Fields(line)
		if len(fields) < 3 || !git.IsID(fields[2]) {
			return nil, fmt.Errorf("git fast-import printed %.80q", line)
		}
		trees = append(trees, fields[2])
	}
	return trees, nil
}

// Keep moves the objects of a finished import into the repository.
func (im *Import) Keep() error {
	from := filepath.Join(im.Scratch.Dir, "objects", "pack")
	files, err := os.ReadDir(from)
	// Git knows a pack by its index, which so has to come last.
	for _, file := range slices.Backward(files) {
		if err == nil && strings.HasPrefix(file.Name(), "pack-") {
			err = os.Rename(filepath.Join(from, file.Name()), filepath.Join(im.session.Dir, "objects", "pack", file.Name()))
		}
	}
	return err
}

// Close ends git, and deletes whatever was not kept.
func (im *Import) Close() {
	_ = im.input.CloseWithError(io.ErrUnexpectedEOF)
	<-im.done
	_ = os.RemoveAll(im.Scratch.Dir) // the next collection tries again
}
