package onhost

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"github.com/berth/berth/backends/toolchain"
)

// credentialName matches what stays hidden in a directory of programs, whoever may read it.
var credentialName = regexp.MustCompile(`(?i)credential|token|secret|passw|auth|^id_|npmrc|\.(env|key|pem|p12)$`)

func isCredentialName(name string) bool { return credentialName.MatchString(name) }

// isPrivate reports whether an entry of dir is data that other users may not read, or a socket or a pipe, which a
// read-only mount does not close.
func isPrivate(dir string, entry fs.DirEntry) bool {
	switch {
	case entry.IsDir() || entry.Type() == fs.ModeSymlink:
		return false
	case !entry.Type().IsRegular():
		return true
	case toolchain.IsCode(entry.Name()):
		return false
	}
	info, err := entry.Info()
	if err != nil || info.Mode()&0o104 == 0 {
		return true
	}
	// `chmod -R 700` makes data executable too. A script may lack its first line, and then seldom has another extension.
	extension := filepath.Ext(entry.Name())
	return info.Mode()&0o004 == 0 && extension != "" && extension != ".sh" && !startsAsProgram(filepath.Join(dir, entry.Name()))
}

func startsAsProgram(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 4)) // what cannot be read is no program
	return bytes.HasPrefix(start, []byte("#!")) || bytes.Equal(start, []byte("\x7fELF"))
}

func isNamedLikeCredential(dir string, entry fs.DirEntry) bool {
	return (entry.Name()[0] == '.' || isCredentialName(entry.Name())) && !toolchain.IsProgram(filepath.Join(dir, entry.Name()))
}

// isUsers reports whether the sandbox has an owner's rights in a directory. In any other, the kernel keeps it from private files.
func isUsers(dir fs.FileInfo) bool {
	return os.Geteuid() == 0 || int(dir.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}
