package forge

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/berth/berth/session/internal/lazy"
)

const (
	startMarker = "<!-- berth:start (berth replaces the text from here to berth:end) -->"
	endMarker   = "<!-- berth:end -->"

	// GitLab allows 255 characters in a title, and glab may add "Draft: ".
	maxTitle = 200
	// GitHub allows 65,536 characters in a body. Three blocks leave more than a third of that to people.
	maxBlock = 12 << 10
	// With these limits, the subjects fit into one block.
	maxCommits, maxSubject = 75, 150
)

var (
	// active matches a mention, a reference to an issue and an HTML comment, up to where defuse breaks them.
	active      = lazy.Regexp(`(?i)\B@\b|#\d|\bGH-\d|/(?:issues|work_items)/(?:incident/)?\d|<!-`)
	draftPrefix = lazy.Regexp(`(?i)^(?:(?:draft:|draft - |\[draft\]|\(draft\)) *)+`)
	backticks   = lazy.Regexp("`+")
	longRun     = lazy.Regexp("(`{32})`+")
)

// title never marks a draft, which GitLab decides from a prefix.
func title(request PullRequest) string {
	text := draftPrefix().ReplaceAllString(oneLine(request.Title), "")
	if text == "" {
		text = oneLine(request.Head)
	}
	return truncate(defuse(text), maxTitle)
}

// section is berth's part of a body, with its markers.
func section(request PullRequest) string {
	var subjects []string
	for _, subject := range request.Commits[:min(len(request.Commits), maxCommits)] {
		subjects = append(subjects, truncate(oneLine(subject), maxSubject))
	}
	if more := len(request.Commits) - maxCommits; more > 0 {
		subjects = append(subjects, fmt.Sprintf("… and %d more", more))
	}
	return startMarker + "\n\n" + block("Task", request.Task) + block("The agent's summary", request.Summary) +
		block("Commits", strings.Join(subjects, "\n")) + endMarker
}

// replaceSection leaves a body alone unless it has both markers.
func replaceSection(body, section string) string {
	first := strings.Index(body, startMarker)
	if first < 0 {
		return body
	}
	inside, after, found := strings.Cut(body[first:], endMarker)
	if !found {
		return body
	}
	// What follows a stray copy of the start marker was written by a person.
	return body[:first+strings.LastIndex(inside, startMarker)] + section + after
}

// block shows untrusted text under a heading, in a code fence that the text cannot close.
//
// The fence and the text are indented by a space, which Markdown removes again. GitLab takes a quick action only
// from the start of a line, so none runs even where its idea of a fence differs from Markdown's.
func block(heading, text string) string {
	text = strings.Trim(plain(text), "\n")
	if strings.TrimSpace(text) == "" {
		return ""
	}
	// The fence is longer than any run of backticks, so the runs need a limit too.
	text = longRun().ReplaceAllString(text, "$1")
	text = truncate(strings.ReplaceAll(defuse(text), "\n", "\n "), maxBlock)
	fence := "```"
	for _, run := range backticks().FindAllString(text, -1) {
		if len(run) >= len(fence) {
			fence = run + "`"
		}
	}
	return fmt.Sprintf("### %s\n\n %stext\n %s\n %[2]s\n\n", heading, fence, text)
}

// defuse puts a zero-width space into whatever acts without being rendered. A title has no fence, bots read the raw body,
// and a squash merge may copy it into a commit message, where "Fixes #1" closes an issue. It also keeps text from forging a marker.
func defuse(text string) string {
	return active().ReplaceAllStringFunc(text, func(match string) string {
		split := max(1, len(match)-1)
		return match[:split] + "\u200b" + match[split:]
	})
}

// plain returns valid UTF-8 without control characters, apart from tabs and line feeds, or those that reorder text.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			return -1
		}
		return r
	}, text)
}

func oneLine(text string) string { return strings.Join(strings.Fields(plain(text)), " ") }

// truncate returns at most limit bytes.
func truncate(text string, limit int) string {
	const ellipsis = "…"
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit-len(ellipsis)], "") + ellipsis
}
