package protocol

import "encoding/json"

// InitializeParams opens a connection. Other members, such as an LSP client
// sends, are ignored.
type InitializeParams struct {
	// RootURI is a file: URI inside the project. Without it, the directory that
	// the client was started in is used.
	RootURI      string          `json:"rootUri,omitempty"`
	ClientInfo   *Program        `json:"clientInfo,omitempty"`
	Capabilities json.RawMessage `json:"capabilities,omitempty"`
}

// Program names one end of a connection.
type Program struct {
	Name    string `json:"name,omitempty"`
	Version string `json:"version,omitempty"`
}

// InitializeResult says what the host offers.
type InitializeResult struct {
	ServerInfo   Program      `json:"serverInfo"`
	Capabilities Capabilities `json:"capabilities"`
	Project      string       `json:"project"`
}

// Capabilities lists the choices that sandbox/create accepts.
type Capabilities struct {
	Backends  []string   `json:"backends"`
	Checkouts []Checkout `json:"checkouts"`
}

// CancelParams names the request to cancel by its JSON-RPC id.
type CancelParams struct {
	ID json.RawMessage `json:"id"`
}

// ProgressParams reports on the request that carried Token as workDoneToken.
type ProgressParams struct {
	Token json.RawMessage `json:"token"`
	Value ProgressValue   `json:"value"`
}

// ProgressValue is one step of a request's progress.
type ProgressValue struct {
	// Kind is begin, report or end.
	Kind        string `json:"kind"`
	Title       string `json:"title,omitempty"`
	Message     string `json:"message,omitempty"`
	Percentage  int    `json:"percentage,omitempty"`
	Cancellable bool   `json:"cancellable,omitempty"`
}

// MessageType is the weight of a message, numbered as in LSP.
type MessageType int

// The message types.
const (
	MessageError   MessageType = 1
	MessageWarning MessageType = 2
)

// MessageParams is text for the user.
type MessageParams struct {
	Type    MessageType `json:"type"`
	Message string      `json:"message"`
}
