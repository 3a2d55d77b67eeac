package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// testTree maps names to contents. A content may start with "755:", "link:" or "module:".
type testTree map[string]string

type patchRepo struct {
	*testing.T
	dir string
}

func newPatchRepo(t *testing.T) patchRepo {
	r := patchRepo{t, t.TempDir()}
	r.git("", "init", "-q")
	return r
}

func (r patchRepo) try(input string, args ...string) (string, error) {
	cmd := exec.Command(rig.Tool(r, "git"), args...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stderr = r.dir, []string{"HOME=" + r.dir, "GIT_CONFIG_NOSYSTEM=1"}, strings.NewReader(input), &stderr
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("git %q: %w: %s\n%s", args, err, &stderr, input)
	}
	return string(output), err
}

func (r patchRepo) git(input string, args ...string) string {
	r.Helper()
	output, err := r.try(input, args...)
	rig.Must(r, err)
	return output
}

// write stores a tree, and returns its ID.
func (r patchRepo) write(tree testTree) string {
	stream := "commit refs/heads/scratch\ncommitter a <a@example.com> 0 +0000\ndata 0\n"
	for name, content := range tree {
		name = `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(name) + `"`
		kind, rest, _ := strings.Cut(content, ":")
		mode, special := map[string]string{"755": "100755", "link": "120000", "module": "160000"}[kind]
		if !special {
			mode, rest = "100644", content
		}
		if kind == "module" {
			stream += fmt.Sprintf("M %s %s %s\n", mode, strings.Repeat(rest, 40), name)
		} else {
			stream += fmt.Sprintf("M %s inline %s\ndata %d\n%s\n", mode, name, len(rest), rest)
		}
	}
	r.git(stream, "fast-import", "--force", "--quiet")
	return strings.TrimSpace(r.git("", "rev-parse", "scratch^{tree}"))
}

// diff also leaves the later tree in the index.
func (r patchRepo) diff(before, after testTree) string {
	tree := r.write(after)
	r.git("", "read-tree", tree)
	return r.git("", "diff-tree", "-p", "--binary", "-M", "--full-index", r.write(before), tree)
}

func (r patchRepo) wantAfterReversing(chosen string, want testTree) {
	r.Helper()
	if chosen != "" {
		r.git(chosen, "apply", "--cached", "-R", "--recount")
	}
	if wrong := r.git("", "diff-index", "--cached", "-p", r.write(want)); wrong != "" {
		r.Fatalf("reversing\n%s\ndiffers from what is wanted by\n%s", chosen, wrong)
	}
}

// answerWith gives one answer for each word, and then ends the input. It returns the choice and the whole dialogue.
func answerWith(t *testing.T, patch, words string) (chosen, dialogue string) {
	t.Helper()
	var out strings.Builder
	answers := strings.Fields(words)
	chosen, err := chooseHunks(patch, &out, false, func(question string) (string, error) {
		if len(answers) == 0 {
			return "", io.EOF
		}
		answer := answers[0] + "\n"
		answers = answers[1:]
		out.WriteString(question + answer)
		return answer, nil
	})
	rig.Must(t, err)
	if len(answers) > 0 {
		t.Fatalf("the answers %q were not asked for:\n%s", answers, &out)
	}
	return chosen, out.String()
}

