package cli

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
)

const hunkHelp = `y - discard this change
n - keep this change
q - quit; keep this change and all that remain
a - discard this change and all later ones in the file
d - keep this change and all later ones in the file
`

// showPatchLine returns a line of a patch without its line feed, in a form that cannot steer a terminal.
func showPatchLine(line string, colour bool) string {
	text := printableKeeping(strings.TrimSuffix(line, "\n"), "\t")
	if !colour || text == "" || patchColours[line[0]] == "" {
		return text
	}
	return "\x1b[" + patchColours[line[0]] + "m" + text + "\x1b[m"
}

// chooseHunks shows each hunk of patch on out, asks, and returns a patch of those that the user wants to discard ("" if none).
// The result is meant for `git apply -R` on a tree that has the whole patch applied.
func chooseHunks(patch string, out io.Writer, colour bool, ask func(question string) (answer string, err error)) (string, error) {
	files, err := parsePatch(patch)
	if err != nil {
		return "", err
	}
	chooser := hunkChooser{out: out, colour: colour, ask: ask}
	var chosen strings.Builder
	for _, file := range files {
		quit, err := chooser.chooseIn(file)
		if err != nil {
			return "", err
		}
		chosen.WriteString(file.discarded())
		if quit {
			break
		}
	}
	return chosen.String(), nil
}

// filePatch is the part of a patch that is about one file. Its lines keep their line feeds.
type filePatch struct {
	lines []string
	// whole names a change that cannot be taken apart, such as a deletion. The other fields are then unused.
	whole string
	// rename, mode, index and names are the lines of the header that say so.
	rename, mode, index, names []string
	hunks                      []*patchHunk

	discardWhole, discardRename, discardMode bool
}

type patchHunk struct {
	oldStart, newStart int
	// heading is what git prints after the line numbers, usually the enclosing function.
	heading string
	lines   []hunkLine
}

type hunkLine struct {
	// kind is ' ', '-' or '+'.
	kind byte
	// text includes a following "\ No newline at end of file", which must stay or go with it.
	text    string
	discard bool
}

func parsePatch(patch string) ([]*filePatch, error) {
	var files []*filePatch
	for line := range strings.Lines(patch) {
		switch {
		case len(files) > 0 && line == files[len(files)-1].lines[0]:
			// git writes a change of type as a deletion and an addition, and half of that cannot be reversed.
			files[len(files)-1].whole = "type change"
		case strings.HasPrefix(line, "diff --git "):
			files = append(files, &filePatch{})
		case len(files) == 0:
			return nil, fmt.Errorf("the patch starts with %.80q, and not with the name of a file", line)
		}
		last := files[len(files)-1]
		last.lines = append(last.lines, line)
	}
	for _, file := range files {
		if err := file.parse(); err != nil {
			return nil, fmt.Errorf("cannot read the patch at %.200q: %w", strings.TrimSpace(file.lines[0]), err)
		}
	}
	return files, nil
}

func (f *filePatch) parse() error {
	rest := f.lines[1:]
	for ; f.whole == "" && len(rest) > 0 && !strings.HasPrefix(rest[0], "@@"); rest = rest[1:] {
		line := rest[0]
		switch {
		case startsWithAny(line, "new file mode "):
			f.whole = "addition"
		case startsWithAny(line, "deleted file mode "):
			f.whole = "deletion"
		case startsWithAny(line, "GIT binary patch", "Binary files "):
			f.whole = "binary change"
		case startsWithAny(line, "rename from ", "rename to "):
			f.rename = append(f.rename, line)
		case startsWithAny(line, "old mode ", "new mode "):
			f.mode = append(f.mode, line)
		case startsWithAny(line, "index "):
			f.index = append(f.index, line)
		case startsWithAny(line, "--- ", "+++ "):
			f.names = append(f.names, line)
		case !startsWithAny(line, "similarity index "):
			return fmt.Errorf("unexpected line %.80q", line)
		}
	}
	if f.whole != "" {
		return nil
	}
	if len(f.rename) == 1 || len(rest) > 0 && len(f.names) != 2 {
		return errors.New("a name is missing")
	}
	for len(rest) > 0 {
		length := 1
		for length < len(rest) && !strings.HasPrefix(rest[length], "@@") {
			length++
		}
		hunk, err := parseHunk(rest[0], rest[1:length])
		if err != nil {
			return err
		}
		f.hunks, rest = append(f.hunks, hunk), rest[length:]
	}
	return nil
}

func startsWithAny(line string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(line, prefix) })
}

