package deps

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/deps/filetree"
)

const (
	// sparesEach lets a few tasks start together. Only a project's resultsWithSpares latest results have any.
	sparesEach, resultsWithSpares = 3, 3
	// spareDelay leaves the disk to the first commands of the sandbox that has just taken one.
	spareDelay = 500 * time.Millisecond
	// freeCopies is how many more copies the disk must have room for, or no spare is made.
	freeCopies = 10
)

// take returns a directory with a private copy of a result's files, which the caller discards.
func (s *Store) take(ctx context.Context, r *result) (string, error) {
	dir := s.tempName()
	for spare := s.popSpare(r); spare != ""; spare = s.popSpare(r) {
		// The user may have deleted it.
		if os.Rename(spare, dir) == nil {
			return dir, nil
		}
	}
	if err := CopySpare(ctx, r.files(), dir); err != nil {
		s.discard(dir)
		return "", err
	}
	return dir, nil
}

func (s *Store) popSpare(r *result) (spare string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(r.spares) > 0 {
		spare, r.spares = r.spares[0], r.spares[1:]
	}
	return spare
}

// askForSpares has them made once the result is released.
func (s *Store) askForSpares(r *result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.wantsSpares = true
}

// CopySpare copies the directory from to a new one.
func CopySpare(ctx context.Context, from, to string) error {
	source, err := os.OpenRoot(filepath.Dir(from))
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenRoot(filepath.Dir(to))
	if err != nil {
		return err
	}
	defer target.Close()
	return filetree.Copy(ctx, source, filepath.Base(from), target, filepath.Base(to), nil)
}

// sparesWantedLocked is zero for a result that a later one of its family has taken over from.
func (s *Store) sparesWantedLocked(r *result) int {
	later := 0
	for _, other := range s.results[:max(0, slices.Index(s.results, r))] {
		if other.Family == r.Family {
			return 0
		}
		if other.Project == r.Project {
			later++
		}
	}
	if later >= resultsWithSpares {
		return 0
	}
	return sparesEach
}

// nextToSpare returns a result that lacks a spare and whose project has room for one, or nil.
func (s *Store) nextToSpare() *result {
	var disk unix.Statfs_t
	if unix.Statfs(s.dir, &disk) != nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	used, left := map[string]int64{}, s.roomInAllLocked()
	for _, r := range s.results {
		used[r.Project] += int64(1+len(r.spares)) * r.Size
		left -= int64(1+len(r.spares)) * r.Size
	}
	for _, r := range s.results {
		hasRoom := r.Size <= min(left, r.Limits.MaxSize-used[r.Project]) && uint64(freeCopies*r.Size) < disk.Bavail*uint64(disk.Bsize)
		if r.wantsSpares && r.Size > 0 && hasRoom && len(r.spares) < s.sparesWantedLocked(r) {
			return r
		}
	}
	return nil
}

// makeSpares makes one at a time, until the host ends.
func (s *Store) makeSpares() {
	ctx := s.workers.Ctx
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.sparesDue:
		}
		async.Sleep(ctx, spareDelay)
		for r := s.nextToSpare(); r != nil && ctx.Err() == nil; r = s.nextToSpare() {
			spare, err := s.makeSpare(ctx, r)
			s.mu.Lock()
			if err == nil {
				r.spares = append(r.spares, spare)
			}
			r.wantsSpares = err == nil
			isGone := !slices.Contains(s.results, r)
			s.mu.Unlock()
			if err != nil && ctx.Err() == nil && !isGone {
				s.log.Error("could not make a spare copy of dependencies", "project", r.Project, "error", err)
			}
		}
	}
}

// makeSpare uses a process, since a starved thread of the host's would hold up the others at each garbage collection.
func (s *Store) makeSpare(ctx context.Context, r *result) (string, error) {
	dir := s.tempName()
	defer s.discard(dir)
	cmd := exec.CommandContext(ctx, s.copier[0], slices.Concat(s.copier[1:], []string{r.files(), dir})...)
	var said bytes.Buffer
	cmd.Stderr, cmd.SysProcAttr = &said, &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		return "", err
	}
	priorityErr := filetree.LowerPriority(cmd.Process.Pid)
	if err := cmd.Wait(); err != nil {
		return "", fmt.Errorf("%w: %s", errors.Join(err, priorityErr), bytes.TrimSpace(said.Bytes()))
	}
	spare := filepath.Join(r.dir, sparePrefix+rand.Text())
	return spare, os.Rename(dir, spare)
}
