package hostrepo

import (
	"context"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
)

// repoLocks order what different sandboxes do in one repository.
type repoLocks struct {
	// landings is the lock that LockLandings takes, and changes the one that Lock takes.
	landings async.Lock
	changes  sync.Mutex
	// worktrees is read-locked while git lists .git/worktrees, and write-locked to remove an entry,
	// because git dies if one vanishes meanwhile.
	worktrees sync.RWMutex
}

// locks holds a *repoLocks for each repository.
var locks sync.Map

func locksOf(commonDir string) *repoLocks {
	found, _ := locks.LoadOrStore(commonDir, &repoLocks{landings: async.NewLock()})
	return found.(*repoLocks)
}

// LockLandings lets one sandbox at a time land in a repository, so that merges which come together all succeed.
func LockLandings(ctx context.Context, commonDir string) (unlock func(), err error) {
	landings := locksOf(commonDir).landings
	return landings.Unlock, landings.Lock(ctx)
}

// Lock makes one step of seeing where a branch is checked out, and moving it or checking it out. Its holder never waits for a sandbox.
func Lock(commonDir string) (unlock func()) {
	changes := &locksOf(commonDir).changes
	changes.Lock()
	return changes.Unlock
}

// ErrLocked is for a lock file of git's that does not go away. consequence says what follows from that.
func ErrLocked(file, consequence string) *protocol.Error {
	return protocol.Errorf(protocol.KindBusy, "git's lock %s is taken, so %s", file, consequence).
		WithHint("if no git is running there, delete it with `rm %s`", backends.ShellQuote(file))
}
