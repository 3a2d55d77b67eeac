package revision

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// maxBinary bounds the binary data in a patch. With more, each binary file is one line.
const maxBinary = 8 << 20

// listing is an outcome's changes with their line counts.
type listing struct{ changes []protocol.FileChange }

// Changes lists an outcome as status shows it.
func (r *Revision) Changes(ctx context.Context, o *Outcome) ([]protocol.FileChange, error) {
	if o.listing == nil {
		c := r.Comparison(nil)
		if o != r.Whole {
			c.To, c.Unread = o.Tree, nil
		}
		changes, err := c.Changes(ctx)
		if err != nil {
			return nil, err
		}
		o.listing = &listing{changes}
	}
	unsolved, err := r.Unsolved(ctx)
	if err != nil {
		return nil, err
	}
	changes, position := slices.Clone(o.listing.changes), map[string]int{}
	for i, change := range changes {
		position[change.Path] = i
		if change.From != "" {
			position[change.From] = i
		}
	}
	// A file needs attention even if its two states cancel out, or if it conflicts in a way that leaves it as the target has it.
	entry := func(name string) *protocol.FileChange {
		if _, listed := position[name]; !listed {
			position[name] = len(changes)
			changes = append(changes, protocol.FileChange{Path: name, Kind: protocol.Changed})
		}
		return &changes[position[name]]
	}
	for _, name := range slices.Concat(o.Conflicts, unsolved) {
		entry(name).Conflicted = true
	}
	if o == r.Whole {
		for _, name := range r.Uncommitted() {
			entry(name).Uncommitted = true
		}
	}
	slices.SortFunc(changes, func(a, b protocol.FileChange) int { return cmp.Compare(a.Path, b.Path) })
	return changes, nil
}

// Comparison is two trees to show.
type Comparison struct {
	Git      git.Repo
	From, To string
	// Paths narrow it to some files and directories.
	Paths []string
	// Prefix begins the file names in a patch. It may be "" or ".".
	Prefix string
	// Unread are the files that To has only a stand-in for.
	Unread map[string]bool
}

// Comparison returns that of the target with the whole outcome, at paths or else everywhere.
func (r *Revision) Comparison(paths []string) Comparison {
	c := Comparison{Git: r.Git, From: r.From, To: r.Whole.Tree, Paths: paths, Unread: map[string]bool{}}
	selects := Selector(paths)
	for name := range r.Dirty.Unread {
		if !r.complete && selects(name) {
			c.Unread[name] = true
		}
	}
	return c
}

// Selector returns a test for whether a file is at or below one of paths. No paths select all.
func Selector(paths []string) func(name string) bool {
	chosen := toSet(paths)
	return func(name string) bool {
		for end := len(name); end > 0; end = strings.LastIndexByte(name[:end], '/') {
			if chosen[name[:end]] {
				return true
			}
		}
		return len(paths) == 0
	}
}

func (c Comparison) args(options ...string) []string {
	return slices.Concat([]string{
		// Git calls a file above this size binary without reading it.
		"-c", fmt.Sprint("core.bigFileThreshold=", review.MaxShown),
		"diff-tree", "-r", "-M", "--no-ext-diff", "--no-textconv", "--ignore-submodules=none",
	}, options, []string{c.From, c.To, "--"}, c.Paths)
}

// Changes lists the files, with their line counts.
func (c Comparison) Changes(ctx context.Context) ([]protocol.FileChange, error) {
	if c.From == c.To {
		return nil, nil
	}
	fields, err := c.Git.Literal().Fields(ctx, c.args("-z", "--raw", "--numstat")...)
	if err != nil {
		return nil, err
	}
	changes, err := parseDiff(fields)
	for i, change := range changes {
		if c.Unread[change.Path] {
			changes[i].Binary, changes[i].Uncounted = false, true
		}
	}
	return changes, err
}

