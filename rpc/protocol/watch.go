package protocol

// SubscribeParams asks for a sandbox's edits. Since is the last seq that the client saw.
type SubscribeParams struct {
	Sandbox string `json:"sandbox"`
	Since   int64  `json:"since,omitempty"`
}

// SubscribeResult says that the watch is live. The events that follow have a greater seq.
type SubscribeResult struct {
	Seq int64 `json:"seq"`
}

// WatchEvent is a batch of edits. Resync says that some were missed, so the
// client must read again whatever it shows.
type WatchEvent struct {
	// Sandbox is the sandbox as the client named it when it subscribed.
	Sandbox string   `json:"sandbox"`
	Seq     int64    `json:"seq"`
	Resync  bool     `json:"resync,omitempty"`
	Changes []Change `json:"changes"`
}

// ChangeKind is what happened to a path.
type ChangeKind string

// The kinds of change.
const (
	Created ChangeKind = "created"
	Changed ChangeKind = "changed"
	Deleted ChangeKind = "deleted"
	// Renamed occurs only in changes/list.
	Renamed ChangeKind = "renamed"
)

// Change is one edit. Path is relative to the workspace.
type Change struct {
	Path  string     `json:"path"`
	Kind  ChangeKind `json:"kind"`
	IsDir bool       `json:"isDir,omitempty"`
	// Hash is the SHA-256 of a regular file of up to 8 MiB, in hex.
	Hash string `json:"hash,omitempty"`
}

// Overlap is a file of the project that has changed in more than one place.
type Overlap struct {
	// Path starts at the top of the project.
	Path string `json:"path"`
	// Sandboxes are the names of those that have changed it since their base.
	Sandboxes []string `json:"sandboxes"`
	// UserTree says that the user's own tree has changed it too, in another way.
	UserTree bool `json:"userTree,omitempty"`
}
