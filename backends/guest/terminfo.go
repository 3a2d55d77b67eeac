package guest

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/rpc/protocol"
)

// DefaultTerm is the TERM of a terminal that names none, or one of which neither the host nor the sandbox has a description.
const DefaultTerm = "xterm-256color"

// maxTerminfo is the size of the largest entry that ncurses reads.
const maxTerminfo = 32 << 10

// terminfoDirs are where builds of ncurses look by themselves.
var terminfoDirs = []string{"/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo"}

// Terminfo returns the Terminfo of a Command for a user with that environment, whose terminal is term.
func Terminfo(user protocol.Env, term string) map[string][]byte {
	entries := map[string][]byte{}
	// tmux and screen give their windows the last three.
	for _, name := range []string{term, DefaultTerm, "tmux-256color", "screen-256color", "screen"} {
		if entry := FindTerminfo(user, name); entry != nil {
			entries[name] = entry
		}
	}
	return entries
}

// FindTerminfo returns the compiled description of a terminal that a program with that environment would use, or nil.
func FindTerminfo(env protocol.Env, term string) []byte {
	if term == "" || strings.Contains(term, "/") {
		return nil
	}
	own := []string{env.Get("TERMINFO"), env.Get("HOME") + "/.terminfo"}
	for _, dir := range slices.Concat(own, filepath.SplitList(env.Get("TERMINFO_DIRS")), terminfoDirs) {
		// Where the file system may ignore case, as on macOS, the first letter is written in hexadecimal.
		for _, letter := range []string{term[:1], fmt.Sprintf("%02x", term[0])} {
			if entry := readTerminfo(filepath.Join(dir, letter, term)); entry != nil {
				return entry
			}
		}
	}
	return nil
}

// readTerminfo returns nil for any other kind of file, so that a link among the entries brings nothing else into a sandbox.
func readTerminfo(name string) []byte {
	if !filepath.IsAbs(name) {
		return nil
	}
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxTerminfo {
		return nil
	}
	entry, err := io.ReadAll(io.LimitReader(file, maxTerminfo))
	if err != nil || !bytes.HasPrefix(entry, []byte{0x1a, 0x01}) && !bytes.HasPrefix(entry, []byte{0x1e, 0x02}) {
		return nil
	}
	return entry
}
