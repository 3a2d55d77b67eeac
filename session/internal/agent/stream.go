package agent

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

const (
	// maxObject bounds a line of JSON, and maxText any other line and an event's text.
	maxObject = 4 << 20
	maxText   = 64 << 10
	// maxReason bounds the account of a failure.
	maxReason = 2 << 10
	// maxRefusals leaves an agent room to renew its token. Some would go on trying for minutes.
	maxRefusals = 3
)

// Stream turns the output of one start of an agent into events. It is not safe for concurrent use.
type Stream struct {
	agent Agent
	// emit gets events without their run, number and time.
	emit           func(protocol.RunEvent)
	stdout, stderr lines
	words          lines
	signalDetector *signalDetector
	// batch gathers lines of one type, so that a flood makes few events.
	batch     []byte
	batchType protocol.EventType
	// message is what it has said since its last tool call, and noise is its other output.
	message, noise tail
	called         bool
	// openCalls has the tool of each call that awaits its result, by id.
	openCalls map[string]string
	// asked is the last question that it has put through a tool, if nobody answered.
	asked      string
	unreported messageUsage

	conversation string
	// TotalUsage is the usage of the whole conversation, for an agent that reports that. The caller sets it for one that it resumes.
	TotalUsage protocol.Usage
	// ended says that it has reported its end, with failure if that is set. lastError explains an end that it does not report.
	ended              bool
	failure, lastError string
	// unsettled says that it may go on working although it has reported its end.
	unsettled bool
	refusals  int
	resetsAt  time.Time
}

// NewStream prepares for the output that follows prompt.
func (a Agent) NewStream(prompt string, signals []string, emit func(protocol.RunEvent)) *Stream {
	s := &Stream{
		agent: a, emit: emit, signalDetector: newSignalDetector(signals, prompt, a.Adapter == nil),
		message: tail{limit: maxText}, noise: tail{limit: maxReason},
	}
	s.words = lines{limit: maxText, take: s.takeWords, takeEnd: s.takeEndOfWords}
	s.stderr = lines{limit: maxText, take: s.takeNoise}
	s.stdout = s.words
	if a.Adapter != nil {
		s.stdout = lines{limit: maxObject, take: s.takeObject}
	}
	return s
}

// Stdout takes the agent's output.
func (s *Stream) Stdout() io.Writer { return output{s, &s.stdout} }

// Stderr takes its error output.
func (s *Stream) Stderr() io.Writer { return output{s, &s.stderr} }

type output struct {
	*Stream
	lines *lines
}

func (o output) Write(p []byte) (int, error) {
	o.lines.write(p)
	o.sendBatch()
	return len(p), nil
}

// Conversation is the id by which the agent can resume, or "".
func (s *Stream) Conversation() string { return s.conversation }

// Signal is the completion signal that the agent has given so far, or "".
func (s *Stream) Signal() string { return s.signalDetector.found }

// Over reports whether the agent has reported its result, and only has to exit. A plain program's result is its exit.
func (s *Stream) Over() bool { return s.ended && !s.unsettled }

// Refused reports whether the agent keeps trying a login that is refused.
func (s *Stream) Refused() bool { return s.refusals >= maxRefusals }

func (s *Stream) takeObject(line []byte, dropped int64) {
	trimmed := bytes.TrimSpace(line)
	switch {
	case dropped > 0:
		s.noteCut(int64(len(line))+dropped, "was left out")
	case bytes.HasPrefix(trimmed, []byte("{")) && isJSON(trimmed):
		s.agent.Adapter.read(s, gjson.ParseBytes(trimmed))
	default:
		s.takeNoise(line[:min(len(line), maxText)], int64(max(0, len(line)-maxText)))
	}
}

// maxDepth is how deep package json lets values nest.
const maxDepth = 10000

// isJSON is json.Valid. gjson is several times faster, but recurses without a limit, and so gets only what cannot nest too deep.
func isJSON(text []byte) bool {
	if bytes.Count(text, []byte("{"))+bytes.Count(text, []byte("[")) > maxDepth {
		return json.Valid(text)
	}
	return gjson.ValidBytes(text)
}

