package agent

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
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
	refusal = lazy.Regexp(`(?i)\b401\b|unauthori[sz]ed|unauthenticated|authentication[ _](error|failed)|not logged in|/login|` +
		`(invalid|no|missing|incorrect) (x-)?api[ _-]?key|api key (is )?(not valid|missing)|auth method|token (has )?(expired|been revoked)`)
	lasting = lazy.Regexp(`(?i)insufficient_quota|credit balance|billing details`)
	passing = lazy.Regexp(`(?i)(^|status|error|code|http)\W{0,4}(429|50[0234]|529)\b|rate[ _-]?limit|too many requests|overloaded|` +
		`usage limit|hit your .{0,20}limit|resource[ _]exhausted|service unavailable|bad gateway|internal server error|high demand|` +
		`connection (error|reset|refused)|(unable to|cannot) connect|request timed out|stream disconnected|fetch failed|ECONNRESET|ECONNREFUSED|ETIMEDOUT`)
)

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
	o.Failure, o.Signal, o.Refused = clip(strings.TrimSpace(o.Failure), maxReason), "", refusal().MatchString(reason)
	o.Passing = !o.Refused && !lasting().MatchString(reason) && (passing().MatchString(reason) || !s.resetsAt.IsZero()) ||
		s.agent.Adapter == nil && status != nil && status.ExitCode == exitTempFail
	return o
}

func lastLines(text string) string {
	all := strings.Split(text, "\n")
	return strings.Join(all[max(0, len(all)-5):], "\n")
}
