package checkout

import "github.com/berth/berth/rpc/protocol"

// Kinds lists the checkouts, the default first.
var Kinds = []protocol.Checkout{protocol.CheckoutWorktree, protocol.CheckoutShared, protocol.CheckoutClone, protocol.CheckoutMountless}

// properties is all that differs between the kinds. Other code asks for a property, and never compares the kind.
var properties = map[protocol.Checkout]struct{ userTree, worktree, ownBranch, remote, fromProject bool }{
	protocol.CheckoutWorktree:  {fromProject: true, ownBranch: true, worktree: true},
	protocol.CheckoutShared:    {fromProject: true, userTree: true},
	protocol.CheckoutClone:     {fromProject: true, ownBranch: true, remote: true},
	protocol.CheckoutMountless: {},
}

// FilesOnHost reports whether the workspace is a host directory, at HostPath.
func (s State) FilesOnHost() bool { return s.SharesUserTree() || s.HasWorktree() }

// SharesUserTree reports whether the sandbox works in the user's own directory and repository.
func (s State) SharesUserTree() bool { return properties[s.Checkout].userTree }

// HasWorktree reports whether the workspace is a host directory that berth made.
func (s State) HasWorktree() bool { return properties[s.Checkout].worktree }

// HasOwnBranch reports whether the sandbox works on Branch, in a git directory of its own.
func (s State) HasOwnBranch() bool { return properties[s.Checkout].ownBranch }

// HasRemote reports whether the host's repository has a remote that fetches from the sandbox.
func (s State) HasRemote() bool { return properties[s.Checkout].remote }

// ComesFromProject reports whether the workspace is the project or a copy of it. Otherwise it holds any number of repositories.
func (s State) ComesFromProject() bool { return properties[s.Checkout].fromProject }
