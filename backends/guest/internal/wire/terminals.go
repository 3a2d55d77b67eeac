package wire

import (
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// State is what the program on a held terminal is doing.
type State string

// The states. A program reports them, and the terminal concludes some by itself.
const (
	StateIdle     State = "idle"
	StatePrompted State = "prompted" // it has been given the prompt in the text, and is then in StateWorking
	StateWorking  State = "working"
	StateAsking   State = "asking" // it cannot go on without an answer
	StateEnded    State = "ended"  // its turn is over, and the text is its last message
	StateFailed   State = "failed"
)

// MaxReportText bounds each text of a TerminalStatus.
const MaxReportText = 8 << 10

// MaxTerminals bounds the terminals that a guest tells of.
const MaxTerminals = 10

// TerminalStatus describes a held terminal.
type TerminalStatus struct {
	// Name, Label and Env are those of its Command. The secrets in Env are to be kept out of the texts.
	Name  string       `json:"name"`
	Label string       `json:"label,omitempty"`
	Env   protocol.Env `json:"env,omitempty"`
	State State        `json:"state"`
	Text  string       `json:"text,omitempty"`
	Since time.Time    `json:"since"`
	// Turns counts its prompts.
	Turns       int    `json:"turns,omitempty"`
	FirstPrompt string `json:"firstPrompt,omitempty"`
	LastPrompt  string `json:"lastPrompt,omitempty"`
}
