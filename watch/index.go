package watch

import (
	"bytes"
	"encoding/binary"
	"strings"
)

// maxIndex bounds an index file, and the names in it.
const maxIndex = 128 << 20

// indexNames returns the paths in a git index, as gitformat-index(5) describes it,
// or none if it cannot be read. Git's own program is not there to ask, nor safe to.
func indexNames(data []byte) []string {
	// The file does not say which hash it uses.
	for _, hashSize := range []int{20, 32} {
		if names, ok := parseIndex(data, hashSize); ok {
			return names
		}
	}
	return nil
}

func parseIndex(data []byte, hashSize int) (names []string, ok bool) {
	const headerSize, statSize, longName, extended = 12, 40, 0xfff, 0x4000
	if len(data) < headerSize || string(data[:4]) != "DIRC" {
		return nil, false
	}
	version, rest := binary.BigEndian.Uint32(data[4:]), data[headerSize:]
	var all, name []byte
	for range binary.BigEndian.Uint32(data[8:]) {
		at := statSize + hashSize + 2
		if len(rest) < at+4 || len(all) > maxIndex {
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
			if at++; rest[at-1]&0x80 != 0 {
				drop, at = (drop+1)<<7|int(rest[at]&0x7f), at+1
			}
		}
		length := bytes.IndexByte(rest[at:], 0)
		if length < 0 || drop > len(name) {
			return nil, false
		}
		if name = append(name[:len(name)-drop], rest[at:at+length]...); min(len(name), longName) != int(flags&longName) {
			return nil, false
		}
		if at += length + 1; version != 4 {
			at = min((at+7)&^7, len(rest))
		}
		all, rest = append(append(all, name...), 0), rest[at:]
	}
	// Read with the wrong size, part of a hash can pass for an entry's flags. Only the right one leaves a checksum after the extensions.
	for len(rest) >= 8+hashSize && int64(binary.BigEndian.Uint32(rest[4:])) <= int64(len(rest)-8-hashSize) {
		rest = rest[8+binary.BigEndian.Uint32(rest[4:]):]
	}
	if len(rest) != hashSize {
		return nil, false
	}
	names = strings.FieldsFunc(string(all), func(r rune) bool { return r == 0 })
	return names, len(names) > 0
}
