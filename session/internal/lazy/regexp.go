// Package lazy puts off work that would otherwise be done as the program starts. Every
// command, guest and subreaper is this same program, and most need none of it.
package lazy

import (
	"regexp"
	"sync"
)

// Regexp is regexp.MustCompile at first use.
func Regexp(expression string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}
