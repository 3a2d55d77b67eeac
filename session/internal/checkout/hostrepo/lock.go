package hostrepo

import "sync"

// repoLocks order what different sandboxes do in one repository.
type repoLocks struct {
	// changes is the mutex that Lock takes.
	changes sync.Mutex
	// worktrees is read-locked while git lists .git/worktrees, and write-locked to remove an entry,
	// because git dies if one vanishes meanwhile.
	worktrees sync.RWMutex
}

// locks holds a *repoLocks for each repository.
var locks sync.Map

func locksOf(commonDir string) *repoLocks {
	found, _ := locks.LoadOrStore(commonDir, &repoLocks{})
	return found.(*repoLocks)
}

// Lock lets one sandbox at a time change a repository's branches or files, so that merges which come together all succeed.
func Lock(commonDir string) (unlock func()) {
	changes := &locksOf(commonDir).changes
	changes.Lock()
	return changes.Unlock
}
