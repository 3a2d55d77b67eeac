package cli

import (
	"bytes"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// The start of a key's sequence is held back for the rest of it. Escape by itself is a key too, so it waits only briefly.
const escapeTimeout, sequenceTimeout = 25 * time.Millisecond, 500 * time.Millisecond

var (
	// keySequence matches a key in kitty's protocol or with xterm's modifyOtherKeys, the marks around a paste, and the plain Ctrl-\.
	keySequence = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\x1b\[[\d:;]*[u~]|\x1c`) })
	// unfinishedKey matches the start of one at the end of the input.
	unfinishedKey = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\x1b(\[[\d:;]{0,40})?$`) })
	anySequence   = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]|\x1c`) })
)

// forwardKeys copies a terminal's input until either side ends, or until the user presses Ctrl-\, which it reports.
func forwardKeys(to io.Writer, from io.Reader) (detached bool) {
	reads := make(chan []byte)
	// This ends with the program, since a read of the terminal cannot be cancelled.
	go func() {
		defer close(reads)
		for buf := make([]byte, 32<<10); ; {
			n, err := from.Read(buf)
			reads <- bytes.Clone(buf[:n])
			if err != nil {
				return
			}
		}
	}()
	var keys keyFilter
	for open := true; open; {
		var read, pass []byte
		select {
		case read, open = <-reads:
			pass, detached = keys.filter(read)
		case <-keys.overdue():
			pass, keys.held = keys.held, nil
		}
		if !open {
			pass = append(pass, keys.held...)
		}
		if len(pass) > 0 {
			if _, err := to.Write(pass); err != nil {
				return false
			}
		}
		if detached {
			return true
		}
	}
	return false
}

// keyFilter finds Ctrl-\ in input that may be cut anywhere.
type keyFilter struct {
	held    []byte
	pasting bool
}

// overdue fires when what is held should be passed on as it is.
func (f *keyFilter) overdue() <-chan time.Time {
	switch len(f.held) {
	case 0:
		return nil
	case 1:
		return time.After(escapeTimeout)
	}
	return time.After(sequenceTimeout)
}

// filter returns what is to be passed on, which ends before the key if it was pressed.
func (f *keyFilter) filter(read []byte) (pass []byte, detached bool) {
	input := slices.Concat(f.held, read)
	f.held = nil
	for _, at := range keySequence().FindAllIndex(input, -1) {
		switch sequence := string(input[at[0]:at[1]]); {
		case sequence == "\x1b[200~" || sequence == "\x1b[201~":
			f.pasting = sequence == "\x1b[200~"
		case f.pasting:
		// Amid text, the plain byte is part of a paste that the terminal has not marked.
		case sequence == "\x1c" && len(anySequence().ReplaceAll(input, nil)) == 0, isDetachKey(sequence):
			return input[:at[0]], true
		}
	}
	if at := unfinishedKey().FindIndex(input); at != nil {
		input, f.held = input[:at[0]], input[at[0]:]
	}
	return input, false
}

// The modifiers of a key, which a terminal sends with 1 added.
const (
	shiftKey, controlKey = 1, 4
	lockKeys             = 64 | 128
)

// isDetachKey reads CSI CODE:SHIFTED:BASE ; MODIFIERS:EVENT ; TEXT u, and CSI 27 ; MODIFIERS ; CODE ~.
func isDetachKey(sequence string) bool {
	fields := strings.Split(strings.Trim(sequence, "\x1b[u~"), ";")
	if strings.HasSuffix(sequence, "~") {
		if len(fields) != 3 || fields[0] != "27" {
			return false
		}
		fields[0] = fields[2]
	}
	if len(fields) < 2 {
		return false
	}
	const backslash, released = "92", "3"
	codes := append(strings.Split(fields[0], ":"), "", "")
	number, event, _ := strings.Cut(fields[1], ":")
	modifiers, err := strconv.Atoi(number)
	if err != nil || event == released {
		return false
	}
	switch (modifiers - 1) &^ lockKeys {
	case controlKey:
		return codes[0] == backslash || codes[2] == backslash
	case controlKey | shiftKey:
		// Some layouts need Shift for a backslash.
		return codes[1] == backslash || strings.HasSuffix(sequence, "~") && codes[0] == backslash
	}
	return false
}
