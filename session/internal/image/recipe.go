// Package image says what an image is built from, names it after that, and packs
// the build's context. It knows nothing of engines or of trust.
package image

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/lazy"
)

//go:embed Dockerfile
var base string

// BuiltIn is the Dockerfile that installs those of agents that are built in. steps come before them.
func BuiltIn(agents []string, steps ...string) string {
	var packages []string
	for _, adapter := range agent.BuiltIn {
		if slices.Contains(agents, adapter.Name) {
			packages = append(packages, adapter.Package)
		}
	}
	if len(packages) > 0 {
		steps = append(slices.Clone(steps), "RUN npm install --global "+strings.Join(packages, " ")+" \\\n && npm cache clean --force")
	}
	return strings.Join(slices.Concat([]string{strings.TrimSpace(base)}, steps), "\n\n") + "\n"
}

// Recipe is what an image is built from.
type Recipe struct {
	// Name is the first part of its tag.
	Name string
	// Path is that of the Dockerfile, or "" for the built-in one.
	Path, Text string
	// Context is the directory that COPY reads, or "" for none.
	Context string
	// Hide are globs of files to leave out of it.
	Hide   []string
	Target string
	// Args are as they were written, so a bare name has no value yet.
	Args protocol.Env
}

// Tag changes with the Dockerfile, the target and the arguments, and not with the files that are copied.
// project tells apart the same recipe in two places.
func (r Recipe) Tag(project string) string {
	if r.Context == "" {
		project = ""
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", r.Text, r.Target, slices.Sorted(slices.Values(r.Args)), project))
	return fmt.Sprintf("%s:%x", r.Name, sum[:6])
}

var (
	copying = lazy.Regexp(`(?im)^\s*(?:COPY|ADD)\b.*`)
	basing  = lazy.Regexp(`(?im)^\s*FROM\s+(?:--\S+\s+)*(\S+)|--from=(\S+)`)
	arg     = lazy.Regexp(`(?im)^\s*ARG\s+(\w+)=["']?([^\s"']*)`)
	argUse  = lazy.Regexp(`\$\{?(\w+)\}?`)
)

// Copies reports whether a Dockerfile reads its context.
func Copies(text string) bool {
	return slices.ContainsFunc(copying().FindAllString(text, -1), func(line string) bool { return !strings.Contains(line, "--from=") })
}

// Bases names the images that the Dockerfile seems to build on, given the values of its arguments.
func (r Recipe) Bases(args protocol.Env) (names []string) {
	var values protocol.Env
	for _, match := range arg().FindAllStringSubmatch(r.Text, -1) {
		values = append(values, match[1]+"="+match[2])
	}
	values = values.With(args...)
	for _, match := range basing().FindAllStringSubmatch(r.Text, -1) {
		valueOf := func(use string) string { return values.Get(strings.Trim(use, "${}")) }
		names = append(names, argUse().ReplaceAllStringFunc(match[1]+match[2], valueOf))
	}
	return names
}