// parseDiff reads the raw entries of `git diff -z`, and then as many counts in the same order.
func parseDiff(fields []string) (changes []protocol.FileChange, err error) {
	next := func() (field string) {
		if len(fields) == 0 {
			err = errors.New("git diff stopped in the middle of an entry")
			return ""
		}
		field, fields = fields[0], fields[1:]
		return field
	}
	position := map[string]int{}
	for len(fields) > 0 && fields[0][0] == ':' {
		raw := next()
		change := protocol.FileChange{Path: next(), Kind: protocol.Changed}
		switch status := raw[strings.LastIndex(raw, " ")+1:]; {
		case status == "A":
			change.Kind = protocol.Created
		case status == "D":
			change.Kind = protocol.Deleted
		case strings.HasPrefix(status, "R"):
			change.Kind, change.From, change.Path = protocol.Renamed, change.Path, next()
		}
		position[change.Path] = len(changes)
		changes = append(changes, change)
	}
	for len(fields) > 0 {
		added, rest, _ := strings.Cut(next(), "\t")
		removed, name, _ := strings.Cut(rest, "\t")
		if name == "" {
			_, name = next(), next()
		}
		if i, ok := position[name]; ok {
			plus, _ := strconv.ParseUint(added, 10, 31) // "-" for a binary file
			minus, _ := strconv.ParseUint(removed, 10, 31)
			changes[i].Added, changes[i].Removed, changes[i].Binary = int(plus), int(minus), added == "-"
		}
	}
	return changes, err
}

// Patch writes a patch that `git apply` takes, unless it has more binary data than maxBinary.
func (c Comparison) Patch(ctx context.Context, out io.Writer) error {
	options := []string{"-p", "--no-color"}
	if fits, err := c.binaryFits(ctx); err != nil {
		return err
	} else if fits {
		options = append(options, "--binary")
	}
	if c.Prefix != "" && c.Prefix != "." {
		// The lines that describe a rename take no prefix.
		options = append(options, "--no-renames", "--src-prefix="+path.Join("a", c.Prefix)+"/", "--dst-prefix="+path.Join("b", c.Prefix)+"/")
	}
	return c.Git.Literal().Stream(ctx, out, c.args(options...)...)
}

func (c Comparison) binaryFits(ctx context.Context) (bool, error) {
	if len(c.Unread) > 0 {
		return false, nil
	}
	differences, err := c.Git.Differences(ctx, c.From, c.To)
	if err != nil {
		return false, err
	}
	var ids []string
	selects := Selector(c.Paths)
	for _, d := range differences {
		if selects(d.Path) && d.Old.ID != d.New.ID {
			ids = append(ids, d.Old.ID, d.New.ID)
		}
	}
	sizes, err := c.Git.Sizes(ctx, slices.DeleteFunc(ids, func(id string) bool { return id == "" }))
	if err != nil {
		return false, err
	}
	// What is not known to be text counts as binary. The largest files settle the question soonest.
	var unknown int64
	for _, size := range sizes {
		unknown += size
	}
	if unknown <= maxBinary {
		return true, nil
	}
	ids = slices.SortedFunc(maps.Keys(sizes), func(a, b string) int { return cmp.Compare(sizes[b], sizes[a]) })
	if sizes[ids[0]] > review.MaxShown {
		return false, nil
	}
	blobs := c.Git.ReadBlobs(ctx, ids)
	defer blobs.Close()
	var binary int64
	for i := 0; i < len(ids) && binary <= maxBinary && unknown > maxBinary; i++ {
		if err := blobs.Next(func(size int64, content io.Reader) error {
			if isBinary(content) {
				binary += size
			} else {
				unknown -= size
			}
			return nil
		}); err != nil {
			return false, err
		}
	}
	return unknown <= maxBinary, nil
}

// binaryProbe is how much of a file git looks at for a NUL, which makes it binary.
const binaryProbe = 8000

func isBinary(content io.Reader) bool {
	start := make([]byte, binaryProbe)
	n, _ := io.ReadFull(content, start) // most files are shorter
	return bytes.IndexByte(start[:n], 0) >= 0
}
