package egress

import (
	"bytes"
	"io"
	"net/http"
	"strings"
)

// minMasked is the length below which a key would also match ordinary text.
const minMasked = 8

func maskText(text string, keys []string) string {
	for _, key := range keys {
		if len(key) >= minMasked {
			text = strings.ReplaceAll(text, key, strings.Repeat("*", len(key)))
		}
	}
	return text
}

// maskReply hides the keys from a sandbox if the upstream quotes them. Lengths stay as they are.
func maskReply(reply *http.Response, keys []string) {
	for _, values := range reply.Header {
		for i, value := range values {
			values[i] = maskText(value, keys)
		}
	}
	for _, key := range keys {
		// After a switch of protocols the body is a connection.
		if len(key) >= minMasked && reply.StatusCode != http.StatusSwitchingProtocols {
			reply.Body = &masked{ReadCloser: reply.Body, key: []byte(key)}
		}
	}
}

// masked delays only those bytes that may be the beginning of the key, so a stream stays one.
type masked struct {
	io.ReadCloser
	key []byte
	// Of held, the first clear bytes may be passed on.
	held  []byte
	clear int
	err   error
}

func (m *masked) Read(p []byte) (int, error) {
	for m.clear == 0 && m.err == nil && len(p) > 0 {
		var n int
		n, m.err = m.ReadCloser.Read(p)
		if m.held = append(m.held, p[:n]...); bytes.Contains(m.held, m.key) {
			m.held = bytes.ReplaceAll(m.held, m.key, bytes.Repeat([]byte("*"), len(m.key)))
		}
		m.clear = max(0, len(m.held)-len(m.key)+1)
		for m.clear < len(m.held) && (m.err != nil || !bytes.HasPrefix(m.key, m.held[m.clear:])) {
			m.clear++
		}
	}
	n := copy(p, m.held[:m.clear])
	if m.held, m.clear = m.held[:copy(m.held, m.held[n:])], m.clear-n; len(m.held) == 0 {
		return n, m.err
	}
	return n, nil
}
