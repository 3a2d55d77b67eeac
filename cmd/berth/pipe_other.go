//go:build !linux

package main

import "io"

// pourPipe copies until either end closes.
func pourPipe(dst io.Writer, src io.Reader) { _, _ = io.Copy(dst, src) }