func (s *Stream) takeWords(line []byte, dropped int64) {
	if s.called {
		s.message.text, s.called = s.message.text[:0], false
	}
	if dropped == 0 {
		s.signalDetector.scan(line)
		s.message.addLine(line)
	}
	s.gather(protocol.EventText, line, dropped)
}

// takeEndOfWords follows takeWords for a line that was cut. skipped counts the bytes between its start and its end.
func (s *Stream) takeEndOfWords(start, end []byte, skipped int64) {
	line := slices.Concat(start, end)
	if skipped > 0 {
		line = slices.Concat(start, []byte("…"), end)
	}
	if skipped == 0 || !s.signalDetector.endsEcho(end) {
		s.signalDetector.scan(line)
	}
	s.message.addLine(line)
}

// proxyWarning is what Node 22 prints at every start for berth's own NODE_USE_ENV_PROXY, in a sandbox that lacks guest.NodePreload.
var proxyWarning = lazy.Regexp("^\\((node:\\d+\\) \\[UNDICI-EHPA\\] |Use `node --trace-warnings )")

func (s *Stream) takeNoise(line []byte, dropped int64) {
	if a := s.agent.Adapter; a != nil && a.readLog != nil && a.readLog(s, line) {
		return
	}
	if len(bytes.TrimSpace(line)) > 0 && !proxyWarning().Match(line) {
		s.noise.addLine(line)
		s.gather(protocol.EventLog, line, dropped)
	}
}

func (s *Stream) gather(kind protocol.EventType, line []byte, dropped int64) {
	if kind != s.batchType || len(s.batch)+len(line) > maxText {
		s.sendBatch()
	}
	s.batch, s.batchType = append(append(s.batch, line...), '\n'), kind
	if dropped > 0 {
		s.noteCut(int64(len(line))+dropped, "was cut")
	}
}

func (s *Stream) sendBatch() {
	if len(s.batch) > 0 {
		s.emit(protocol.RunEvent{Type: s.batchType, Text: string(s.batch[:len(s.batch)-1])})
		s.batch = s.batch[:0]
	}
}

func (s *Stream) noteCut(size int64, fate string) {
	s.sendBatch()
	s.emit(protocol.RunEvent{Type: protocol.EventNotice, Text: fmt.Sprintf("a line of %d bytes is too long, and %s", size, fate)})
}

// send ends the line that the agent was saying.
func (s *Stream) send(event protocol.RunEvent) {
	s.words.flush()
	s.sendBatch()
	s.emit(event)
}

// The adapters' read functions call the methods below.

var conversationID = lazy.Regexp(`^\w[\w.:-]{0,199}$`)

// setConversation keeps the first id that the agent reports, unless it could not safely be an argument.
func (s *Stream) setConversation(id string) {
	if s.conversation == "" && conversationID().MatchString(id) {
		s.conversation = id
	}
}

// reopen takes back an end that was reported.
func (s *Stream) reopen() { s.ended, s.failure = false, "" }

// say takes a piece of a message, and sayAll a whole one.
func (s *Stream) say(text string) {
	s.ended, s.refusals, s.lastError = false, 0, ""
	s.words.write([]byte(text))
}

func (s *Stream) sayAll(text string) {
	s.say(text)
	s.words.flush()
}

func (s *Stream) hasJustSaid(text string) bool {
	said, text := s.message.String(), strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
	return strings.HasSuffix(said, text) || len(text) > maxText && len(s.message.text) >= maxText
}

func readUsage(counts gjson.Result, input, output, cacheRead, cacheWrite string) protocol.Usage {
	count := func(field string) int64 { return min(max(counts.Get(field).Int(), 0), 1<<40) }
	return protocol.Usage{
		InputTokens: count(input), OutputTokens: count(output), CacheReadTokens: count(cacheRead), CacheWriteTokens: count(cacheWrite),
	}
}

// sinceResume turns a conversation's usage into what is new of it.
func (s *Stream) sinceResume(whole protocol.Usage) protocol.Usage {
	before := s.TotalUsage
	whole.CostUSD = saneCost(whole.CostUSD)
	s.TotalUsage = whole
	if whole.InputTokens < before.InputTokens || whole.OutputTokens < before.OutputTokens || whole.CostUSD < before.CostUSD {
		return whole
	}
	whole.CostUSD -= before.CostUSD
	whole.InputTokens, whole.OutputTokens = whole.InputTokens-before.InputTokens, whole.OutputTokens-before.OutputTokens
	whole.CacheReadTokens = max(0, whole.CacheReadTokens-before.CacheReadTokens)
	return whole
}

