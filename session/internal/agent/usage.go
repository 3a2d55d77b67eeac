package agent

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"io"
	"path"
	"time"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// usageTimeout bounds one reading of a transcript.
	usageTimeout = 10 * time.Second
	// maxMessages bounds the messages whose usage is remembered by id. The reports of one message come close together.
	maxMessages = 1024
)

// messageUsage adds up the usage of messages that may each be reported several times.
type messageUsage struct {
	total protocol.Usage
	byID  map[string]protocol.Usage
}

func (m *messageUsage) report(id string, usage protocol.Usage) {
	if m.byID == nil || len(m.byID) >= maxMessages {
		m.byID = map[string]protocol.Usage{}
	}
	id = clip(id, maxID)
	before := m.byID[id]
	m.byID[id] = usage
	m.total.InputTokens += usage.InputTokens - before.InputTokens
	m.total.OutputTokens += usage.OutputTokens - before.OutputTokens
	m.total.CacheReadTokens += usage.CacheReadTokens - before.CacheReadTokens
	m.total.CacheWriteTokens += usage.CacheWriteTokens - before.CacheWriteTokens
}

// Unreported is what the output has shown being used, and no usage event has counted yet.
func (s *Stream) Unreported() protocol.Usage { return s.unreported.total }

// ConversationUsage reads a conversation's total so far from the agent's transcript. It reports false if that cannot be read,
// and at once for an agent whose output tells its usage as it goes.
func (a Agent) ConversationUsage(ctx context.Context, client *guest.Client, place Place, conversation string) (protocol.Usage, bool) {
	if a.Adapter == nil || a.Adapter.transcriptUsage == nil || !conversationID().MatchString(conversation) {
		return protocol.Usage{}, false
	}
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	return a.Adapter.transcriptUsage(ctx, &finder{client: client}, place.Env, conversation)
}

// codexUsage takes the last of the totals that codex writes after each reply of the model.
func codexUsage(ctx context.Context, f *finder, env protocol.Env, conversation string) (usage protocol.Usage, ok bool) {
	dir, pattern := codexTranscripts(env, conversation)
	transcripts, err := f.find(ctx, dir, pattern, protocol.FileRegular)
	if err != nil || len(transcripts) == 0 {
		return usage, false
	}
	last := transcripts[len(transcripts)-1]
	// The total is nearly always close to the end.
	for _, length := range []int64{256 << 10, maxRead} {
		found := false
		err = f.eachObject(ctx, last.path, max(0, last.size-length), `"total_token_usage"`, func(line gjson.Result) {
			if total := line.Get("payload.info.total_token_usage"); total.IsObject() {
				usage, found = readCodexUsage(total), true
			}
		})
		if err != nil || found || length >= last.size {
			return usage, err == nil
		}
	}
	return usage, false
}

// geminiUsage adds up the replies. gemini writes one again whenever it changes, and names the file after the start of the id.
func geminiUsage(ctx context.Context, f *finder, env protocol.Env, conversation string) (protocol.Usage, bool) {
	projects := path.Join(cmp.Or(env.Get(geminiHome), guest.Home), ".gemini/tmp")
	pattern := "*/chats/session-*-" + conversation[:min(len(conversation), 8)] + ".jsonl"
	transcripts, err := f.find(ctx, projects, pattern, protocol.FileRegular)
	if err != nil || len(transcripts) == 0 {
		return protocol.Usage{}, false
	}
	var replies messageUsage
	for _, transcript := range transcripts {
		err := f.eachObject(ctx, transcript.path, 0, `"tokens":{`, func(line gjson.Result) {
			if tokens := line.Get("tokens"); tokens.IsObject() {
				replies.report(line.Get("id").Str, withoutCached(readUsage(tokens, "input", "output", "cached", "")))
			}
		})
		if err != nil {
			return protocol.Usage{}, false
		}
	}
	return replies.total, true
}

// eachObject passes on those lines of a transcript, from an offset, that contain mark and are JSON.
func (f *finder) eachObject(ctx context.Context, name string, offset int64, mark string, take func(gjson.Result)) error {
	objects := &lines{limit: maxObject, take: func(line []byte, dropped int64) {
		if dropped == 0 && bytes.Contains(line, []byte(mark)) && isJSON(line) {
			take(gjson.ParseBytes(line))
		}
	}}
	file := bufio.NewReaderSize(&fileReader{ctx: ctx, client: f.client, name: name, offset: offset}, 1<<20)
	_, err := io.Copy(objects, file)
	return err
}

// withoutCached is for an agent that counts the cache's tokens as input too.
func withoutCached(usage protocol.Usage) protocol.Usage {
	usage.InputTokens = max(0, usage.InputTokens-usage.CacheReadTokens)
	return usage
}
