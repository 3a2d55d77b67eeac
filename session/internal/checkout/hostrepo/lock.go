package hostrepo

import "sync"

type repoLocks struct {
	changes sync.Mutex
	// worktrees keeps entries in worktrees/ while git lists them, because git dies if one goes meanwhile.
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
