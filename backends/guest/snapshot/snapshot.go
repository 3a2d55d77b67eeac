// Package snapshot is the format in which host and guest exchange the state of whole trees: what to scan, and a stream
// of entries. Names keep their exact bytes. It holds no behaviour of either side, and trusts no length that it reads.
package snapshot

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/berth/berth/backends/guest/stream"
)

// Paths keep their exact bytes in a message.
type Paths = stream.Strings

// StagedPrefix begins the name of a file that waits to replace another. One stays behind only if the guest is killed.
const StagedPrefix = ".berth-staged-"

// Spec says what a scan covers. Its paths are absolute, and the last name of a pattern may hold a "*".
type Spec struct {
	// Roots may lie in each other. A file belongs to the innermost.
	Roots []Root `json:"roots"`
	// Except are roots that are left out. Unlike Exclude, they do not cover another root that lies in them.
	Except []string `json:"except,omitempty"`
	// Exclude has patterns for what is neither listed nor entered.
	Exclude Paths `json:"exclude,omitempty"`
	// Dependencies has patterns, and DependencyNames plain names, for directories that are listed but not entered. So is one
	// with a CACHEDIR.TAG, and so are those of a virtual environment. A directory in which git tracks a file is always entered,
	// and so is one for whose entries there are patterns.
	Dependencies    []string `json:"dependencies,omitempty"`
	DependencyNames []string `json:"dependencyNames,omitempty"`
	// Whole has virtual environments and tagged caches entered too.
	Whole bool `json:"whole,omitempty"`
}

// Root is a tree to scan. The path of each of its entries begins with Name.
type Root struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Git says that it is a git directory, whose lock files are skipped.
	Git bool `json:"git,omitempty"`
	// Since, in nanoseconds, narrows the scan to what the sandbox's user owns on Path's own mount, and has changed after that time.
	Since int64 `json:"since,omitempty"`
}

// Scanned ends a scan.
type Scanned struct {
	// At is the sandbox's own time when the scan began, in nanoseconds.
	At int64 `json:"at"`
}

// Applied ends the writing of entries.
type Applied struct {
	// Changed are the paths that were left alone because they were not as their Stamp said, and Failed those that could not be written.
	Changed Paths `json:"changed,omitempty"`
	Failed  Paths `json:"failed,omitempty"`
	// Open are those that were replaced or removed while a process had them open for writing.
	Open Paths `json:"open,omitempty"`
}

// Mode is a file's type and permissions, as in stat(2). Zero means that there is no file.
type Mode uint32

// The types. Sockets, pipes and devices are never listed.
const (
	File Mode = 0o100000
	Link Mode = 0o120000
	Dir  Mode = 0o040000
)

// Type is the mode without its permissions.
func (m Mode) Type() Mode { return m & 0o170000 }

// Permissions is the mode without its type.
func (m Mode) Permissions() uint32 { return uint32(m & 0o7777) }

// HasContent reports whether there are bytes to go with the mode. Those of a link are its target.
func (m Mode) HasContent() bool { return m.Type() == File || m.Type() == Link }

// Flags qualify an entry.
type Flags uint8

// The flags.
const (
	// Recent marks a file that changed so lately that another change could leave its Stamp as it is.
	Recent Flags = 1 << iota
	// Dependency marks a directory that was not entered. Such a one is removed with all that it holds.
	Dependency
	// Unreadable marks what the sandbox's user may not read.
	Unreadable
	// Tracked marks a file that git's index has.
	Tracked
)

// Entry describes one file, directory or link.
type Entry struct {
	Path  string
	Mode  Mode
	Flags Flags
	Size  int64
	// Stamp changes whenever the file does, and is zero if there is none. Every directory has DirStamp.
	// In an entry that is to be written, it is that of the file which may be replaced.
	Stamp uint64
	// ModTime is in nanoseconds. In an entry that is to be written, one below zero counts from the time of writing.
	ModTime int64
	// Blob is the binary id that git's index has for the file, if the file has not changed since git read it.
	Blob string
}

const (
	// DirStamp is the Stamp of a directory, whose contents have stamps of their own.
	DirStamp = 1
	// AnyStamp has whatever file is there replaced.
	AnyStamp = 2
)

// maxPath has room for the kernel's longest path below the name of a root.
const maxPath, maxBlob = 4096 + 64, 32

// Append encodes an entry.
func Append(out []byte, e Entry) []byte {
	out = append(binary.AppendUvarint(out, uint64(len(e.Path))), e.Path...)
	out = append(binary.AppendUvarint(out, uint64(len(e.Blob))), e.Blob...)
	out = binary.BigEndian.AppendUint32(out, uint32(e.Mode))
	out = binary.BigEndian.AppendUint64(out, uint64(e.Size))
	out = binary.BigEndian.AppendUint64(out, e.Stamp)
	out = binary.BigEndian.AppendUint64(out, uint64(e.ModTime))
	return append(out, byte(e.Flags))
}

// Write writes an entry.
func Write(w *bufio.Writer, e Entry) error {
	_, err := w.Write(Append(w.AvailableBuffer(), e))
	return err
}

// Read reads an entry. It returns io.EOF only between two entries.
func Read(r *bufio.Reader) (e Entry, err error) {
	if _, err := r.Peek(1); err != nil {
		return e, err
	}
	if e.Path, err = readText(r, maxPath); err != nil {
		return e, cutShort(err)
	}
	if e.Blob, err = readText(r, maxBlob); err != nil {
		return e, cutShort(err)
	}
	const fixed = 4 + 8 + 8 + 8 + 1
	rest, err := r.Peek(fixed)
	if err != nil {
		return e, cutShort(err)
	}
	e.Mode, e.Size = Mode(binary.BigEndian.Uint32(rest)), int64(binary.BigEndian.Uint64(rest[4:]))
	e.Stamp, e.ModTime, e.Flags = binary.BigEndian.Uint64(rest[12:]), int64(binary.BigEndian.Uint64(rest[20:])), Flags(rest[28])
	known := e.Mode == 0 || e.Mode.HasContent() || e.Mode.Type() == Dir
	if !known || e.Size < 0 || e.Mode > 0o177777 {
		return e, fmt.Errorf("the entry for %.200q is malformed", e.Path)
	}
	_, err = r.Discard(fixed)
	return e, err
}

// NewReader returns a reader whose buffer is large enough for Read.
func NewReader(r io.Reader) *bufio.Reader { return bufio.NewReaderSize(r, 64<<10) }

// NewWriter returns a writer for entries, which the caller flushes.
func NewWriter(w io.Writer) *bufio.Writer { return bufio.NewWriterSize(w, 64<<10) }

func readText(r *bufio.Reader, limit uint64) (string, error) {
	length, err := binary.ReadUvarint(r)
	if err != nil {
		return "", err
	}
	if length > limit {
		return "", fmt.Errorf("a name of %d bytes is too long", length)
	}
	raw, err := r.Peek(int(length))
	if err != nil {
		return "", err
	}
	text := string(raw)
	_, err = r.Discard(len(raw))
	return text, err
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
