package runs

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/redact"
)

// storedCaller is what is kept of the client that has started a run. Its keys are not: the next host takes each variable
// from a later client that has the same value, which it knows by a digest.
type storedCaller struct {
	Dir        string  `json:"dir"`
	ConfigFile string  `json:"configFile"`
	Umask      *uint32 `json:"umask,omitempty"`
	// Plain are the variables that are no secret and that the run depends on.
	Plain protocol.Env `json:"plain"`
	Salt  string       `json:"salt"`
	// Digests are of all its variables, by name. Needed names the secret ones without which the agent cannot go on.
	Digests map[string]string `json:"digests"`
	Needed  []string          `json:"needed,omitempty"`
	// Exposed are those of them whose value the agent has, and not just a placeholder.
	Exposed []string `json:"exposed,omitempty"`
}

func (c storedCaller) digest(entry string) string {
	sum := hmac.New(sha256.New, []byte(c.Salt))
	sum.Write([]byte(entry))
	return hex.EncodeToString(sum.Sum(nil)[:12])
}

// variables are those of a run's caller, as far as this host knows them. It is safe for concurrent use.
type variables struct {
	// offered is notified when a client has come.
	offered async.Signal

	mu     sync.Mutex
	stored storedCaller
	known  protocol.Env
	// client is the environment of the run's caller, or else of this host's first client. It is nil until one has come.
	client protocol.Env
}

func newVariables(caller session.Caller) *variables {
	v := &variables{offered: async.NewSignal()}
	v.replace(caller)
	return v
}

// restoredVariables waits for clients to offer what is not stored.
func restoredVariables(stored storedCaller) *variables {
	return &variables{offered: async.NewSignal(), stored: stored, known: stored.Plain}
}

func nameOf(entry string) string {
	name, _, _ := strings.Cut(entry, "=")
	return name
}

func isSecret(entry string) bool { return len(redact.InEnv(protocol.Env{entry})) > 0 }

// replace takes a caller's variables in place of all that are known.
func (v *variables) replace(caller session.Caller) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.stored = storedCaller{
		Dir: caller.Dir, ConfigFile: caller.ConfigFile, Umask: caller.Umask, Plain: git.Essentials(caller.Env),
		Salt: rand.Text(), Digests: map[string]string{}, Needed: v.stored.Needed, Exposed: v.stored.Exposed,
	}
	for _, entry := range caller.Env {
		v.stored.Digests[nameOf(entry)] = v.stored.digest(entry)
		// Paths say where the user keeps an agent's settings, or their SSH agent.
		if strings.HasPrefix(entry, nameOf(entry)+"=/") && !isSecret(entry) {
			v.stored.Plain = v.stored.Plain.With(entry)
		}
	}
	v.known, v.client = caller.Env, caller.Env
}

// dependOn notes the variables that a start of the agent has drawn on. own are those that the run's inputs have already.
func (v *variables) dependOn(start launch, own protocol.Env) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, entry := range v.known {
		name, value, _ := strings.Cut(entry, "=")
		given, isGiven := start.env.Lookup(name)
		_, isOwn := own.Lookup(name)
		switch used := isGiven && !isOwn; {
		case value == "":
		case used && isSecret(entry) || slices.Contains(start.keys.Lent, value):
			v.need(name, given == value)
		case used:
			v.stored.Plain = v.stored.Plain.With(entry)
		}
	}
}

// need is called with mu held.
func (v *variables) need(name string, isExposed bool) {
	v.stored.Needed = config.Union(v.stored.Needed, []string{name})
	if isExposed {
		v.stored.Exposed = config.Union(v.stored.Exposed, []string{name})
	}
}

// learnQuoted takes those of another client's secrets that its message has, so that they are sealed and hidden as the caller's are.
func (v *variables) learnQuoted(text string, env protocol.Env) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		if len(value) < minSealed || !strings.Contains(text, value) || !isSecret(entry) {
			continue
		}
		if digest, has := v.stored.Digests[name]; has && digest != v.stored.digest(entry) {
			return protocol.Errorf(protocol.KindInvalidParams, "the message has the value of your %s, and the run has another by that name", name).
				WithHint("send it once the run has ended")
		}
		v.known, v.stored.Digests = v.known.With(entry), maps.Clone(v.stored.Digests)
		v.stored.Digests[name] = v.stored.digest(entry)
	}
	return nil
}

// offer takes from a client's environment what the run's caller had too.
func (v *variables) offer(env protocol.Env) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.client != nil && len(v.known) >= len(v.stored.Digests) {
		return
	}
	for _, entry := range env {
		if _, has := v.known.Lookup(nameOf(entry)); !has && v.stored.Digests[nameOf(entry)] == v.stored.digest(entry) {
			v.known = v.known.With(entry)
		}
	}
	if v.client == nil {
		v.client = append(protocol.Env{}, env...)
	}
	v.offered.Notify()
}

// couldRestore reports whether a host that this client starts would have all that the run needs.
func (v *variables) couldRestore(env protocol.Env) bool {
	next := restoredVariables(v.snapshot())
	next.offer(env)
	missing, _ := next.missing()
	return len(missing) == 0
}

// missing names the variables that the run waits for. offered says that some client has had the chance to offer them.
func (v *variables) missing() (names []string, offered bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(v.stored.Needed), func(name string) bool { return v.known.Get(name) != "" }), v.client != nil
}

// await returns once none is missing. It calls waiting each time that a client has come without them.
func (v *variables) await(ctx context.Context, waiting func(missing []string)) error {
	for missing, offered := v.missing(); len(missing) > 0; missing, offered = v.missing() {
		if offered {
			waiting(missing)
		}
		select {
		case <-v.offered:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func keysReason(missing []string) string {
	return "berth's host has restarted, and needs your " + strings.Join(missing, " and ") + " again"
}

func keysRemedy(missing []string) string {
	return keysReason(missing) + ": run any berth command in a shell that has the same value"
}

func (v *variables) snapshot() storedCaller {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.stored
}

// forAgent has only what the run's own caller had, so that no later client's key reaches its agent unasked.
func (v *variables) forAgent() protocol.Env {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.known
}

// neededEntries are the secrets that the run is known to use.
func (v *variables) neededEntries() protocol.Env {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(v.known), func(entry string) bool { return !slices.Contains(v.stored.Needed, nameOf(entry)) })
}

// forHost is for the user's own programs, such as hooks and git.
func (v *variables) forHost() protocol.Env {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.client.With(v.known...)
}

// minSealed keeps a short value, which any text may hold by chance, from counting as a secret in it.
const minSealed = 8

func markOf(name string) string { return "[secret " + asJSONText(name) + "]" }

func asJSONText(text string) string {
	quoted, _ := json.Marshal(text) // a string cannot fail
	return string(quoted[1 : len(quoted)-1])
}

// seal puts a mark in place of each of the caller's secrets in some JSON, and the run then needs those.
func (v *variables) seal(text string) string {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, entry := range v.known {
		name, value, _ := strings.Cut(entry, "=")
		if len(value) >= minSealed && strings.Contains(text, asJSONText(value)) && isSecret(entry) {
			text = strings.ReplaceAll(text, asJSONText(value), markOf(name))
			v.need(name, true)
		}
	}
	return text
}

// unseal undoes seal, as far as the secrets are known.
func (v *variables) unseal(text string) string {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, name := range v.stored.Needed {
		if value := v.known.Get(name); value != "" {
			text = strings.ReplaceAll(text, markOf(name), asJSONText(value))
		}
	}
	return text
}
