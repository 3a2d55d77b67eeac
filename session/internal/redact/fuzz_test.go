package redact

import (
	"regexp"
	"strings"
	"testing"
)

// Secrets that show by their form are found by hand, for speed. These expressions say what must be found.
func FuzzForms(f *testing.F) {
	long := strings.Repeat("x", 20)
	for _, seed := range []string{
		"", long[:15] + " " + long[:16], "a-ghp_" + long + " ghp_" + long[1:], "sk-ant-xoxb-" + long + "é" + long,
		"ghp_ghp_" + long[4:] + "\xff",
		"a://b:c@d://e:f@g h://i", "://a:b://c:d@e", "://:://a:b@", "://a:b c@d", "://a:\v\xff@@/@", "://a@b:c@d",
	} {
		f.Add(seed)
	}
	word := regexp.MustCompile(`[\w-]{16,}`)
	var forms []*regexp.Regexp
	for _, prefix := range tokenPrefixes {
		forms = append(forms, regexp.MustCompile(`()(`+prefix+`[\w-]{20,})`))
	}
	forms = append(forms, userinfo())
	f.Fuzz(func(t *testing.T, text string) {
		if got, want := PossibleTokens(text), word.ReplaceAllString(text, Mark); got != want || MayHaveToken(text) != word.MatchString(text) {
			t.Errorf("without its long words it is %q, want %q", got, want)
		}
		var spans []span
		for _, form := range forms {
			for _, found := range form.FindAllStringSubmatchIndex(text, -1) {
				if found[4] >= 0 {
					spans = append(spans, span{found[4], found[5]})
				}
			}
		}
		if got, want := Text(text), replace(text, spans); got != want {
			t.Errorf("it became %q, want %q", got, want)
		}
	})
}