func TestChosenHunksAreReversed(t *testing.T) {
	gap := strings.Repeat("same\n", 12)
	three := func(a, b, c string) string { return a + "\n" + gap + b + "\n" + gap + c + "\n" }
	old, edited := testTree{"a": three("1", "2", "3"), "b": "1\n"}, testTree{"a": three("x", "y", "z"), "b": "x\n"}
	for name, c := range map[string]struct {
		before, after testTree
		answers       string
		want          testTree
	}{
		"y and n":          {old, edited, "n Y n y", testTree{"a": three("x", "2", "z"), "b": "1\n"}},
		"a":                {old, edited, "n a n", testTree{"a": three("x", "2", "3"), "b": "x\n"}},
		"d":                {old, edited, "y d y", testTree{"a": three("1", "y", "z"), "b": "1\n"}},
		"q":                {old, edited, "y q", testTree{"a": three("1", "y", "z"), "b": "x\n"}},
		"the input ends":   {old, edited, "y", testTree{"a": three("1", "y", "z"), "b": "x\n"}},
		"other answers":    {old, edited, "? s yn d d", edited},
		"new and deleted":  {testTree{"a": "1\n", "b": "2\n"}, testTree{"c": "3", "d": "4\n"}, "y n y n", testTree{"a": "1\n", "d": "4\n"}},
		"new and empty":    {testTree{"k": "1"}, testTree{"k": "1", "a b": "", "c": ""}, "y n", testTree{"k": "1", "c": ""}},
		"deleted if empty": {testTree{"a": "", "b": ""}, testTree{}, "y n", testTree{"a": ""}},
		"emptied":          {testTree{"a": "1\n", "b": ""}, testTree{"a": "", "b": "2\n"}, "y y", testTree{"a": "1\n", "b": ""}},
		"binary":           {testTree{"a": "\x001", "b": "\x002"}, testTree{"a": "755:\x003", "b": "\x004"}, "y n", testTree{"a": "\x001", "b": "\x004"}},
		"links":            {testTree{"a": "link:1", "b": "link:2"}, testTree{"a": "link:3", "b": "link:4"}, "y n", testTree{"a": "link:1", "b": "link:4"}},
		"submodule":        {testTree{"a": "module:1"}, testTree{"a": "module:2"}, "y", testTree{"a": "module:1"}},
		"types": {
			testTree{"a": "\x001", "b": "link:2", "c": "3\n"}, testTree{"a": "link:x", "b": "y\n", "c": "link:z"}, "y y n",
			testTree{"a": "\x001", "b": "link:2", "c": "link:z"},
		},
		"only a rename":     {testTree{"a": gap}, testTree{"b": gap}, "y", testTree{"a": gap}},
		"only a mode":       {testTree{"a b": gap}, testTree{"a b": "755:" + gap}, "y", testTree{"a b": gap}},
		"file to directory": {testTree{"a": "1\n"}, testTree{"a/b": "2\n"}, "y y", testTree{"a": "1\n"}},
		"a patch as content": {
			testTree{"a": "-- a/x\nsame\n@@ -1 +1 @@\n"}, testTree{"a": "++ b/x\nsame\ndiff --git a/a b/a\n"}, "s n y",
			testTree{"a": "++ b/x\nsame\n@@ -1 +1 @@\n"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newPatchRepo(t)
			chosen, _ := answerWith(t, r.diff(c.before, c.after), c.answers)
			if (chosen == "") != maps.Equal(c.after, c.want) {
				t.Errorf("the choice is %q", chosen)
			}
			r.wantAfterReversing(chosen, c.want)
		})
	}
}

func TestRenameModeAndContentAreSeparateQuestions(t *testing.T) {
	r := newPatchRepo(t)
	same := strings.Repeat("the same line\n", 10)
	for _, names := range [][2]string{{"old", "dir/new"}, {"a b/c", "d b/e "}, {"plain", "é \"\t\n\xff"}, {"é", "plain name"}} {
		for _, modes := range [][2]string{{"", "755:"}, {"755:", ""}} {
			for choice := range 8 {
				pick := func(bit int, both [2]string) string { return both[choice>>bit&1] }
				keys, lines := [2]string{"y ", "n "}, [2]string{"old\n", "new\n"}
				patch := r.diff(testTree{names[0]: modes[0] + same + lines[0]}, testTree{names[1]: modes[1] + same + lines[1]})
				chosen, _ := answerWith(t, patch, pick(0, keys)+pick(1, keys)+pick(2, keys))
				r.wantAfterReversing(chosen, testTree{pick(0, names): pick(1, modes) + same + pick(2, lines)})
			}
		}
	}
}

func TestAnIdenticalHunkIsNotMistakenForTheChosenOne(t *testing.T) {
	r := newPatchRepo(t)
	gap := strings.Repeat("same\n", 9)
	file := func(top string, lines ...string) testTree {
		return testTree{"a": top + gap + strings.Join(lines, gap) + gap}
	}
	// The first hunk moves the others by the distance between them.
	long := strings.Repeat("top\n", 10)
	for _, tops := range [][2]string{{"", long}, {long, ""}} {
		for key, top := range map[string]string{"y": tops[0], "n": tops[1]} {
			patch := r.diff(file(tops[0], "old\n", "old\n", "old\n"), file(tops[1], "new\n", "new\n", "new\n"))
			chosen, _ := answerWith(t, patch, key+" n y n")
			r.wantAfterReversing(chosen, file(top, "new\n", "old\n", "new\n"))
		}
	}
}

// randomEdit returns a file, an edit of it, answers, and the file that those answers leave.
// No line occurs twice, apart from the context that both sides share, so git finds exactly these edits.
func randomEdit(random *rand.Rand) (before, after, answers, want string) {
	ending := []string{"\n", "\r\n", " \xff\n"}[random.IntN(3)]
	serial := 0
	lines := func(count int) (text string) {
		for range count {
			serial++
			text += fmt.Sprint(serial, ending)
		}
		return text
	}
	var hunks [][]string
	for i, edits := 0, 1+random.IntN(6); i < edits; i++ {
		distance := min(i, 1) + random.IntN(10)
		if i == 0 || distance > 6 {
			hunks = append(hunks, nil)
		}
		context, removedCount := lines(distance), random.IntN(4)
		removed, added := lines(removedCount), lines(max(1-removedCount, random.IntN(4)))
		if i == edits-1 {
			cut := func(text string) string { return strings.TrimSuffix(text, []string{"\n", ""}[random.IntN(2)]) }
			if end := cut(lines(random.IntN(2) * random.IntN(6))); end != "" {
				removed, added = removed+end, added+end
			} else {
				removed, added = cut(removed), cut(added)
			}
		}
		choice := random.IntN(2)
		hunks[len(hunks)-1] = append(hunks[len(hunks)-1], []string{"y", "n"}[choice])
		before, after, want = before+context+removed, after+context+added, want+context+[]string{removed, added}[choice]
	}
	for _, keys := range hunks {
		if len(slices.Compact(slices.Clone(keys))) == 1 {
			answers += " " + keys[0]
		} else {
			answers += " s " + strings.Join(keys, " ")
		}
	}
	return before, after, answers, want
}

