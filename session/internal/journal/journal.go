// Package journal keeps a run's events in a file, one to a line, numbered by
// their line. Readers follow the file, so a slow one costs no memory and delays
// nobody. It knows nothing of what the events mean.
package journal

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
)

// Journal is one run's events. It is safe for concurrent use.
type Journal struct {
	path string
	// inherited counts the lines that an earlier host wrote. They may have been damaged since, and so are checked as they are read.
	inherited int64

	mu sync.Mutex
	// file is open until the journal ends. size and seq count its whole lines.
	file      *os.File
	size, seq int64
	// grown is closed and replaced at each event, and nil once there will be no more.
	grown chan struct{}
	// line is reused for each event.
	line bytes.Buffer
}

// Open opens a journal to add to, or makes it. A line that a crash tore is dropped.
func Open(path string) (*Journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	j := &Journal{path: path, file: file, grown: make(chan struct{})}
	if j.size, j.seq, err = measure(file); err == nil {
		err = file.Truncate(j.size)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	j.inherited = j.seq
	return j, nil
}

// Ended returns a journal to which nothing is added, and whose last event was seq.
func Ended(path string, seq int64) *Journal {
	return &Journal{path: path, seq: seq, size: 1 << 62, inherited: 1 << 62}
}

func measure(file io.Reader) (size, lines int64, err error) {
	buf := make([]byte, 64<<10)
	for read := int64(0); ; {
		n, err := file.Read(buf)
		if last := bytes.LastIndexByte(buf[:n], '\n'); last >= 0 {
			size, lines = read+int64(last)+1, lines+int64(bytes.Count(buf[:n], []byte("\n")))
		}
		read += int64(n)
		if errors.Is(err, io.EOF) {
			return size, lines, nil
		}
		if err != nil {
			return 0, 0, err
		}
	}
}

// Add numbers an event and writes it. One that cannot be written leaves no trace.
func (j *Journal) Add(event protocol.RunEvent) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.file == nil {
		return os.ErrClosed
	}
	event.Seq = j.seq + 1
	line := &j.line
	line.Reset()
	encoder := json.NewEncoder(line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(event); err != nil {
		return err
	}
	if _, err := j.file.WriteAt(line.Bytes(), j.size); err != nil {
		return errors.Join(err, j.file.Truncate(j.size))
	}
	j.size, j.seq = j.size+int64(line.Len()), event.Seq
	close(j.grown)
	j.grown = make(chan struct{})
	return nil
}

// End closes the journal, and lets its readers finish.
func (j *Journal) End() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.file == nil {
		return nil
	}
	err := errors.Join(j.file.Sync(), j.file.Close())
	close(j.grown)
	j.file, j.grown, j.line = nil, nil, bytes.Buffer{}
	return err
}

// Extent returns the number of the last event, and the bytes written by an open journal.
func (j *Journal) Extent() (seq, size int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.seq, j.size
}

// Line is an event in JSON. Clients are sent that as it is, since decoding and encoding it again would cost more than all else.
type Line []byte

// Type is that of the event.
func (l Line) Type() protocol.EventType { return protocol.EventType(gjson.GetBytes(l, "type").Str) }

// Number is the value of one of the event's members, or zero.
func (l Line) Number(member string) int64 { return gjson.GetBytes(l, member).Int() }

// Follow passes on the events after since, in order, until the journal ends or ctx does. take must not keep the line.
func (j *Journal) Follow(ctx context.Context, since int64, take func(Line)) error {
	return j.read(ctx, since, true, take)
}

// Read is Follow for the events so far.
func (j *Journal) Read(since int64, take func(Line)) error {
	return j.read(context.Background(), since, false, take)
}

func (j *Journal) read(ctx context.Context, since int64, follow bool, take func(Line)) error {
	file, err := os.Open(j.path)
	if err != nil {
		return err
	}
	defer file.Close()
	in := bufio.NewReaderSize(nil, 64<<10)
	var line Line
	for offset, seq := int64(0), int64(0); ; {
		j.mu.Lock()
		size, grown := j.size, j.grown
		j.mu.Unlock()
		in.Reset(io.NewSectionReader(file, offset, size-offset))
		for offset = size; ctx.Err() == nil; {
			line, err = readLine(in, line[:0])
			if errors.Is(err, io.EOF) {
				break
			}
			seq++
			if err == nil && seq <= since {
				continue
			}
			if err == nil && seq <= j.inherited && !gjson.ValidBytes(line) {
				err = errors.New("it is not JSON")
			}
			if err != nil {
				return fmt.Errorf("read line %d of %s: %w", seq, j.path, err)
			}
			take(line)
		}
		if grown == nil || !follow {
			return ctx.Err()
		}
		select {
		case <-grown:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// readLine appends a whole line to buf, without its newline.
func readLine(in *bufio.Reader, buf []byte) ([]byte, error) {
	for {
		part, err := in.ReadSlice('\n')
		buf = append(buf, part...)
		if !errors.Is(err, bufio.ErrBufferFull) {
			return bytes.TrimSuffix(buf, []byte("\n")), err
		}
	}
}
