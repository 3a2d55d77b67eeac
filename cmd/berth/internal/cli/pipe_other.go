//go:build !linux

package cli

import "io"

// copyPipe copies until either end closes.
func copyPipe(dst io.Writer, src io.Reader) { _, _ = io.Copy(dst, src) }