// hunkHeader is compiled at first use, since few commands need it.
var hunkHeader = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@(.*)\n$`)
})

func parseHunk(header string, body []string) (*patchHunk, error) {
	match := hunkHeader().FindStringSubmatch(header)
	if match == nil {
		return nil, fmt.Errorf("unexpected line %.80q", header)
	}
	numbers := [4]int{1, 1, 1, 1}
	for i, digits := range match[1:5] {
		if number, err := strconv.Atoi(digits); err == nil {
			numbers[i] = number
		}
	}
	hunk := &patchHunk{oldStart: numbers[0], newStart: numbers[2], heading: match[5]}
	for _, line := range body {
		switch {
		case line == "\n": // With diff.suppressBlankEmpty, git leaves out the space.
			hunk.lines = append(hunk.lines, hunkLine{kind: ' ', text: line})
		case startsWithAny(line, " ", "-", "+"):
			hunk.lines = append(hunk.lines, hunkLine{kind: line[0], text: line[1:]})
		case line[0] == '\\' && len(hunk.lines) > 0:
			hunk.lines[len(hunk.lines)-1].text += line
		default:
			return nil, fmt.Errorf("unexpected line %.80q", line)
		}
	}
	if before, after := countSides(hunk.lines); before != numbers[1] || after != numbers[3] {
		return nil, fmt.Errorf("the hunk %.80q has the wrong number of lines", header)
	}
	return hunk, nil
}

// countSides returns how many of the lines the file has before the change, and after it.
func countSides(lines []hunkLine) (before, after int) {
	for _, line := range lines {
		if line.kind != '+' {
			before++
		}
		if line.kind != '-' {
			after++
		}
	}
	return before, after
}

func (h *patchHunk) String() string {
	before, after := countSides(h.lines)
	var text strings.Builder
	fmt.Fprintf(&text, "@@ -%d,%d +%d,%d @@%s\n", h.oldStart, before, h.newStart, after, h.heading)
	for _, line := range h.lines {
		text.WriteByte(line.kind)
		text.WriteString(line.text)
	}
	return text.String()
}

// split returns a hunk for each run of changed lines, with the context on both sides. They share their lines with h.
func (h *patchHunk) split() []*patchHunk {
	var pieces []*patchHunk
	skip := func(i int, context bool) int {
		for i < len(h.lines) && (h.lines[i].kind == ' ') == context {
			i++
		}
		return i
	}
	oldStart, newStart := h.oldStart, h.newStart
	for start := 0; skip(start, true) < len(h.lines); {
		changesEnd := skip(skip(start, true), false)
		pieces = append(pieces, &patchHunk{oldStart: oldStart, newStart: newStart, lines: h.lines[start:skip(changesEnd, true)]})
		before, after := countSides(h.lines[start:changesEnd])
		oldStart, newStart, start = oldStart+before, newStart+after, changesEnd
	}
	return pieces
}

// discardedHunks returns the hunks that lead from the file as the user wants it to the file as it is.
func (f *filePatch) discardedHunks() string {
	var text strings.Builder
	// git looks for a reversed hunk at its old line number first, and could otherwise find identical lines elsewhere.
	// That number must count the lines that the earlier hunks keep.
	keptLines := 0
	for _, hunk := range f.hunks {
		reduced := patchHunk{oldStart: hunk.oldStart + keptLines, newStart: hunk.newStart, heading: hunk.heading}
		for _, line := range hunk.lines {
			switch {
			case line.discard || line.kind == ' ':
				reduced.lines = append(reduced.lines, line)
			case line.kind == '+':
				reduced.lines = append(reduced.lines, hunkLine{kind: ' ', text: line.text})
				keptLines++
			default:
				keptLines--
			}
		}
		if slices.ContainsFunc(reduced.lines, func(line hunkLine) bool { return line.discard }) {
			text.WriteString(reduced.String())
		}
	}
	return text.String()
}

// discarded returns a patch of what was chosen in the file.
func (f *filePatch) discarded() string {
	if f.discardWhole {
		return strings.Join(f.lines, "")
	}
	hunks := f.discardedHunks()
	if hunks == "" && !f.discardRename && !f.discardMode {
		return ""
	}
	header, names := []string{f.lines[0]}, f.names
	if f.rename != nil && !f.discardRename {
		// The file keeps its new name, so both sides must have that one.
		name := strings.TrimSuffix(strings.TrimPrefix(f.rename[1], "rename to "), "\n")
		a, b := prefixName("a/", name), prefixName("b/", name)
		header = []string{"diff --git " + a + " " + b + "\n"}
		names = []string{"--- " + a + "\t\n", "+++ " + b + "\t\n"}
	}
	if f.discardMode {
		header = append(header, f.mode...)
	}
	if f.discardRename {
		header = append(header, f.rename...)
	}
	if hunks != "" {
		header = slices.Concat(header, f.index, names)
	}
	return strings.Join(header, "") + hunks
}

// prefixName puts prefix before a name that git may have quoted.
func prefixName(prefix, name string) string {
	if rest, quoted := strings.CutPrefix(name, `"`); quoted {
		return `"` + prefix + rest
	}
	return prefix + name
}

