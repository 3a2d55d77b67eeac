package redact

import "iter"

// minToken is the length from which a word may be a token.
const minToken = 16

// inWord has the bytes of the regular expression [\w-].
var inWord = func() (set [256]bool) {
	for _, c := range []byte("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-") {
		set[c] = true
	}
	return set
}()

// longWords yields the words that have at least length bytes. It reads backwards from where such a word would end, and so
// skips most of an ordinary text. All of an agent's output passes here, and package regexp is fifty times slower.
func longWords(text string, length int) iter.Seq[span] {
	return func(yield func(span) bool) {
		for from := 0; from+length <= len(text); {
			to := from + length
			start := to
			for start > from && inWord[text[start-1]] {
				start--
			}
			if start > from {
				from = start
				continue
			}
			for to < len(text) && inWord[text[to]] {
				to++
			}
			if !yield(span{from, to}) {
				return
			}
			from = to + 1
		}
	}
}

// MayHaveToken reports whether a text has a word that is long enough for a token.
func MayHaveToken(text string) bool {
	for range longWords(text, minToken) {
		return true
	}
	return false
}

// PossibleTokens replaces every such word.
func PossibleTokens(text string) string {
	var spans []span
	for word := range longWords(text, minToken) {
		spans = append(spans, word)
	}
	return replace(text, spans)
}