func TestRandomAnswersLeaveTheExpectedFiles(t *testing.T) {
	r := newPatchRepo(t)
	random := rand.New(rand.NewPCG(1, 2))
	for range 10 {
		before, after, want, answers := testTree{}, testTree{}, testTree{}, ""
		for i := range 50 {
			name, more := fmt.Sprintf("%02d", i), ""
			before[name], after[name], more, want[name] = randomEdit(random)
			answers += more
		}
		chosen, _ := answerWith(t, r.diff(before, after), answers)
		r.wantAfterReversing(chosen, want)
	}
}

func TestBlankContextMayLackItsSpace(t *testing.T) {
	r := newPatchRepo(t)
	r.git("", "config", "diff.suppressBlankEmpty", "true")
	chosen, _ := answerWith(t, r.diff(testTree{"a": "1\n\n2\n"}, testTree{"a": "x\n\ny\n"}), "s n y")
	r.wantAfterReversing(chosen, testTree{"a": "x\n\n2\n"})
}

func TestABinaryChangeWithoutContentsIsReversed(t *testing.T) {
	r := newPatchRepo(t)
	before := testTree{"a": "\x001"}
	header, _, _ := strings.Cut(r.diff(before, testTree{"a": "\x002"}), "GIT binary patch")
	chosen, _ := answerWith(t, header+"Binary files a/a and b/a differ\n", "y")
	r.wantAfterReversing(chosen, before)
}

func TestRestoringAFileOverAKeptDirectoryFails(t *testing.T) {
	r := newPatchRepo(t)
	after := testTree{"a/b": "2\n"}
	chosen, _ := answerWith(t, r.diff(testTree{"a": "1\n"}, after), "y n")
	if _, err := r.try(chosen, "apply", "--cached", "-R", "--recount"); err == nil {
		t.Error("git applied the patch")
	}
	r.wantAfterReversing("", after)
}

func TestTheDialogueAboutHunks(t *testing.T) {
	patch := newPatchRepo(t).diff(testTree{"a": "1\n\tsame\n2\n"}, testTree{"a": "\x1b[2J\r\nx\n\tsame\ny", "b": "\x00"})
	_, got := answerWith(t, patch, "s s n n n")
	want := `diff --git a/a b/a
@@ -1,3 +1,4 @@
-1
+\x1b[2J\r
+x
 	same
-2
+y
\ No newline at end of file
(1/1) Discard this hunk [y,n,q,a,d,s,?]? s
Split into 2 hunks.
@@ -1,2 +1,3 @@
-1
+\x1b[2J\r
+x
 	same
(1/2) Discard this hunk [y,n,q,a,d,?]? s
` + hunkHelp + `? - print this help
(1/2) Discard this hunk [y,n,q,a,d,?]? n
@@ -2,2 +3,2 @@
 	same
-2
+y
\ No newline at end of file
(2/2) Discard this hunk [y,n,q,a,d,?]? n
diff --git a/b b/b
new file mode 100644
Binary contents are not shown
(1/1) Discard this addition [y,n,q,a,d,?]? n
`
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestNothingIsChosenAfterAnError(t *testing.T) {
	const start = "diff --git a/a b/a\n--- a/a\n+++ b/a\n"
	const good = start + "@@ -1 +1 @@\n-1\n+2\n"
	broken := errors.New("broken")
	if chosen, err := chooseHunks(good, io.Discard, false, func(string) (string, error) { return "y", broken }); chosen != "" || !errors.Is(err, broken) {
		t.Errorf("got %q and %v", chosen, err)
	}
	for _, patch := range []string{
		"text\n", start + "@@ x\n", start + "@@ -1,2 +1 @@\n-1\n+2\n", good + "text\n", start + "copy from b\n",
		"diff --git a/a b/b\nrename from a\n", "diff --git a/a b/a\n@@ -1 +1 @@\n-1\n+2\n",
	} {
		if chosen, err := chooseHunks(patch, io.Discard, false, func(string) (string, error) { return "y", nil }); chosen != "" || err == nil {
			t.Errorf("%q gave %q and %v", patch, chosen, err)
		}
	}
}

func TestPatchLinesAreColoured(t *testing.T) {
	for line, want := range map[string]string{"+\ta\x1b\n": "\x1b[32m+\ta\\x1b\x1b[m", "-a": "\x1b[31m-a\x1b[m", "index\n": "index", "\n": "", "": ""} {
		if got := showPatchLine(line, true); got != want {
			t.Errorf("%q is shown as %q, want %q", line, got, want)
		}
	}
}
