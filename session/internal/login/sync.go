package login

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// ledger holds, for one sandbox, a hash of the login that each file had when it last agreed with the profile.
type ledger struct {
	Format int               `json:"format"`
	Agreed map[string]string `json:"agreed"`
}

func hash(login string) string {
	if login == "" {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(login)))
}

// Paths lists the files inside that Sync looks at.
func (p *Profiles) Paths() (paths []string) {
	for _, files := range p.Files {
		for _, file := range files {
			paths = append(paths, file.inside())
		}
	}
	return paths
}

func (f File) inside() string { return path.Join(guest.Home, f.Path) }

// Sync gives a profile the logins that are new in a sandbox, and the sandbox the
// rest. A login that has gone from the sandbox never leaves the profile, and comes
// back only with refill, so that logging out works. ledgerFile is the sandbox's own.
// Calls for one sandbox must not overlap.
func (p *Profiles) Sync(ctx context.Context, client *guest.Client, name, ledgerFile string, refill bool) error {
	book := ledger{Format: format}
	if err := load(ledgerFile, &book); err != nil {
		return err
	}
	before := book.Agreed
	book.Agreed = map[string]string{}
	maps.Copy(book.Agreed, before)
	var errs []error
	for _, files := range p.Files {
		for _, file := range files {
			agreed, err := p.syncFile(ctx, client, name, file, before[file.Path], refill)
			if errs = append(errs, err); err == nil && agreed == "" {
				delete(book.Agreed, file.Path)
			} else if err == nil {
				book.Agreed[file.Path] = agreed
			}
		}
	}
	if !maps.Equal(book.Agreed, before) {
		errs = append(errs, save(ledgerFile, book))
	}
	return errors.Join(errs...)
}

func (p *Profiles) syncFile(ctx context.Context, client *guest.Client, name string, file File, agreed string, refill bool) (string, error) {
	data, err := read(ctx, client, file.inside())
	if err != nil {
		return "", err
	}
	// A file that is being written in place is looked at again when that ends.
	if _, whole := decode(data); !whole && data != nil && !refill {
		return agreed, nil
	}
	inside, wanted := file.extract(data), ""
	fresh := inside != "" && hash(inside) != agreed
	var written time.Time
	if fresh {
		info, _ := client.Stat(ctx, file.inside()) // without a time, the profile's is the newer
		written = info.ModTime
	}
	err = p.edit(name, func(entries map[string]entry) bool {
		stored := entries[file.Path]
		// If both have changed, the later one counts.
		if wanted = stored.Login; !fresh || wanted == inside || hash(wanted) != agreed && written.Before(stored.UpdatedAt) {
			return false
		}
		wanted, entries[file.Path] = inside, entry{inside, time.Now().UTC()}
		return true
	})
	if err != nil || wanted == inside {
		return hash(inside), err
	}
	if inside == "" && hash(wanted) == agreed && !refill {
		return agreed, nil
	}
	// Some agents take the file's being there for a login.
	if data = file.inject(data, wanted); bytes.HasPrefix(data, []byte("{}")) {
		return "", client.Remove(ctx, file.inside(), false)
	}
	return hash(wanted), write(ctx, client, file.inside(), data)
}

// Seed adds fields to a JSON file in the home, where it lacks them.
func Seed(ctx context.Context, client *guest.Client, name string, fields map[string]any) error {
	name = path.Join(guest.Home, name)
	data, err := read(ctx, client, name)
	document, ok := decode(data)
	if err != nil || !ok && data != nil {
		return err
	}
	seeded := maps.Clone(fields)
	if text := encode(seeded, document); len(seeded) > len(document) {
		return write(ctx, client, name, text)
	}
	return nil
}

// read returns nil for a file that is not there.
func read(ctx context.Context, client *guest.Client, name string) ([]byte, error) {
	content, err := client.Read(ctx, name, 0, maxFile)
	switch {
	case protocol.IsKind(err, protocol.KindNotFound):
		return nil, nil
	case err == nil && !content.EOF:
		err = fmt.Errorf("%s is larger than %d MiB", name, maxFile>>20)
	}
	return append([]byte{}, content.Data...), err
}

func write(ctx context.Context, client *guest.Client, name string, data []byte) error {
	_, err := client.WriteWith(ctx, name, bytes.NewReader(data), guest.WriteOptions{Mode: 0o600})
	return err
}
