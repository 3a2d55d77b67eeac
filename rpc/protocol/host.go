package protocol

import "time"

// HostInfo describes the per-user host.
type HostInfo struct {
	// Running is false only where the CLI reports that there is no host.
	Running    bool      `json:"running"`
	Pid        int       `json:"pid,omitempty"`
	Version    string    `json:"version,omitempty"`
	Standalone bool      `json:"standalone,omitempty"`
	StateDir   string    `json:"stateDir"`
	StartedAt  time.Time `json:"startedAt,omitzero"`
	// Clients counts open connections, the asking one included.
	Clients int `json:"clients"`
	// Sandboxes counts running sandboxes.
	Sandboxes int `json:"sandboxes"`
	// Runs counts those under way.
	Runs int `json:"runs"`
	// Goroutines is for finding leaks.
	Goroutines int `json:"goroutines,omitempty"`
}

// CheckStatus is the outcome of a check.
type CheckStatus string

// The outcomes. A warning concerns something that the user's setup does not depend on.
const (
	CheckOK      CheckStatus = "ok"
	CheckWarning CheckStatus = "warning"
	CheckFailed  CheckStatus = "failed"
)

// DoctorParams asks for the checks of the machine, or with Sandbox for what differs between that and the user's tree.
type DoctorParams struct {
	Sandbox string `json:"sandbox,omitempty"`
}

// Check is one finding of host/doctor.
type Check struct {
	Name   string      `json:"name"`
	Status CheckStatus `json:"status"`
	Detail string      `json:"detail"`
	Hint   string      `json:"hint,omitempty"`
}

// DoctorResult lists the findings.
type DoctorResult struct {
	Checks []Check `json:"checks"`
}
