package environ

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

const (
	defaultLocale = "C.UTF-8"
	localeDir     = "/usr/lib/locale"
	// maxLocaleNames bounds the list of names in glibc's archive of locales.
	maxLocaleNames = 1 << 20
)

// WithoutForeignLocale takes out of a remote client's variables the locales that the sandbox lacks, with which programs
// would warn and fall back to ASCII. It takes out all of them if the user has configured a locale for the sandbox.
func WithoutForeignLocale(client, configured protocol.Env) protocol.Env {
	isChosen := configured.Get("LANG")+configured.Get("LC_ALL") != ""
	return slices.DeleteFunc(slices.Clone(client), func(entry string) bool {
		name, value, _ := strings.Cut(entry, "=")
		isLocale := name == "LANG" || strings.HasPrefix(name, "LC_") && !strings.HasPrefix(name, "LC_TERMINAL")
		return isLocale && (isChosen || !hasLocale(value))
	})
}

func hasLocale(name string) bool {
	// musl takes every name, and always speaks UTF-8.
	if musl, _ := filepath.Glob("/lib/ld-musl-*"); name == "C" || name == "POSIX" || len(musl) > 0 && !exists(localeDir) {
		return true
	}
	// glibc stores en_US.UTF-8@euro as en_US.utf8@euro.
	stored := name
	if language, rest, ok := strings.Cut(name, "."); ok {
		stored = language + "." + strings.ToLower(strings.ReplaceAll(rest, "-", ""))
	}
	return slices.ContainsFunc([]string{name, stored}, func(name string) bool {
		return exists(filepath.Join(localeDir, name, "LC_CTYPE")) || isInArchive(name)
	})
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

// isInArchive reads the names in the archive, whose header is struct locarhead in glibc's locale/locarchive.h.
func isInArchive(name string) bool {
	file, err := os.Open(cmp.Or(os.Getenv("LOCALE_ARCHIVE"), localeDir+"/locale-archive"))
	if err != nil {
		return false
	}
	defer file.Close()
	var header struct {
		_                    [5]uint32
		NamesAt, NamesLength uint32
	}
	if binary.Read(file, binary.NativeEndian, &header) != nil {
		return false
	}
	names := make([]byte, 1+min(header.NamesLength, maxLocaleNames))
	_, _ = file.ReadAt(names[1:], int64(header.NamesAt)) // what cannot be read has no name
	return name != "" && bytes.Contains(names, []byte("\x00"+name+"\x00"))
}
