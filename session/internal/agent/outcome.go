package agent

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// Outcome is how one start of an agent went.
type Outcome struct {
	// Text is its last message, and Signal the completion signal that it gave.
	Text, Signal string
	// Failure is "" if it succeeded.
	Failure string
	// Refused says that the failure is one of its login, and Passing that it may go away, at ResetsAt if that is known.
	Refused, Passing bool
	ResetsAt         time.Time
}

// exitTempFail is how a plain program asks to be tried again: EX_TEMPFAIL of sysexits.h.
const exitTempFail = 75

// Agents give their reasons as prose.
var (
	refusal = pattern(`(?i)\b401\b|unauthori[sz]ed|unauthenticated|authentication[ _](error|failed)|not logged in|/login|` +
		`(invalid|no|missing|incorrect) (x-)?api[ _-]?key|api key (is )?(not valid|missing)|auth method|token (has )?(expired|been revoked)`)
	lasting = pattern(`(?i)insufficient_quota|credit balance|billing details`)
	passing = pattern(`(?i)(^|status|error|code|http)\W{0,4}(429|50[0234]|529)\b|rate[ _-]?limit|too many requests|overloaded|` +
		`usage limit|hit your .{0,20}limit|resource[ _]exhausted|service unavailable|bad gateway|internal server error|high demand|` +
		`connection (error|reset|refused)|(unable to|cannot) connect|request timed out|stream disconnected|fetch failed|ECONNRESET|ECONNREFUSED|ETIMEDOUT`)
)

// pattern compiles at first use, since every command and every keeper starts this same program.
func pattern(expression string) func(string) bool {
	compiled := sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
	return func(text string) bool { return compiled().MatchString(text) }
}

// End takes the rest of the output. status is nil if berth ended the agent. An agent
// has succeeded only if it says so, where it has a way to, and does not exit otherwise.
func (s *Stream) End(status *protocol.ExitStatus) Outcome {
	s.stdout.flush()
	s.stderr.flush()
	s.words.flush()
	s.sendBatch()
	o := Outcome{Text: s.message.String(), Signal: s.listener.heard, Failure: s.failure, ResetsAt: s.resetsAt}
	said := cmp.Or(s.complaint, lastLines(s.noise.String()))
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
	o.Failure, o.Signal, o.Refused = clip(strings.TrimSpace(o.Failure), maxReason), "", refusal(reason)
	o.Passing = !o.Refused && !lasting(reason) && (passing(reason) || !s.resetsAt.IsZero()) ||
		s.agent.Adapter == nil && status != nil && status.ExitCode == exitTempFail
	return o
}

func lastLines(text string) string {
	all := strings.Split(text, "\n")
	return strings.Join(all[max(0, len(all)-5):], "\n")
}
