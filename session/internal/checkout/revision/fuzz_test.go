package revision

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

// fieldsOf splits as git.Repo.Fields does.
func fieldsOf(output string) []string {
	return strings.FieldsFunc(output, func(r rune) bool { return r == 0 })
}

// A file may have any name, even one that looks like git's own fields, and the git in a sandbox may print anything.
func FuzzDiff(f *testing.F) {
	f.Add("a", "b", "c", uint16(3), ":100644 100644 a b M\x00name\x00-\t-\tname")
	f.Add(":100644 100644 a b D", "1\t2\t", "\tc\n", uint16(0), ":\x00a\x00:R")
	f.Add("", "", "", uint16(0), ":M\x00a\x00-1\t-2\ta")
	f.Fuzz(func(t *testing.T, created, from, to string, lines uint16, output string) {
		if changes, err := parseDiff(fieldsOf(output)); err == nil && slices.ContainsFunc(changes, func(c protocol.FileChange) bool {
			return c.Path == "" || !slices.Contains(fieldsOf(output), c.Path) || c.Added < 0 || c.Removed < 0
		}) {
			t.Errorf("it was read as %+v", changes)
		}
		if created == to || min(len(created), len(from), len(to)) == 0 || strings.Contains(created+from+to, "\x00") {
			return
		}
		changes, err := parseDiff([]string{
			":000000 100644 0 1 A", created, ":100644 100644 2 3 R090", from, to,
			fmt.Sprintf("%d\t0\t%s", lines, created), "-\t-\t", from, to,
		})
		want := []protocol.FileChange{
			{Path: created, Kind: protocol.Created, Added: int(lines)}, {Path: to, From: from, Kind: protocol.Renamed, Binary: true},
		}
		if err != nil || !slices.Equal(changes, want) {
			t.Errorf("got %+v, %v; want %+v", changes, err, want)
		}
	})
}
