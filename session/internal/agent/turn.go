package agent

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/lazy"
)

// AttachmentsDir is where the files that go with a prompt belong in a sandbox. Checkpoints leave it out, so they do not count as work.
const AttachmentsDir = guest.OwnDir + "/attachments"

// Turn returns the command line and the standard input of one unattended turn, in a new conversation if that is "".
// files are paths below AttachmentsDir, of which only the last part may have odd characters. Without any, the input is the prompt.
func (a Agent) Turn(conversation, prompt string, files []string) (args []string, input string) {
	input = prompt + listFiles(files)
	if a.Adapter == nil {
		return slices.Concat(a.Command, a.Args), input
	}
	images, link := plainImages(files)
	args = slices.Concat(link, a.Command, a.Adapter.unattended, a.logOptions(), a.choices(), a.Args, a.Adapter.afterArgs)
	if conversation != "" {
		args = append(args, a.Adapter.resumeFlag, conversation)
	}
	if len(files) > 0 {
		more, mentions := a.Adapter.attach(images)
		args, input = append(args, more...), input+mentions
	}
	return append(args, a.Adapter.last...), input
}

// InterruptSignal is the signal that ends a turn and leaves a conversation that can be resumed.
func (a Agent) InterruptSignal() string { return "SIGTERM" }

// logOptions makes the agent print its log, unless the user's arguments say how it logs.
func (a Agent) logOptions() []string {
	isLogOption := func(word string) bool {
		name, _, _ := strings.Cut(word, "=")
		return strings.HasPrefix(name, "--") && slices.Contains(a.Adapter.printLog, name)
	}
	if slices.ContainsFunc(slices.Concat(a.Command, a.Args), isLogOption) {
		return nil
	}
	return a.Adapter.printLog
}

func listFiles(files []string) string {
	if len(files) == 0 {
		return ""
	}
	list := "\n\nAttached files:\n"
	for _, file := range files {
		if strings.ContainsFunc(file, unicode.IsControl) {
			file = strconv.Quote(file)
		}
		list += file + "\n"
	}
	return list
}

var (
	imageName = lazy.Regexp(`(?i)\.(png|jpe?g|gif|webp)$`)
	plainName = lazy.Regexp(`^[\w.-]+$`)
)

// plainImages picks the images among files. Agents split a path at a space, a comma or a "#", each in its own way, so an image
// with such a name gets a second one. link goes before the agent's command line, and makes those names.
func plainImages(files []string) (images, link []string) {
	var pairs []string
	for i, file := range files {
		if !imageName().MatchString(file) {
			continue
		}
		if !plainName().MatchString(path.Base(file)) {
			plain := fmt.Sprintf("%s/berth-image-%d%s", path.Dir(file), i+1, strings.ToLower(path.Ext(file)))
			pairs = append(pairs, file, plain)
			file = plain
		}
		images = append(images, file)
	}
	if pairs == nil {
		return images, nil
	}
	const script = `while [ "$1" != -- ]; do ln -f "$1" "$2" || exit; shift 2; done; shift; exec "$@"`
	return images, slices.Concat([]string{"sh", "-c", script, "sh"}, pairs, []string{"--"})
}

// prefixed puts prefix before each of the paths.
func prefixed(prefix string, paths []string) (words []string) {
	for _, name := range paths {
		words = append(words, prefix+name)
	}
	return words
}

// mention is the line of a prompt that makes claude and gemini load those files.
func mention(paths []string) string {
	if len(paths) == 0 {
		return ""
	}
	return "\n" + strings.Join(prefixed("@", paths), " ") + "\n"
}
