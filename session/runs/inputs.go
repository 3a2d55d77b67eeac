package runs

import (
	"encoding/json"
	"fmt"
	"sync"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// request is what a run was asked, with the config's values as they were then.
type request struct {
	// Prompt is a template with the arguments Args, unless it is Literal.
	Prompt  string       `json:"prompt"`
	Literal bool         `json:"literal,omitempty"`
	Args    protocol.Env `json:"args,omitempty"`
	// Dir is where an agent on its own interface has started. It has only that and Agent.
	Dir string `json:"dir,omitempty"`
	// Files are the attachments, inside.
	Files []string    `json:"files,omitempty"`
	Agent storedAgent `json:"agent"`
	// Env is the run's own, for the agent and the prompt's commands.
	Env      protocol.Env    `json:"env,omitempty"`
	EndHooks hostguard.Hooks `json:"endHooks,omitzero"`
}

func (r request) template() (*prompt.Template, error) {
	if r.Literal {
		return prompt.Literal(r.Prompt), nil
	}
	return prompt.Parse(r.Prompt, r.Args)
}

// storedAgent is a settings.Agent that names its adapter.
type storedAgent struct {
	Name    string       `json:"name"`
	Adapter string       `json:"adapter,omitempty"`
	Command []string     `json:"command"`
	Model   string       `json:"model,omitempty"`
	Effort  string       `json:"effort,omitempty"`
	Args    []string     `json:"args,omitempty"`
	Env     protocol.Env `json:"env,omitempty"`
}

func storeAgent(a settings.Agent) storedAgent {
	stored := storedAgent{Name: a.Name, Command: a.Command, Model: a.Model, Effort: a.Effort, Args: a.Args, Env: a.OwnEnv}
	if a.Adapter != nil {
		stored.Adapter = a.Adapter.Name
	}
	return stored
}

func (a storedAgent) settings() settings.Agent {
	return settings.Agent{OwnEnv: a.Env, Agent: agent.Agent{
		Name: a.Name, Adapter: agent.Find(a.Adapter), Command: a.Command, Model: a.Model, Effort: a.Effort, Args: a.Args,
	}}
}

// message is a prompt that is ready for the agent.
type message struct {
	Text  string   `json:"text"`
	Files []string `json:"files,omitempty"`
}

const callerInput, requestInput = "caller.json", "request.json"

func messageInput(number int) string { return fmt.Sprintf("message-%d.json", number) }

// inputs are the user's words and variables, which an unfinished run needs and its record must not have. Each is written
// once, before the record refers to it. It is safe for concurrent use.
type inputs struct {
	*variables
	id    string
	store store.Runs

	// writing is held while the caller is saved.
	writing sync.Mutex
	// held has the values that this host has written, by name, so that a full disk does not end the run.
	held sync.Map
}

// loadInputs reads those that an earlier host left.
func loadInputs(runs store.Runs, id string) (*inputs, error) {
	var stored storedCaller
	text, err := runs.Input(id, callerInput)
	if err == nil {
		err = json.Unmarshal(text, &stored)
	}
	return &inputs{variables: restoredVariables(stored), id: id, store: runs}, err
}

func (in *inputs) saveCaller() error {
	in.writing.Lock()
	defer in.writing.Unlock()
	text, err := json.Marshal(in.snapshot())
	if err != nil {
		return err
	}
	return in.store.SaveInput(in.id, callerInput, text)
}

// save returns an error only if the next host could not read the value.
func (in *inputs) save(name string, value any) error {
	in.held.Store(name, value)
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	sealed := in.seal(string(text))
	if sealed != string(text) || name == requestInput {
		if err := in.saveCaller(); err != nil {
			return err
		}
	}
	return in.store.SaveInput(in.id, name, []byte(sealed))
}

// readInput leaves a mark in place of each secret that is still missing.
func readInput[V any](in *inputs, name string) (value V, err error) {
	if held, ok := in.held.Load(name); ok {
		return held.(V), nil
	}
	text, err := in.store.Input(in.id, name)
	if err == nil {
		err = json.Unmarshal([]byte(in.unseal(string(text))), &value)
	}
	if err != nil {
		return value, fmt.Errorf("read what the run was asked: %w", err)
	}
	return value, nil
}

func (in *inputs) request() (request, error) { return readInput[request](in, requestInput) }

func (in *inputs) message(number int) (message, error) {
	return readInput[message](in, messageInput(number))
}
