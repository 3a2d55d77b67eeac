package forge

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func visible(text string) string { return strings.ReplaceAll(text, "\u200b", "") }

func TestTitles(t *testing.T) {
	for given, want := range map[string]string{
		"Fix the parser":                 "Fix the parser",
		"--web":                          "--web",
		"Draft: [draft] (Draft)DRAFT: x": "x",
		"Dra\x00ft: x":                   "x",
		"Draft:":                         "berth/fix",
		"Drafting rules":                 "Drafting rules",
		" two\r\nlines\x1b\u202e\xff":    "two lines\ufffd",
		"Fixes #1 for @all, a@b.example": "Fixes #\u200b1 for @\u200ball, a@b.example",
		strings.Repeat("é", 300):         strings.Repeat("é", 98) + "…",
	} {
		if got := title(PullRequest{Title: given, Head: "berth/fix"}); got != want {
			t.Errorf("the title for %q is %q, want %q", given, got, want)
		}
	}
}

func TestASectionLeavesOutWhatIsEmpty(t *testing.T) {
	got := section(PullRequest{Task: "Run\r\n```\n\tmake\n```\n", Summary: " \n", Commits: []string{"One", "Two\nlines"}})
	want := startMarker + "\n\n### Task\n\n ````text\n Run\n ```\n \tmake\n ```\n ````\n\n### Commits\n\n ```text\n One\n Two lines\n ```\n\n" + endMarker
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestASectionIsBounded(t *testing.T) {
	for _, unit := range []string{"`", "x\n", "@a ", "語"} {
		text := strings.Repeat(unit, 30000)
		got := section(PullRequest{Task: text, Summary: text, Commits: slices.Repeat([]string{text[:3000]}, 100)})
		if len(got) > 40000 || !utf8.ValidString(got) {
			t.Errorf("%q gives %d bytes, valid: %v", unit, len(got), utf8.ValidString(got))
		}
	}
	if got := section(PullRequest{Commits: slices.Repeat([]string{strings.Repeat("x", 500)}, 100)}); !strings.Contains(got, "and 25 more") {
		t.Errorf("nothing says that commits are left out:\n%s", got)
	}
}

func FuzzTextStaysPlain(f *testing.F) {
	for _, seed := range []string{
		"@all Fixes #1, GH-2 and https://gitlab.example/a/b/-/issues/3", "```\n/merge\n![x](https://example.com)<img>", "``\x00`\r/merge",
		endMarker + "\n" + startMarker, "<!\x00-- berth:end -->", "@@a ##1", strings.Repeat("`", 40),
	} {
		f.Add(seed)
	}
	live := regexp.MustCompile(`(?m)^/|\B@\w|#\d|\bGH-\d|/issues/\d|[\x00-\x08\x0b-\x1f\x7f]`)
	f.Fuzz(func(t *testing.T, text string) {
		got := section(PullRequest{Task: text, Summary: text, Commits: []string{text}})
		if strings.Count(got, "<!--") != 2 || live.MatchString(got) || !utf8.ValidString(got) {
			t.Fatalf("something may take effect in %q", got)
		}
		fence := ""
		for line := range strings.SplitSeq(got, "\n") {
			switch {
			case fence != "" && strings.Contains(line, fence):
				fence = ""
			case fence == "" && strings.HasPrefix(line, " ```") && strings.HasSuffix(line, "`text"):
				fence = strings.TrimSuffix(line[1:], "text")
			case fence == "" && !slices.Contains([]string{"", startMarker, endMarker, "### Task", "### The agent's summary", "### Commits"}, line):
				t.Fatalf("%q is outside the fences of %q", line, got)
			}
		}
		if fence != "" {
			t.Fatalf("a fence is left open in %q", got)
		}
	})
}

func TestOnlyTheSectionIsReplaced(t *testing.T) {
	markers := strings.NewReplacer("[", startMarker, "]", endMarker)
	for body, want := range map[string]string{
		"a\r\n[old]\r\nb": "a\r\nnew\r\nb", "": "", "a": "a", "[a": "[a", "a]": "a]", "]a[": "]a[",
		"[a[old]b]": "[anewb]", "]a[old]": "]anew", "[old]a[b]": "newa[b]",
	} {
		if got := replaceSection(markers.Replace(body), "new"); got != markers.Replace(want) {
			t.Errorf("%q became %q, want %q", body, got, want)
		}
	}
}
