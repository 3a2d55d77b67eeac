package git

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// looseLimit is git's own: a pack with fewer objects is unpacked, so that many small transfers do not leave many packs.
const looseLimit = 100

// checks are git's object checks, without the complaints about harmless mistakes that old histories are full of.
const checks = "--strict=zeroPaddedFilemode=ignore,zeroPaddedDate=ignore,badTimezone=ignore,badDate=ignore," +
	"missingEmail=ignore,badEmail=ignore,missingSpaceBeforeDate=ignore,missingSpaceBeforeEmail=ignore,missingTaggerEntry=ignore"

// Has returns those of ids that the repository has.
func (r Repo) Has(ctx context.Context, ids []string) ([]string, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	r = r.WithEnv("GIT_NO_LAZY_FETCH=1").WithInput(strings.Join(ids, "\n") + "\n")
	out, err := r.Output(ctx, "cat-file", "--batch-check=%(objectname)")
	asked := make(map[string]bool, len(ids))
	for _, id := range ids {
		asked[id] = id != ""
	}
	return slices.DeleteFunc(strings.Split(out, "\n"), func(line string) bool { return !asked[line] }), err
}

// Receive copies the history of wants from a sandbox, with every object checked.
// known are ids that the two may share. The caller must then point refs at wants.
func (h *Host) Receive(ctx context.Context, from Repo, wants, known []string) error {
	// Another sandbox's worktree or refs may be removed while --all lists them. With --single-worktree and
	// GIT_REF_PARANOIA=0, git leaves them out instead of dying, which only makes it check more.
	checkComplete := func() error {
		return h.WithEnv("GIT_REF_PARANOIA=0").WithInput(strings.Join(wants, "\n")+"\n").Run(ctx,
			"rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin", "--single-worktree", "--not", "--all")
	}
	has, err := h.Has(ctx, slices.Concat(wants, known))
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(wants, func(id string) bool { return !slices.Contains(has, id) }) && checkComplete() == nil {
		return nil
	}
	// Git refuses to leave out a commit that it does not know.
	if has, err = from.Has(ctx, slices.DeleteFunc(has, func(id string) bool { return slices.Contains(wants, id) })); err != nil {
		return err
	}
	if err = pipe(ctx, from, h.Repo, wants, has, true); err == nil {
		err = checkComplete()
	}
	// An object that the host has may lack part of its history.
	if err != nil && len(has) > 0 && ctx.Err() == nil {
		if pipe(ctx, from, h.Repo, wants, nil, true) == nil {
			return checkComplete()
		}
	}
	return err
}

// uncompressed saves most of the time that objects take on their way to an overlay, which does not keep them for long.
var uncompressed = []string{"pack.compression=0", "core.looseCompression=0", "core.fsync=none"}

// ReceiveHistory is Receive for an overlay.
func (o Overlay) ReceiveHistory(ctx context.Context, from Repo, wants, known []string) error {
	quick := *o.Host
	quick.Repo = o.WithConfig(uncompressed...)
	return quick.Receive(ctx, from.WithConfig(uncompressed...), wants, known)
}

// ReceiveScratch copies a commit whose parents are known to be here, with every object checked.
func (o Overlay) ReceiveScratch(ctx context.Context, from Repo, commit string, parents []string) error {
	from = from.WithConfig(uncompressed...).WithConfig("pack.window=0")
	return pipe(ctx, from, o.WithConfig(uncompressed...), []string{commit}, parents, true)
}

// Send copies the history of wants into a sandbox. known are ids that it may have.
func (h *Host) Send(ctx context.Context, to Repo, wants, known []string) error {
	has, err := to.Has(ctx, known)
	if err != nil {
		return err
	}
	// The sandbox may claim ids that the host never had.
	if has, err = h.Has(ctx, has); err != nil {
		return err
	}
	var flags []string
	if h.IsPartial() {
		flags = []string{"--missing=allow-any"}
	}
	return pipe(ctx, h.Repo, to, wants, has, false, flags...)
}

// SendWithin copies a commit to another repository in the same sandbox, which has its parents.
func (r Repo) SendWithin(ctx context.Context, to Repo, commit string, parents []string) error {
	return pipe(ctx, r, to, []string{commit}, parents, false)
}

// IsPartial reports whether the repository leaves some objects with a remote, by the marks that git puts beside its packs.
func (h *Host) IsPartial() bool {
	packs, _ := os.ReadDir(filepath.Join(h.Dir, "objects", "pack")) // there may be none
	return slices.ContainsFunc(packs, func(entry os.DirEntry) bool { return strings.HasSuffix(entry.Name(), ".promisor") })
}

// CopyObjects copies exactly these objects to another repository, without what they refer to.
func (r Repo) CopyObjects(ctx context.Context, to Repo, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	return pipePack(ctx, r.WithInput(strings.Join(ids, "\n")+"\n"), to, false, false)
}

func pipe(ctx context.Context, from, to Repo, wants, haves []string, check bool, packFlags ...string) error {
	revisions := strings.Join(wants, "\n") + "\n"
	for _, id := range haves {
		revisions += "^" + id + "\n"
	}
	return pipePack(ctx, from.WithInput(revisions), to, check, len(packFlags) > 0, append(packFlags, "--revs")...)
}

// pipePack packs what from has as its input, and stores that in to.
func pipePack(ctx context.Context, from, to Repo, check, promised bool, packFlags ...string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, w := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		// A commit that `git replace` hides must be sent as it is. Git respects a shallow boundary by itself.
		packed <- from.WithEnv("GIT_NO_REPLACE_OBJECTS=1").Stream(ctx, w,
			append([]string{"pack-objects", "--stdout", "--quiet", "--delta-base-offset"}, packFlags...)...)
		_ = w.Close()
	}()
	err := storePack(ctx, to, bufio.NewReaderSize(r, 64<<10), check, promised)
	// A failure of the sender explains one of the receiver, unless it came second.
	select {
	case packErr := <-packed:
		return cmp.Or(packErr, err)
	default:
		cancel()
		_ = r.Close()
		<-packed // it can only be this cancellation
		return err
	}
}

// storePack reads a pack into a repository. promised marks it as coming from a partial clone.
func storePack(ctx context.Context, to Repo, pack *bufio.Reader, check, promised bool) error {
	const headerSize = 12
	header, err := pack.Peek(headerSize)
	if err != nil {
		return errors.New("git sent no pack")
	}
	args := []string{"index-pack", "--stdin"}
	if promised {
		args = append(args, "--promisor")
	} else if binary.BigEndian.Uint32(header[8:]) < looseLimit {
		args = []string{"unpack-objects", "-q"}
	}
	if check {
		args = append(args, checks)
	}
	to.stdin = pack
	return to.Run(ctx, args...)
}

// CopyAsPacked packs exactly these objects into the private repository in dir. stores are the object directories that have them.
// It keeps the deltas that there are, and spends no time on finding more.
func (h *Host) CopyAsPacked(ctx context.Context, dir string, stores, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	var quoted []string
	for _, store := range stores {
		quoted = append(quoted, Quote(store))
	}
	to := openPrivate(h.program, h.env.Get("PATH"), dir).WithEnv("GIT_ALTERNATE_OBJECT_DIRECTORIES=" + strings.Join(quoted, ":"))
	name, err := to.WithInput(strings.Join(ids, "\n")+"\n").ID(ctx,
		"pack-objects", "--quiet", "--delta-base-offset", "--window=1", "objects/pack/pack")
	if err != nil || !h.IsPartial() {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "objects", "pack", "pack-"+name+".promisor"), nil, 0o644)
}
