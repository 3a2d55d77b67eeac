// Package backends is the contract between berth and the ways of isolating a
// sandbox. Given a Spec, a backend keeps a guest running and hands over
// connections to it. It knows nothing of git, agents or editors.
//
// Volumes last; instances (a container, a set of namespaces) are disposable. A
// sandbox has one set of volumes and, while it is being recreated, two instances.
//
// Calls for one sandbox never overlap, except that Status and the two Connect
// methods may come at any time. An instance outlives the process that started
// it, and a later Backend on the same state carries on with it. Errors that a
// user can act on are *protocol.Error. backendtest checks all of this.
package backends

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
)

// Backend is one way of isolating sandboxes.
type Backend interface {
	// Properties says what the backend can do. It is never asked for more.
	Properties() Properties
	// Check reports whether the backend would work for this caller.
	Check(ctx context.Context, caller Caller) protocol.Check
	// Resolve decides what depends on the caller: engine, image, tools. It may
	// fetch an image, but makes nothing that belongs to a sandbox.
	Resolve(ctx context.Context, caller Caller, req Request) (Resolved, error)
	// Create makes a stopped instance, and those volumes that do not exist. After
	// a failure, Discard or Purge clears up.
	Create(ctx context.Context, caller Caller, spec Spec) error
	// Start starts a stopped instance with spec.Guest, whichever guest it was created with or last ran, and keeps
	// all else in it. If the instance is running already, Start succeeds and leaves its guest as it is.
	Start(ctx context.Context, spec Spec) error
	// Connect reaches the running guest, whose commands get env. It is
	// repeatable, and ctx bounds only the connecting.
	Connect(ctx context.Context, spec Spec, env protocol.Env) (*guest.Client, error)
	// ConnectRoot is Connect to a new guest that runs as root, that only this
	// connection reaches, and that ends with it.
	ConnectRoot(ctx context.Context, spec Spec, env protocol.Env) (*guest.Client, error)
	// Status tells the instance's state. Not being able to tell is an error.
	Status(ctx context.Context, spec Spec) (Status, error)
	// Stop returns when every process of the instance has ended, after a short
	// grace. It succeeds if the instance is stopped or missing.
	Stop(ctx context.Context, spec Spec) error
	// Discard deletes the instance, running or not, and keeps the volumes. It
	// succeeds if the instance is missing.
	Discard(ctx context.Context, spec Spec) error
	// Purge deletes every instance and volume of the sandbox, but no shared volume. It succeeds if there are none.
	Purge(ctx context.Context, spec Spec) error
	// Sizes returns the bytes that each sandbox has in its instances and its own volumes, by id.
	Sizes(ctx context.Context, specs []Spec) (map[string]int64, error)
	// Leftovers finds what this state directory has made and no longer knows, instances before
	// what they use. It removes nothing, and returns what it has found also with an error.
	Leftovers(ctx context.Context, caller Caller, known Known) ([]Leftover, error)
	// Close releases what this process holds, and leaves instances running.
	Close() error
}

// ClientObserver is a backend that needs the environment of each new client, for settings that change with every login,
// such as the socket of an SSH agent.
type ClientObserver interface {
	ObserveClient(env protocol.Env)
}

// AsyncCreator is a backend whose Create is carried out by another program, and so may go on after the host has died.
type AsyncCreator interface {
	// AwaitCreate returns once no earlier Create of the instance can still make anything. Discard or Purge must follow.
	AwaitCreate(ctx context.Context, spec Spec)
}

// LimitChecker is a backend whose limits depend on how this machine is set up.
type LimitChecker interface {
	// CheckLimits says which limits can be had. It fails if one of those in wanted cannot.
	CheckLimits(ctx context.Context, wanted protocol.Limits) protocol.Check
}

// VolumeLocator is a backend whose volumes are directories of the host.
type VolumeLocator interface {
	// Volume returns the mount that stands for a volume.
	Volume(spec Spec, volume Volume) Mount
}

// Properties are the differences between backends.
type Properties struct {
	Name string
	// Images: the root file system can be an image that the user names. OwnRoot: it need not be,
	// and with HostRoot it is then the host's system and tools.
	Images, OwnRoot, HostRoot bool
	// OwnMounts: berth makes the mounts itself, so that none can be silently empty.
	OwnMounts bool
	// OuterMounts: the mounts are made around the instance's kernel, so its guest cannot check them.
	OuterMounts bool
	// OwnKernel: locks on shared files, and sockets among them, work only within the instance.
	OwnKernel bool
	// Runtimes: Settings.Runtime is honoured.
	Runtimes bool
	// Boots: Settings.MicroVM is.
	Boots bool
	// Root: ConnectRoot works.
	Root bool
	// DirectNetwork: an instance can have a network interface of its own.
	DirectNetwork bool
}

// Status is the state of an instance.
type Status int

// The states.
const (
	Missing Status = iota
	Stopped
	Running
)

// Request is what Resolve needs to know.
type Request struct {
	Image string
	// Previous is the Placement of the sandbox's last instance, if it had one.
	// The new one must reach the same volumes.
	Previous json.RawMessage
	// KeepTools asks for the host's tools that Previous has, whatever the caller's are.
	KeepTools bool
	// Secret lists host paths of which nothing may show in the sandbox.
	Secret []string
	Code
}

