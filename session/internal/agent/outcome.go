package agent

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// Outcome is how one start of an agent went.
type Outcome struct {
	// Text is its last message, and Signal the completion signal that it gave.
	Text, Signal string
	// Question is the one that it has left for the user, unless it has failed or given the signal. Offer says that this only
	// offers more work, and is no choice that it needs.
	Question string
	Offer    bool
	// Failure is "" if it succeeded.
	Failure string
	// Refused says that its login was rejected. Transient says that the failure may go away, at ResetsAt if that is known.
	Refused, Transient bool
	ResetsAt           time.Time
}

// exitTempFail is how a plain program asks to be tried again: EX_TEMPFAIL of sysexits.h.
const exitTempFail = 75

// Agents give their reasons as prose.
var (
	refusal = lazy.Regexp(`(?i)\b401\b|unauthori[sz]ed|unauthenticated|authentication[ _](error|failed)|not logged in|/login|` +
		`(invalid|no|missing|incorrect) (x-)?api[ _-]?key|api key (is )?(not valid|missing)|` +
		`auth method|token (has )?(expired|been revoked)`)
	permanent = lazy.Regexp(`(?i)insufficient_quota|credit balance|billing details`)
	transient = lazy.Regexp(`(?i)(^|status|error|code|http)\W{0,4}(429|50[0234]|529)\b|rate[ _-]?limit|too many requests|overloaded|` +
		`usage limit|hit your .{0,20}limit|resource[ _]exhausted|service unavailable|bad gateway|internal server error|high demand|` +
		`connection (error|reset|refused)|(unable to|cannot) connect|request timed out|stream disconnected|` +
		`fetch failed|ECONNRESET|ECONNREFUSED|ETIMEDOUT|EPIPE\b|UND_ERR_|(^|error: )terminated\b|other side closed|socket hang up|` +
		`(socket|connection) (connection )?(was )?(closed|lost|dropped|failed)|error sending request|premature close|network error|` +
		`(operation|stream|response|connection) timed out|(headers|body|idle) timeout|stream (ended|closed) (before|without)`)
)

// End takes the rest of the output. status is nil if berth ended the agent. An agent
// has succeeded only if it says so, where it has a way to, and does not exit otherwise.
func (s *Stream) End(status *protocol.ExitStatus) Outcome {
	s.stdout.flush()
	s.stderr.flush()
	s.words.flush()
	s.sendBatch()
	o := Outcome{Text: s.message.String(), Signal: s.signalDetector.found, Failure: s.failure, ResetsAt: s.resetsAt}
	said := cmp.Or(s.lastError, lastLines(s.noise.String()))
	if s.agent.Adapter == nil {
		said = cmp.Or(said, lastLines(o.Text))
	}
	how := ""
	switch {
	case o.Failure != "":
	case status == nil && s.Refused():
		how = "could not log in"
	case status == nil && !s.Over():
		how = "was stopped"
	case status == nil:
	case status.Signal != "":
		how = "was killed by " + status.Signal
	case status.ExitCode != 0:
		how = fmt.Sprint("exited with ", status.ExitCode)
	case !s.ended && s.agent.Adapter != nil:
		how = "exited without reporting a result"
	}
	if how == "" && o.Failure == "" {
		if o.Signal == "" {
			o.Question, o.Offer = s.question()
		}
		return o
	}
	// A number that begins a reported failure is an HTTP status. Other output may begin with anything.
	reason := cmp.Or(o.Failure, "said "+said)
	if status != nil && s.agent.Adapter != nil && s.agent.Adapter.exits[status.ExitCode] != "" {
		o.Failure = s.agent.Adapter.exits[status.ExitCode] + " " + cmp.Or(o.Failure, said)
		reason, how = o.Failure, ""
	}
	if how != "" {
		o.Failure = strings.TrimSuffix(s.agent.Name+" "+how+": "+said, ": ")
	}
	o.Failure, o.Signal, o.Refused = clip(strings.TrimSpace(o.Failure), maxReason), "", refusal().MatchString(reason)
	o.Transient = !o.Refused && !permanent().MatchString(reason) && (transient().MatchString(reason) || !s.resetsAt.IsZero()) ||
		s.agent.Adapter == nil && status != nil && status.ExitCode == exitTempFail
	return o
}

// question prefers the one in its last message, unless that is a mere offer.
func (s *Stream) question() (question string, offer bool) {
	if !s.called {
		question, offer = findQuestion(s.message.String())
	}
	if s.asked != "" && (question == "" || offer) {
		return s.asked, false
	}
	return question, offer
}

func lastLines(text string) string {
	all := strings.Split(text, "\n")
	return strings.Join(all[max(0, len(all)-5):], "\n")
}

// signalDetector finds a completion signal in an agent's words. One that stands as it
// does in the prompt, with the rest of its line or below the same line, is an echo.
type signalDetector struct {
	signals []string
	echoes  []echo
	// previous is the last line that had a letter or a digit.
	previous []byte
	found    string
}

type echo struct {
	line, above []byte
	// bare says that the line is the signal alone.
	bare bool
}

// newSignalDetector looks for the signals in the prompt. copies says that the agent may print its input back.
func newSignalDetector(signals []string, prompt string, copies bool) *signalDetector {
	l := &signalDetector{signals: signals}
	above := ""
	for line := range strings.Lines(prompt) {
		line = strings.TrimSpace(line)
		for _, signal := range signals {
			if bare := line == signal; strings.Contains(line, signal) && (!bare || copies || above != "") {
				l.echoes = append(l.echoes, echo{[]byte(line), []byte(above), bare})
			}
		}
		if strings.ContainsFunc(line, isAlphanumeric) {
			above = line
		}
	}
	return l
}

func isAlphanumeric(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) }

func (l *signalDetector) scan(line []byte) {
	for _, signal := range l.signals {
		if l.found == "" && bytes.Contains(line, []byte(signal)) && bytes.Contains(l.withoutEchoes(line), []byte(signal)) {
			l.found = signal
		}
	}
	if len(l.echoes) > 0 && bytes.ContainsFunc(line, isAlphanumeric) {
		l.previous = append(l.previous[:0], line...)
	}
}

// endsEcho reports whether a line of the prompt that has a signal ends in that text.
func (l *signalDetector) endsEcho(text []byte) bool {
	return slices.ContainsFunc(l.echoes, func(e echo) bool { return bytes.HasSuffix(e.line, bytes.TrimSpace(text)) })
}

func (l *signalDetector) withoutEchoes(line []byte) []byte {
	for _, e := range l.echoes {
		switch {
		case !e.bare:
			line = bytes.ReplaceAll(line, e.line, nil)
		case len(e.above) == 0 && len(l.previous) == 0,
			len(e.above) > 0 && (bytes.Contains(l.previous, e.above) || bytes.Contains(line, e.above)):
			line = bytes.Replace(line, e.line, nil, 1)
		}
	}
	return line
}
