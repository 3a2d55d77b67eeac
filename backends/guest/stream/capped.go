package stream

import "strings"

// Capped is a writer that keeps the start of a process's output, and drops the rest.
type Capped struct {
	text  strings.Builder
	limit int
	// Cut says that something was dropped.
	Cut bool
}

// NewCapped keeps up to limit bytes.
func NewCapped(limit int) *Capped { return &Capped{limit: limit} }

func (c *Capped) Write(p []byte) (int, error) {
	keep := min(len(p), c.limit-c.text.Len())
	c.text.Write(p[:keep])
	c.Cut = c.Cut || keep < len(p)
	return len(p), nil
}

// String returns what was kept.
func (c *Capped) String() string { return c.text.String() }