// Code says where a sandbox's code is, so that the tools which the user has set up for it can follow.
type Code struct {
	// Project is the user's own code, of which only the Spec's mounts may show, and an active virtual environment.
	Project string `json:"project,omitempty"`
	// Tree is the user's work tree, and Workspace its copy inside. Both are "" if the sandbox has none.
	Tree      string `json:"tree,omitempty"`
	Workspace string `json:"workspace,omitempty"`
	// VersionFiles are those that choose the tools' versions in Tree, by their paths at the top of the root file system.
	VersionFiles map[string]string `json:"versionFiles,omitempty"`
}

// Seed is what to put in a directory inside, unless that has the file Unless.
type Seed struct {
	Dir, Unless string
	Files       []archive.File
}

// Resolved is the outcome of Resolve.
type Resolved struct {
	// Arch is the guest's architecture, as GOARCH names it.
	Arch string
	// Placement is the backend's own record of its choices. It holds no secret.
	Placement json.RawMessage
	// Sockets are host paths that control the backend, and so must never be mounted.
	Sockets []string
	// ImageID and ImageEnv are those of the image, if there is one.
	ImageID  string
	ImageEnv protocol.Env
	// Seeds are files that the host's tools need in the sandbox's volumes.
	Seeds []Seed
}

// Known is what the records account for.
type Known struct {
	// Specs are those of the backend's sandboxes, which say where to look.
	Specs []Spec
	// Has takes the id of a sandbox or an image, or the name of a shared volume.
	Has func(key string) bool
}

// Leftover is something that nothing uses.
type Leftover struct {
	What string
	// Key is what Known.Has was asked.
	Key string
	// Precious says that it may hold work.
	Precious bool
	Remove   func(context.Context) error
}

// Spec describes one instance of a sandbox. It is stored, and holds no secret.
type Spec struct {
	// ID is the sandbox's; it is safe as a file name. Instance counts from 1.
	ID       string `json:"id"`
	Instance int    `json:"instance"`
	Hostname string `json:"hostname"`
	// Labels tell a person who finds the instance or its volumes what they are.
	Labels    map[string]string `json:"labels,omitempty"`
	Placement json.RawMessage   `json:"placement"`
	// Guest is the host path of the program to put at guest.Path. It is the one field that may change between two
	// starts of an instance. All guests are in one directory, and each has a name of its own.
	Guest   string   `json:"guest"`
	Mounts  []Mount  `json:"mounts,omitempty"`
	Volumes []Volume `json:"volumes"`
	// DirectNetwork gives the instance more than loopback.
	DirectNetwork bool            `json:"directNetwork,omitempty"`
	Limits        protocol.Limits `json:"limits,omitzero"`
}

// Mount shows a host file or directory inside. Source has no links in it. What
// the sandbox writes there belongs to the host's user.
type Mount struct {
	Source   string `json:"source"`
	Target   string `json:"target"`
	ReadOnly bool   `json:"readOnly,omitempty"`
}

// Volume is a directory that starts empty, belongs to the sandbox's user and
// lasts until Purge. Name is safe as a file name.
type Volume struct {
	Name   string `json:"name"`
	Target string `json:"target"`
	// Incidental marks one that a later instance may be the first to have.
	Incidental bool `json:"incidental,omitempty"`
	// Shared marks the package cache in a stored spec of format 1, which all sandboxes with that Name have together.
	// It holds nothing of value. No new instance has one.
	Shared bool `json:"shared,omitempty"`
}

// VolumeFor returns an incidental volume that is named after its target.
func VolumeFor(target string) Volume {
	sum := sha256.Sum256([]byte(target))
	return Volume{Name: hex.EncodeToString(sum[:6]), Target: target, Incidental: true}
}

// ErrMissing is the error of Start for an instance that does not exist.
var ErrMissing error = protocol.Errorf(protocol.KindBroken, "the sandbox was deleted outside berth").
	WithHint("`berth recreate` rebuilds it around the files that are left")

// WarnLostVolume is for Create to call on making a volume: a sandbox that had an
// instance before should have had the volume too.
func WarnLostVolume(caller Caller, spec Spec, volume Volume) {
	if spec.Instance > 1 && !volume.Incidental {
		caller.Warn(fmt.Sprintf("the volume for %s was deleted outside berth, and starts empty", volume.Target))
	}
}

// Checked makes a finding: detail if err is nil, and else err with its remedy.
func Checked(name, detail string, err error) protocol.Check {
	if err == nil {
		return protocol.Check{Name: name, Status: protocol.CheckOK, Detail: detail}
	}
	flat := protocol.AsError(err)
	return protocol.Check{Name: name, Status: protocol.CheckFailed, Detail: flat.Message, Hint: flat.Hint}
}

// ErrUnseen is the error for a mount whose source the backend cannot see, as
// when an engine runs in a virtual machine that does not share that directory.
func ErrUnseen(path string) error {
	return protocol.Errorf(protocol.KindUnavailable, "the engine cannot see %s, so the sandbox would not get its files", path).
		WithHint("share that directory with the engine's machine, or use --checkout clone")
}