// saneCost keeps out what JSON could not write again.
func saneCost(cost float64) float64 {
	if cost >= 0 && cost < 1e9 {
		return cost
	}
	return 0
}

func (s *Stream) use(usage protocol.Usage) {
	usage.CostUSD = saneCost(usage.CostUSD)
	if usage != (protocol.Usage{}) {
		s.send(protocol.RunEvent{Type: protocol.EventUsage, Usage: &usage})
	}
}

func (s *Stream) log(text string) { s.takeNoise([]byte(clip(text, maxText)), 0) }

func (s *Stream) retry(reason string) {
	s.lastError = clip(reason, maxReason)
	if refusal().MatchString(s.lastError) {
		s.refusals++
	}
	s.send(protocol.RunEvent{Type: protocol.EventRetry, Text: s.lastError})
}

func (s *Stream) fail(reason string) {
	s.ended, s.failure = true, cmp.Or(reason, "it reported a failure, and no reason")
}

func (s *Stream) finish() { s.ended, s.failure = true, "" }

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "…"
}

// lines cuts output into lines of at most limit bytes, and drops the rest of a longer one.
type lines struct {
	limit int
	// take must not keep the line. dropped counts the bytes that were cut off it.
	take func(line []byte, dropped int64)
	// takeEnd, if set, then gets a line that was cut again, with at most limit bytes of its end.
	takeEnd func(start, end []byte, skipped int64)

	partial, rest []byte
	dropped       int64
}

func (l *lines) Write(p []byte) (int, error) {
	l.write(p)
	return len(p), nil
}

func (l *lines) write(p []byte) {
	for len(p) > 0 {
		piece, rest, whole := bytes.Cut(p, []byte("\n"))
		if whole && len(l.partial) == 0 && len(piece) <= l.limit {
			l.take(bytes.TrimSuffix(piece, []byte("\r")), 0)
			p = rest
			continue
		}
		keep := min(len(piece), l.limit-len(l.partial))
		l.partial, l.dropped, p = append(l.partial, piece[:keep]...), l.dropped+int64(len(piece)-keep), rest
		if l.takeEnd != nil {
			l.keepEnd(piece[keep:])
		}
		if whole {
			l.end()
		}
	}
}

func (l *lines) keepEnd(dropped []byte) {
	l.rest = append(l.rest, dropped[max(0, len(dropped)-l.limit):]...)
	if len(l.rest) > 2*l.limit {
		l.rest = append(l.rest[:0], l.rest[len(l.rest)-l.limit:]...)
	}
}

// flush takes a last line that has no newline.
func (l *lines) flush() {
	if len(l.partial) > 0 {
		l.end()
	}
}

func (l *lines) end() {
	l.take(bytes.TrimSuffix(l.partial, []byte("\r")), l.dropped)
	if end := l.rest[max(0, len(l.rest)-l.limit):]; len(end) > 0 {
		l.takeEnd(l.partial, bytes.TrimSuffix(end, []byte("\r")), l.dropped-int64(len(end)))
	}
	l.partial, l.rest, l.dropped = l.partial[:0], nil, 0
	if cap(l.partial) > maxText {
		l.partial = nil
	}
}

// tail keeps the end of a text.
type tail struct {
	limit int
	text  []byte
}

func (t *tail) addLine(line []byte) {
	t.text = append(append(t.text, line[max(0, len(line)-t.limit):]...), '\n')
	if len(t.text) > 2*t.limit {
		t.text = append(t.text[:0], t.text[len(t.text)-t.limit:]...)
	}
}

// String begins with a whole line, if there is one.
func (t *tail) String() string {
	text := bytes.TrimSpace(t.text)
	if len(text) > t.limit {
		text = text[len(text)-t.limit:]
		text = text[bytes.IndexByte(text, '\n')+1:]
	}
	return string(text)
}
