package checkout

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// ReadBase reads part of a file as it was at the base, and as git would check it out. file is absolute.
func (c *Live) ReadBase(ctx context.Context, file string, offset, length int64) (protocol.ReadResult, error) {
	all, err := c.repositories(ctx)
	if err != nil {
		return protocol.ReadResult{}, err
	}
	var holder found
	var name string
	for _, f := range all {
		if below, ok := strings.CutPrefix(file, c.dir(f.Repo)+"/"); ok && (name == "" || len(below) < len(name)) {
			holder, name = f, below
		}
	}
	missing := protocol.Errorf(protocol.KindNotFound, "there was no file %s at the base", file)
	if name == "" {
		return protocol.ReadResult{}, missing
	}
	point, err := c.forkPoint(ctx, holder.Repo)
	if err != nil {
		return protocol.ReadResult{}, err
	}
	repo := c.inside(holder.Repo)
	if kind, err := repo.Line(ctx, "cat-file", "-t", point+":"+name); kind != "blob" {
		if err == nil || errors.As(err, new(*git.Failure)) {
			err = missing
		}
		return protocol.ReadResult{}, err
	}
	hash, part := sha256.New(), &excerpt{skip: offset, room: length, data: []byte{}}
	err = repo.Stream(ctx, io.MultiWriter(hash, part), "cat-file", "--filters", point+":"+name)
	result := protocol.ReadResult{Data: part.data, EOF: !part.more}
	if offset == 0 {
		result.Hash = hex.EncodeToString(hash.Sum(nil))
	}
	return result, err
}

// excerpt keeps one range of what is written to it.
type excerpt struct {
	skip, room int64
	data       []byte
	more       bool
}

func (e *excerpt) Write(p []byte) (int, error) {
	skipped := min(e.skip, int64(len(p)))
	kept := min(e.room, int64(len(p))-skipped)
	e.data, e.more = append(e.data, p[skipped:skipped+kept]...), e.more || skipped+kept < int64(len(p))
	e.skip, e.room = e.skip-skipped, e.room-kept
	return len(p), nil
}
