// Package redact finds secrets in variables, and takes them out of text that is to be logged.
package redact

import (
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/lazy"
)

// Mark stands for a secret.
const Mark = "[secret]"

var (
	// userinfo matches the user and the password in an address.
	userinfo = lazy.Regexp(`://([^\s/:@"'<>]*)(?::([^\s/"'<>]+))?@`)
	// A token has one of tokenPrefixes, and then at least minTokenRest letters, digits, dashes or underscores.
	tokenPrefixes = []string{
		"ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-", "sk-ant-", "sk-proj-", "sk_live_", "xoxb-", "xoxp-",
	}
	jsonEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`, "\t", `\t`)
)

const minTokenRest = 20

// span is a range of bytes in a text.
type span struct{ from, to int }

// Text replaces the known secrets, and those that show by their form: a password in an address, and the tokens of some services.
// It finds them all before it replaces any, so one that overlaps another leaves no part behind.
func Text(text string, known ...[]string) string {
	var spans []span
	for _, secrets := range known {
		for _, secret := range secrets {
			spans = appendSpans(spans, text, secret)
			if escaped := jsonEscapes.Replace(secret); escaped != secret {
				spans = appendSpans(spans, text, escaped)
			}
		}
	}
	return replace(text, slices.Concat(spans, passwords(text), prefixedTokens(text)))
}

// passwords finds those in addresses. It gives userinfo only what could match: the text from "://" up to a slash or a space.
func passwords(text string) (spans []span) {
	for from := 0; ; {
		next := strings.Index(text[from:], "://")
		if next < 0 {
			return spans
		}
		from += next
		address := text[from:]
		if end := strings.IndexAny(address[len("://"):], "/ \n"); end >= 0 {
			address = address[:len("://")+end]
		}
		if strings.Contains(address, "@") {
			if found := userinfo().FindStringSubmatchIndex(address); found != nil && found[4] >= 0 {
				spans = append(spans, span{from + found[4], from + found[5]})
			}
		}
		from += len("://")
	}
}

func prefixedTokens(text string) (spans []span) {
	for word := range longWords(text, minTokenRest) {
		head := text[word.from : word.to-minTokenRest]
		for _, prefix := range tokenPrefixes {
			if start := strings.Index(head, prefix); start >= 0 {
				spans = append(spans, span{word.from + start, word.to})
			}
		}
	}
	return spans
}

// appendSpans also finds the beginning of a secret at the end of a text that was cut short.
func appendSpans(spans []span, text, secret string) []span {
	if secret == "" {
		return spans
	}
	for from := 0; ; {
		next := strings.Index(text[from:], secret)
		if next < 0 {
			break
		}
		spans = append(spans, span{from + next, from + next + len(secret)})
		from += next + len(secret)
	}
	if kept, cut := strings.CutSuffix(text, "…"); cut {
		for length := min(len(secret), len(kept)); length >= minBare; length-- {
			if strings.HasSuffix(kept, secret[:length]) {
				return append(spans, span{len(kept) - length, len(kept)})
			}
		}
	}
	return spans
}

func replace(text string, spans []span) string {
	if len(spans) == 0 {
		return text
	}
	slices.SortFunc(spans, func(a, b span) int { return a.from - b.from })
	var out strings.Builder
	done := 0
	for _, s := range spans {
		if s.from >= done {
			out.WriteString(text[done:s.from])
			out.WriteString(Mark)
		}
		done = max(done, s.to)
	}
	return out.String() + text[done:]
}
