package agent

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/session/internal/lazy"
)

const (
	maxQuestion = 500
	// questionWindow is how much of the end of a message is searched.
	questionWindow = 8 << 10
)

var (
	listItem = lazy.Regexp(`^\s*(?:[-*+•]\s|(?:\*\*)?(?:\(?(?:\d{1,2}|[A-Za-z])[.)](?:\*\*)?\s|Option \w+\b)|\d{1,2}、)`)
	// notProse matches inline code, addresses and quotations, in which punctuation ends no sentence.
	notProse    = lazy.Regexp("`[^`]*`" + `|\w+://[^\s)]*|"[^"]*"|“[^”]*”|「[^」]*」|\b(?:e\.g|i\.e|vs|etc)\.`)
	sentenceEnd = lazy.Regexp(`[.!?]+[*_)]*(?:\s+|$)|[。！？]+[*_)）]*\s*`)
	asks        = lazy.Regexp(`[\pL\pN)*_'%] ?[?？؟][!?？*_)）\s\p{So}\x{FE0F}]*$`)
	// awaitsAnswer matches what may follow a question without answering it.
	awaitsAnswer = lazy.Regexp(`(?i)^[*_]*(?:\(|(?:please|just) |let me know|tell me|reply |say |once (?:you|I)|if (?:so|not|yes|you)|` +
		`otherwise|either way|I(?:'ll| will| can| could|'d| would| need| recommend| suggest| lean)\b|my (?:recommendation|suggestion)|` +
		`happy to|thanks)`)
	// demands matches a request for an answer that has no question mark, and inlineList the first option on its question's line.
	demands = lazy.Regexp(`(?i)^[*_]*(?:(?:please )?(?:tell me|let me know) (?:which|whether)|please (?:choose|clarify|specify)|` +
		`(?:please |tell me |let me know |I need ).*\bbefore I (?:can )?(?:go on|continue|proceed))\b`)
	inlineList = lazy.Regexp(`([?？][*_]*) +(\(?[1Aa][.)] .* \(?[2Bb][.)] )`)
	// A question above a list is its heading, unless it is put to the user.
	putToUser = lazy.Regexp(`(?i)\b(?:you|your|should|shall|which|prefer|want|ok|okay)\b|[^\x00-\x{24F}\p{P}\p{S}]|¿`)
	offers    = lazy.Regexp(`(?i)\b(?:(?:like|want|need) me to|(?:shall|should|can) I also|` +
		`would you (?:also )?like (?:a|an|any|some|help)\b|` +
		`(?:does|did) (?:this|that) (?:help|answer|make sense)|(?:how|what) (?:else )?can I (?:help|do)|` +
		`any (?:other |more |further )?questions)`)
	offersMore = lazy.Regexp(`(?i)\b(?:anything|something|what) else\b|\bme to also\b|\balso like\b|\bI also\b`)
	needsWord  = lazy.Regexp(`(?i)\b(?:or|which|proceed|continue|go ahead|instead|anyway)\b|^\W*(?:what|how|where) (?:do|would) you`)
)

// findQuestion returns the question that a message ends with, with the options that follow it, or "".
// offer says that it only offers more work.
func findQuestion(message string) (question string, offer bool) {
	lines := closingProse(message)
	if len(lines) == 0 {
		return "", false
	}
	final := lines[len(lines)-1]
	lines = append(lines[:len(lines)-1], strings.Split(inlineList().ReplaceAllString(final, "$1\n$2"), "\n")...)
	if question, offer = closingQuestion(lines); question != "" {
		return question, offer
	}
	if parts := sentences(final); len(parts) > 0 && demands().MatchString(parts[len(parts)-1]) {
		return clip(strings.TrimSpace(parts[len(parts)-1]), maxQuestion), false
	}
	return "", false
}

