//go:build !linux

package cli

import "io"

// pourPipe copies until either end closes.
func pourPipe(dst io.Writer, src io.Reader) { _, _ = io.Copy(dst, src) }
