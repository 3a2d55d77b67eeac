// Package agent knows the coding agents: how each is started, where it keeps its
// login, and what its output means. It starts nothing, and knows nothing of
// sandboxes, git or runs.
package agent

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

// Adapter describes one built-in agent. A new agent is a file that declares its Adapter, and an entry in BuiltIn.
type Adapter struct {
	// Name is also its program's, and Package is its name on npm.
	Name, Package string
	// Logins are the files of its login, from the home.
	Logins []login.File
	Setup  Setup
	// Credentials are the files in the host's home that hold its tokens. No sandbox may mount one.
	Credentials []string
	// Risky are the paths in a project, besides its settings, from which it takes commands to run. They are written as for
	// watch.Spec.AgentPaths. The user is alerted when a sandbox changes one.
	Risky []string
	// LoginHint says how to log in, if its login starts its whole interface.
	LoginHint string
	// Seed gives, for each of its JSON files, the fields that spare the user its first-run dialogues.
	Seed map[string]func(at Place, current []byte) map[string]any

	unattended, interactive, login []string
	modelFlag, resumeFlag          string
	// effort gives the arguments for a level, unless there are none.
	effort func(level string) []string
	// effortUnattended says that only its unattended mode takes those arguments.
	effortUnattended bool
	// afterArgs is an option that follows the user's arguments, lest one of those take the next words for its values.
	// last holds the arguments that end an unattended command line.
	afterArgs, last []string
	// printLog has the options that make it print its log, if only that tells of its retries.
	printLog []string
	// attach gives the arguments and the input that let it read attachments, and show the model the images among them.
	attach func(prompt string, images []string) (args []string, input string)
	// providers are those whose variables it gets. If there are several, a model's prefix chooses.
	providers func() []provider
	// choose finds out which provider the user has chosen, and how the agent reaches it.
	choose func(*chooser) error
	// typed returns the lines of Typed.Check.
	typed func(Typed, *Adapter) string
	// subscriptions are the APIs that only its login leads to.
	subscriptions []provider
	// needsAccount says that it wants the variables in a provider's address even when it is given another address.
	needsAccount bool
	// subcommands are first arguments that its options cannot come before.
	subcommands []string
	// env adds variables, given those that it will have and its logins.
	env func(has protocol.Env, logins login.Status) protocol.Env
	// loginOverrides names the variable of an API key that is withheld when the agent has a login.
	loginOverrides string
	// point sets it up to use the broker's base URLs. It never overrides an address that the settings inside have and
	// the user's own do not, because the key may be meant for that address.
	point func(a Agent, at Place, brokered []provider) BrokerSetup
	// options gives the arguments that depend on where it starts.
	options func(Agent, Place) ([]string, error)
	// inConversation gives those that depend on the conversation, which is "" if it is new.
	inConversation func(a Agent, conversation string) []string
	// additions is Agent.Additions.
	additions func(Place) Additions
	// state and caches are its part of StatePaths, and caches alone its part of CachePaths. unpacked is its part of UnpackedFiles.
	state, caches, unpacked []string
	// move makes its conversations follow a workspace to a new path.
	move func(context.Context, *mover) error
	// exits explains exit codes that say more than its stream does.
	exits map[int]string
	// read handles one JSON object of its unattended output.
	read func(*Stream, gjson.Result)
	// readLog sees each other line first, and reports whether it has dealt with it.
	readLog func(s *Stream, line []byte) bool
	// transcriptUsage is ConversationUsage, for an agent whose output tells its usage only at the end.
	transcriptUsage func(ctx context.Context, f *finder, env protocol.Env, conversation string) (protocol.Usage, bool)
}

// BuiltIn lists the adapters, in the order in which one is chosen for a user who names none.
var BuiltIn = []*Adapter{&claude, &codex, &opencode, &gemini, &pi}

// Find returns a built-in adapter, or nil.
func Find(name string) *Adapter {
	for _, a := range BuiltIn {
		if a.Name == name {
			return a
		}
	}
	return nil
}

// Credentials lists those of every built-in agent.
func Credentials() []string { return ofAll(func(a *Adapter) []string { return a.Credentials }) }

// RiskyPaths lists those of every built-in agent. Settings in the user's tree can say where a key goes, so all of them count.
func RiskyPaths() []string {
	return ofAll(func(a *Adapter) []string {
		paths := slices.Clone(a.Risky)
		for _, part := range a.Setup.Project {
			if part.Kind == Settings || part.Kind == Variables {
				paths = append(paths, part.Name)
			}
		}
		return paths
	})
}

