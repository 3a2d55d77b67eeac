package store

import (
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/layout"
	"github.com/berth/berth/session/internal/guard"
	"github.com/berth/berth/session/internal/toolconfig"
)

// Phase is what berth has set out to do with a sandbox. Whether it runs is not
// recorded: the backend is asked.
type Phase string

// The phases. The next host undoes Creating and Restoring, and finishes Removing, Expiring and Purging.
const (
	Creating  Phase = "creating"
	Live      Phase = "live"
	Removing  Phase = "removing"
	Removed   Phase = "removed"
	Expiring  Phase = "expiring"
	Restoring Phase = "restoring"
	Purging   Phase = "purging"
)

// Record is all that is known of a sandbox, apart from its Secrets.
type Record struct {
	Format  int    `json:"format"`
	ID      string `json:"id"`
	Name    string `json:"name"`
	Project string `json:"project"`
	// ProjectLabel stands for the project in SSH host names.
	ProjectLabel string `json:"projectLabel"`
	Phase        Phase  `json:"phase"`
	// NameReused says that another sandbox has had this one's name since it was removed.
	NameReused bool `json:"nameReused,omitempty"`

	Backend string `json:"backend"`
	// Profile names its logins, for life.
	Profile string `json:"profile,omitempty"`
	// Agents are the built-in agents that were chosen for it, whose logins it gets. FlagAgent is the one that its creation named.
	Agents    []string `json:"agents,omitempty"`
	FlagAgent string   `json:"flagAgent,omitempty"`
	// LastAgent is the one that was started in it last.
	LastAgent string `json:"lastAgent,omitempty"`
	checkout.State
	Pending checkout.Pending `json:"pending,omitzero"`
	// ConfigFile is the user's, as of its last instance. ImageAgents are those that its built-in image must have.
	ConfigFile  string   `json:"configFile,omitempty"`
	ImageAgents []string `json:"imageAgents,omitempty"`
	Pinned      bool     `json:"pinned,omitempty"`
	// Temporary says that the sandbox is stopped when it is idle, and removed once its work has landed.
	Temporary bool `json:"temporary,omitempty"`
	// ForLogin says that it was made for an agent's own login, and does not follow the project's config.
	ForLogin bool `json:"forLogin,omitempty"`
	// StartHooksDue is set from a boot until the start hooks have run.
	StartHooksDue bool `json:"startHooksDue,omitempty"`
	// RemovalCheck is what the check before its removal found. Without one, it may have any work.
	RemovalCheck *RemovalCheck `json:"departure,omitempty"`
	// Expired says that a removed sandbox's volumes and worktree are gone, and a restore starts from its checkpoint alone.
	Expired bool `json:"expired,omitempty"`
	// CheckpointStore names the store of its checkpoints, if that is not named after Project.
	CheckpointStore string `json:"checkpointStore,omitempty"`
	// Rewinding is set while its files are partly rewound.
	Rewinding *Rewind `json:"rewinding,omitempty"`
	// Ancestry has where it was forked from, then where that was, and so on.
	Ancestry []protocol.ForkOrigin `json:"ancestry,omitempty"`
	// FormerWorkspace is where a shared sandbox's code was before the project moved, until its conversations have followed.
	FormerWorkspace string `json:"formerWorkspace,omitempty"`
	// Flags are the options given at creation, without Env. Recreate lays them over the config again.
	Flags protocol.Options `json:"flags"`
	Instance
	Installed Installed   `json:"installed,omitzero"`
	Guards    guard.State `json:"guards,omitzero"`
	// LaterRules were added while it existed, and AgentHosts are those of the agents that were chosen for it.
	LaterRules Rules    `json:"laterRules,omitzero"`
	AgentHosts []string `json:"agentHosts,omitempty"`
	// Leftovers are instances, half-made or replaced, that are still to be discarded.
	Leftovers []backends.Spec `json:"leftovers,omitempty"`
	// Published are its ports on the host, and Detached the commands whose output is kept.
	Published []Published         `json:"published,omitempty"`
	Detached  []protocol.Detached `json:"detached,omitempty"`

	CreatedAt  time.Time `json:"createdAt"`
	LastUsedAt time.Time `json:"lastUsedAt"`
	RemovedAt  time.Time `json:"removedAt,omitzero"`
}

// HoldsName is false from the moment that the sandbox has been removed.
func (r Record) HoldsName() bool { return r.RemovedAt.IsZero() }

// IsRemoved reports whether the sandbox waits to be restored.
func (r Record) IsRemoved() bool { return r.Phase == Removed || r.Phase == Expiring }