func closingQuestion(lines []string) (question string, offer bool) {
	// A request for the answer may have a paragraph of its own.
	if n := len(lines); n > 1 && !listItem().MatchString(lines[n-1]) && allAwaitAnswer(sentences(lines[n-1])) {
		lines = lines[:n-1]
	}
	start := listStart(lines)
	lines, list := lines[:start], lines[start:]
	last := ""
	if len(lines) > 0 {
		last = lines[len(lines)-1]
	}
	question = lastQuestion(last)
	switch {
	case len(list) == 0:
		isOffer := offersMore().MatchString(question) || offers().MatchString(question) && !needsWord().MatchString(question)
		return clip(question, maxQuestion), isOffer
	case question != "" && putToUser().MatchString(question):
	case lastQuestion(list[len(list)-1]) != "":
		// The items are questions themselves, or the ends of one.
		question = ""
		if parts := sentences(last); len(parts) > 0 {
			question = parts[len(parts)-1]
		}
	default:
		return "", false
	}
	return clip(strings.TrimSpace(question+"\n"+strings.Join(list, "\n")), maxQuestion), offersMore().MatchString(question)
}

// closingProse returns the lines, other than blank ones, that follow a message's last code block, quotation and table.
func closingProse(message string) (lines []string) {
	inFence, left := false, len(message)
	for line := range strings.Lines(message) {
		left -= len(line)
		text := strings.TrimSpace(line)
		isIndented := strings.HasPrefix(line, "    ") || strings.HasPrefix(line, "\t")
		switch {
		case strings.HasPrefix(text, "```") || strings.HasPrefix(text, "~~~"):
			inFence, lines = !inFence, nil
		case inFence || text == "" || left > questionWindow:
		case text[0] == '>' || text[0] == '|' || isIndented && listStart(lines) == len(lines):
			lines = nil
		default:
			lines = append(lines, strings.TrimRight(line[max(0, len(line)-questionWindow):], " \t\r\n"))
		}
	}
	return lines
}

// listStart returns the index of the first item of the list that lines end with, or their number if there is none.
func listStart(lines []string) int {
	start := len(lines)
	for i, line := range slices.Backward(lines) {
		if listItem().MatchString(line) {
			start = i
		} else if !strings.HasPrefix(line, " ") && !strings.HasPrefix(line, "\t") {
			break
		}
	}
	return start
}

// masked returns a text of the same length, with letters in place of what is not prose.
func masked(text string) string {
	return notProse().ReplaceAllStringFunc(text, func(found string) string { return strings.Repeat("x", len(found)) })
}

func sentences(line string) (all []string) {
	from := 0
	for _, end := range sentenceEnd().FindAllStringIndex(masked(line), -1) {
		all, from = append(all, line[from:end[1]]), end[1]
	}
	if rest := line[from:]; strings.ContainsFunc(rest, isAlphanumeric) {
		all = append(all, rest)
	}
	return all
}

func isQuestion(sentence string) bool { return asks().MatchString(masked(sentence)) }

func allAwaitAnswer(sentences []string) bool {
	return !slices.ContainsFunc(sentences, func(s string) bool { return isQuestion(s) || !awaitsAnswer().MatchString(s) })
}

// lastQuestion returns the questions that a line ends with, unless it goes on to answer them.
func lastQuestion(line string) string {
	parts := sentences(line)
	end := len(parts)
	for end > 0 && !isQuestion(parts[end-1]) {
		end--
	}
	if !allAwaitAnswer(parts[end:]) {
		return ""
	}
	start := end
	for start > 0 && isQuestion(parts[start-1]) {
		start--
	}
	return strings.TrimSpace(strings.Join(parts[start:end], ""))
}

// toolQuestion words the input of one of askTools, which all have the same shape.
func toolQuestion(input gjson.Result) string {
	var text strings.Builder
	input.Get("questions").ForEach(func(_, question gjson.Result) bool {
		text.WriteString(question.Get("question").Str + "\n")
		question.Get("options").ForEach(func(_, option gjson.Result) bool {
			text.WriteString("- " + option.Get("label").Str + "\n")
			return text.Len() <= maxQuestion
		})
		return text.Len() <= maxQuestion
	})
	return clip(strings.TrimSpace(text.String()), maxQuestion)
}
