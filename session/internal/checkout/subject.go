package checkout

import (
	"cmp"
	"fmt"
	"strings"
	"unicode"

	"github.com/berth/berth/session/internal/checkout/review"
)

// maxSubject is the length, in characters, at which a subject is cut.
const maxSubject = 72

func (s State) subject() string { return TitleOf(s.Task) }

// TitleOf returns the first line of a task that has words, as a commit's subject, or "".
func TitleOf(task string) string {
	for line := range strings.Lines(task) {
		words := strings.FieldsFunc(strings.TrimLeft(line, "# \t"), func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) })
		subject := []rune(strings.Join(words, " "))
		if len(subject) > maxSubject {
			subject = subject[:maxSubject-3]
			if end := strings.LastIndex(string(subject), " "); end > maxSubject/2 {
				subject = []rune(string(subject)[:end])
			}
			return string(subject) + "..."
		}
		if len(subject) > 0 {
			return string(subject)
		}
	}
	return ""
}

// messageFor is that of a commit of uncommitted files.
func (s State) messageFor(p *part) string {
	if p.State.Operation == review.Merge {
		return "Merge branch '" + s.Target + "'"
	}
	return cmp.Or(s.subject(), "Change "+namesOf(p.Uncommitted(), "a submodule"))
}

// namesOf names some files briefly, for a subject.
func namesOf(paths []string, none string) string {
	switch len(paths) {
	case 0:
		return none
	case 1, 2:
		return strings.Join(paths, " and ")
	}
	return fmt.Sprintf("%s and %d other files", paths[0], len(paths)-1)
}

// title is the subject for all of the work: the task's, or else that of its first commit.
func (r *Review) title() string {
	first := ""
	if commits := r.main.Commits; len(commits) > 0 {
		first = commits[len(commits)-1].Subject
	}
	return cmp.Or(r.live.subject(), first, r.live.messageFor(r.main))
}
