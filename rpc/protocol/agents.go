package protocol

import "time"

// PrepareAgentParams makes sure of a sandbox in which an agent can be opened with exec/start.
type PrepareAgentParams struct {
	// Sandbox is used, or created with that name. The default is the agent's name.
	Sandbox string `json:"sandbox,omitempty"`
	Agent   string `json:"agent,omitempty"`
	// Login asks for a new sandbox in which only the agent's own login is to run. It has no checkout, hooks or variables
	// of the project's, so that nothing else can read or replace the result. Remove it afterwards.
	Login bool `json:"login,omitempty"`
	// Resume prepares for the conversation of the sandbox's latest run, or of the run that Sandbox names.
	Resume bool `json:"resume,omitempty"`
	Source
	Options
}

// PrepareAgentResult names the sandbox and the agent.
type PrepareAgentResult struct {
	Sandbox Sandbox `json:"sandbox"`
	Agent   string  `json:"agent"`
	// Open says that the agent's interface is running there already.
	Open bool `json:"open,omitempty"`
	// Run is the one whose conversation is to be resumed, for the resume of exec/start.
	Run string `json:"run,omitempty"`
	// LoginHint says how to log in, where the agent's own login does not.
	LoginHint string `json:"loginHint,omitempty"`
}

// Agents holds the agents that can be named.
type Agents struct {
	Agents []string `json:"agents"`
	// Default is the one that is used when none is named, if that can be told.
	Default string `json:"default,omitempty"`
}

// Login is an agent's login in a profile. It holds no secret.
type Login struct {
	Profile   string    `json:"profile"`
	Agent     string    `json:"agent"`
	UpdatedAt time.Time `json:"updatedAt"`
}

// Logins holds logins, by profile and agent.
type Logins struct {
	Logins []Login `json:"logins"`
}

// LoginParams chooses logins. Without Profile it is the config's, and without Agent it is all.
type LoginParams struct {
	Profile string `json:"profile,omitempty"`
	Agent   string `json:"agent,omitempty"`
}

// The profile of a sandbox that names none, and the name that stands for no profile at all.
const (
	DefaultProfile = "default"
	NoProfile      = "none"
)
