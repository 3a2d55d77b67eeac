// Package scaffold writes a project's first .berth directory. It knows nothing of trust or of sandboxes.
package scaffold

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"text/template"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/image"
)

// Dir is where a project has its files for berth.
const Dir = ".berth"

const review = "implement-and-review"

// Templates lists the kinds of project that Write can set up, the default first.
var Templates = []string{"blank", "loop", review}

//go:embed templates
var sources embed.FS

// The templates use other delimiters, because the prompts in them contain {{KEY}}.
var templates = sync.OnceValue(func() *template.Template {
	functions := template.FuncMap{"list": list, "quote": strconv.Quote}
	return template.Must(template.New("").Delims("<%", "%>").Funcs(functions).ParseFS(sources, "templates/*"))
})

func list(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = strconv.Quote(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

// Choices are what the files are made from.
type Choices struct {
	Template string
	// Agent and Backend are written down unless they are "". Reviewer may be "" too.
	Agent, Reviewer, Backend string
	// Dockerfile asks for one, with ImageAgents.
	Dockerfile  bool
	ImageAgents []string
	Cache       bool
	Allow       []string
	// CloneFor is a file of the project that does not work in a worktree, or "".
	CloneFor string
	// Copy has the lock files that git ignores.
	Copy []string
	// Managers are those of the project, as Detect finds them.
	Managers []Manager
	// Install, Build and Inputs are filled in by Write.
	Install, Build, Inputs []string
}

// Write makes the files that tree lacks, and leaves the others as they are.
func Write(tree string, choices Choices) (protocol.InitResult, error) {
	result := protocol.InitResult{Created: []string{}, Kept: []string{}, Detected: []string{}}
	var steps []string
	for _, m := range choices.Managers {
		result.Detected = append(result.Detected, strings.ToLower(m.Name))
		if m.Install != "" {
			choices.Install = append(choices.Install, m.install(choices.Copy))
		}
		if m.Build != "" {
			choices.Build = append(choices.Build, m.Build)
		}
		choices.Inputs = append(choices.Inputs, strings.Fields(m.Inputs)...)
		if m.ImageStep != "" {
			steps = append(steps, m.ImageStep)
		}
	}
	files := [][2]string{{"config.toml", render("config.toml", choices)}, {"prompt.md", render(choices.Template+".md", choices)}}
	if choices.Template == review {
		files = append(files, [2]string{"review.md", render("review.md", choices)},
			[2]string{review + ".sh", render(review+".sh", choices)})
	}
	if choices.Dockerfile {
		files = append(files, [2]string{"Dockerfile", image.BuiltIn(choices.ImageAgents, steps...)})
	}
	root, err := os.OpenRoot(tree)
	if err != nil {
		return result, err
	}
	defer root.Close()
	if err := root.MkdirAll(Dir, 0o777); err != nil {
		return result, fmt.Errorf("make %s: %w", filepath.Join(tree, Dir), err)
	}
	for _, file := range files {
		name := path.Join(Dir, file[0])
		if _, err := root.Lstat(name); err == nil {
			result.Kept = append(result.Kept, filepath.Join(tree, name))
			continue
		}
		if err := create(root, name, file[1]); err != nil {
			return result, fmt.Errorf("write %s: %w", filepath.Join(tree, name), err)
		}
		result.Created = append(result.Created, filepath.Join(tree, name))
	}
	return result, nil
}

func render(name string, choices Choices) string {
	var text strings.Builder
	if err := templates().ExecuteTemplate(&text, name, choices); err != nil {
		panic(err) // the templates are part of the program
	}
	return text.String()
}

// create leaves no part of a file, which a later try would keep.
func create(root *os.Root, name, text string) error {
	mode := fs.FileMode(0o666)
	if strings.HasPrefix(text, "#!") {
		mode = 0o777
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, root.Remove(name))
	}
	return nil
}
