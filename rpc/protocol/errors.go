package protocol

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

// Kind is the stable word that classifies an error.
type Kind string

// The error kinds. docs/protocol.md says when each occurs.
const (
	KindParseError       Kind = "parseError"
	KindInvalidRequest   Kind = "invalidRequest"
	KindUnknownMethod    Kind = "unknownMethod"
	KindInvalidParams    Kind = "invalidParams"
	KindNotInitialized   Kind = "notInitialized"
	KindCancelled        Kind = "cancelled"
	KindNotFound         Kind = "notFound"
	KindAlreadyExists    Kind = "alreadyExists"
	KindPermissionDenied Kind = "permissionDenied"
	KindInvalidConfig    Kind = "invalidConfig"
	KindUntrusted        Kind = "untrusted"
	KindUnsupported      Kind = "unsupported"
	KindUnavailable      Kind = "unavailable"
	KindImageMissing     Kind = "imageMissing"
	KindRefused          Kind = "refused"
	KindConflict         Kind = "conflict"
	KindUncommitted      Kind = "uncommitted"
	KindRisky            Kind = "risky"
	KindCheckFailed      Kind = "checkFailed"
	KindStopped          Kind = "stopped"
	KindBroken           Kind = "broken"
	KindBusy             Kind = "busy"
	KindFailed           Kind = "failed"
	KindInternal         Kind = "internal"
)

// Error is a failure as a client sees it: what went wrong, and what to do.
type Error struct {
	Kind    Kind   `json:"kind"`
	Message string `json:"message"`
	Hint    string `json:"hint"`
	// Paths are the files that it is about, where there are many.
	Paths []string `json:"paths,omitempty"`
	// Details are lines to show below the message, such as the end of a command's output.
	Details []string `json:"details,omitempty"`
	// Actions are remedies that a client can offer as buttons.
	Actions []Action `json:"actions,omitempty"`
}

// Action is a remedy as a request.
type Action struct {
	Title  string          `json:"title"`
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
}

// Action makes a remedy that sends this request.
func (r Request[P, R]) Action(title string, params P) Action {
	encoded, _ := json.Marshal(params) // the protocol's types can all be encoded
	return Action{Title: title, Method: r.Method, Params: encoded}
}

// ErrorData is the data member of every JSON-RPC error.
type ErrorData struct {
	Kind    Kind     `json:"kind"`
	Hint    string   `json:"hint"`
	Paths   []string `json:"paths,omitempty"`
	Details []string `json:"details,omitempty"`
	Actions []Action `json:"actions,omitempty"`
}

func (e *Error) Error() string { return e.Message }

// Errorf makes an Error of the given kind.
func Errorf(kind Kind, format string, args ...any) *Error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

// WithHint returns a copy of e that carries a remedy.
func (e *Error) WithHint(format string, args ...any) *Error {
	hinted := *e
	hinted.Hint = fmt.Sprintf(format, args...)
	return &hinted
}

// WithActions returns a copy of e that carries more remedies as data.
func (e *Error) WithActions(actions ...Action) *Error {
	extended := *e
	extended.Actions = slices.Concat(e.Actions, actions)
	return &extended
}

// AsError flattens a non-nil error. The message is that of the whole chain; the
// kind and hint come from the Error inside it, or else from its class.
func AsError(err error) *Error {
	flat := &Error{Kind: KindFailed, Message: err.Error()}
	var inner *Error
	switch {
	case errors.As(err, &inner):
		*flat = *inner
		flat.Message = err.Error()
	case errors.Is(err, context.Canceled):
		flat.Kind = KindCancelled
	case errors.Is(err, fs.ErrNotExist):
		flat.Kind = KindNotFound
	case errors.Is(err, fs.ErrExist):
		flat.Kind = KindAlreadyExists
	case errors.Is(err, fs.ErrPermission):
		flat.Kind = KindPermissionDenied
	}
	return flat
}

// IsKind reports whether err is of the given kind.
func IsKind(err error, kind Kind) bool { return err != nil && AsError(err).Kind == kind }

var codes = map[Kind]int64{
	KindParseError: -32700, KindInvalidRequest: -32600, KindUnknownMethod: -32601, KindInvalidParams: -32602, KindInternal: -32603,
	KindNotInitialized: -32002, KindCancelled: -32800,
}

// Code is the JSON-RPC error code of a kind. The codes below -32700, and
// -32002, are those of the Language Server Protocol.
func (k Kind) Code() int64 { return cmp.Or(codes[k], -32803) }
