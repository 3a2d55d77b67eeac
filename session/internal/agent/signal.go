package agent

import (
	"bytes"
	"strings"
	"unicode"
)

// listener finds a completion signal in an agent's words. One that stands as it
// does in the prompt, with the rest of its line or below the same line, is an echo.
type listener struct {
	signals []string
	echoes  []echo
	// previous is the last line that had a letter or a digit.
	previous []byte
	heard    string
}

type echo struct {
	line, above []byte
	// bare says that the line is the signal alone.
	bare bool
}

// newListener is told if the agent's words may be a copy of its input.
func newListener(signals []string, prompt string, copies bool) *listener {
	l := &listener{signals: signals}
	above := ""
	for line := range strings.Lines(prompt) {
		line = strings.TrimSpace(line)
		for _, signal := range signals {
			if bare := line == signal; strings.Contains(line, signal) && (!bare || copies || above != "") {
				l.echoes = append(l.echoes, echo{[]byte(line), []byte(above), bare})
			}
		}
		if strings.ContainsFunc(line, isWordy) {
			above = line
		}
	}
	return l
}

func isWordy(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) }

func (l *listener) hear(line []byte) {
	for _, signal := range l.signals {
		if l.heard == "" && bytes.Contains(line, []byte(signal)) && bytes.Contains(l.withoutEchoes(line), []byte(signal)) {
			l.heard = signal
		}
	}
	if len(l.echoes) > 0 && bytes.ContainsFunc(line, isWordy) {
		l.previous = append(l.previous[:0], line...)
	}
}

func (l *listener) withoutEchoes(line []byte) []byte {
	for _, e := range l.echoes {
		switch {
		case !e.bare:
			line = bytes.ReplaceAll(line, e.line, nil)
		case len(e.above) == 0 && len(l.previous) == 0, len(e.above) > 0 && (bytes.Contains(l.previous, e.above) || bytes.Contains(line, e.above)):
			line = bytes.Replace(line, e.line, nil, 1)
		}
	}
	return line
}
