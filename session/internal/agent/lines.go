package agent

import "bytes"

// lines cuts output into lines of at most limit bytes, and drops the rest of a longer one.
type lines struct {
	limit int
	// take must not keep the line. dropped counts the bytes that were cut off it.
	take func(line []byte, dropped int64)

	partial []byte
	dropped int64
}

func (l *lines) write(p []byte) {
	for len(p) > 0 {
		piece, rest, whole := bytes.Cut(p, []byte("\n"))
		keep := min(len(piece), l.limit-len(l.partial))
		l.partial, l.dropped, p = append(l.partial, piece[:keep]...), l.dropped+int64(len(piece)-keep), rest
		if whole {
			l.end()
		}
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
	if l.partial, l.dropped = l.partial[:0], 0; cap(l.partial) > maxText {
		l.partial = nil
	}
}

// tail keeps the end of a text.
type tail struct {
	limit int
	text  []byte
}

func (t *tail) addLine(line []byte) {
	if t.text = append(append(t.text, line[max(0, len(line)-t.limit):]...), '\n'); len(t.text) > 2*t.limit {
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
