//go:build linux && !amd64

package microvm

// clockKHz is never called, since findMachine refuses other architectures.
func clockKHz() uint64 { return 0 }
