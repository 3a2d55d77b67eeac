package watch

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"strings"
)

// maxIndex bounds an index file, and the names in it.
const maxIndex = 128 << 20

// IndexEntry is a path in a git index, with what git knew of its file when it last read it.
type IndexEntry struct {
	Name string
	// ID is the blob's, in binary.
	ID []byte
	// ChangedAt and ModifiedAt are in nanoseconds. Size has only the low 32 bits.
	ChangedAt, ModifiedAt int64
	Size                  uint32
}

// ReadIndex returns the entries of a git directory's index by name, or none if it cannot be read.
// Git's own program may not be there to ask, nor safe to.
func ReadIndex(gitDir string) []IndexEntry {
	entries := indexEntries(readIn(gitDir, "index", maxIndex))
	// A split index keeps most of its entries in one of these.
	files, _ := os.ReadDir(gitDir)
	for _, file := range files[:min(len(files), 100)] {
		if strings.HasPrefix(file.Name(), "sharedindex.") {
			entries = append(entries, indexEntries(readIn(gitDir, file.Name(), maxIndex))...)
		}
	}
	byName := func(a, b IndexEntry) int { return strings.Compare(a.Name, b.Name) }
	if !slices.IsSortedFunc(entries, byName) {
		slices.SortStableFunc(entries, byName)
	}
	return entries
}

// indexEntries parses an index as gitformat-index(5) describes it.
func indexEntries(data []byte) []IndexEntry {
	// The file does not say which hash it uses.
	for _, hashSize := range []int{20, 32} {
		if entries, ok := parseIndex(data, hashSize); ok {
			// An entry of a split index has no name if it replaces one of the shared file.
			return slices.DeleteFunc(entries, func(entry IndexEntry) bool { return entry.Name == "" })
		}
	}
	return nil
}

func parseIndex(data []byte, hashSize int) (entries []IndexEntry, ok bool) {
	const headerSize, statSize, longName, extended = 12, 40, 0xfff, 0x4000
	if len(data) < headerSize || string(data[:4]) != "DIRC" {
		return nil, false
	}
	version, count, rest := binary.BigEndian.Uint32(data[4:]), binary.BigEndian.Uint32(data[8:]), data[headerSize:]
	entries = make([]IndexEntry, 0, min(int(count), len(rest)/(statSize+hashSize)))
	var name []byte
	total := 0
	for range count {
		at := statSize + hashSize + 2
		if len(rest) < at+4 || total > maxIndex {
			return nil, false
		}
		flags := binary.BigEndian.Uint16(rest[at-2:])
		if flags&extended != 0 {
			at += 2
		}
		// Version 4 says how much to take off the end of the last name.
		drop := len(name)
		if version == 4 {
			drop = int(rest[at] & 0x7f)
			at++
			if rest[at-1]&0x80 != 0 {
				drop, at = (drop+1)<<7|int(rest[at]&0x7f), at+1
			}
		}
		length := bytes.IndexByte(rest[at:], 0)
		if length < 0 || drop > len(name) {
			return nil, false
		}
		name = append(name[:len(name)-drop], rest[at:at+length]...)
		if min(len(name), longName) != int(flags&longName) {
			return nil, false
		}
		at += length + 1
		if version != 4 {
			at = min((at+7)&^7, len(rest))
		}
		entries = append(entries, IndexEntry{
			Name: string(name), ID: rest[statSize : statSize+hashSize],
			ChangedAt: indexTime(rest), ModifiedAt: indexTime(rest[8:]), Size: binary.BigEndian.Uint32(rest[36:]),
		})
		total, rest = total+len(name), rest[at:]
	}
	// Read with the wrong size, part of a hash can pass for an entry's flags. Only the right one leaves a checksum after the extensions.
	for len(rest) >= 8+hashSize && int64(binary.BigEndian.Uint32(rest[4:])) <= int64(len(rest)-8-hashSize) {
		rest = rest[8+binary.BigEndian.Uint32(rest[4:]):]
	}
	return entries, len(rest) == hashSize && total > 0
}

func indexTime(field []byte) int64 {
	return int64(binary.BigEndian.Uint32(field))*1e9 + int64(binary.BigEndian.Uint32(field[4:]))
}