// IsSetUp reports whether some agent reads a path of a project as a part of its set-up, or looks there for one.
func IsSetUp(name string) bool {
	name = strings.ToLower(name) // the host's file system may not tell
	return slices.ContainsFunc(BuiltIn, func(a *Adapter) bool {
		return slices.ContainsFunc(a.Setup.Project, func(part Part) bool {
			part.Name = strings.ToLower(part.Name)
			return part.Holds(name) || part.MayBeIn(name)
		})
	})
}

// SharedPaths lists the user's instructions and skills for every built-in agent, from the home.
func SharedPaths() []string {
	return ofAll(func(a *Adapter) []string { return a.Setup.writtenPaths() })
}

// LoginPaths lists the login files of every built-in agent, and their backups, from the home.
func LoginPaths() []string {
	return ofAll(func(a *Adapter) (paths []string) {
		for _, file := range a.Logins {
			paths = append(paths, file.Path)
			if file.Backups != "" {
				paths = append(paths, file.Backups)
			}
		}
		return paths
	})
}

// ofAll sorts what it collects, so that the lists which sandboxes store do not depend on the order of BuiltIn.
func ofAll(paths func(*Adapter) []string) (all []string) {
	for _, a := range BuiltIn {
		all = append(all, paths(a)...)
	}
	slices.Sort(all)
	return all
}

// below joins dir to each of the names.
func below(dir string, names ...string) (paths []string) {
	for _, name := range names {
		paths = append(paths, dir+"/"+name)
	}
	return paths
}

func flag(name string) func(string) []string {
	return func(value string) []string { return []string{name, value} }
}

// Agent is an agent as the user has chosen it.
type Agent struct {
	Name string
	// Adapter is nil for a plain program: prompt on stdin, text on stdout.
	Adapter *Adapter
	// Command is the program, with any arguments that come before the adapter's. Interactive is for a plain one.
	Command, Interactive []string
	Model, Effort        string
	// Args are the user's own, which go after berth's.
	Args []string
	// place is what At was given, and options are the arguments that it has added. choice is what ChooseProvider has found.
	place   Place
	options []string
	choice
}

// Place is where and how an agent starts.
type Place struct {
	Dir string
	// Env is all that the user or berth has set for it.
	Env protocol.Env
	// Interface says that its own interface opens.
	Interface bool
	// Read returns a file there, or nil. A path may begin with "~/".
	Read func(name string) []byte
	// FirstLine, if set, is what FirstLineReader returns.
	FirstLine func(dir, pattern string) []byte
}

// At returns the agent with the arguments that it needs in a place.
func (a Agent) At(place Place) (_ Agent, err error) {
	a.place = place
	if a.Adapter != nil && a.Adapter.options != nil {
		a.options, err = a.Adapter.options(a, place)
	}
	return a, err
}

var plainWord = lazy.Regexp(`^[\w@][\w@.:/+\[\]=-]*$`)

// Check reports what the agent cannot be asked for.
func (a Agent) Check() error {
	for what, value := range map[string]string{"model": a.Model, "effort": a.Effort} {
		if value != "" && !plainWord().MatchString(value) {
			return protocol.Errorf(protocol.KindInvalidParams, "%q is not the name of a %s", value, what)
		}
	}
	if a.Effort != "" && a.Adapter != nil && a.Adapter.effort == nil {
		return protocol.Errorf(protocol.KindUnsupported, "%s has no setting for effort", a.Name).
			WithHint("leave it out, or choose another model")
	}
	return nil
}

// Login is the command line of its own login. It has an adapter.
func (a Agent) Login(more []string) []string { return slices.Concat(a.Command, a.Adapter.login, more) }

// option returns the last value that the user's arguments give to an option with one of those names.
func (a Agent) option(names ...string) (value string) {
	words := slices.Concat(a.Command, a.Args)
	for i, word := range words {
		if name, joined, isJoined := strings.Cut(word, "="); isJoined && slices.Contains(names, name) {
			value = joined
		} else if slices.Contains(names, word) && i+1 < len(words) {
			value = words[i+1]
		}
	}
	return value
}

// modelInArgs is the model that the user's arguments name. It goes before Model, since some agents refuse to be given two.
func (a Agent) modelInArgs() string { return Agent{Args: a.Args}.option(a.Adapter.modelFlag, "-m") }

// model is the one that berth or the user's arguments name, and not one of its settings.
func (a Agent) model() string { return cmp.Or(a.modelInArgs(), a.Model) }

func (a Agent) choices(conversation string) (args []string) {
	if model := cmp.Or(a.Model, a.defaultModel); model != "" && a.modelInArgs() == "" {
		args = []string{a.Adapter.modelFlag, model}
	}
	if a.Effort != "" {
		args = append(args, a.Adapter.effort(a.Effort)...)
	}
	args = append(args, a.options...)
	if a.Adapter.inConversation != nil {
		args = append(args, a.Adapter.inConversation(a, conversation)...)
	}
	return args
}
