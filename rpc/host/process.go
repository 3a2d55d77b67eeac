package host

import (
	"errors"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// maxLog is the size at which the log starts afresh.
const maxLog = 4 << 20

type logFile struct {
	mu sync.Mutex // makes the check of the size and the write one step
	*os.File
}

func openLog(path string) (*logFile, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	return &logFile{File: file}, err
}

func (l *logFile) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if info, err := l.Stat(); err == nil && info.Size() > maxLog {
		if err := l.Truncate(0); err != nil {
			return 0, err
		}
	}
	return l.File.Write(p)
}

// Detach lets go of the client that started this process, which tells it that
// the host listens. Output goes to the log from here on, and every descriptor
// that the client leaked is closed, or a pipeline around it would never end.
func (h *Host) Detach() error {
	log := int(h.logFile.Fd())
	entries, err := os.ReadDir("/dev/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		// Go opens all of its own with close-on-exec.
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd > 2 && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
	return errors.Join(err, unix.Dup2(log, 1), unix.Dup2(log, 2))
}
