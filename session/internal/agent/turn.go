package agent

import (
	"slices"

	"github.com/berth/berth/backends/guest"
)

// AttachmentsDir is where the files that go with a prompt belong in a sandbox. Checkpoints leave it out, so they do not count as work.
const AttachmentsDir = guest.OwnDir + "/attachments"

// Turn returns the command line and the standard input of one unattended turn, in a new conversation if that is "".
// files are absolute paths inside the sandbox. Without any, the input is the prompt.
func (a Agent) Turn(conversation, prompt string, files []string) (args []string, input string) {
	if a.Adapter == nil {
		return slices.Concat(a.Command, a.Args), prompt
	}
	args = slices.Concat(a.Command, a.Adapter.unattended, a.choices(), a.Args, a.Adapter.afterArgs)
	if conversation != "" {
		args = append(args, a.Adapter.resumeFlag, conversation)
	}
	return append(args, a.Adapter.last...), prompt
}

// InterruptSignal is the signal that ends a turn and leaves a conversation that can be resumed.
func (a Agent) InterruptSignal() string { return "SIGTERM" }
