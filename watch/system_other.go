//go:build !linux

package watch

// maxWatchedEntries is where polling takes over, since kqueue holds a descriptor for each file.
const maxWatchedEntries = 4000

func eventlessFileSystem(string) string { return "" }