// patchQuestion is about one part of a file's change.
type patchQuestion struct {
	subject, shown string
	discard        func()
	// pieces are what the part can be split into, if it can.
	pieces []*patchHunk
}

func (f *filePatch) questions() []patchQuestion {
	if f.whole != "" {
		return []patchQuestion{fileQuestion(f.whole, f.lines[1:], &f.discardWhole)}
	}
	var questions []patchQuestion
	if f.rename != nil {
		questions = append(questions, fileQuestion("rename", f.rename, &f.discardRename))
	}
	if f.mode != nil {
		questions = append(questions, fileQuestion("mode change", f.mode, &f.discardMode))
	}
	return append(questions, hunkQuestions(f.hunks)...)
}

func fileQuestion(subject string, lines []string, discard *bool) patchQuestion {
	return patchQuestion{subject: subject, shown: withoutPayloads(lines), discard: func() { *discard = true }}
}

func hunkQuestions(hunks []*patchHunk) []patchQuestion {
	var questions []patchQuestion
	for _, hunk := range hunks {
		question := patchQuestion{subject: "hunk", shown: hunk.String(), discard: func() {
			for i := range hunk.lines {
				hunk.lines[i].discard = hunk.lines[i].kind != ' '
			}
		}}
		if pieces := hunk.split(); len(pieces) > 1 {
			question.pieces = pieces
		}
		questions = append(questions, question)
	}
	return questions
}

// withoutPayloads leaves out the encoded contents of binary files, and the names of objects.
func withoutPayloads(lines []string) string {
	var text strings.Builder
	inPayload := false
	for _, line := range lines {
		switch {
		case line == "GIT binary patch\n":
			inPayload = true
			text.WriteString("Binary contents are not shown\n")
		case strings.HasPrefix(line, "diff --git "):
			inPayload = false
		case !inPayload && !strings.HasPrefix(line, "index "):
			text.WriteString(line)
		}
	}
	return text.String()
}

type hunkChooser struct {
	out    io.Writer
	colour bool
	ask    func(question string) (answer string, err error)
}

// show fails if the text cannot be written, since nobody should be asked to discard what they have not seen.
func (c hunkChooser) show(text string) error {
	for line := range strings.Lines(text) {
		if _, err := fmt.Fprintln(c.out, showPatchLine(line, c.colour)); err != nil {
			return err
		}
	}
	return nil
}

// chooseIn asks about each part of a file, and records the answers in it.
func (c hunkChooser) chooseIn(file *filePatch) (quit bool, err error) {
	if err := c.show(file.lines[0]); err != nil {
		return false, err
	}
	questions := file.questions()
	for i := 0; i < len(questions); {
		question := questions[i]
		if err := c.show(question.shown); err != nil {
			return false, err
		}
		key, err := c.askKey(question, i+1, len(questions))
		if err != nil {
			return false, err
		}
		switch key {
		case "y":
			question.discard()
			i++
		case "n":
			i++
		case "s":
			fmt.Fprintf(c.out, "Split into %d hunks.\n", len(question.pieces))
			questions = slices.Replace(questions, i, i+1, hunkQuestions(question.pieces)...)
		case "a":
			for _, later := range questions[i:] {
				later.discard()
			}
			return false, nil
		case "d", "q":
			return key == "q", nil
		}
	}
	return false, nil
}

// askKey asks until the answer is one of the keys that the question offers.
func (c hunkChooser) askKey(question patchQuestion, number, total int) (string, error) {
	keys, help := []string{"y", "n", "q", "a", "d"}, hunkHelp
	if question.pieces != nil {
		keys, help = append(keys, "s"), help+"s - split this hunk into smaller ones\n"
	}
	for {
		answer, err := c.ask(fmt.Sprintf("(%d/%d) Discard this %s [%s,?]? ", number, total, question.subject, strings.Join(keys, ",")))
		if errors.Is(err, io.EOF) {
			return "q", nil
		}
		if err != nil {
			return "", err
		}
		if key := strings.ToLower(strings.TrimSpace(answer)); slices.Contains(keys, key) {
			return key, nil
		}
		fmt.Fprintln(c.out, help+"? - print this help")
	}
}
