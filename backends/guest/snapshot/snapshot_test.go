package snapshot

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/iotest"
)

func FuzzAnEntryIsReadWholeOrRefused(f *testing.F) {
	entry := Append(nil, Entry{Path: "w/odd \xff\n", Mode: File | 0o644, Flags: Recent, Size: 3, Stamp: 7, ModTime: -1, Blob: "id"})
	f.Add(entry)
	f.Add(entry[:len(entry)-1])
	f.Add(Append(nil, Entry{Path: "w/pipe", Mode: 0o010644}))
	f.Add(Append(nil, Entry{Path: "w/f", Mode: File, Size: -1}))
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f.Fuzz(func(t *testing.T, input []byte) {
		got, err := Read(NewReader(iotest.OneByteReader(bytes.NewReader(input))))
		if errors.Is(err, io.EOF) != (len(input) == 0) {
			t.Fatalf("%d bytes end with %v", len(input), err)
		}
		if err != nil {
			return
		}
		if got.Size < 0 || len(got.Path) > maxPath || got.Mode != 0 && !got.Mode.HasContent() && got.Mode.Type() != Dir {
			t.Fatalf("accepted %+v", got)
		}
		if again, err := Read(NewReader(bytes.NewReader(Append(nil, got)))); again != got || err != nil {
			t.Fatalf("%+v comes back as %+v, %v", got, again, err)
		}
	})
}
