package protocol

import "time"

// NetVerdict is what became of a sandbox's attempt to reach a destination.
type NetVerdict string

// The verdicts. NetFailed is for one that was allowed and could not be reached, and NetLent for a git credential.
const (
	NetAllowed NetVerdict = "allowed"
	NetRefused NetVerdict = "refused"
	NetFailed  NetVerdict = "failed"
	NetLent    NetVerdict = "lent"
)

// NetEntry counts the attempts on one destination that had one verdict.
type NetEntry struct {
	Host    string     `json:"host"`
	Port    uint16     `json:"port"`
	Verdict NetVerdict `json:"verdict"`
	Reason  string     `json:"reason,omitempty"`
	// Rule, given to net/allow, would allow what was refused. It is absent if a rule denies it.
	Rule    string    `json:"rule,omitempty"`
	Count   int64     `json:"count"`
	FirstAt time.Time `json:"firstAt"`
	LastAt  time.Time `json:"lastAt"`
}

// NetParams names a sandbox, and perhaps a rule such as example.com, *.example.com:443 or 10.1.0.0/16.
type NetParams struct {
	Sandbox string `json:"sandbox"`
	Rule    string `json:"rule,omitempty"`
}

// NetEntries are a sandbox's attempts, the latest last.
type NetEntries struct {
	Entries []NetEntry `json:"entries"`
}

// NetRules are the rules that hold for a sandbox.
type NetRules struct {
	// Listed says that of the public hosts, only those in Allow are open.
	Listed bool     `json:"listed"`
	Allow  []string `json:"allow"`
	Deny   []string `json:"deny"`
}

// NetRefusal says that a sandbox was kept from a destination. Rule is as in NetEntry.
type NetRefusal struct {
	// Sandbox is its name.
	Sandbox string `json:"sandbox"`
	Host    string `json:"host"`
	Port    uint16 `json:"port"`
	Reason  string `json:"reason"`
	Rule    string `json:"rule,omitempty"`
}

// SetSecretParams gives a service its key: either the value, or a command that prints it on the host.
type SetSecretParams struct {
	Name    string   `json:"name"`
	Value   string   `json:"value,omitempty"`
	Command []string `json:"command,omitempty"`
}

// SecretParams names a secret.
type SecretParams struct {
	Name string `json:"name"`
}

// Secret describes a stored key. No method returns its value.
type Secret struct {
	Name string `json:"name"`
	// Program is the first word of its command, if it has one.
	Program   string    `json:"program,omitempty"`
	UpdatedAt time.Time `json:"updatedAt"`
}

// Secrets are those that are stored, by name.
type Secrets struct {
	Secrets []Secret `json:"secrets"`
}
