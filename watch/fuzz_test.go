package watch

import (
	"encoding/binary"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"
)

func FuzzIgnoreRules(f *testing.F) {
	for _, seed := range [][2]string{
		{"*.log\n!keep.log", "x/keep.log"}, {"/doc/**/*.pdf", "doc/a.pdf"}, {"all/**", "all/a/b"},
		{"**/deep/er", "deep/er"}, {"n[[:digit:]]", "n1"},
		{"space\\ \n\\#a\\*", "space "}, {"{a,b}", "{a,b}"}, {"[]a]x\n[!]]", "]x"}, {"a\\", "a"}, {"\ufeffbuild/\r\n", "build"},
	} {
		f.Add(seed[0], seed[1], true)
	}
	f.Fuzz(func(t *testing.T, text, name string, isDir bool) {
		if len(text) > 100 || len(name) > 100 || slices.Contains(strings.Split(name, "/"), "") {
			return
		}
		// The prefix and the suffix are a short cut, and must never change the answer.
		parsed := parseRules(text)
		var want, wantDecided bool
		for _, r := range parsed.list {
			subject := name
			if !r.anchored {
				subject = name[strings.LastIndex(name, "/")+1:]
			}
			if (isDir || !r.dirOnly) && doublestar.MatchUnvalidated(r.glob, subject) {
				want, wantDecided = !r.negated, true
			}
		}
		// To the library all bytes that are not UTF-8 are alike, so there it is no judge.
		judged := !strings.ContainsRune(text+"\n"+name, utf8.RuneError)
		if ignored, decided := parsed.match(name, isDir); judged && (ignored != want || decided != wantDecided) {
			t.Errorf("got %v, %v from %+v; the globs alone give %v, %v", ignored, decided, parsed.list, want, wantDecided)
		}
		// A name with each of its punctuation marks escaped is a rule for that name, and the last rule decides.
		if !strings.ContainsAny(name, "\r\n") && utf8.ValidString(name) {
			var escaped strings.Builder
			for _, c := range name {
				if strings.ContainsRune(` !#*?[]{}\,`, c) {
					escaped.WriteByte('\\')
				}
				escaped.WriteRune(c)
			}
			exact := parseRules(text + "\n!/" + escaped.String())
			if ignored, decided := exact.match(name, isDir); ignored || !decided {
				t.Errorf("!/%s gave %v, %v", &escaped, ignored, decided)
			}
		}
	})
}

// writeIndex follows gitformat-index(5).
func writeIndex(names []string, version uint32, hashSize int) []byte {
	data := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte("DIRC"), version), uint32(len(names)))
	previous := ""
	for _, name := range names {
		entry := binary.BigEndian.AppendUint16(slices.Repeat([]byte{0x11}, 40+hashSize), uint16(min(len(name), 0xfff)))
		if version == 4 {
			common := 0
			for common < min(len(name), len(previous)) && name[common] == previous[common] {
				common++
			}
			drop := len(previous) - common
			number := []byte{byte(drop & 0x7f)}
			for drop >>= 7; drop > 0; drop >>= 7 {
				drop--
				number = slices.Insert(number, 0, byte(0x80|drop&0x7f))
			}
			entry = append(append(append(entry, number...), name[common:]...), 0)
		} else {
			entry = append(entry, name...)
			entry = append(entry, make([]byte, 8-len(entry)%8)...)
		}
		data, previous = append(data, entry...), name
	}
	return append(data, slices.Repeat([]byte{0x11}, hashSize)...)
}

func FuzzIndex(f *testing.F) {
	f.Add("a\x00dir/b\x00dir/c", uint16(0), byte(0))
	f.Add(strings.Repeat("long/", 900)+"a\x00z", uint16(11), byte(0xff))
	f.Fuzz(func(t *testing.T, list string, at uint16, damage byte) {
		names := strings.FieldsFunc(list, func(r rune) bool { return r == 0 })
		if len(list) > 16<<10 {
			return // no path is that long
		}
		for _, version := range []uint32{2, 4} {
			for _, hashSize := range []int{20, 32} {
				data := writeIndex(names, version, hashSize)
				if got := indexNames(data); !slices.Equal(got, names) {
					t.Errorf("version %d with hashes of %d: got %q", version, hashSize, got)
				}
				// A sandbox writes this file.
				data[int(at)%len(data)] ^= damage
				for _, damaged := range [][]byte{data, data[:int(at)%len(data)]} {
					if got := indexNames(damaged); len(got) > len(damaged)/60 || slices.Contains(got, "") {
						t.Errorf("version %d with hashes of %d, damaged: got %q", version, hashSize, got)
					}
				}
			}
		}
	})
}

func indexNames(data []byte) (names []string) {
	for _, entry := range indexEntries(data) {
		names = append(names, entry.Name)
	}
	return names
}