// PrivateDirs lists the directories in a workspace on the host that have volumes of their own, relative to it.
func (r Record) PrivateDirs() (dirs []string) {
	for _, volume := range r.Spec.Volumes {
		if dir, below := strings.CutPrefix(volume.Target, r.Workspace+"/"); below && r.FilesOnHost() {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// RemovalCheck is what was found when a sandbox was removed.
type RemovalCheck struct {
	// At is when it began. A file that was saved later may be in no checkpoint.
	At time.Time `json:"at,omitzero"`
	// Unsaved describes the work that exists only in it.
	Unsaved []string `json:"lacks,omitempty"`
	// Checkpoint is the one that was taken then, if that worked. NotHeld names what it lacks.
	Checkpoint string   `json:"checkpoint,omitempty"`
	NotHeld    []string `json:"notHeld,omitempty"`
	// KeepsInstance says that the instance was not discarded, since files in it are in no checkpoint.
	KeepsInstance bool `json:"keepsInstance,omitempty"`
}

// Rewind is a rewind from one checkpoint to another, of some absolute paths or else of everything.
type Rewind struct {
	From  string   `json:"from"`
	To    string   `json:"to"`
	Paths []string `json:"paths,omitempty"`
}

// Hook is a shell command.
type Hook struct {
	Run     string        `json:"run"`
	Root    bool          `json:"root,omitempty"`
	Timeout time.Duration `json:"timeout"`
}

// DefaultHookTimeout holds for a command that has no other.
const DefaultHookTimeout = 10 * time.Minute

// Facets are the values that an instance was made from, by config key.
type Facets map[string][]string

// Instance is the part of a record that recreate replaces.
type Instance struct {
	Image   string `json:"image,omitempty"`
	ImageID string `json:"imageId,omitempty"`
	Runtime string `json:"runtime,omitempty"`
	// SpecHash is that of the Facets in its Secrets.
	SpecHash string `json:"specHash,omitempty"`
	Setup    []Hook `json:"setup,omitempty"`
	Start    []Hook `json:"start,omitempty"`
	// NeverSetUp says that the user has left Setup out, so that a fork or a restore does not run it either.
	NeverSetUp bool `json:"neverSetUp,omitempty"`
	// Rooted says that a root command other than a hook has run in it.
	Rooted bool `json:"rooted,omitempty"`
	Deps   Deps `json:"deps,omitzero"`
	// Cache names the volume of its package cache, if it has one.
	Cache     string           `json:"cache,omitempty"`
	Network   protocol.Network `json:"network"`
	HostPorts []string         `json:"hostPorts,omitempty"`
	// Listed says that it has an allow list.
	Listed         bool            `json:"listed,omitempty"`
	Rules          Rules           `json:"rules,omitzero"`
	Services       []agent.Service `json:"services,omitempty"`
	GitCredentials []string        `json:"gitCredentials,omitempty"`
	// RegistryCredentials are the package registries for which the user's credentials are lent.
	RegistryCredentials []string `json:"registryCredentials,omitempty"`
	// SSHAgent is the socket of the user's agent as last seen, if it is lent.
	SSHAgent string        `json:"sshAgent,omitempty"`
	Spec     backends.Spec `json:"spec"`
	// Guarded is what the mounts are checked against at every start.
	Guarded []Guarded `json:"guarded"`
	// Layout is what the mounts and GuardRules are worked out from at every start.
	Layout     layout.Options `json:"wishes"`
	GuardRules []guard.Rule   `json:"guardRules,omitempty"`
}

// HasUserSetUp reports whether its set-up runs commands as the sandbox's user, which may overwrite that user's files.
func (i Instance) HasUserSetUp() bool { return len(i.Deps.Install)+len(i.Setup) > len(AsRoot(i.Setup)) }

// AsRoot picks the hooks that run as root.
func AsRoot(hooks []Hook) []Hook {
	return slices.DeleteFunc(slices.Clone(hooks), func(hook Hook) bool { return !hook.Root })
}

// Rules say where a sandbox may connect.
type Rules struct {
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
}

// Published is a port inside that a port on the host leads to.
type Published struct {
	Port     uint16 `json:"port"`
	HostPort uint16 `json:"hostPort"`
	// Fixed says that the user chose HostPort, and Configured that the port is one of the options.
	Fixed      bool `json:"fixed,omitempty"`
	Configured bool `json:"configured,omitempty"`
}

// Guarded is a host path that no mount may contain.
type Guarded struct {
	Path string `json:"path"`
	// What names it for the user.
	What string `json:"what"`
	// Open means that what lies inside it may be mounted.
	Open bool `json:"open,omitempty"`
}

// Secrets are the values that stay out of the record.
type Secrets struct {
	Format int `json:"format"`
	// FlagEnv is the env option as given at creation, and Env what commands get.
	FlagEnv protocol.Env `json:"flagEnv,omitempty"`
	Env     protocol.Env `json:"env,omitempty"`
	// Proxies and Certificates are those of the user's network.
	Proxies      protocol.Env `json:"proxies,omitempty"`
	Certificates string       `json:"certificates,omitempty"`
	// Keys are what the user's environment had for the configured services. Salt is for their placeholders.
	Keys map[string]string `json:"keys,omitempty"`
	Salt string            `json:"salt,omitempty"`
	// HelperEnv is for the user's credential helpers.
	HelperEnv protocol.Env `json:"helperEnv,omitempty"`
	// Tools are the settings of the user's package managers. FormerFiles are those that the last instance was given.
	Tools       toolconfig.Carried `json:"tools,omitzero"`
	FormerFiles []toolconfig.File  `json:"-"`
	// Facets are here for the values of variables among them.
	Facets Facets `json:"facets,omitempty"`
}
