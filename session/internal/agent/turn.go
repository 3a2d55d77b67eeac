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
	images, link := linkImages(files)
	args = slices.Concat(link, a.Command, a.Adapter.unattended, a.logOptions(), a.choices(conversation), a.Args, a.Adapter.afterArgs)
	if conversation != "" {
		args = append(args, a.Adapter.resumeFlag, conversation)
	}
	if len(files) > 0 {
		var more []string
		more, input = a.Adapter.attach(input, images)
		args = append(args, more...)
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
	notPlain  = lazy.Regexp(`[^\w.-]+`)
)

// imagesDir is the name of a directory that has all images of one turn.
const imagesDir = "berth-images"

// linkImages gives the images among files a second name each, since agents split a path at a space, a comma or a "#".
// link goes before the agent's command line, and makes those names.
func linkImages(files []string) (images, link []string) {
	const script = `mkdir -p "${2%/*}"; while [ "$1" != -- ]; do ln -f "$1" "$2" || exit; shift 2; done; shift; exec "$@"`
	files = slices.DeleteFunc(slices.Clone(files), func(file string) bool { return !imageName().MatchString(file) })
	if len(files) == 0 {
		return nil, nil
	}
	link = []string{"sh", "-c", script, "sh"}
	for i, file := range files {
		name := notPlain().ReplaceAllString(path.Base(file), "_")
		image := fmt.Sprintf("%s/%s/%d-%s", path.Dir(files[0]), imagesDir, i+1, name[max(0, len(name)-100):])
		images, link = append(images, image), append(link, file, image)
	}
	return images, append(link, "--")
}

// imageOption attaches each image with an argument that starts with prefix.
func imageOption(prefix string) func(string, []string) ([]string, string) {
	return func(prompt string, images []string) ([]string, string) { return prefixed(prefix, images), prompt }
}

// prefixed puts prefix before each of the paths.
func prefixed(prefix string, paths []string) (words []string) {
	for _, name := range paths {
		words = append(words, prefix+name)
	}
	return words
}
