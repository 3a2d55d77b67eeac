package store

import "time"

// Deps says how an instance gets its dependencies.
type Deps struct {
	Install []Hook   `json:"install,omitempty"`
	Build   []Hook   `json:"build,omitempty"`
	Inputs  []string `json:"inputs,omitempty"`
	Reuse   bool     `json:"reuse,omitempty"`
	// Tools is a digest of its image or of the user's tools, and Settings one of all else outside the project that an install could show.
	Tools    string     `json:"tools,omitempty"`
	Settings string     `json:"settings,omitempty"`
	Limits   DepsLimits `json:"limits,omitzero"`
}

// HasCommands reports whether the config says how to install.
func (d Deps) HasCommands() bool { return len(d.Install)+len(d.Build) > 0 }

// DepsLimits bound a project's prepared dependencies.
type DepsLimits struct {
	MaxSize int64         `json:"maxSize"`
	Keep    time.Duration `json:"keep"`
}

// Installed is what berth knows of the dependencies that a sandbox has.
type Installed struct {
	// Provided says that berth has installed or copied some. Dirs are their directories, and Results those that they came from.
	Provided bool     `json:"provided,omitempty"`
	Dirs     []string `json:"dirs,omitempty"`
	Results  []string `json:"results,omitempty"`
	// At is the sandbox's own time, in nanoseconds, when they last held nothing but what its set-up had made.
	At int64 `json:"at,omitempty"`
	// Dropped is set before berth deletes them, and Unfinished before it runs a set-up that may leave them half installed.
	Dropped    bool `json:"dropped,omitempty"`
	Unfinished bool `json:"unfinished,omitempty"`
	// InputsBefore is the digest of the inputs before berth changed the sandbox's files, until they have been compared with it.
	InputsBefore string `json:"inputsBefore,omitempty"`
}

// MayBeStale reports whether the dependencies have to be looked at before the sandbox is used.
func (i Installed) MayBeStale() bool { return i.Dropped || i.Unfinished || i.InputsBefore != "" }
