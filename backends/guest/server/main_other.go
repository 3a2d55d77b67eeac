//go:build !linux

package server

import "errors"

// Main fails: a guest runs only on Linux.
func Main([]string) error { return errors.New("the guest runs only on Linux") }
