//go:build realsbx

package sbx_test

import (
	"os"
	"testing"
)

// The real program needs its user's login, which is in the real home. So this is built only when asked for.
func TestTheRealProgram(t *testing.T) { suite(os.Environ()...).Run(t) }
