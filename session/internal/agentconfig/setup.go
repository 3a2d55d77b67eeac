// Package agentconfig gives an agent in a sandbox the user's own set-up: copies of their instructions, skills and settings,
// from the home and from the project's untracked files, without secrets. The adapters say where those are. Nothing comes back.
package agentconfig

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/hostguard"
)

// Project is a directory of the user's of which the sandbox has a checkout.
type Project struct {
	Tree, Workspace string
	// Untracked has what git does not track in Tree. A directory without a tracked file has one entry, which ends in a slash.
	Untracked []string
}

func (p Project) isUntracked(name string) bool {
	return slices.ContainsFunc(p.Untracked, func(entry string) bool { return backends.Within(name, strings.TrimSuffix(entry, "/")) })
}

// Source says whose set-up to gather, and for which sandbox.
type Source struct {
	Guard    hostguard.Guard
	Caller   hostguard.Caller
	Projects []Project
	// Hide has the globs of what the sandbox must not get of a project, and Copied those of what the option `copy` brings.
	Hide, Copied []string
	// Occupied are the paths inside that the user has filled in another way, with a mount or a dotfile.
	Occupied []string
	// root stands for "/" in the places of the machine's settings, in a test.
	root string
}

// Setup is one agent's set-up as it is on the host.
type Setup struct {
	// Config is what the settings say, with their secrets.
	Config agent.Config
	// LeftOut describes what a sandbox does not get, and why.
	LeftOut []protocol.Check
	// Refusal is set if the agent must not start without something that is left out.
	Refusal error

	agent string
	// files are by their paths inside.
	files map[string]*file
}

// file is one copy that a sandbox is to have.
type file struct {
	// stamp changes whenever the content may have.
	stamp      string
	executable bool
	// isText says that it has instructions or settings, and isSettings which.
	isText, isSettings bool
	// content is read only if the sandbox lacks it.
	content func() ([]byte, error)
	size    int64
}

func (g *gatherer) leaveOut(what, why, remedy string) {
	g.result.leaveOut(what, why, remedy)
}

func (s *Setup) leaveOut(what, why, remedy string) {
	check := protocol.Check{Name: s.agent, Status: protocol.CheckWarning, Detail: what + " is left out: " + why, Hint: remedy}
	if len(s.LeftOut) < maxLeftOut && !slices.Contains(s.LeftOut, check) {
		s.LeftOut = append(s.LeftOut, check)
	}
}

func hash(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }
